"""Streams, batches and pools."""

import asyncio

import torch

import cudarpc
from cudarpc.functions import batched
from tests.devices import rig

from .common import registry

SCENARIOS, scenario = registry()


def refilling(start):
    """It writes over each item as soon as that has been yielded."""
    buffer = torch.empty_like(start)
    for step in range(4):
        rig.slow(buffer.device)
        yield buffer.copy_(start + step)


def refilling_on_own_streams(start):
    arrived = torch.accelerator.current_stream(start.device)
    with rig.side_streams():
        own = torch.accelerator.current_stream(start.device)
        own.wait_stream(arrived)
        start.record_stream(own)
        for item in refilling(start):
            assert torch.accelerator.current_stream(start.device) == own
            yield item


async def refilling_async(start):
    for item in refilling(start):
        await asyncio.sleep(0)
        yield item


class Accumulator:
    def __init__(self):
        self.total = rig.filled(0)

    def add(self):
        rig.slow(rig.first)
        self.total += 1

    def adding_on_own_streams(self):
        arrived = torch.accelerator.current_stream(rig.first)
        with rig.side_streams():
            torch.accelerator.current_stream(rig.first).wait_stream(arrived)
            for _ in range(3):
                self.add()
                yield

    @batched(max_size=2, max_wait=60)
    def plus(self, x):
        rig.slow(rig.first)
        return torch.stack(x) + self.total


@batched(max_size=3, max_wait=60)
def doubled(x):
    rig.slow(rig.first)
    return list(torch.stack(x) * 2)


@scenario
def items_are_safe_on_the_readers_streams():
    for generator in (refilling, refilling_on_own_streams, refilling_async):
        stream = cudarpc.rpc_stream("callee", generator, (rig.filled(1),), window=2)
        for step in range(4):
            with rig.side_streams():
                with rig.no_host_wait():
                    result = next(stream) + 1
                rig.check(result, step + 2)
        assert list(stream) == []


@scenario
def a_stream_is_closed_with_items_on_their_way():
    with cudarpc.rpc_stream("callee", refilling, (rig.filled(1),)) as stream:
        rig.check(next(stream), 1)


@scenario
def an_actors_steps_calls_and_batches_follow_one_another():
    accumulator = cudarpc.actor("callee", Accumulator)
    for _ in accumulator.rpc_stream(window=1).adding_on_own_streams():
        accumulator.rpc_async().add()
    futures = [accumulator.rpc_async().plus(rig.filled(number)) for number in range(2)]
    for number, future in enumerate(futures):
        rig.check(future.wait(), 6 + number)


@scenario
def a_batch_waits_for_all_its_arguments():
    futures = [cudarpc.rpc_async("callee", doubled, (rig.filled(number),)) for number in range(2)]
    rig.check(cudarpc.rpc_sync("callee", lambda: doubled(rig.filled(5)) + 1), 11)
    for number, future in enumerate(futures):
        rig.check(future.wait(), 2 * number)


def slowly_plus(x, y):
    rig.slow(x.device)
    return x.add_(y)


@scenario
def tasks_are_safe_on_the_streams_of_whoever_reads_them():
    with cudarpc.Executor(["callee"]) as pool:
        with rig.side_streams():
            x = rig.filled(1)
            kept = cudarpc.put(x)
            first = pool.submit(slowly_plus, x, 1)
            futures = [first, pool.submit(slowly_plus, x, first), pool.submit(slowly_plus, kept, 3)]
            mapped = pool.map(slowly_plus, [kept, x], [4, 5])
            x.fill_(-5)
        with rig.side_streams():
            for value, result in enumerate([*(future.result() for future in futures), *mapped], 2):
                rig.check(result, value)
            rig.check(kept.to_here(), 1)


@scenario
def a_pool_keeps_a_copy_of_the_arguments():
    with cudarpc.ActorPool(["callee"], Accumulator, retries=1) as pool:
        with rig.side_streams():
            x = rig.filled(1)
            futures = [pool.any().plus(x), pool.any().plus(x)]
            x.fill_(-5)
        for future in futures:
            rig.check(future.wait(), 1)
