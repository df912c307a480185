import asyncio
import concurrent.futures
import functools
import itertools
import operator
import signal
import threading
import weakref

import pytest
import torch

import cudarpc
from cudarpc import Executor, rpc_sync
from tests import handlers
from tests.handlers import await_event, echo, fail, pass_gate
from tests.puppets import TIMEOUT, eventually


def where(gate=None):
    if gate:
        pass_gate(gate)
    return cudarpc.get_worker_info().name


def open_gate(worker, name):
    rpc_sync(worker, handlers.open_gate, (name,))


async def doubled_later(x):
    await asyncio.sleep(0)
    return 2 * x


def test_it_runs_on_every_other_worker_one_task_at_a_time():
    with Executor() as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        futures = [pool.submit(where, "go") for _ in range(4)]
        for name in "abc":
            await_event(name, "at go")
        assert [future.running() for future in futures] == [True, True, True, False]
        open_gate("b", "go")
        assert futures[3].result(TIMEOUT) == "b"
        open_gate("a", "go"), open_gate("c", "go")
    assert [future.result(0) for future in futures] == ["a", "b", "c", "b"]
    with pytest.raises(RuntimeError, match="has been shut down"):
        pool.submit(where)
    with pytest.raises(RuntimeError, match="has been shut down"):
        pool.map(abs, [])


def test_a_worker_that_is_listed_twice_runs_two_tasks():
    with Executor(["a", "a"]) as pool:
        futures = [pool.submit(where, "go") for _ in range(3)]
        await_event("a", "at go", times=2)
        assert not futures[2].running()
        open_gate("a", "go")


def test_pythons_functions_take_its_futures():
    async def run(pool):
        ran = asyncio.get_running_loop().run_in_executor(pool, pow, 2, 3)
        return await asyncio.gather(ran, asyncio.wrap_future(pool.submit(doubled_later, 2)))

    with Executor(["a", "b"]) as pool:
        slow, failing = pool.submit(where, "slow"), pool.submit(fail, KeyError("mine"))
        done, pending = concurrent.futures.wait([slow, failing], TIMEOUT, concurrent.futures.FIRST_EXCEPTION)
        assert (done, pending) == ({failing}, {slow})
        assert isinstance(failing.exception(), KeyError)
        with pytest.raises(TimeoutError):
            slow.result(0.01)
        assert asyncio.run(run(pool)) == [8, 4]
        completed = concurrent.futures.as_completed([slow, failing], TIMEOUT)
        assert next(completed) is failing
        open_gate("a", "slow")
        assert next(completed) is slow


def test_only_a_task_that_has_not_started_can_be_cancelled():
    with Executor(["a"]) as pool:
        running, queued = pool.submit(where, "go"), pool.submit(handlers.note, "ran")
        assert not running.cancel()
        assert queued.cancel()
        assert concurrent.futures.wait([queued], 0).done == {queued}
        with pytest.raises(concurrent.futures.CancelledError):
            queued.result()
        open_gate("a", "go")
    assert rpc_sync("a", handlers.noted) == ["at go"]


def test_shutdown_can_cancel_what_has_not_started():
    pool = Executor(["a"])
    running = pool.submit(where, "go")
    queued = [pool.submit(where), pool.submit(echo, running)]
    queued.append(pool.submit(echo, queued[0]))
    pool.shutdown(wait=False, cancel_futures=True)
    assert [future.cancelled() for future in queued] == [True] * 3
    open_gate("a", "go")
    pool.shutdown()
    assert running.result(0) == "a"


def test_ctrl_c_in_the_block_does_not_wait_for_the_queue():
    with pytest.raises(KeyboardInterrupt), Executor(["a"]) as pool:
        running, queued = pool.submit(where, "go"), pool.submit(where)
        raise KeyboardInterrupt
    assert running.running()
    assert queued.cancelled()


def test_ctrl_c_while_the_block_waits_at_its_end_cancels_the_queue():
    def interrupt_once_it_waits():
        eventually(lambda: pool._queue.closed)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), Executor(["a"]) as pool:
        running, queued = pool.submit(where, "go"), pool.submit(where)
        threading.Thread(target=interrupt_once_it_waits).start()
    assert running.running()
    assert queued.cancelled()


def test_a_callback_may_submit_and_shut_down():
    pool, results = Executor(["a"]), []

    def finish(_):
        last = pool.submit(abs, -2)
        pool.shutdown()
        results.append(last.result(0))

    pool.submit(where, "go").add_done_callback(finish)
    open_gate("a", "go")
    assert eventually(lambda: results) == [2]


def test_tasks_outlive_a_dropped_executor_which_is_then_freed():
    pool = Executor(["a"])
    futures, weak = [pool.submit(where, "go") for _ in range(3)], weakref.ref(pool)
    del pool
    open_gate("a", "go")
    assert [future.result(TIMEOUT) for future in futures] == ["a"] * 3
    eventually(lambda: weak() is None)


@pytest.mark.parametrize("function", [echo, lambda value: value, functools.partial(echo)])
def test_arguments_are_captured_at_submit(function):
    value = [torch.zeros(1 << 16), "before"]
    with Executor(["a"]) as pool:
        pool.submit(where, "go")
        futures = pool.submit(function, value), pool.submit(function, value=value)
        value[0] += 1
        value[1] = "after"
        open_gate("a", "go")
    assert [(future.result()[0].sum(), future.result()[1]) for future in futures] == [(0, "before")] * 2


def test_what_cannot_be_sent_raises_at_once_and_takes_no_place():
    with Executor(["a"]) as pool:
        for _ in range(2):  # to a free worker, and into the queue
            with pytest.raises(cudarpc.SerializationError, match="echo"):
                pool.submit(echo, threading.Lock())
            future = pool.submit(where, "go")
        with pytest.raises(cudarpc.SerializationError, match="only as a direct argument"):
            pool.submit(echo, [future])
        open_gate("a", "go")


def test_a_timeout_counts_from_the_start_and_the_worker_stays_busy_until_the_task_ends():
    with Executor(["a"], timeout=0.5) as pool:
        stuck, queued = pool.submit(where, "go"), pool.submit(handlers.noted)
        assert isinstance(stuck.exception(TIMEOUT), cudarpc.RpcTimeoutError)
        rpc_sync("a", handlers.note, ("timed out",))
        assert not (queued.running() or queued.done())
        open_gate("a", "go")
        assert queued.result(TIMEOUT) == ["at go", "timed out"]


@pytest.mark.parametrize("add", [operator.add, lambda x, y: x + y])
def test_a_future_arrives_as_its_value_and_takes_no_worker_meanwhile(add):
    with Executor(["a", "b"]) as pool:
        slow, mine = pool.submit(pass_gate, "go", [1]), [2]
        joined, named = pool.submit(add, slow, mine), pool.submit(dict, key=slow)
        mine.append("changed")
        slow.add_done_callback(lambda future: future.result().append("changed"))
        assert pool.submit(where).result(TIMEOUT) == "b"
        open_gate("a", "go")
        assert (joined.result(TIMEOUT), named.result(TIMEOUT)) == ([1, 2], {"key": [1]})
        assert pool.submit(add, joined, joined).result(TIMEOUT) == [1, 2, 1, 2]


def test_a_failed_or_cancelled_dependency_fails_a_chain_of_any_length():
    with Executor(["a"]) as pool:
        pool.submit(where, "go")
        chain, cancelled = [pool.submit(fail, KeyError("first"))], pool.submit(where)
        for _ in range(1100):
            chain.append(pool.submit(handlers.note, chain[-1]))
        orphan = pool.submit(echo, cancelled)
        cancelled.cancel()
        assert isinstance(orphan.exception(TIMEOUT), cudarpc.CallCancelledError)
        open_gate("a", "go")
        for future in (chain[-1], pool.submit(echo, chain[0])):
            with pytest.raises(KeyError, match="first"):
                future.result(TIMEOUT)
    assert rpc_sync("a", handlers.noted) == ["at go"]


def test_gradients_flow_through_queued_tasks_and_dependencies():
    x = torch.tensor(2.0, requires_grad=True)
    with Executor(["a", "b"], retries=1) as pool:
        square = pool.submit(torch.mul, x, x)
        pool.submit(torch.mul, square, x).result(TIMEOUT).backward()
        with torch.no_grad():
            detached = pool.submit(echo, square)
        assert not detached.result(TIMEOUT).requires_grad
    assert x.grad == 12


@pytest.mark.parametrize("buffersize", [None, 1, 4])
@pytest.mark.parametrize("chunksize", [1, 3])
def test_map_keeps_the_order(chunksize, buffersize):
    with Executor() as pool:
        run = functools.partial(pool.map, chunksize=chunksize, buffersize=buffersize)
        assert list(run(pow, range(20), itertools.repeat(2))) == [n * n for n in range(20)]
        assert list(run(doubled_later, [1, cudarpc.put(2), pool.submit(abs, -3)])) == [2, 4, 6]
        assert list(run(abs, [-1, cudarpc.put(-2), pool.submit(echo, -3)])) == [1, 2, 3]
        assert list(run(abs, [])) == list(run(abs)) == []
        results = run(operator.truediv, [1] * 5, [1, 1, 1, 0, 1])
        assert list(itertools.islice(results, 3)) == [1] * 3
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_map_runs_everything_unread_unless_it_has_a_buffersize():
    numbers = itertools.count()
    with Executor(["a"]) as pool:
        pool.map(handlers.note, range(5))
        results = pool.map(echo, numbers, buffersize=3)
        assert [next(results), next(results), next(numbers)] == [0, 1, 5]
    assert rpc_sync("a", handlers.noted) == [0, 1, 2, 3, 4]


def test_a_map_that_times_out_cancels_its_other_tasks():
    with Executor(["a"]) as pool:
        with pytest.raises(TimeoutError):
            list(pool.map(where, ["go", "never"], timeout=0.05))
        open_gate("a", "go")
    assert rpc_sync("a", handlers.noted) == ["at go"]


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("options", [{}, {"chunksize": 4}, {"buffersize": 2}])
def test_progress_counts_rows_on_stderr(capsys, monkeypatch, terminal, options):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with Executor() as pool:
        assert list(pool.map(abs, iter(range(10)), progress=True, **options)) == list(range(10))
    out, err = capsys.readouterr()
    assert (out, "abs" in err, "10/10" in err, "\x1b[" in err) == ("", True, True, terminal)


@pytest.mark.parametrize("read", [0, 1])
def test_the_bar_of_a_dropped_map_ends(read):
    with Executor() as pool:
        list(itertools.islice(pool.map(abs, itertools.count(), buffersize=2, progress=True), read))
    eventually(lambda: "cudarpc-progress" not in [thread.name for thread in threading.enumerate()])


def test_many_threads_submit_at_once():
    with Executor(retries=1) as pool, concurrent.futures.ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda _: sum(pool.map(abs, range(100))), range(4))
        assert list(sums) == [4950] * 4


def test_a_task_may_use_an_executor_of_its_own():
    def outer(n):
        with Executor() as inner:
            return sum(inner.map(abs, range(n)))

    with Executor() as pool:
        assert list(pool.map(outer, [4, 5, 6])) == [6, 10, 15]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="not their number"):
        Executor(4)
    with pytest.raises(cudarpc.UnknownWorkerError):
        Executor(["z"])
    with pytest.raises(ValueError, match="retries"):
        Executor(retries=-1)
    with Executor() as pool:
        with pytest.raises(TypeError, match="should be callable"):
            pool.submit(3)
        for name in ("chunksize", "buffersize"):
            with pytest.raises(ValueError, match=name):
                pool.map(abs, [1], **{name: 0})
