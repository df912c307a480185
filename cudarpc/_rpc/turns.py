"""The queue in which calls, the steps of streams and batches wait for their turn on one referenced value."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator

from cudarpc._base.errors import RpcTimeoutError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._devices.stream_pool import ReferenceStreams
from cudarpc._devices.streams import Fence
from cudarpc._native.core import TURNS_LOCK, TurnsBase
from cudarpc.agent import DeviceRoutes
from cudarpc.futures._blocking import block

running_turns: contextvars.ContextVar["Turns | None"] = contextvars.ContextVar("turns", default=None)
"""Those of the value whose method is being called."""


class Turns(TurnsBase):
    """The turns on one value. The base class has the queue, and the way of a call through it."""

    def __init__(self, devices: DeviceRoutes) -> None:
        super().__init__(devices, ReferenceStreams())
        self._latest_work: Fence | None = None

    def leave(self, start: Callable[[], object], exclusive: bool) -> None:
        """Take back a request for a turn, or end that turn if it has started."""
        with TURNS_LOCK:
            if self._waiting.pop(start, None) is not None:
                self._start_waiting(0)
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
        with TURNS_LOCK:  # its own turn is given up meanwhile, or two that ask would wait for each other
            self._waiting[come.release] = True
            self._waiting.move_to_end(come.release, last=False)
            self._start_waiting(ended=1)
        try:
            self._await_turn(come, timeout)
            yield
        finally:
            with TURNS_LOCK:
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

    def _note_work(self) -> None:
        with TURNS_LOCK:  # or of two turns that end together, one's work could be forgotten
            self.follow_latest_work()  # a call that failed before its function has not waited for it
            self.mark_work()

    def _await_turn(self, come: threading.Lock, timeout: float | None) -> None:
        if not (come.acquire(False) or block(come.acquire, timeout)):
            raise RpcTimeoutError(f"The calls on a reference kept it busy for over {timeout:g} s")
        self.follow_latest_work()
