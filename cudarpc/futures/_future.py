"""CUDAFuture. docs/cuda.md states its rules."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, NoReturn, Protocol, TypeVar

import torch

from cudarpc._base.device_sets import DeviceLike, Devices, bounding_set, require_present
from cudarpc._base.errors import CallCancelledError, RpcError, RpcTimeoutError, log_exception
from cudarpc._base.interrupts import interruptible, raised_by_handler, uninterrupted
from cudarpc._devices.default_stream import follow_default_streams, pauses_for_default_streams
from cudarpc._devices.shared_state import Reach, is_our_code
from cudarpc._devices.stream_pool import PoolStreams, release_pool_streams
from cudarpc._devices.streams import Fence
from cudarpc._devices.thread_state import run_clean
from cudarpc._native.core import add_unless_done, begin_future, complete_base, store_outcome
from cudarpc.futures._blocking import block, check_timeout, sleep_through, this_thread
from cudarpc.futures._failure import Failure

T = TypeVar("T")
S = TypeVar("S")

_Callback = tuple[Callable[[Any], Any], "CUDAFuture[Any] | None"]
"""A user's function, and the child that takes its result."""


class RemoteCall(Protocol):
    """The remote call that a future stands for. Its text is the subject of error messages."""

    def cancel(self) -> None: ...

    def collect(self) -> None:
        """Complete the future on this thread, if its answer is about to arrive."""


class CUDAFuture(torch.futures.Future[T]):
    """A value that will be ready later, together with the device work that produces it.

    `devices` is the bounding set: the devices that the value and the callbacks may use. Children made
    by `then` inherit it. With no devices, the value is not inspected and no stream is touched.
    """

    _devices: Devices = ()
    _has_base = True
    _done = False
    _cancelled = False
    _value: Any = None
    _failure: Failure | None = None
    _fence: Fence | None = None
    _call: RemoteCall | None = None
    # Most futures have neither, and every container in flight brings the next full collection nearer.
    _watchers: list[Callable[[], object]] | None = None
    _callbacks: list[_Callback] | None = None

    def __init__(self, *, devices: Iterable[DeviceLike] | None = None) -> None:
        begin_future(self)
        if devices is not None:
            self._devices = bounding_set(devices)
            if self._devices:
                require_present(self._devices)

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The bounding set, sorted."""
        return self._devices

    def done(self) -> bool:
        """Whether there is a result or an error. The device work behind a result may still be running."""
        return self._done

    def cancelled(self) -> bool:
        """Whether `cancel` ended this future."""
        return self._cancelled

    def value(self) -> T:
        """The result of a complete future, with no synchronising. Use it in callbacks; elsewhere, `wait`."""
        if not self._done:
            raise RuntimeError(f"{self._subject} is not complete yet; call wait() or use then()")
        if self._failure is not None:
            raise self._failure.observe()
        return self._value  # type: ignore[no-any-return]

    def wait(self, timeout: float | None = None) -> T:
        """Block until complete, make the result safe on the current streams, and return it.

        It never waits for a device. After `timeout` seconds it raises `RpcTimeoutError` and leaves
        the future as it was.
        """
        if timeout is not None:
            check_timeout(timeout)
        if not self._done and self._call is not None and timeout is None:
            self._call.collect()
        if not self._done and not self._await_completion(timeout):
            raise RpcTimeoutError(f"{self._subject} was not complete after {timeout:g} s")
        if self._fence is not None:
            self._fence.order_current_streams()
        return self.value()

    def result(self, timeout: float | None = None) -> T:
        """As `wait`, under the name that Python's futures have. As there, a negative timeout is 0."""
        return self.wait(_at_least_zero(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block until complete, and return a copy of the error, or None. Raises if it has been cancelled."""
        timeout = _at_least_zero(timeout)
        check_timeout(timeout)
        if not self._done and not self._await_completion(timeout):
            raise RpcTimeoutError(f"{self._subject} was not complete after {timeout:g} s")
        if self._failure is None:
            return None
        if self._fence is not None:
            self._fence.order_current_streams()
        if self._cancelled:
            raise self._failure.observe()
        return self._failure.observe()

    def __await__(self) -> Generator[Any, None, T]:
        """As `wait`. Cancelling the awaiting task also cancels a call that this future stands for."""
        if not self._done:
            loop = asyncio.get_running_loop()
            woken = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(woken.set)

            self._watch(wake)
            try:
                yield from woken.wait().__await__()
            except asyncio.CancelledError:
                self._unwatch(wake)
                if self._call is not None:
                    self.cancel()
                raise
        return self.wait()

    def then(self, callback: Callable[["CUDAFuture[T]"], S]) -> "CUDAFuture[S]":
        """A future for `callback(self)`, which runs as for `add_done_callback`. It is not flattened."""
        child: CUDAFuture[S] = bounded_future(self._devices)
        uninterrupted(self._add_callback, callback, child)
        return child

    def add_done_callback(self, callback: Callable[["CUDAFuture[T]"], object]) -> None:
        """Run `callback(self)` on the thread that completes this future, or now if it is complete.

        A pool stream is current on every bounding device, and has waited for the value. Grad mode,
        autocast and context variables are as on a new thread.
        """
        uninterrupted(self._add_callback, callback, None)

    def set_result(self, result: T) -> None:
        """Complete with `result`, whose tensors are ready in the order of the current streams."""
        if not uninterrupted(self._try_set_result, result):
            self._refuse_second_completion()

    def set_exception(self, result: BaseException) -> None:  # type: ignore[override]
        """Complete with an exception. `wait` and `value` then raise a copy of it, which holds no frames."""
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception object, not {result!r}")
        if not uninterrupted(self._try_set_exception, result):
            self._refuse_second_completion()

    def cancel(self) -> bool:
        """Fail with `CallCancelledError`, and ask a remote call to stop. False if it is too late.

        A result that arrives afterwards is dropped.
        """
        return uninterrupted(self._cancel)

    def _cancel(self) -> bool:
        failure = Failure(CallCancelledError(f"{self._subject} was cancelled"), seen=True)
        if not self._settle(None, failure, None, cancelled=True):
            return self._cancelled
        if self._call is not None:
            self._call.cancel()
        self._run_callbacks()
        return True

    def __repr__(self) -> str:
        state = "pending" if not self._done else "done" if self._failure is None else "failed"
        devices = "".join(f" {device}" for device in self._devices)
        return f"<CUDAFuture {'cancelled' if self._cancelled else state}{devices}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A future cannot be sent. To reply with its result, use @async_execution")

    @property
    def _subject(self) -> object:
        return self._call or "The future"

    def _refuse_second_completion(self) -> None:
        if not self._cancelled:
            raise RuntimeError(f"{self._subject} is already complete, and can be completed only once")

    def _try_set_result(self, result: T) -> bool:
        if not self._settle_with(result):
            return False
        self._run_callbacks()
        return True

    def _try_set_exception(self, error: BaseException, *, seen: bool = False) -> bool:
        if not self._settle(None, Failure(error, seen=seen), None):
            return False
        self._run_callbacks()
        return True

    def _settle_with(self, result: T) -> bool:
        if not self._devices or self._done:
            return self._settle(result, None, None)
        try:
            fence = Fence.after(result, self._devices)
        except Exception as error:
            return self._settle(None, Failure(error), None)
        return self._settle(result, None, fence)

    def _settle(
        self, value: Any, failure: Failure | None, fence: Fence | None, cancelled: bool = False
    ) -> bool:
        """Store the outcome and wake the waiters, unless there is one already."""
        if failure is not None and self._devices:
            fence = Fence.after_error(failure.stored.copy(), self._devices)
        if store_outcome(self, value, failure, fence, cancelled):
            return True
        if failure is not None:
            failure.observe()
        return False

    def _run_callbacks(self) -> None:
        """Run this future's callbacks and its descendants', depth first and without recursion."""
        complete_base(self)
        if not self._callbacks:
            return
        stack = self._take_callbacks()
        interrupt: BaseException | None = None
        while stack:
            parent, (callback, child) = stack.pop()
            try:
                settled = parent._invoke(callback, child)
            except BaseException as error:  # Ctrl-C must not strand the rest of the tree
                interrupt = error
                settled = child is not None and child._settle(None, Failure(error, seen=True), None)
            if settled and child is not None:
                complete_base(child)
                stack += child._take_callbacks()
        if interrupt is not None:
            try:
                raise interrupt
            finally:
                del interrupt  # its traceback holds this frame

    def _take_callbacks(self) -> list[tuple["CUDAFuture[Any]", _Callback]]:
        callbacks, self._callbacks = self._callbacks, None
        return [(self, callback) for callback in reversed(callbacks or ())]

    def _add_callback(self, callback: Callable[[Any], Any], child: "CUDAFuture[Any] | None") -> None:
        if not callable(callback):
            raise TypeError(f"A callback must be callable, not {callback!r}")
        if add_unless_done(self, "_callbacks", (callback, child)):
            return
        if self._invoke(callback, child) and child is not None:
            child._run_callbacks()

    def _invoke(self, callback: Callable[[Any], Any], child: "CUDAFuture[Any] | None") -> bool:
        """Run one callback on pool streams, and say whether that settled `child`."""
        if child is not None and child._done:
            return False
        streams: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        try:
            streams = self._callback_streams()
            with streams:
                if self._fence is not None:
                    self._fence.order_current_streams()
                if self._devices and not is_our_code(callback):
                    self._follow_default_streams(callback, may_fail=child is not None)
                result = run_clean(interruptible, callback, self)
                if self._devices:
                    release_pool_streams()
                return child is not None and child._settle_with(result)
        except BaseException as error:
            if self._failure and self._failure.stored.is_copy(error) and not raised_by_handler(error):
                self._failure.stored.rewind(error)  # only passed on, so the links of a chain add no frames
            elif not isinstance(error, Exception):
                raise
            if child is not None:
                with streams:  # the error may carry tensors that were made on them
                    return child._settle(None, Failure(error), None)
            log_exception("A callback given to add_done_callback raised")
            return False

    def _follow_default_streams(self, callback: Callable[[Any], Any], may_fail: bool) -> None:
        """A thread of the pool waits as a handler does. The program's own never waits for the GPU."""
        if this_thread.slot is not None:
            try:
                return sleep_through(pauses_for_default_streams(self._devices, callback, Reach.NAMED))
            except RpcError:
                if may_fail:
                    raise
        follow_default_streams(self._devices, callback, Reach.NAMED)

    def _callback_streams(self) -> contextlib.AbstractContextManager[None]:
        if not self._devices:
            return contextlib.nullcontext()
        return PoolStreams(self._devices, self._fence.device_index if self._fence else None, for_user=True)

    def _watch(self, watcher: Callable[[], object]) -> None:
        """Call `watcher()` on completion, before any callback. It must neither block nor raise."""
        if not add_unless_done(self, "_watchers", watcher):
            watcher()

    def _unwatch(self, watcher: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):
            (self._watchers or []).remove(watcher)

    def _await_completion(self, timeout: float | None) -> bool:
        gate = threading.Lock()
        gate.acquire()
        release = gate.release
        try:
            self._watch(release)
            block(gate.acquire, timeout)
        finally:
            if not self._done:
                self._unwatch(release)
        return self._done


def _at_least_zero(timeout: float | None) -> float | None:
    return 0 if isinstance(timeout, int | float) and timeout < 0 else timeout


def bounded_future(devices: Devices) -> CUDAFuture[Any]:
    """A future for a bounding set that has been checked already."""
    future: CUDAFuture[Any] = CUDAFuture()
    future._devices = devices
    return future
