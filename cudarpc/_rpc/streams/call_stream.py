"""CallStream, the iterator that `rpc_stream` returns."""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

from cudarpc._base import pauses
from cudarpc._base.errors import CallCancelledError, RpcTimeoutError
from cudarpc._rpc.streams.reader import END, NOT_YET, Reader
from cudarpc.futures._blocking import block

T = TypeVar("T")


class Interrupt:
    """Ends a generator's wait for another stream, once the generator's own reader has gone.

    Like the cancellation of a task it is raised only once, so a generator may wait again while it cleans up.
    """

    def __init__(self) -> None:
        self.waiters: set[Callable[[], object]] = set()
        self.spent = False
        self._requested = False

    def request(self) -> None:
        self._requested = True
        for waiter in self.waiters.copy():
            waiter()

    def take(self) -> bool:
        due = self._requested and not self.spent
        self.spent |= due
        return due


step_interrupt: contextvars.ContextVar[Interrupt | None] = contextvars.ContextVar("interrupt", default=None)
"""That of the stream whose generator is running this code."""


class CallStream(Generic[T]):
    """The items of a remote generator, in order: an iterator, an async iterator and a `with` block.

    Each item is safe on the CUDA streams that are current when it is taken. After the last comes the end or
    the generator's exception. `close`, a timeout and dropping the stream all close the generator.
    """

    __slots__ = ("__weakref__", "_reader", "_token")

    def __init__(self, reader: Reader, token: object) -> None:
        self._reader = reader
        self._token = token  # closes the reader when it is freed

    def close(self) -> None:
        """Drop the unread items and have the generator closed. A waiting reader gets `CallCancelledError`."""
        self._reader.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item = self._reader.take()
        if item is NOT_YET:
            item = self._wait()
        if item is END:
            raise StopIteration
        return item  # type: ignore[no-any-return]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        item = self._reader.take()
        if item is NOT_YET:
            item = await self._await()
        if item is END:
            raise StopAsyncIteration
        return item  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<CallStream{str(self._reader).removeprefix('The stream')}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A CallStream cannot be sent. To pass its items on, return it to an rpc_stream call")

    def _wait(self) -> Any:
        reader = self._reader
        deadline = time.monotonic() + reader.timeout
        reader.read_here()
        if (item := self._take_awaited()) is not NOT_YET:
            return item
        gate = threading.Lock()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # it is open already
                gate.release()

        interrupt = step_interrupt.get() or Interrupt()
        try:
            reader.waiters[wake] = True
            interrupt.waiters.add(wake)
            while (item := self._take_awaited()) is NOT_YET:
                if interrupt.take():
                    raise CallCancelledError(f"{reader} was being read for a stream that has been closed")
                if not block(gate.acquire, max(0.0, deadline - time.monotonic()) if reader.timeout else None):
                    deadline = time.monotonic() + self._extension()
            return item
        finally:
            reader.waiters.pop(wake, None)
            interrupt.waiters.discard(wake)

    async def _await(self) -> Any:
        reader, loop, woken = self._reader, asyncio.get_running_loop(), asyncio.Event()
        deadline = loop.time() + reader.timeout if reader.timeout else None

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        try:
            reader.waiters[wake] = step_interrupt.get() is None  # else the next stream's reader counts
            while (item := self._take_awaited()) is NOT_YET:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await woken.wait()
                if not woken.is_set():
                    deadline = loop.time() + self._extension()
                woken.clear()
            return item
        finally:
            reader.waiters.pop(wake, None)

    def _take_awaited(self) -> Any:
        item = self._reader.take()
        if item is END and self._reader.cut_short:  # or it would take the items so far for all
            raise CallCancelledError(f"{self._reader} was closed")
        return item

    def _extension(self) -> float:
        """The time for an item is up. Raises, unless a handler is stopped in the debugger."""
        if seconds := pauses.extension(self._reader.timeout):
            return seconds
        self.close()
        raise RpcTimeoutError(f"{self._reader} timed out: no item came for {self._reader.timeout:g} s")
