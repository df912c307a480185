"""The reader: the queue of one stream's messages that have arrived, which the user's own threads open.

A stream ends once, by the first of these: its last message, the failure of the call that opened it, or the
loss of the producer. Whichever it is joins the queue, behind the items. Closing empties the queue.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._base.errors import OwnerLostError, WorkerLostError
from cudarpc._base.interrupts import hold, interruptible, raised_by_handler, release, uninterrupted
from cudarpc._base.reentry import reentered, tracked_lock
from cudarpc._devices.thread_state import run_clean
from cudarpc._native.core import decode_plain
from cudarpc._proto.worker_pb2 import Cancel, Envelope, StreamCredit
from cudarpc._rpc.streams.flow import ReaderWindow
from cudarpc._rpc.streams.opening import Opener
from cudarpc._rpc.streams.polling import Poller
from cudarpc.agent import Agent, IncomingMessage, Peer, explain
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of, has_failed, on_settled

NOT_YET, END = object(), object()
"""What `Reader.take` returns in place of an item."""

_ITEM = Envelope.KIND_ITEM
_FLOOD_ITEMS = 4  # in one bundle
_lock = tracked_lock()


class Reader:
    """The reading end of one stream. No method waits for an item. Its text opens error messages."""

    def __init__(
        self,
        agent: Agent,
        peer: Peer,
        opener: Opener,
        timeout: float,
        on_reference: bool,
        forget: Callable[[], object],
    ) -> None:
        """`forget` takes it out of the table, when no more messages are wanted."""
        self.peer = peer
        self.timeout = timeout
        self.waiters: dict[Callable[[], object], bool] = {}
        """Each is called whenever `take` may have something new, and must not block.

        Its value says whether a graceful shutdown waits for it.
        """
        self.cut_short = False
        """Whether `close` was called before the end had been read."""
        self._caller = agent.caller
        self._id = opener.stream_id
        self._name = opener.__name__
        self._window = ReaderWindow(opener.window)
        self._lost = OwnerLostError if on_reference else WorkerLostError
        self._forget = forget
        self._queue: deque[Any] = deque()
        """Messages, the payloads of plain items, and perhaps last an error."""
        self._opening: tuple[CUDAFuture[None], int] | None = None
        self._read = 0
        self._ended = self._closed = self._flooded = False
        self._poller = Poller(agent, peer)

    def __str__(self) -> str:
        return f"The stream of {self._name}() on worker {self.peer.name!r}"

    def opened_by(self, opening: CUDAFuture[None], call_id: int) -> None:
        self._opening = opening, call_id
        on_settled(opening, self._on_opened)

    def loss(self) -> Exception:
        return self._lost(f"{self} broke off: that worker {self.peer.absence()}")

    def add(self, entry: IncomingMessage | BaseException, last: bool = False) -> None:
        with _lock:
            if self._ended:
                return
            self._ended, self._flooded = last, False
            self._queue.append(entry)
        if last:
            self._forget()
        if type(entry) is IncomingMessage and entry.device_bytes is not None:
            on_settled(entry.device_bytes, self._wake)
        elif self.waiters:
            self._wake()

    def add_bundle(self, items: list[Any]) -> None:
        with _lock:
            if not self._ended:
                self._queue += items
                self._flooded = len(items) >= _FLOOD_ITEMS
        if self.waiters:
            self._wake()

    def ready(self) -> bool:
        """Whether `take` has something."""
        try:
            entry = self._queue[0]
        except IndexError:
            return self._closed
        return type(entry) is not IncomingMessage or entry.device_bytes is None or entry.device_bytes.done()

    def read_here(self) -> None:
        """Read the lane on this thread for a moment, which saves waking two."""
        self._caller.require_enabled()
        if not reentered():
            read = self._poller.poll if self._flooded else self.peer.lane.read_here
            uninterrupted(read, lambda: self._queue or self._closed, True)

    def take(self) -> Any:
        """The next item, safe on the current streams, or `NOT_YET` or `END`. Raises the stream's error."""
        with _lock:  # the common case in a flood, with none of the user's code to run and nothing to report
            queue = self._queue
            is_quiet = self._read < self._window.quiet_until
            if is_quiet and queue and type(queue[0]) is bytes and not _in_a_mode():
                try:
                    item = decode_plain(queue[0], ())
                except (ValueError, RuntimeError, MemoryError) as error:  # the way below explains it
                    if raised_by_handler(error):
                        raise
                else:
                    self._read += 1
                    queue.popleft()
                    return item
        held = hold()
        try:
            with _lock:
                if not self.ready():
                    return NOT_YET
                if self._closed:
                    return END
                entry = self._queue.popleft()
                self._read += 1
                limit = 0 if self._ended else self._window.due(self._read)
            if limit:
                self._report(limit)
            try:
                return self._open(entry)
            except BaseException as error:
                if raised_by_handler(error):  # Ctrl-C ends the wait, not the stream
                    self._queue.appendleft(entry)
                    self._read -= 1
                    raise
                self._close()
                if isinstance(error, StopIteration | StopAsyncIteration):  # a loop would take it for the end
                    raise RuntimeError(f"{self} raised {type(error).__name__}") from error
                raise
            finally:
                del entry  # an error's traceback holds this frame
        finally:
            release(held)

    def close(self) -> None:
        self.cut_short = self.cut_short or not self._closed
        uninterrupted(self._close)

    def _open(self, entry: Any) -> Any:
        if isinstance(entry, BaseException):
            try:
                raise entry
            finally:
                del entry
        if type(entry) is bytes:
            return self._unpickle(decode_plain, entry, ())
        if entry.device_bytes is not None and has_failed(entry.device_bytes) and self.peer.departure:
            raise self.loss()
        envelope = entry.envelope
        if envelope.kind != _ITEM and envelope.error_text:
            raise run_clean(interruptible, entry.open_exception, self, self.peer.name)
        item = self._unpickle(entry.open)
        if envelope.kind == _ITEM:
            return item
        self._close()
        return END

    def _unpickle(self, function: Callable[..., Any], *args: object) -> Any:
        try:
            return (
                run_clean(interruptible, function, *args) if _in_a_mode() else interruptible(function, *args)
            )
        except BaseException as cause:
            if raised_by_handler(cause):
                raise
            raise explain(cause, f"{self} sent an item, but it", "unpickled") from cause

    def _close(self) -> None:
        with _lock:
            ended, self._ended, self._closed = self._ended, True, True
            unread, self._queue = self._queue, deque()
        del unread  # outside the lock
        self._poller.stop()
        self._forget()
        if not ended:
            self._stop_producer()
        self._wake()

    def _on_opened(self) -> None:
        opening = self._opening
        if opening is not None and (error := exception_of(opening[0])):
            self.add(error, last=True)
            self._stop_producer()
        self._opening = None

    def _stop_producer(self) -> None:
        if (opening := self._opening) is not None:
            # Sent here even if the call has just timed out, since it must come before the closing.
            self._caller.notify(self.peer, Envelope(cancel=Cancel(call_id=opening[1])))
        self._report(0)

    def _report(self, limit: int) -> None:
        self._caller.notify(self.peer, Envelope(stream_credit=StreamCredit(stream_id=self._id, limit=limit)))

    def _wake(self) -> None:
        for waiter in self.waiters.copy():
            waiter()


def _in_a_mode() -> bool:
    """Whether this thread's inference mode, default device or the like would shape what is unpickled."""
    return bool(
        not torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
        or _torch.function_mode_count()
        or _torch.dispatch_mode_count()
    )
