"""Slots, credit and limits: a flood is slowed or refused, and never deadlocks."""

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_sync
from cudarpc.futures import wait_all
from tests import handlers, internals
from tests.handlers import echo
from tests.puppets import eventually, together


def test_slots_limit_handlers_and_a_queued_call_that_is_cancelled_never_starts(stage):
    x, y = stage.group(["x", "y"], num_worker_threads=2)
    x.run(lambda: handlers.keep("busy", [rpc_async("y", handlers.pass_gate, ("g",)) for _ in range(3)]))
    eventually(lambda: y.run(handlers.noted) == ["at g"] * 2)
    assert x.run(lambda: rpc_async("y", handlers.note, ("cancelled",)).cancel())
    with pytest.raises(cudarpc.RpcTimeoutError):
        x.run(rpc_sync, "y", handlers.note, ("timed out",), timeout=0.2)
    x.run(lambda: eventually(lambda: cudarpc.stats().peers["y"].calls_in_flight == 3))
    assert y.run(handlers.noted) == ["at g"] * 2
    y.run(handlers.open_gate, "g")
    together([x, y], cudarpc.shutdown)
    assert y.run(handlers.noted) == ["at g"] * 3


def test_a_fast_sender_waits_for_a_slow_worker(stage, transport):
    def flood():
        rpc_async("slow", handlers.pass_gate, ("g",))
        futures = []
        with pytest.raises(cudarpc.RpcTimeoutError, match=r"'slow' was not sent.*max_inflight_bytes"):
            for _ in range(100):
                futures.append(
                    rpc_async("slow", len, (torch.ones(1 << 18),), timeout=0 if len(futures) < 7 else 0.3)
                )
        handlers.keep("futures", futures)
        return len(futures)

    fast, slow = stage.group(
        ["fast", "slow"], transport=transport, max_inflight_bytes="8MiB", num_worker_threads=1
    )
    assert fast.run(flood) == 7
    fast.start(
        lambda: rpc_sync("slow", len, (torch.ones(1 << 24),))
    )  # larger than the limit, so it goes alone
    slow.run(handlers.open_gate, "g")
    assert fast.result() == 1 << 24
    assert fast.run(lambda: wait_all(handlers.kept["futures"])) == [1 << 18] * 7


class Bouncer:
    def bounce(self, load):
        return rpc_sync("x", bounce_back, (load,))


def bounce_back(load):
    return rpc_sync("y", len, (load,)) + handlers.kept["helper"].rpc_sync().count(load)


class Counter:
    def count(self, load):
        return len(load)


def test_nested_calls_get_through_a_full_window(stage, transport):
    def flood():
        handlers.keep("helper", cudarpc.actor("y", Counter))
        bouncer, load = cudarpc.actor("y", Bouncer).rpc_async(), torch.ones(1 << 16)
        futures = [bouncer.bounce(load) for _ in range(40)] + [
            rpc_async("y", Bouncer().bounce, (load,)) for _ in range(40)
        ]
        return wait_all(futures)

    x, _ = stage.group(["x", "y"], transport=transport, max_inflight_bytes="1MiB", num_worker_threads=1)
    assert x.run(flood) == [2 << 16] * 80


def test_a_message_over_either_workers_limit_is_refused(stage):
    small, large = stage.group(["small", "large"], {"small": {"max_message_bytes": "1 MB"}})
    for caller, callee in ((small, "large"), (large, "small")):
        with pytest.raises(cudarpc.MessageTooLargeError, match=f"worker '{callee}'.*max_message_bytes"):
            caller.run(lambda to: rpc_async(to, echo, (torch.ones(300_000),)), callee)
        with pytest.raises(cudarpc.MessageTooLargeError, match=f"result of.*worker '{callee}'"):
            caller.run(rpc_sync, callee, bytes, (2_000_000,))
        assert caller.run(rpc_sync, callee, lambda: len(bytes(2_000_000))) == 2_000_000


def test_too_many_waiting_handlers_are_refused_and_do_not_hang(stage):
    def wait_for_future():
        return handlers.kept["future"].wait()

    def flood():
        futures = [rpc_async("y", wait_for_future) for _ in range(100)]
        with pytest.raises(cudarpc.RpcError, match="'y' has 64 handlers waiting"):
            futures[-1].wait()
        handlers.keep("futures", futures)

    y = stage.puppet()
    y.run(internals.set_limit, "agent._runtime.executor", "MAX_WAITING_THREADS", 64)
    x = stage.joining("x", 0, 2)
    stage.joined("y", 1, 2, y)
    x.result()
    y.run(lambda: handlers.keep("future", cudarpc.CUDAFuture()))
    x.run(flood)
    y.run(lambda: handlers.kept["future"].set_result(1))
    assert x.run(lambda: sum(wait_all(handlers.kept["futures"][:60]))) == 60
