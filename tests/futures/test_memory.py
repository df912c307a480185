"""Futures hold on to nothing that they are finished with."""

import asyncio
import contextlib
import tracemalloc
import weakref

import pytest
import torch

from cudarpc import CUDAFuture
from cudarpc.futures import as_completed, collect_all, wait_all

pytestmark = pytest.mark.usefixtures("no_gc")

USES = {
    "nothing": lambda future: None,
    "then": lambda future: future.then(CUDAFuture.value).then(CUDAFuture.wait),
    "then, returning the future": lambda future: future.then(lambda same: same),
    "a callback that holds the future": lambda future: future.add_done_callback(lambda _: future),
    "collect_all": lambda future: collect_all([future]),
    "as_completed": lambda future: as_completed([future]),
    "torch's collect_all": lambda future: torch.futures.collect_all([future]),
}


@pytest.mark.parametrize("use", USES)
def test_the_value_goes_with_the_last_future(use):
    future, value = CUDAFuture(), torch.ones(1)
    alive = weakref.ref(value)
    derived = USES[use](future)
    future.set_result(value)
    del value
    assert future.wait() is wait_all([future])[0] is torch.futures.wait_all([future])[0] is alive()
    del future, derived
    assert alive() is None


async def test_an_awaited_value_is_freed():
    future = CUDAFuture()
    asyncio.get_running_loop().call_soon(future.set_result, torch.ones(1))
    alive = weakref.ref(await future)
    del future
    assert alive() is None


def test_a_child_keeps_neither_its_parents_value_nor_its_callback():
    parent, value, captured = CUDAFuture(), torch.ones(1), torch.ones(1)
    alive = [weakref.ref(value), weakref.ref(captured)]
    child = parent.then(lambda future, captured=captured: future.value() + captured)
    parent.set_result(value)
    del parent, value, captured
    assert [each() for each in alive] == [None, None]
    assert child.value() == 2


def test_a_result_after_cancel_is_not_kept():
    future, value = CUDAFuture(), torch.ones(1)
    alive = weakref.ref(value)
    future.cancel()
    future.set_result(value)
    del value
    assert alive() is None


def test_a_long_chain_that_never_completes_is_freed():
    root = last = CUDAFuture()
    for _ in range(10_000):
        last = last.then(CUDAFuture.value)
    alive = weakref.ref(last)
    del root, last
    assert alive() is None


@pytest.mark.parametrize(
    "poll",
    [
        pytest.param(lambda future: future.wait(0), id="wait"),
        pytest.param(lambda future: wait_all([future], 0), id="wait_all"),
        pytest.param(lambda future: next(as_completed([future], 0)), id="as_completed"),
    ],
)
def test_waits_that_time_out_leave_nothing_behind(poll):
    future, polls = CUDAFuture(), 2000
    tracemalloc.start()
    try:
        for _ in range(polls):
            with contextlib.suppress(TimeoutError):
                poll(future)
        held, _peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 32 * polls  # less than one small object for each
