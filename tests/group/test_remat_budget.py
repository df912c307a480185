import pytest
import torch

import cudarpc
from cudarpc import remat, rpc_sync
from cudarpc.futures import wait_all

SIDE = 256  # 256 KiB a tensor


def chain(start, length):
    """Every step's result, so that together they are far over the budget."""
    steps = [start]
    for _ in range(length):
        steps.append(steps[-1].sin() + 1)
    return steps


def remat_chain(seed, length):
    return chain(remat.to(torch.full((SIDE, SIDE), float(seed)), "cpu+remat"), length)


@pytest.mark.parametrize("budget", ["4MiB", {"cpu": "4MiB"}])
def test_concurrent_handlers_keep_more_than_the_workers_budget(stage, budget):
    def fetch_all():
        chains = [cudarpc.remote("shard", remat_chain, (seed, 20)) for seed in range(3)]
        return wait_all([each.to_here_async() for each in chains])

    client, shard = stage.group(["client", "shard"], {"shard": {"remat_budget": budget}})
    for seed, steps in enumerate(client.run(fetch_all)):
        assert all(map(torch.equal, steps, chain(torch.full((SIDE, SIDE), float(seed)), 20)))
    stats = shard.run(remat.stats)
    assert stats.peak_bytes <= stats.budget == 4 << 20
    assert stats.recomputations > 0
    assert client.run(remat.get_budget) is None


def test_an_impossible_budget_is_an_error_and_the_worker_lives_on(stage):
    client, _ = stage.group(["client", "shard"], {"shard": {"remat_budget": "300KiB"}})
    with pytest.raises(remat.BudgetError, match="300 KiB"):
        client.run(rpc_sync, "shard", remat_chain, (0, 1))
    assert client.run(rpc_sync, "shard", lambda: remat.to(torch.ones(4), "cpu+remat").sum().item()) == 4
