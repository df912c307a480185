"""A value on its owner, and the calls that wait for it or for their turn on it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from cudarpc._base import pauses
from cudarpc._base.errors import RpcTimeoutError
from cudarpc._devices.default_stream import follow_default_streams, pauses_for_default_streams
from cudarpc._devices.shared_state import Reach, Sharing, running_function, sharing_of
from cudarpc._devices.streams import is_own, on_default_stream
from cudarpc._native.core import Affinity
from cudarpc._rpc.streams.opening import Opener
from cudarpc._rpc.turns import Turns, running_turns
from cudarpc.agent import Core, DeviceTraffic, IncomingCall, running_call
from cudarpc.futures._blocking import sleep_through
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of, has_failed, on_settled, wait_settled
from cudarpc.futures._promise import Promise


class Owned:
    """An entry of the reference table: one value, which may not have been made yet."""

    def __init__(self, devices: DeviceTraffic) -> None:
        self.turns = Turns(devices)
        self.created = False
        self.copy_of: Callable[[Any], Any] | None = None
        """For a value of `put`: makes the copy that each use gets."""
        self._promise: Promise[Any] = Promise(private=True)
        self._future = self._promise.future
        self._devices = devices
        self._sharing: Sharing | None = None

    def await_creation(self, call: IncomingCall, max_concurrency: int) -> None:
        """The value is the result of `call`. Unless `max_concurrency` is 0, it is an actor."""
        self.created, self.turns.limit, call.keep = True, max_concurrency, self.complete
        if max_concurrency == 1:
            call.affinity = self.turns.affinity = Affinity()

    def complete(self, value: Any, error: BaseException | None, seen: bool = False) -> None:
        """Set the value, with the streams current that made it. Only the first outcome counts."""
        self._promise.set_devices(self._devices.bounds)  # an inferred set may have grown
        if error is not None:
            if not self._future.done():
                self.turns.affinity = None  # a constructor that has timed out may keep its thread
            self._promise.set_exception(error, seen=seen)
        elif not self._future.done():
            self.turns.mark_work()
            if bounds := self._devices.bounds:
                self._sharing = sharing = sharing_of(value)
                sharing.has_it |= on_default_stream(bounds)
                sharing.maker = sharing.maker or running_function.get()
            self._promise.set_result(value)
        self.turns.open()

    def wait(self) -> Any:
        """The value, safe on the current streams."""
        value = self._ordered()
        if self.copy_of is None and (bounds := self._devices.bounds):
            if on_default_stream(bounds):
                self._sharing = sharing_of(value)
                self._sharing.has_it = True
            elif running_call.get() is not None:
                sleep_through(pauses_for_default_streams(bounds, value, Reach.HELD))
            elif is_own(torch.accelerator.current_stream(bounds[0].index)):  # in a callback
                follow_default_streams(bounds, value, Reach.HELD)
        return value

    def _ordered(self) -> Any:
        """The value, safe on the current streams but for the work of the default stream."""
        if self._devices.bounds and self.done(None):
            self.turns.follow_latest_work()  # first, because the future passes the order on to CuPy
        value = self._future.wait()
        return value if self.copy_of is None else self.copy_of(value)

    def done(self, timeout: float | None) -> bool:
        return wait_settled(self._future, timeout)

    def failed(self) -> bool:
        return has_failed(self._future)

    def peek(self) -> Any:
        """The value of a complete entry, or None if it failed. No stream is ordered."""
        return None if has_failed(self._future) else self._future.value()

    def as_future(self, timeout: float, core: Core, owner: str) -> CUDAFuture[Any]:
        """A future for `wait()`, which fails after `timeout` seconds unless that is 0."""
        fetched: Promise[Any] = Promise(self._devices.bounds)

        def in_pool(job: Callable[[], object]) -> None:  # completing it runs the user's callbacks
            core.executor.submit(core.executor.callbacks, job)

        def fetch(_ready: object) -> None:
            if (failure := exception_of(self._future)) is not None:  # which may be a `SystemExit`
                fetched.set_exception(failure)
                return
            try:
                fetched.set_result(self.wait())
            except Exception as error:
                fetched.set_exception(error)

        def expire() -> None:
            if not fetched.future.done() and (seconds := pauses.extension(timeout)):
                core.timers.after(seconds, expire)
                return
            text = f"The value of an RRef on worker {owner!r} took over {timeout:g} s"
            in_pool(lambda: fetched.set_exception(RpcTimeoutError(text)))

        if self._future.done():
            self._future.add_done_callback(fetch)
            return fetched.future
        on_settled(self._future, lambda: in_pool(lambda: self._future.add_done_callback(fetch)))
        if timeout:
            bucket = core.timers.after(timeout, expire)
            on_settled(fetched.future, lambda: bucket.pop(expire, None))
        return fetched.future

    def admit(self, call: IncomingCall) -> None:
        """Run `call` on the value when there is one and, for an actor, when its turn has come."""
        call.bind = self._bind
        self.turns.admit(call)

    def _bind(self, method: str | Opener | None) -> Any:
        value = self._ordered() if self._devices.bounds or self.copy_of else self._future.value()
        running_turns.set(self.turns)
        if type(method) is str:
            return getattr(value, method)
        if isinstance(method, Opener):
            return method.bound_to(value)
        return functools.partial(_identity, value) if method is None else getattr(value, method)


def _identity(value: Any) -> Any:
    return value
