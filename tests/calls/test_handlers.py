"""Nested calls, slots, asynchronous handlers and cancellation."""

import asyncio
import concurrent.futures

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_sync
from cudarpc.functions import async_execution
from cudarpc.futures import wait_all
from tests import handlers
from tests.handlers import echo
from tests.puppets import eventually

WAYS_TO_WAIT = {
    "wait": lambda to, function, args: rpc_sync(to, function, args),
    "to_here": lambda to, function, args: cudarpc.remote(to, function, args).to_here(),
    "then": lambda to, function, args: rpc_async(to, function, args).then(lambda done: done.value()).wait(),
    "torch wait_all": lambda to, function, args: torch.futures.wait_all([rpc_async(to, function, args)])[0],
    "torch collect_all": lambda to, function, args: (
        torch.futures.collect_all([rpc_async(to, function, args)]).wait()[0].wait()
    ),
}


def descend(way, depth):
    return 0 if depth == 0 else 1 + WAYS_TO_WAIT[way]("ab"[depth % 2], descend, (way, depth - 1))


def call_own_worker(way, value):
    return WAYS_TO_WAIT[way](cudarpc.get_worker_info(), echo, (value,))


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_calls_nested_200_deep(way):
    assert descend(way, 200) == 200


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_100_handlers_that_each_call_their_own_worker(way):
    assert wait_all([rpc_async("a", call_own_worker, (way, index)) for index in range(100)]) == list(
        range(100)
    )


def test_100_callbacks_that_each_wait_for_a_call():
    futures = [
        rpc_async("a", echo, (index,)).then(lambda f: rpc_sync("b", echo, (f.value(),)))
        for index in range(100)
    ]
    assert wait_all(futures) == list(range(100))


FUTURE_KINDS = [cudarpc.CUDAFuture, torch.futures.Future, concurrent.futures.Future]


@pytest.mark.parametrize("kind", FUTURE_KINDS)
def test_more_handlers_than_slots_wait_for_one_future(kind):
    def wait():
        handlers.note("waiting")
        future = handlers.kept["future"]
        return future.result() if isinstance(future, concurrent.futures.Future) else future.wait()

    rpc_sync("a", lambda: handlers.keep("future", kind()))
    waiters = [rpc_async("a", wait) for _ in range(40)]
    handlers.await_event("a", "waiting", 40)
    rpc_sync("a", lambda: handlers.kept["future"].set_result(5))
    assert wait_all(waiters) == [5] * 40


@pytest.mark.parametrize(
    ("kind", "wait"),
    [
        (torch.futures.Future, lambda future: future.then(lambda done: done.value()).wait()),
        (torch.futures.Future, lambda future: torch.futures.wait_all([future])[0]),
        (torch.futures.Future, lambda future: torch.futures.collect_all([future]).wait()[0].value()),
        (concurrent.futures.Future, lambda future: future.exception(timeout=30) or future.result()),
    ],
)
def test_each_wait_for_a_foreign_future_gives_the_slot_back(kind, wait):
    rpc_sync("a", lambda: handlers.keep("future", kind()))
    waiters = [rpc_async("a", lambda: wait(handlers.kept["future"])) for _ in range(20)]
    rpc_sync("a", lambda: handlers.kept["future"].set_result(5))
    assert wait_all(waiters) == [5] * 20


@async_execution
def deferred(kind):
    handlers.keep("future", future := kind())
    handlers.note("deferred")
    return future


@pytest.mark.parametrize("kind", FUTURE_KINDS)
def test_async_execution(kind, to):
    succeeding = rpc_async(to, deferred, (kind,))
    handlers.await_event(to, "deferred")
    assert not succeeding.done()
    rpc_sync(to, lambda: handlers.kept["future"].set_result(torch.ones(2)))
    assert succeeding.wait().tolist() == [1, 1]

    failing = cudarpc.remote(to, deferred, (kind,))
    handlers.await_event(to, "deferred", 2)
    rpc_sync(to, lambda: handlers.kept["future"].set_exception(KeyError("late")))
    with pytest.raises(KeyError, match="late"):
        failing.to_here()


class Chains:
    @staticmethod
    @async_execution
    def static(x):
        return rpc_async("b", echo, (x,)).then(lambda done: done.wait() + 1)

    @classmethod
    @async_execution
    def of_class(cls, x):
        return cls.static(x)

    @torch.distributed.rpc.functions.async_execution
    def by_torchs_decorator(self, x):
        return self.static(x)


def test_async_execution_on_methods():
    proxy = cudarpc.remote("a", Chains).rpc_sync()
    assert [rpc_sync("a", method, (1,)) for method in (Chains.static, Chains.of_class)] == [2, 2]
    assert [proxy.static(1), proxy.of_class(1), proxy.by_torchs_decorator(1)] == [2, 2, 2]


def test_async_execution_must_return_a_future():
    with pytest.raises(TypeError, match="must return a future, not 3"):
        rpc_sync("a", async_execution(lambda: 3))


async def relay(value):
    await asyncio.sleep(0)
    return await rpc_async("b", echo, (value,)), cudarpc.current_call().caller.name


def test_async_def_handlers(to):
    assert wait_all([rpc_async(to, relay, (index,)) for index in range(200)]) == [
        (i, "main") for i in range(200)
    ]
    assert cudarpc.remote(to, relay, (1,)).to_here() == (1, "main")


@pytest.mark.parametrize(("error", "kind"), [(KeyError("k"), KeyError), (SystemExit(), cudarpc.RemoteError)])
def test_an_async_def_handler_that_raises(error, kind):
    async def action():
        await asyncio.sleep(0)
        raise error

    with pytest.raises(kind):
        rpc_sync("a", action)
    assert rpc_sync("a", relay, (1,)) == (1, "main")


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "device": lambda: torch.device("meta"),
}


async def current_modes():
    weight = torch.ones(2, 2, requires_grad=True)
    product = weight @ weight
    return product.requires_grad, product.is_inference(), product.dtype, product.device


@pytest.mark.parametrize("mode", MODES)
async def test_async_def_handlers_keep_their_own_modes(mode):
    async def in_mode(gate):
        with MODES[mode]():
            await rpc_async("main", handlers.pass_gate, (gate,))
            inside = await current_modes()
        return inside, await current_modes()

    plain = await current_modes()
    with MODES[mode]():
        changed = await current_modes()
    suspended = {}
    for gate in ("first", "second"):
        suspended[gate] = rpc_async("a", in_mode, (gate,))
        handlers.await_event("main", f"at {gate}")
    for gate, call in suspended.items():  # they leave in the order in which they entered
        assert rpc_sync("a", current_modes) == plain != changed
        handlers.open_gate(gate)
        assert call.wait() == (changed, plain)
    assert rpc_sync("a", current_modes) == plain


def until_cancelled():
    handlers.note("started")
    call = cudarpc.current_call()
    eventually(lambda: call.cancelled)
    handlers.note("cancelled")


async def sleep_until_cancelled():
    handlers.note("started")
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        handlers.note("cancelled")
        raise


@pytest.mark.parametrize("handler", [until_cancelled, sleep_until_cancelled])
def test_cancel_reaches_a_running_handler(handler, to):
    future = rpc_async(to, handler)
    handlers.await_event(to, "started")
    assert future.cancel()
    with pytest.raises(cudarpc.CallCancelledError, match=f"worker '{to}'"):
        future.wait()
    handlers.await_event(to, "cancelled")


@pytest.mark.parametrize("handler", [until_cancelled, sleep_until_cancelled])
def test_a_timeout_reaches_a_running_handler(handler):
    with pytest.raises(cudarpc.RpcTimeoutError):
        rpc_sync("a", handler, timeout=1)
    handlers.await_event("a", "cancelled")


async def test_cancelling_the_awaiting_task_cancels_the_call():
    future = rpc_async("a", until_cancelled)
    handlers.await_event("a", "started")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, 0.01)
    assert future.cancelled()
    handlers.await_event("a", "cancelled")


def test_cancel_after_the_answer_changes_nothing():
    future = rpc_async("a", echo, (1,))
    assert (future.wait(), future.cancel(), future.wait()) == (1, False, 1)
