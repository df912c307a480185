"""Memory stays flat however long a program runs, and the process follows the budget."""

import copy
import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from cudarpc import remat
from tests.remat.invariants import cpu_pool, records
from tests.remat.support import KIB, assert_same, block, evicted, on_remat

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.01),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9),
    "momentum-foreach": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, foreach=True),
    "momentum-fused": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, fused=True),
    "adamw": lambda p: torch.optim.AdamW(p, foreach=False),
    "adamw-foreach": lambda p: torch.optim.AdamW(p, foreach=True),
    "adamw-fused": lambda p: torch.optim.AdamW(p, fused=True),
}


def footprint(kept):
    """Bytes and records, apart from the `kept` scalars themselves."""
    return remat.stats().resident_bytes - 4 * len(kept), records(cpu_pool()) - len(kept)


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 32), nn.Tanh())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_200_steps_with_the_losses_kept(name):
    def train(model, move):
        optimizer, losses, footprints = OPTIMIZERS[name](model.parameters()), [], []
        for _ in range(200):
            optimizer.zero_grad()
            losses.append(model(move(torch.randn(128, 32))).square().mean())
            losses[-1].backward()
            optimizer.step()
            footprints.append(footprint(losses))
        return torch.stack(losses), footprints

    expected, _ = train(small_network(), torch.clone)
    remat.set_budget(130 * KIB, policy="coop" if name in ("momentum", "adamw-fused") else "dtr")
    losses, footprints = train(on_remat(small_network()), on_remat)
    assert_same(losses, expected)
    assert set(footprints[2:]) == {footprints[2]}
    assert remat.stats().recomputations >= 200
    del losses
    assert records(cpu_pool()) == 0


def assert_bounded(step, steps=300):
    """The second half of a run takes no more than the first."""
    kept = []
    sizes, counts = zip(*((step(kept), footprint(kept))[1] for _ in range(steps)), strict=True)
    for series in (sizes, counts):
        assert max(series[steps // 2 :]) <= max(series[: steps // 2]) * 1.05


def test_an_output_that_outlives_each_step():
    model, outputs = on_remat(small_network()), {}
    optimizer = torch.optim.AdamW(model.parameters())

    def step(losses):
        outputs["last"] = model(on_remat(torch.randn(512, 32)))
        losses.append(outputs["last"].square().mean())
        losses[-1].backward()
        optimizer.step()

    assert_bounded(step, 60)


def test_a_hidden_state_and_an_average_of_weights_carried_across_steps():
    cell, state = on_remat(nn.GRUCell(32, 32)), [on_remat(torch.zeros(256, 32))]
    optimizer, average = torch.optim.SGD(cell.parameters(), lr=0.01), [cell.weight_hh.detach().clone()]

    def step(_):
        state[0] = cell(on_remat(torch.randn(256, 32)), state[0].detach())
        state[0].mean().backward()
        optimizer.step()
        average[0] = 0.9 * average[0] + 0.1 * cell.weight_hh.detach()

    assert_bounded(step, 100)


@pytest.mark.parametrize("budget", [None, "256KiB"])
def test_inference_that_keeps_a_running_total(budget):
    remat.set_budget(budget)
    model, total = on_remat(small_network()), [0]

    @torch.no_grad()
    def step(_):
        total[0] = total[0] + model(on_remat(torch.randn(256, 32))).sum()

    assert_bounded(step)


def test_an_endless_iteration_with_no_inputs():
    state = [on_remat(block(4))]

    def step(_):
        for _ in range(20):
            state[0] = state[0].cos()

    assert_bounded(step)


def test_a_dropped_input_is_kept_only_while_that_saves_memory():
    remat.set_budget(256 * KIB)
    small, large = on_remat(block(64)).sum(), on_remat(block(16)).repeat(4)
    filler = on_remat(block(200))
    assert remat.stats().pinned_bytes == 216 * KIB + 4 and not remat.is_resident(large)
    del filler
    assert_same(small, block(64).sum())
    assert_same(evicted(large), block(16).repeat(4))


def test_what_was_recomputed_only_on_the_way_is_freed():
    x = on_remat(block())
    y = evicted(x.sin().cos().exp())
    remat.pin(y)
    assert (remat.stats().recomputations, remat.stats().resident_bytes) == (3, 128 * KIB)


def test_a_freed_storage_is_written_again_unless_somebody_has_it():
    def storages():
        return {value.data.storage._cdata for value in cpu_pool().residence.values}

    remat.set_budget("1MiB")
    x = on_remat(block())
    y = x + 1
    before = storages()
    del y
    y = x + 2
    assert storages() == before
    storage = y.untyped_storage()
    del y
    assert_same(x + 3, block() + 3)
    assert_same(torch.empty(0).set_(storage), block() + 2)


def test_a_copy_of_a_model_does_not_depend_on_the_original():
    model = on_remat(small_network())
    size = remat.stats().resident_bytes
    twin = copy.deepcopy(model)
    del model
    assert remat.stats().resident_bytes == size and not remat.evict(twin[0].weight)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators follow their own rules")
def test_resident_memory_follows_the_budget():
    done = subprocess.run(
        [sys.executable, "-m", "tests.remat.resident"],
        cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE,
    )  # fmt: skip
    report = json.loads(done.stdout)
    limit = 1.3 * report["budget"] + report["workspace"]
    assert report["dtr"] <= limit and report["coop"] <= limit, report
    assert report["untrimmed"] > limit, "the workload no longer shows that glibc keeps freed memory"
