"""Completing and waiting."""

import asyncio
import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ..streams import on
from .common import consume, new_streams, ones, produce, scenario, values


@scenario
def one_event_for_each_used_device(futures, sim):
    future = futures.CUDAFuture(devices=[0, 1, 2, 3])
    first, second = torch.Stream("sim:1"), torch.Stream("sim:3")
    with on(first, second):
        future.set_result([ones(3), ones(1), ones(3), torch.ones(2)])
    assert sorted(sim.trace()) == [f"record d1s{first.stream_id}", f"record d3s{second.stream_id}"]


@scenario
def wait_orders_the_current_stream_of_every_used_device(futures, sim):
    future = produce(futures.CUDAFuture(devices=[0, 1, 2]), 0, 1, 2)
    with new_streams(0, 1, 2):
        assert values(consume(future.wait())) == [[2, 2]] * 3


@scenario
def every_wait_orders_anew(futures, sim):
    future = produce(futures.CUDAFuture(devices=[1]), 1)
    for _ in range(3):
        with new_streams(1):
            consume(future.wait(timeout=60))


@scenario
def memory_outlives_the_waiters_work(futures, sim):
    future = futures.CUDAFuture(devices=[0, 1])
    produce(future, 0, 1, 1)
    with new_streams(0, 1):
        consume(future.wait())
    alive = [weakref.ref(tensor) for tensor in future.value()]
    del future
    assert [each() for each in alive] == [None] * 3


@scenario
def events_come_from_the_completing_thread(futures, sim):
    future = futures.CUDAFuture(devices=[1])
    with ThreadPoolExecutor(1) as other:
        other.submit(produce, future, 1)
        consume(future.wait(timeout=60))


@scenario
def await_orders_as_wait_does(futures, sim):
    async def main():
        future = futures.CUDAFuture(devices=[1])
        asyncio.get_running_loop().call_soon(produce, future, 1)
        consume(await future)
        with new_streams(1):
            consume(await future)

    asyncio.run(main())
    assert sim.host_waits() == 0


@scenario
def nothing_waits_for_a_busy_device(futures, sim):
    future, busy = futures.CUDAFuture(devices=[0]), torch.Stream("sim:0")
    child = future.then(lambda parent: consume(parent.value()))
    with sim.Gate(busy, patience=0), contextlib.suppress(RuntimeError):  # what a wait at this gate raises
        with on(busy):
            future.set_result([ones(0)])
        consume(child.wait())
        futures.wait_all([future, child])
        torch.futures.wait_all([future, child])
        assert not any(torch.accelerator.current_stream(0).query() for _ in range(2))
    assert sim.host_waits() == 0
    assert values(child.wait()) == [[2, 2]]


@scenario
def value_does_not_synchronise(futures, sim):
    future = produce(futures.CUDAFuture(devices=[0]), 0)
    sim.trace()
    assert len(future.value()) == 1
    assert sim.trace() == []


@scenario
def a_refused_completion_leaves_the_events_alone(futures, sim):
    future = produce(futures.CUDAFuture(devices=[0, 1]), 0)
    with pytest.raises(RuntimeError, match="already complete"):
        produce(future, 1)
    consume(future.wait())
