"""The queue in which callers wait for byte credit. The compiled core has the arithmetic."""

import threading
import time

from cudarpc._base.reentry import tracked_lock
from cudarpc._native.core import SendWindow
from cudarpc.futures._blocking import block


class CreditQueue:
    """The credit for requests to one peer, handed out first come, first served in each channel."""

    def __init__(self, limit: int) -> None:
        self.window = SendWindow(limit)
        self._lock = tracked_lock()
        self.waiting: dict[int, dict[threading.Lock, int]] = {}
        """By channel: each waiter's lock, and its thread. While it is empty, anybody may use `window`."""
        self._closed = False

    def take(self, channel: int, size: int, timeout: float) -> bool:
        """Wait until a request may go, or the peer has gone. False after `timeout`, unless that is 0."""
        with self._lock:
            if self._closed or (not self.waiting.get(channel) and self.window.try_take(channel, size)):
                return True
            line = self.waiting.setdefault(channel, {})
            if threading.get_ident() in line.values():  # a signal handler, which must not wait behind itself
                self.window.overdraw(channel, size)
                return True
            turn = threading.Lock()
            line[turn] = threading.get_ident()
        deadline = time.monotonic() + timeout
        try:
            while block(turn.acquire, max(0.0, deadline - time.monotonic()) if timeout else None):
                with self._lock:
                    if self._closed or (next(iter(line)) is turn and self.window.try_take(channel, size)):
                        return True
            return False
        finally:
            with self._lock:
                del line[turn]
                if not line:
                    del self.waiting[channel]
                self._wake_first(channel)

    def overdraw(self, channel: int, size: int) -> None:
        """Take credit without waiting, for a call whose maker cannot wait."""
        with self._lock:
            self.window.overdraw(channel, size)

    def give_back(self, channel: int, size: int) -> None:
        with self._lock:
            self.window.give_back(channel, size)
            self._wake_first(channel)

    def close(self) -> None:
        """The peer has gone, so nobody need wait any more."""
        with self._lock:
            self._closed = True
            for channel in list(self.waiting):
                self._wake_first(channel)

    def _wake_first(self, channel: int) -> None:
        first = next(iter(self.waiting.get(channel, ())), None)
        if first is not None and first.locked():
            first.release()
