"""A DTensor in a message is the sender's shard, and never passes for the whole elsewhere."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

import cudarpc
from cudarpc import rpc_async, rpc_sync
from tests.handlers import echo
from tests.puppets import hosting, state

RANKS = ["a", "b"]


def on_every_rank(function, arguments=((), ())):
    return cudarpc.futures.wait_all(
        [rpc_async(to, function, args) for to, args in zip(RANKS, arguments, strict=True)]
    )


def form_mesh(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    state["mesh"] = init_device_mesh("cpu", (2,))


def make(placement):
    local = torch.tensor([1.0, 2.0]) + 2 * dist.get_rank() * (not placement.is_replicate())
    return DTensor.from_local(local, state["mesh"], [placement])


@pytest.fixture(scope="module", autouse=True)
def _mesh(tmp_path_factory):
    path = tmp_path_factory.mktemp("mesh") / "store"
    with hosting(RANKS):
        on_every_rank(form_mesh, [(0, path), (1, path)])
        yield


@pytest.mark.parametrize("placement", [Shard(0), Partial()], ids=str)
def test_away_from_its_rank_it_is_only_a_shard(placement):
    shard = rpc_sync("a", make, (placement,))
    assert isinstance(shard, DTensor) and shard.placements == (placement,)
    for copy in (shard, shard.detach().clone().double(), rpc_sync("b", echo, (shard,))):
        assert copy.to_local().tolist() == [1, 2]
        for use in (torch.sum, lambda x: x + 1, lambda x: x.full_tensor(), lambda x: x[0]):
            with pytest.raises(RuntimeError, match=r"to_local\(\).*full_tensor\(\)"):
                use(copy)
    with pytest.raises(RuntimeError, match="only the shard of another rank"):
        rpc_sync("b", torch.sum, (shard,))


def test_back_on_its_rank_it_is_whole_again():
    shards = on_every_rank(make, [(Shard(0),)] * 2)
    totals = on_every_rank(lambda x: x.sum().full_tensor().item(), [(each,) for each in shards])
    assert totals == [10, 10]


def test_a_collective_refuses_one_and_the_group_stays_usable():
    def reduce():
        group, shard = cudarpc.collectives.Group(RANKS), make(Shard(0))
        with pytest.raises(TypeError, match="does not take a DTensor"):
            group.all_reduce(shard)
        return group.all_reduce(shard.to_local()).wait().tolist()

    assert on_every_rank(reduce) == [[4, 6]] * 2


def test_a_replica_is_the_whole_anywhere():
    assert rpc_sync("a", make, (Replicate(),)).sum().item() == 3


def test_the_result_of_a_collective_is_waited_for():
    def gathered():
        return make(Shard(0)).redistribute(placements=[Replicate()], async_op=True).to_local()

    early = rpc_async("a", gathered)
    rpc_sync("a", echo, (None,))
    assert rpc_sync("b", gathered).tolist() == early.wait().tolist() == [1, 2, 3, 4]
