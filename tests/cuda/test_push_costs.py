"""What a push of weights on a GPU costs on one host. The emulator has no clock, so these are counts."""

import os
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import cudarpc
from cudarpc import weights
from tests import emulator, internals, puppets
from tests.cuda.workers import MIB, workers
from tests.puppets import together

LAYERS, LAYER_BYTES = 24, MIB


def model(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = (LAYER_BYTES // 4 - layer for layer in range(LAYERS))
    return torch.nn.ParameterList(torch.rand(size, generator=generator) for size in sizes).cuda()


def equals(reference, seed):
    return all(map(torch.equal, reference.local_value(), model(seed)))


@pytest.fixture(scope="module")
def group():
    with workers(["caller", "callee", "third"]) as started:
        started[0].run(
            lambda: puppets.state.update(
                targets=[cudarpc.remote(to, model, (0,)) for to in ("callee", "third")]
            )
        )
        yield started


def counted_push(group, seed):
    """What each worker did, and the number of calls that the first target got."""
    group[0].run(lambda: puppets.state.update(source=model(seed)))
    group[0].run(lambda: [each.rpc_sync().__len__() for each in puppets.state["targets"]])

    def calls():
        return cudarpc.stats().calls_received

    before, first_call = together(group, emulator.counts), group[1].run(calls)
    group[0].run(lambda: weights.push(puppets.state["source"], puppets.state["targets"], version=seed))
    after, last_call = together(group, emulator.counts), group[1].run(calls)

    def check():
        for target in puppets.state["targets"]:
            assert cudarpc.rpc_sync(target.owner(), equals, (target, seed))
            assert weights.version(target) == seed

    group[0].run(check)
    sides = [emulator.Counts(late - early) for early, late in zip(before, after, strict=True)]
    return sides, last_call - first_call


def assert_on_devices(counts):
    sizes = {name: size for name, size in counts.items() if name.endswith(" bytes")}
    on_devices = sizes.pop("copy device>device bytes")
    assert sum(sizes.values()) < on_devices / 100  # the checksums


def test_a_push_is_one_bucket_that_stays_on_the_devices(group):
    sides, calls = counted_push(group, 1)
    assert calls == 2  # to hold, and to write and finish
    for side in sides:
        assert_on_devices(side)
        assert side["kernel"] <= LAYERS
    for target in sides[1:]:  # it neither casts nor takes checksums
        assert not target["kernel"]


def test_waiting_for_all_streams_takes_four_calls_for_each(emulated):
    def count():
        for _ in range(2):  # the first makes the streams and the events
            with emulator.counting() as counts:
                internals.module("_devices.streams").wait_for_all_streams(torch.device("cuda:0"))
        return counts

    counts = emulated(count)
    assert counts["cudaEventSynchronize"] > 32  # more than one pool of torch's
    assert counts.calls <= 4 * counts["cudaEventSynchronize"] + 8


def test_each_rank_of_a_sharded_source_sends_one_bucket_that_stays_on_the_devices(group, tmp_path):
    def shard(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        mesh, whole = init_device_mesh("cuda", (2,)), model(4).state_dict()
        puppets.state["shards"] = {
            name: distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None)
            for name, each in whole.items()
        }
        puppets.state["target"] = cudarpc.rpc_sync("third", lambda: puppets.state["own"])

    def push():
        weights.push(puppets.state["shards"], [puppets.state["target"]])

    *ranks, target = group
    target.run(lambda: puppets.state.update(own=cudarpc.RRef(model(0))))
    for rank, puppet in enumerate(ranks):
        puppet.start(shard, rank)
    for puppet in ranks:
        puppet.result()
    before, first_call = target.run(lambda: (emulator.counts(), cudarpc.stats().calls_received))
    together(ranks, push)
    after, last_call = target.run(lambda: (emulator.counts(), cudarpc.stats().calls_received))
    assert last_call - first_call == 2 * 2
    assert_on_devices(after - before)
    assert target.run(lambda: equals(puppets.state["own"], 4))


def test_a_source_that_changes_before_it_is_packed_is_an_error(group):
    def scenario():
        module, source = internals.module("weights._source"), model(5)
        pack = module.pack
        with (
            mock.patch.object(module, "pack", lambda *args: (source[7].data[-1:].add_(1), pack(*args))),
            pytest.raises(cudarpc.RpcError, match="were being sent, as '7' was"),
        ):
            weights.push(source, puppets.state["targets"])

    group[0].run(scenario)


def test_a_target_with_little_room_gets_smaller_buckets(group):
    group[2].run(internals.set_limit, "weights._buckets", "LARGEST_BUCKET_BYTES", 8 * MIB)
    try:
        assert [counted_push(group, seed)[1] for seed in (2, 3)] == [2 + 3] * 2
    finally:
        group[2].run(internals.set_limit, "weights._buckets", "LARGEST_BUCKET_BYTES", 1024 * MIB)


def test_a_checksum_does_not_depend_on_its_batch_or_on_strides(emulated):
    def scenario():
        module = internals.module("_tensors.checksums")
        module._BATCH_BYTES = 40_000
        shapes = [(3, 1), (0, 2), (111, 333), (64, 64), (7, 9001)]
        tensors = [torch.rand(shape).cuda() for shape in shapes]
        alone = list(map(module.checksum, tensors))
        for batch_bytes in (0, 100_001, MIB):
            assert module.checksum_each(tensors, batch_bytes) == alone
            assert module.checksum_each((each.t().contiguous().t() for each in tensors), batch_bytes) == alone
        tensors[2][-1, -1] += 1
        same = [old == new for old, new in zip(alone, module.checksum_each(tensors), strict=True)]
        assert same == [True, True, False, True, True]

    emulated(scenario)
