"""A queue for waits with a timeout.

Before Python 3.13, `SimpleQueue.get` waits for ever if its timeout runs out while its thread is off the CPU.
`queue.Queue` has a lock, which a finalizer or a signal's handler may find held by its own thread.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from typing import Generic, TypeVar

_T = TypeVar("_T")


class TimedQueue(Generic[_T]):
    """An unbounded first-in, first-out queue, whose `put` never waits."""

    def __init__(self) -> None:
        self._items: deque[_T] = deque()
        self._bell = threading.Lock()  # free when an item may have come

    def put(self, item: _T) -> None:
        self._items.append(item)
        self._ring()

    def get(self, timeout: float | None) -> _T:
        """Raises `queue.Empty` if nothing has come within `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with contextlib.suppress(IndexError):
                item = self._items.popleft()
                if self._items:
                    self._ring()  # two puts may have woken only one of two waiters
                return item
            left = -1 if deadline is None else max(0.0, deadline - time.monotonic())
            if not self._bell.acquire(True, left):
                raise queue.Empty

    def empty(self) -> bool:
        return not self._items

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is ringing already
            self._bell.release()
