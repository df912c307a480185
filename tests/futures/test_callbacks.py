"""`then` and `add_done_callback`."""

import threading
import traceback

import pytest

from cudarpc import CallCancelledError, CUDAFuture

from .waiting import start_waiting

LONG = 10_000


def raising(error):
    def callback(_future):
        raise error

    return callback


def chain(root, callback, length):
    for _ in range(length):
        root = root.then(callback)
    return root


@pytest.mark.parametrize("complete_first", [False, True])
def test_then_passes_the_future_and_takes_the_return_value(complete_first):
    parent = CUDAFuture()
    if complete_first:
        parent.set_result(1)
    child = parent.then(lambda future: (future, future.value() + 1))
    assert child.done() == complete_first
    if not complete_first:
        parent.set_result(1)
    assert isinstance(child, CUDAFuture)
    assert child.value() == (parent, 2)


def test_then_does_not_flatten():
    parent, inner = CUDAFuture(), CUDAFuture()
    parent.set_result(0)
    assert parent.then(lambda _: inner).wait() is inner


def test_a_callbacks_error_reaches_descendants_until_one_recovers():
    def recover(future):
        try:
            return future.value()
        except KeyError as caught:
            return caught

    root, error = CUDAFuture(), KeyError("k")
    failed = root.then(raising(error)).then(CUDAFuture.wait)
    recovered = failed.then(recover)
    root.set_result(0)
    with pytest.raises(KeyError) as raised:
        failed.wait()
    assert repr(raised.value) == repr(recovered.wait()) == repr(error)


def test_callbacks_run_in_order_and_depth_first():
    root, order = CUDAFuture(), []
    first = root.then(lambda _: order.append("first"))
    root.add_done_callback(lambda _: order.append("second"))
    first.then(lambda _: order.append("first's child"))
    root.set_result(0)
    assert order == ["first", "first's child", "second"]


def test_a_callback_runs_on_the_completing_thread_or_else_the_callers(threads):
    def complete():
        future.set_result(0)
        return threading.get_ident()

    future = CUDAFuture()
    early = future.then(lambda _: threading.get_ident())
    completer = threads.submit(complete).result()
    assert early.value() == completer
    assert future.then(lambda _: threading.get_ident()).value() == threading.get_ident()


def test_a_callback_may_use_its_own_future():
    future = CUDAFuture()
    child = future.then(lambda same: same.then(lambda again: again.wait() + 1).wait())
    future.set_result(1)
    assert child.value() == 2


def test_waiters_do_not_wait_for_callbacks(threads):
    future = CUDAFuture()
    waiter = start_waiting(threads, future.wait)
    child = future.then(lambda _: waiter.result(timeout=60))
    future.set_result(1)
    assert child.value() == 1


def test_a_done_callback_that_raises_is_logged_and_stops_no_other(caplog):
    future, calls = CUDAFuture(), []
    assert future.add_done_callback(raising(KeyError("from the callback"))) is None
    future.add_done_callback(calls.append)
    future.set_result(1)
    assert calls == [future]
    assert future.wait() == 1
    assert "KeyError: 'from the callback'" in caplog.text


def test_ctrl_c_in_a_callback_reaches_the_completer_and_strands_nobody():
    root = CUDAFuture()
    interrupted = root.then(raising(KeyboardInterrupt())).then(CUDAFuture.value)
    sibling = root.then(CUDAFuture.value)
    with pytest.raises(KeyboardInterrupt):
        root.set_result(1)
    assert sibling.value() == 1
    with pytest.raises(KeyboardInterrupt):
        interrupted.value()


def test_passing_on_an_exit_does_not_raise_it_in_the_completer():
    root = CUDAFuture()
    child = root.then(CUDAFuture.value)
    root.set_exception(SystemExit(3))
    with pytest.raises(SystemExit):
        child.value()


def test_cancelling_a_child_skips_its_callback_and_spares_the_parent():
    parent, calls = CUDAFuture(), []
    child = parent.then(calls.append)
    assert child.cancel()
    parent.set_result(1)
    assert (calls, parent.wait()) == ([], 1)
    with pytest.raises(CallCancelledError):
        child.wait()


@pytest.mark.parametrize("add", [CUDAFuture.then, CUDAFuture.add_done_callback])
def test_a_callback_must_be_callable(add):
    with pytest.raises(TypeError, match="must be callable"):
        add(CUDAFuture(), 3)


def test_a_long_chain_completes():
    root = CUDAFuture()
    last = chain(root, lambda future: future.value() + 1, LONG)
    root.set_result(0)
    assert last.value() == LONG


def test_a_long_chain_passes_an_error_on_without_lengthening_its_traceback():
    def frames(future):
        with pytest.raises(KeyError) as raised:
            future.value()
        return [frame.name for frame in traceback.extract_tb(raised.tb)]

    root = CUDAFuture()
    first = root.then(raising(KeyError()))
    last = chain(first, CUDAFuture.value, LONG)
    root.set_result(0)
    assert frames(last) == frames(first)
