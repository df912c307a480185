"""Executors and snapshots while workers come and go."""

import os
import signal
import threading

import pytest
import torch

import cudarpc
from cudarpc import Executor
from tests import handlers, internals, puppets
from tests.puppets import TIMEOUT, eventually


def where(gate=None):
    if gate:
        handlers.pass_gate(gate)
    return cudarpc.get_worker_info().name


def outcomes(futures):
    return [type(error) if (error := each.exception(TIMEOUT)) else each.result() for each in futures]


def test_only_the_task_that_crashes_is_charged_and_a_restarted_worker_gets_the_rest(stage):
    def submit():
        pool = Executor(retries=1)
        busy, crash = pool.submit(where, "go"), pool.submit(os._exit, 1)
        puppets.state["futures"] = [busy, crash, *(pool.submit(where) for _ in range(5))]

    main, x, y = stage.group(["main", "x", "y"])
    main.run(submit)
    eventually(lambda: not y.is_alive())
    y = stage.puppet()
    y.start(puppets.join, "y", 2, 3, stage.options)  # it may crash before it can answer
    eventually(lambda: not y.is_alive())
    stage.joined("y", 2, 3)
    assert main.run(lambda: outcomes(puppets.state["futures"][1:])) == [cudarpc.WorkerLostError, *"yyyyy"]
    x.run(handlers.open_gate, "go")


def test_a_task_for_a_worker_that_was_never_reached_goes_to_another(stage):
    def unconnected():
        return [name for name in "abcd" if internals.agent().roster.find(name).session_lane is None]

    def submit(workers):
        puppets.state["future"] = Executor(workers).submit(where)

    group = dict(zip("mabcde", stage.group(list("mabcde")), strict=True))
    dying = group["e"].run(unconnected)[0]
    group[dying].signal(signal.SIGSTOP)
    group["e"].run(submit, [dying, "e"])
    group[dying].kill()
    assert group["e"].run(lambda: outcomes([puppets.state["future"]])) == ["e"]


def test_it_follows_the_group_and_shutdown_waits_for_the_queue(stage):
    def submit():
        pool = Executor()
        puppets.state["futures"] = [pool.submit(where, "go") for _ in range(4)]

    main = stage.joined("main", 0, None)
    main.run(submit)
    late = stage.joined("late", 1, None)
    late.run(eventually, lambda: handlers.events)
    main.start(lambda: cudarpc.shutdown() or [each.result(0) for each in puppets.state["futures"]])
    late.run(handlers.open_gate, "go")
    assert main.result() == ["late"] * 4


def test_tasks_that_no_worker_can_take_fail(stage):
    def stall():
        pool = Executor(["x"], timeout=0.05)
        pool.submit(where, "never")
        with pytest.raises(cudarpc.RpcTimeoutError, match="still running a task that had timed out"):
            pool.submit(where).result(TIMEOUT)

    def outlive():
        eventually(lambda: handlers.worker_names() == ["main"])
        pool = Executor()
        with pytest.raises(cudarpc.RpcTimeoutError, match="no worker was alive"):
            pool.submit(where).result(TIMEOUT)
        waiting = pool.submit(where)
        cudarpc.shutdown(graceful=False)
        assert isinstance(waiting.exception(TIMEOUT), cudarpc.RpcError)
        pool.shutdown()
        with pytest.raises(cudarpc.RpcError, match="has shut down"):
            pool.submit(where)

    main, x = stage.group(["main", "x"], rpc_timeout=0.3)
    main.run(stall)
    x.kill()
    main.run(outlive)


def test_submit_waits_while_the_queue_is_full(stage):
    def fill():
        pool, submitted = Executor(), []
        pool.submit(where, "go")
        with pytest.raises(TimeoutError, match="max_inflight_bytes"):
            pool.map(len, (submitted.append(0) or torch.ones(1 << 16) for _ in range(99)), timeout=0.05)
        assert len(submitted) == 5
        submitted.clear()
        rows = (submitted.append(0) or row for row in range(2000))
        thread = threading.Thread(target=lambda: handlers.keep("sum", sum(pool.map(abs, rows))))
        thread.start()
        eventually(lambda: len(submitted) > 400)
        thread.join(0.05)
        assert len(submitted) < 520
        cudarpc.rpc_sync("x", handlers.open_gate, ("go",))
        thread.join()
        return handlers.kept["sum"]

    main, _ = stage.group(["main", "x"], max_inflight_bytes="1MiB")
    assert main.run(fill) == sum(range(2000))


def test_a_snapshot_goes_with_its_owner(stage):
    def fetch():
        puppets.state["reference"] = cudarpc.rpc_sync(
            "x", cudarpc.put, (cudarpc.RRef(handlers.Tracked("inner")),)
        )
        puppets.state["reference"].to_here()

    def read_again():
        eventually(lambda: not handlers.is_alive("inner"))
        with pytest.raises(cudarpc.OwnerLostError):
            puppets.state["reference"].to_here()

    main, x = stage.group(["main", "x"])
    main.run(fetch)
    assert main.run(handlers.is_alive, "inner")
    x.kill()
    main.run(read_again)
