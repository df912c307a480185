"""Completing, reading and cancelling one future."""

import json
import pickle
import ssl
import threading
import traceback

import pytest
import torch

from cudarpc import CallCancelledError, CUDAFuture, RpcTimeoutError

from .waiting import start_waiting


class NeedsTwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


@pytest.mark.parametrize("result", [None, 0, (1, 2), torch.ones(2), ValueError("a value"), lambda: 0])
def test_the_result_comes_back_itself_any_number_of_times(result):
    future = CUDAFuture()
    assert not future.done()
    future.set_result(result)
    assert future.done()
    assert future.wait() is future.wait() is future.value() is result


@pytest.mark.parametrize("read", [CUDAFuture.wait, CUDAFuture.value])
@pytest.mark.parametrize(
    "error", [KeyError("k"), NeedsTwoArguments(1, "why"), SystemExit(3), StopIteration()]
)
def test_an_equal_error_is_raised(error, read):
    future = CUDAFuture()
    future.set_exception(error)
    assert future.done()
    assert not future.cancelled()
    with pytest.raises(type(error)) as raised:
        read(future)
    assert (raised.type, raised.value.args, vars(raised.value)) == (type(error), error.args, vars(error))


class Slotted(Exception):
    __slots__ = ("code", "unset")

    def __init__(self):
        self.code, self.lock = None, threading.Lock()

    def __reduce__(self):
        raise TypeError("It cannot be pickled")


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (OSError(2, "gone"), "errno filename"),
        (OSError(2, "gone", "a file"), "errno filename"),
        (BlockingIOError(11, "full", 5), "characters_written"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object start reason"),
        (SyntaxError("bad", ("file", 1, 2, "text")), "filename lineno text"),
        (ImportError("none", name="module"), "name path"),
        (SystemExit(3), "code"),
        (Slotted(), "code lock"),
        (ExceptionGroup("several", [KeyError("k")]), "message"),
        (json.JSONDecodeError("text", "{", 0), "doc pos"),
        (ssl.SSLError(1, "text"), "errno"),
        (torch.OutOfMemoryError("text"), "args"),
    ],
)
def test_an_error_keeps_its_fields(error, fields):
    future = CUDAFuture()
    future.set_exception(error)
    with pytest.raises(type(error)) as raised:
        future.wait()
    assert (raised.type, str(raised.value)) == (type(error), str(error))
    assert all(getattr(raised.value, name) == getattr(error, name) for name in fields.split())


def test_one_waiters_notes_and_context_do_not_reach_the_next():
    future, error = CUDAFuture(), KeyError()
    error.add_note("from the start")
    future.set_exception(error)
    try:
        raise ValueError
    except ValueError:
        with pytest.raises(KeyError) as first:
            future.wait()
    first.value.add_note("from a waiter")
    with pytest.raises(KeyError) as second:
        future.wait()
    assert (second.value.__notes__, second.value.__context__) == (["from the start"], None)


def test_a_long_chain_of_causes_is_kept():
    future, error = CUDAFuture(), KeyError(0)
    for number in range(1, 3000):
        error, error.__cause__ = KeyError(number), error
    future.set_exception(error)
    with pytest.raises(KeyError) as raised:
        future.wait()
    error = raised.value
    while error.__cause__:
        error = error.__cause__
    assert error.args == (0,)


def test_an_error_may_refer_to_itself():
    future, error = CUDAFuture(), KeyError()
    error.related = [error, {"again": error}]
    future.set_exception(error)
    with pytest.raises(KeyError) as raised:
        future.wait()
    assert raised.value.related == [raised.value, {"again": raised.value}]


def test_a_traceback_keeps_its_origin_and_does_not_grow():
    def origin(_):
        raise KeyError

    def frames():
        with pytest.raises(KeyError) as raised:
            child.wait()
        return [frame.name for frame in traceback.extract_tb(raised.tb)]

    parent = CUDAFuture()
    child = parent.then(origin)
    parent.set_result(0)
    first = frames()
    assert first[-1] == "origin"
    assert frames() == first


def test_value_before_completion_is_an_error():
    with pytest.raises(RuntimeError, match="not complete yet"):
        CUDAFuture().value()


@pytest.mark.parametrize("not_an_error", ["text", ValueError, None])
def test_set_exception_takes_only_exceptions(not_an_error):
    future = CUDAFuture()
    with pytest.raises(TypeError, match="exception object"):
        future.set_exception(not_an_error)
    assert not future.done()


@pytest.mark.parametrize("again", [lambda f: f.set_result(2), lambda f: f.set_exception(OSError())])
def test_a_second_completion_is_refused_and_changes_nothing(again):
    succeeded, failed, calls = CUDAFuture(), CUDAFuture(), []
    succeeded.set_result(1)
    failed.set_exception(KeyError())
    for future in (succeeded, failed):
        future.add_done_callback(calls.append)
        with pytest.raises(RuntimeError, match="already complete"):
            again(future)
    assert calls == [succeeded, failed]
    assert succeeded.wait() == 1
    assert torch.futures.wait_all([succeeded]) == [1]
    with pytest.raises(KeyError):
        failed.wait()


@pytest.mark.parametrize("timeout", [None, 60, float("inf")])
def test_completion_wakes_every_waiter(threads, timeout):
    future = CUDAFuture()
    waiters = [start_waiting(threads, lambda: future.wait(timeout)) for _ in range(3)]
    future.set_result(7)
    assert [waiter.result() for waiter in waiters] == [7, 7, 7]


@pytest.mark.parametrize("timeout", [0, 0.01, 0.25])
def test_a_timeout_leaves_the_future_as_it_was(timeout):
    future = CUDAFuture()
    with pytest.raises(RpcTimeoutError, match=f"after {timeout} s") as raised:
        future.wait(timeout)
    assert isinstance(raised.value, TimeoutError)
    assert not future.done()
    future.set_result(1)
    assert future.wait(timeout) == 1


@pytest.mark.parametrize(
    ("timeout", "error"), [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]
)
def test_a_bad_timeout_is_refused(timeout, error):
    with pytest.raises(error, match="timeout must be"):
        CUDAFuture().wait(timeout)


def test_cancel_wakes_waiters_and_fails_children(threads):
    future = CUDAFuture()
    child = future.then(CUDAFuture.value)
    waiter = start_waiting(threads, future.wait)
    assert future.cancel()
    assert future.done()
    assert future.cancelled()
    for wait in (waiter.result, future.wait, child.wait):
        with pytest.raises(CallCancelledError):
            wait()


def test_what_arrives_after_cancel_is_dropped():
    future, calls = CUDAFuture(), []
    future.add_done_callback(calls.append)
    future.cancel()
    future.set_result(1)
    future.set_exception(KeyError())
    assert future.cancel()
    assert calls == [future]
    with pytest.raises(CallCancelledError):
        future.value()


def test_cancel_after_completion_is_too_late():
    future = CUDAFuture()
    future.set_result(1)
    assert not future.cancel()
    assert not future.cancelled()
    assert future.wait() == 1


def test_repr_names_the_state():
    pending, done, failed, cancelled = futures = [CUDAFuture() for _ in range(4)]
    done.set_result(0)
    failed.set_exception(KeyError())
    cancelled.cancel()
    assert [repr(future) for future in futures] == [
        f"<CUDAFuture {state}>" for state in ("pending", "done", "failed", "cancelled")
    ]
    assert not pending.done()
    with pytest.raises(KeyError):
        failed.value()


def test_a_future_cannot_be_pickled():
    with pytest.raises(TypeError, match="async_execution"):
        pickle.dumps(CUDAFuture())


@pytest.mark.parametrize("devices", [None, [], ()])
def test_there_are_no_devices_by_default(devices):
    assert CUDAFuture(devices=devices).devices == ()


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        ("cuda:0", TypeError, "list of devices"),
        (0, TypeError, "list of devices"),
        ([1.5], TypeError, "takes devices"),
        ([True], TypeError, "takes devices"),
        (["gpu:0"], ValueError, "not a device"),
        ([-1], ValueError, "not a device"),
        (["cpu"], ValueError, "accelerators only"),
        (["cuda"], ValueError, "with an index"),
        (["cuda:0", "xpu:0"], ValueError, "one type"),
        (["cuda:99"], ValueError, "this process sees"),
    ],
)
def test_a_bad_bounding_set_is_refused(devices, error, message):
    with pytest.raises(error, match=message):
        CUDAFuture(devices=devices)
