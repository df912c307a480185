import os
import threading
import time

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_sync, testing
from tests import handlers, internals
from tests.handlers import Tracked, echo
from tests.puppets import eventually, hosting


def test_held_requests_go_in_order_with_what_they_held_when_sent(transport):
    with hosting(["x", "y"], transport=transport, num_worker_threads=1):
        tensor = torch.zeros(100_000)
        with testing.held(to="x", kind="request"):
            notes = [rpc_async("x", handlers.note, (index,)) for index in range(20)]
            echoed = rpc_async("x", echo, (tensor,))
            tensor += 1
            assert rpc_sync("y", rpc_sync, ("x", handlers.noted)) == []
        cudarpc.futures.wait_all(notes)
        assert not echoed.wait().any()
        assert rpc_sync("x", handlers.noted) == list(range(20))


def test_held_replies_leave_other_workers_and_other_kinds_alone(transport):
    with hosting(["x", "y"], transport=transport):
        with testing.held(sender="x", kind="request"):
            assert rpc_sync("x", echo, (1,)) == 1
        with testing.held(sender="x", kind="reply"):
            late = rpc_async("x", lambda: (handlers.note("ran"), torch.ones(100_000))[1])
            rpc_sync("y", handlers.await_event, ("x", "ran"))
            with pytest.raises(cudarpc.RpcTimeoutError):
                rpc_sync("x", int, timeout=0.1)
            assert not late.done()
        assert late.wait().sum() == 100_000


def test_delays_add_up_and_leave_nothing_behind():
    with hosting(["x"]):
        roster, dispatcher = internals.agent().roster, internals.agent().dispatcher
        before = (dict(dispatcher.receivers), list(roster.on_loss), roster.find("x").lane.send)
        with testing.delayed(0.05, to="x"), testing.delayed(0.05, sender=1), testing.delayed(0.05, to="x"):
            start = time.monotonic()
            assert rpc_sync("x", echo, (1,)) == 1
            assert time.monotonic() - start >= 0.15
        assert before == (dict(dispatcher.receivers), roster.on_loss, roster.find("x").lane.send)
        assert "cudarpc-testing" not in [thread.name for thread in threading.enumerate()]


def test_a_message_does_not_overtake_a_held_one_of_another_kind():
    with hosting(["x"]):
        running = rpc_async("x", handlers.pass_gate, ("g",))
        with testing.held(to="x", kind="control"):
            assert running.cancel()
            with pytest.raises(cudarpc.RpcTimeoutError):
                rpc_sync("x", int, timeout=0.1)
        rpc_sync("x", handlers.open_gate, ("g",))


def test_what_a_dead_worker_had_sent_is_lost_with_it():
    with hosting(["x", "y"]) as (x, _), testing.held(sender="x"):
        call = rpc_async("x", handlers.note, ("ran",), timeout=0)
        rpc_sync("y", handlers.await_event, ("x", "ran"))
        x.kill()
        with pytest.raises(cudarpc.WorkerLostError, match="'x'"):
            call.wait()


def make_reference(label):
    reference = cudarpc.RRef(Tracked(label))
    handlers.note(label)
    return reference


def test_a_dropped_reply_times_out_frees_its_references_and_does_not_hold_up_shutdown(transport):
    with hosting(["x", "y"], transport=transport):
        with testing.dropped_replies("x"):
            patient = rpc_async("x", make_reference, ("dropped",), timeout=0)
            with pytest.raises(cudarpc.RpcTimeoutError, match=r"after 0\.1 s"):
                rpc_sync("x", int, timeout=0.1)
            rpc_sync("y", handlers.await_event, ("x", "dropped"))
            eventually(lambda: not rpc_sync("y", rpc_sync, ("x", handlers.is_alive, ("dropped",))))
            assert not patient.done()
        with pytest.raises(cudarpc.RpcTimeoutError, match="'x' timed out: its reply was dropped"):
            patient.wait()
        assert rpc_sync("x", echo, (1,)) == 1


def test_a_cut_between_two_others(transport):
    with hosting(["x", "y"], transport=transport):
        testing.cut("x", "y")
        for caller, callee in ("xy", "yx"):
            with pytest.raises(cudarpc.WorkerLostError, match=f"'{callee}'"):
                rpc_sync(caller, rpc_sync, (callee, int))
        assert handlers.worker_names() == ["main", "x", "y"]


def test_a_worker_that_is_cut_off_from_us_serves_the_rest_until_we_have_shut_down_too():
    with hosting(["x", "y"]) as (x, y):
        testing.cut("x", "main")
        assert handlers.worker_names() == ["main", "y"]
        with pytest.raises(cudarpc.RpcTimeoutError):
            rpc_sync("y", lambda: eventually(lambda: cudarpc.current_call().cancelled), timeout=0.3)
        assert rpc_sync("y", rpc_sync, ("x", os.getpid)) == x.pid
        assert rpc_sync("y", os.getpid) == y.pid
        assert not x.finished()


def test_bad_arguments():
    with hosting(["x"]):
        for fault, error, text in [
            (testing.held(), TypeError, "either to= or sender="),
            (testing.held(to="x", sender="x"), TypeError, "either to= or sender="),
            (testing.held(to="x", kind="result"), ValueError, "'request', 'reply', 'control'"),
            (testing.held(to="main"), ValueError, "'main' is this one"),
            (testing.delayed(-1, to="x"), ValueError, "seconds"),
            (testing.delayed("1s", to="x"), ValueError, "seconds"),
            (testing.dropped_replies("z"), cudarpc.UnknownWorkerError, "'z'"),
        ]:
            with pytest.raises(error, match=text), fault:
                pass
        with pytest.raises(ValueError, match="'x' twice"):
            testing.cut("x", 1)
