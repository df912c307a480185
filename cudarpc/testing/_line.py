"""A queue that holds messages back and keeps their order."""

import threading
import time
from collections import deque
from collections.abc import Callable

from cudarpc._base.threads import start_thread


class Line:
    """A delay line. Messages go under its lock, so that they go one at a time and none overtakes."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, Callable[[], None]]] = deque()
        self._changed = threading.Condition()
        self._open = True
        self._thread = start_thread("cudarpc-testing", self._run)

    def add(self, go: Callable[[], None], delay: float) -> None:
        with self._changed:
            if self._open and (delay or self._waiting):
                self._waiting.append((time.monotonic() + delay, go))
                self._changed.notify()
            else:
                go()

    def discard(self) -> None:
        with self._changed:
            self._waiting.clear()

    def close(self) -> None:
        """Let all that waits go now, and hold nothing more."""
        with self._changed:
            self._open = False
            self._changed.notify()
            while self._waiting:
                self._waiting.popleft()[1]()
        self._thread.join()

    def _run(self) -> None:
        with self._changed:
            while self._open:
                left = self._waiting[0][0] - time.monotonic() if self._waiting else float("inf")
                if left > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                else:
                    self._waiting.popleft()[1]()
