"""Bounds the calls that clients have under way, and the bytes of those that have not started."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

import grpc

from cudarpc._serving.status import StatusError, exhausted

MAX_CALLS = 1024


class Admission:
    """The count of clients' calls under way, which refuses more at a limit or at shutdown."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._closed = False

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise StatusError(grpc.StatusCode.UNAVAILABLE, "The worker is shutting down")
            if self._calls >= MAX_CALLS:
                raise exhausted(f"The worker has {MAX_CALLS} calls under way, and takes no more. Try later")
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1

    def close(self) -> bool:
        """Admit no more. Returns whether some are still under way."""
        with self._lock:
            self._closed = True
            return self._calls > 0


class ByteCredit:
    """Credit in bytes, which is taken on the loop and given back from any thread.

    A request that is larger than the whole window may have it alone.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._lock = threading.Lock()
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def try_take(self, size: int) -> bool:
        with self._lock:
            if self._taken and self._taken + size > self._size:
                return False
            self._taken += size
            return True

    async def take(self, size: int) -> None:
        """Wait for credit, in turn."""
        async with self._turn:
            self._loop = asyncio.get_running_loop()
            while not self.try_take(size):
                self._freed.clear()
                await self._freed.wait()

    def overdraw(self, size: int) -> None:
        """Take credit for a request that is here already."""
        with self._lock:
            self._taken += size

    def give_back(self, size: int) -> None:
        with self._lock:
            self._taken -= size
        if self._turn.locked() and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._freed.set)
