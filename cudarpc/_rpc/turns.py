"""The queue in which calls, the steps of streams and batches wait for their turn on one referenced value."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator

from cudarpc._base.errors import RpcTimeoutError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.reentry import tracked_lock
from cudarpc._devices.stream_pool import ReferenceStreams
from cudarpc._devices.streams import Fence
from cudarpc.agent import DeviceRoutes, IncomingCall
from cudarpc.futures._blocking import block

_lock = tracked_lock()
"""One for all values, since each tracked lock costs every wait a little."""

running_turns: contextvars.ContextVar["Turns | None"] = contextvars.ContextVar("turns", default=None)
"""Those of the value whose method is being called."""


class Turns:
    """A first-in, first-out semaphore. No turn starts before `open`, which says that the value exists."""

    def __init__(self, devices: DeviceRoutes) -> None:
        self.limit = 0
        """How many turns may overlap. It is 0, for any number, unless the value is an actor."""
        self.streams = ReferenceStreams()
        """Calls on the value share streams, so one may replace a tensor that another made."""
        self._devices = devices
        self._latest_work: Fence | None = None
        self._waiting: OrderedDict[Callable[[], object], bool] = OrderedDict()
        """What starts each turn, and whether that turn is exclusive."""
        self._open = False
        self._taken = 0

    def open(self) -> None:
        self._open = True
        self._start_waiting()

    def take(self, start: Callable[[], object], exclusive: bool = False) -> None:
        """Call `start`, which must not block, when its turn has come. Then `end` is owed.

        No other turn overlaps with an `exclusive` one.
        """
        with _lock:
            self._waiting[start] = exclusive
            self._start_waiting()

    def admit(self, call: IncomingCall) -> None:
        """Hold `call` back until its turn, which lasts for as long as its function's own code."""
        start = functools.partial(self._start_call, call)
        call.on_skip = functools.partial(self._skip_call, call, start)
        call.callee.hold(call)
        self.take(start)

    def end(self, exclusive: bool = False) -> None:
        """With the streams current on which the turn has queued its work."""
        try:
            if self._devices.bounds and (self.limit or exclusive):
                with _lock:  # or of two turns that end together, one's work could be forgotten
                    self.follow_latest_work()  # a call that failed before its function has not waited for it
                    self.mark_work()
        finally:
            self._start_waiting(ended=self._share(exclusive))

    def leave(self, start: Callable[[], object], exclusive: bool) -> None:
        """Take back a request for a turn, or end that turn if it has started."""
        with _lock:
            if self._waiting.pop(start, None) is not None:
                self._start_waiting()
                return
        self.end(exclusive)

    @contextlib.contextmanager
    def taken(self, timeout: float | None = None, exclusive: bool = False) -> Iterator[None]:
        """Block until this thread has a turn, in which its streams follow the work of earlier turns."""
        come = threading.Lock()
        come.acquire()
        entry = (come.release, exclusive)
        try:
            uninterrupted(self.take, *entry)
            self._await_turn(come, timeout)
            yield
        finally:
            uninterrupted(self.leave, *entry)

    @contextlib.contextmanager
    def alone(self, timeout: float | None = None) -> Iterator[None]:
        """Within a turn: block until the others have ended, and keep new ones out for the block."""
        come = threading.Lock()
        come.acquire()
        with _lock:  # its own turn is given up meanwhile, or two that ask would wait for each other
            self._waiting[come.release] = True
            self._waiting.move_to_end(come.release, last=False)
            self._start_waiting(ended=1)
        try:
            self._await_turn(come, timeout)
            yield
        finally:
            with _lock:
                self._taken += 1
                self.leave(come.release, True)

    def mark_work(self) -> None:
        # On every device, because the work may have written tensors that the value does not show.
        if self._devices.bounds:
            self._latest_work = Fence(self._devices.bounds)

    def follow_latest_work(self) -> None:
        """Order the current streams after the device work of the turns that have ended."""
        if self._latest_work is not None:
            self._latest_work.order_current_streams()

    def _start_call(self, call: IncomingCall) -> None:
        if call.unopened is None:  # its caller was lost as it arrived
            self._taken -= 1
            return
        call.body_done = self.end
        call.callee.release(call)

    def _skip_call(self, call: IncomingCall, start: Callable[[], object]) -> None:
        """It has queued no device work, so the next turn follows the same work as this one would have."""
        with _lock:
            self._waiting.pop(start, None)
            had_turn, call.body_done = call.body_done is not None, None
            self._start_waiting(ended=had_turn)

    def _await_turn(self, come: threading.Lock, timeout: float | None) -> None:
        if not (come.acquire(False) or block(come.acquire, timeout)):
            raise RpcTimeoutError(f"The calls on a reference kept it busy for over {timeout:g} s")
        self.follow_latest_work()

    def _share(self, exclusive: bool) -> int:
        return (self.limit or sys.maxsize) if exclusive else 1

    def _start_waiting(self, ended: int = 0) -> None:
        with _lock:
            self._taken -= ended
            while self._waiting and self._open:
                share = self._share(next(iter(self._waiting.values())))
                if self._taken + share > (self.limit or sys.maxsize):
                    return
                self._taken += share
                self._waiting.popitem(last=False)[0]()
