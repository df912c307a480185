"""Futures hold on to nothing that they are finished with."""

import asyncio
import contextlib
import gc
import sys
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


class Local:
    pass


def tensor_with(future):
    tensor = torch.ones(1)
    tensor.future = future
    return tensor


CYCLES = {
    "its own result": lambda future: future.set_result(future),
    "a tuple": lambda future: future.set_result((1, future)),
    "a dict": lambda future: future.set_result({"future": future}),
    "a tensor's attribute": lambda future: future.set_result(tensor_with(future)),
    "added later": lambda future: (future.set_result([]), future.wait().append(future)),
    "after torch's wait_all": lambda future: (future.set_result([future]), torch.futures.wait_all([future])),
    "an error": lambda future: future.set_exception(KeyError(future)),
    "a waiting callback": lambda future: future.then(lambda _: future),
}


@pytest.mark.parametrize("cycle", CYCLES)
def test_a_future_that_is_in_a_cycle_is_collected(cycle):
    future = CUDAFuture()
    CYCLES[cycle](future)
    alive = weakref.ref(future)
    del future
    gc.collect(0)
    assert alive() is None


def fail_with(kept, wrap):
    try:
        raise KeyError("inner")
    except KeyError as inner:
        raise wrap(inner)  # noqa: B904


def with_attribute(name, value):
    error = ValueError()
    setattr(error, name, value)
    return error


WRAPPINGS = {
    "itself": lambda inner: inner,
    "context": lambda inner: ValueError(),
    "cause": lambda inner: with_attribute("__cause__", inner),
    "argument": lambda inner: ValueError("wrapped", [inner]),
    "attribute": lambda inner: with_attribute("details", {"first": inner}),
    "exc_info": lambda inner: with_attribute("info", sys.exc_info()),
    "group": lambda inner: ExceptionGroup("outer", [ExceptionGroup("middle", [inner])]),
}


@pytest.mark.parametrize("wrap", WRAPPINGS)
def test_a_failed_future_keeps_no_frame_of_its_raiser_or_its_waiters(wrap):
    def wait_holding(kept):
        with contextlib.suppress(Exception):
            future.wait()

    future, values = CUDAFuture(), [Local(), Local()]
    alive = list(map(weakref.ref, values))
    try:
        fail_with(values.pop(), WRAPPINGS[wrap])
    except Exception as error:
        future.set_exception(error)
    wait_holding(values.pop())
    assert [each() for each in alive] == [None, None]
