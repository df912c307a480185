"""Wherever a call waits on its callee, it counts against max_inflight_bytes, and it leaves when it ends."""

import gc
import threading

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_stream, rpc_sync
from cudarpc.functions import batched
from cudarpc.futures import wait_all
from tests import handlers, internals
from tests.puppets import Stage, eventually

OPTIONS = {"max_inflight_bytes": "1MiB", "num_worker_threads": 2}
LOAD = 1 << 16  # floats, so that three fit in the limit and a fourth does not
NEVER = 600


def size(load):
    if load is None:
        return handlers.pass_gate("busy")
    handlers.note("ran")
    return len(load)


@batched(max_size=1)
def size_batched(load):
    return list(map(size, load))


async def size_async(load):
    return size(load)


async def size_streamed(load):
    yield size(load)


class Sizer:
    size = staticmethod(size)

    @batched(max_size=1)
    def size_batched(self, load):
        return list(map(size, load))


def occupied(send, times=1):
    for _ in range(times):
        send(None)
    eventually(lambda: cudarpc.stats("y").handlers_running == times)
    return send


def calling(function):
    return lambda load, timeout=0: rpc_async("y", function, (load,), timeout=timeout)


def calling_method(reference, name):
    return lambda load, timeout=0: getattr(reference.rpc_async(timeout), name)(load)


def make_sizer():
    handlers.pass_gate("busy")
    return Sizer()


def ready(reference):
    reference.rpc_sync().size([])
    rpc_sync("y", handlers.reset)
    return reference


def with_a_turn_but_no_slot():
    send = calling_method(ready(cudarpc.actor("y", Sizer)), "size")
    occupied(calling(size), 2)
    return send


def behind_a_busy_loop():
    occupied(calling(size_async))
    return lambda load: rpc_stream("y", size_streamed, (load,), timeout=0)


QUEUES = {
    "slot": lambda: occupied(calling(size), 2),
    "slot of a method": lambda: occupied(calling_method(ready(cudarpc.remote("y", Sizer)), "size"), 2),
    "slot of an actor": with_a_turn_but_no_slot,
    "actor": lambda: occupied(calling_method(ready(cudarpc.actor("y", Sizer)), "size")),
    "creation": lambda: calling_method(cudarpc.remote("y", make_sizer), "size"),
    "batch": lambda: occupied(calling(size_batched)),
    "batch of a method": lambda: occupied(calling_method(ready(cudarpc.remote("y", Sizer)), "size_batched")),
    "event loop": lambda: occupied(calling(size_async)),
    "first item": behind_a_busy_loop,
}
"""Each makes y busy until its gate opens, and returns a function that sends a call to wait for that."""
CANCELLABLE = [queue for queue in QUEUES if queue != "first item"]


@pytest.fixture(scope="module")
def _pair():
    stage = Stage()
    x, y = stage.group(["x", "y"], **OPTIONS)
    y.run(gc.disable)
    yield x, y
    stage.close()


@pytest.fixture
def pair(_pair):
    yield _pair
    x, y = _pair
    y.run(handlers.open_gate, "busy")
    x.run(eventually, lambda: not cudarpc.stats().peers["y"].calls_in_flight)
    for puppet in _pair:
        puppet.run(handlers.reset)
    unreported = y.run(internals.credit_unreported, "x")
    x.run(eventually, lambda: internals.credit_in_use("y") == unreported, "the return of all credit")


def occupy(x, y, queue):
    x.run(lambda: handlers.keep("send", QUEUES[queue]()))
    y.run(eventually, lambda: "at busy" in handlers.events)


@pytest.mark.parametrize("queue", QUEUES)
def test_a_flood_is_held_back(pair, queue):
    def flood():
        send, sent = handlers.kept["send"], []
        sender = threading.Thread(target=lambda: sent.extend(send(torch.ones(LOAD)) for _ in range(30)))
        sender.start()
        eventually(lambda: internals.waits_for_credit("y") or not sender.is_alive())
        sender.join(0.15)  # a sender that is only slow for a moment would go on
        handlers.keep("flood", (sender, sent))
        return len(sent)

    def results():
        sender, sent = handlers.kept["flood"]
        sender.join()
        return [next(each) if isinstance(each, cudarpc.CallStream) else each.wait() for each in sent]

    x, y = pair
    occupy(x, y, queue)
    assert 3 <= x.run(flood) <= 3 + 2 + 1  # the limit, one for each slot, and the next batch
    y.run(handlers.open_gate, "busy")
    assert x.run(results) == [LOAD] * 30


def send_tracked(count, timeout=0):
    """Calls with a reference, whose value y keeps for as long as it keeps any of their arguments."""
    send, reference = handlers.kept["send"], handlers.kept.pop("tracked")
    handlers.keep("calls", [send([reference], timeout) for _ in range(count)])


def make_tracked():
    handlers.keep("tracked", cudarpc.remote("y", handlers.Tracked, ("argument",)))
    handlers.kept["tracked"].rpc_sync().get_label()


def await_arrival(queue):
    """Calls that go on to a second queue have got there."""
    if queue in ("batch", "batch of a method", "event loop"):
        eventually(lambda: not cudarpc.stats("y").handlers_queued)


def calls_alive():
    return sum(type(each).__name__ == "WorkerCall" for each in gc.get_objects())


@pytest.mark.parametrize("how", ["cancel", "timeout"])
@pytest.mark.parametrize("queue", CANCELLABLE)
def test_a_call_that_has_ended_leaves_its_queue_and_never_runs(pair, queue, how):
    def end_calls():
        send_tracked(20, 0.1 if how == "timeout" else 0)
        await_arrival(queue)
        for call in handlers.kept.pop("calls"):
            assert how == "timeout" or call.cancel()
            with pytest.raises(cudarpc.RpcTimeoutError if how == "timeout" else cudarpc.CallCancelledError):
                call.wait()

    x, y = pair
    x.run(make_tracked)
    before = y.run(calls_alive)
    occupy(x, y, queue)
    x.run(end_calls)
    y.run(eventually, lambda: not handlers.is_alive("argument"))
    if queue != "event loop":  # which keeps an empty task for each until it runs again
        y.run(eventually, lambda: calls_alive() <= before + 3)
    y.run(handlers.open_gate, "busy")
    assert x.run(lambda: handlers.kept["send"]([1, 2], 10).wait()) == 2
    assert y.run(handlers.noted).count("ran") == 1


@pytest.mark.parametrize("queue", ["actor", "batch", "event loop"])
def test_a_lost_callers_calls_leave_their_queue(stage, queue):
    x, y = stage.group(["x", "y"], **OPTIONS)
    x.run(make_tracked)
    occupy(x, y, queue)
    x.run(send_tracked, 3)
    x.run(await_arrival, queue)
    x.kill()
    y.run(eventually, lambda: not handlers.is_alive("argument"))
    y.run(handlers.open_gate, "busy")
    y.run(cudarpc.shutdown)
    assert "ran" not in y.run(handlers.noted)


@batched(max_size=12, max_wait=NEVER)
def dozens(load):
    return [len(load)] * len(load)


def test_a_batch_that_is_larger_than_the_limit_fills(pair):
    def flood():
        return wait_all([rpc_async("y", dozens, (torch.ones(LOAD),)) for _ in range(36)])

    assert pair[0].run(flood) == [12] * 36


def call_back():
    eventually(lambda: internals.waits_for_credit("y") or "all sent" in handlers.events)
    return rpc_sync("y", len, (torch.ones(LOAD),), timeout=10)


@batched(max_size=1)
def calls_back(load):
    return [rpc_sync("x", call_back)]


def flood_of_calls_back():
    calls = [rpc_async("y", calls_back, (torch.ones(LOAD),), timeout=20) for _ in range(10)]
    handlers.note("all sent")
    return wait_all(calls)


@pytest.mark.parametrize("nested", [False, True])
def test_a_batchs_own_calls_get_past_the_flood_that_waits_for_it(pair, nested):
    flood = (lambda: rpc_sync("x", flood_of_calls_back)) if nested else flood_of_calls_back
    assert pair[0].run(flood) == [LOAD] * 10
