"""The direct lanes: frames over TCP, or over a Unix socket with the parts in shared memory.

A sender writes straight from the tensors' memory for as long as the socket keeps taking bytes. What is
left is copied into a backlog, which the executor writes when the socket has room.
"""

import contextlib
import itertools
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.exceptions import describe
from cudarpc._wire.memory import LARGE_PART, Buffer
from cudarpc.agent._executor import Executor
from cudarpc.agent._transport.framing import FrameReader, frame, head_of, lay_out
from cudarpc.agent._transport.lane import Deliver, Lane
from cudarpc.agent._transport.pool import BufferPool
from cudarpc.agent._transport.shared_memory import ReceiveArena, SendArena
from cudarpc.agent._transport.spinning import SPIN_SECONDS, SpinPolicy

_IOV_MAX = os.sysconf("SC_IOV_MAX")
_SHARE_FROM = 32 << 10
_PATIENCE_MS = 10
"""How long a full socket may stall a sender before copying the rest is the better deal."""
_READS_PER_TURN = 64
_REPLY_SECONDS = 0.002


class Pipe(Protocol):
    """The part of a non-blocking socket that a lane uses."""

    def fileno(self) -> int: ...
    def sendmsg(self, buffers: list[Buffer], /) -> int: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def shutdown(self, how: int, /) -> None: ...
    def close(self) -> None: ...


class SocketLane(Lane):
    name = "tcp"
    _open_shared: Callable[[int, int], memoryview] | None = None

    def __init__(self, pipe: Pipe, executor: Executor, pool: BufferPool, max_message_bytes: int) -> None:
        self._pipe = pipe
        self._executor = executor
        self._pool = pool
        self._max_message_bytes = max_message_bytes
        # A plain socket that fills less than it is offered is empty. TLS hands over a record at a time.
        self._short_read_is_last = isinstance(pipe, socket.socket)
        self._read_turns = range(_READS_PER_TURN if self._short_read_is_last else sys.maxsize)
        self._reply_spins, self._request_spins = SpinPolicy(), SpinPolicy()
        self._reading = threading.Lock()
        self._ended = False
        self._backlog: deque[Buffer] = deque()
        self._writing = threading.Lock()
        self._awaiting_room = False
        self._reason: str | None = None
        self._started = False

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        self._reader = FrameReader(deliver, self._pool.take, self._max_message_bytes, self._open_shared)
        self._closed = closed
        self._read_fd = self._pipe.fileno()
        self._write_fd = os.dup(self._read_fd)  # so that epoll arms each direction on its own
        self._started = True
        self._readable = select.poll()
        self._readable.register(self._read_fd, select.POLLIN)
        self._executor.watch(self._write_fd, self._on_room)
        self._executor.watch(self._read_fd, self._on_readable)
        self._executor.arm(self._read_fd, select.EPOLLIN)

    def descriptors(self) -> list[int]:
        return [self._read_fd, self._write_fd] if self._started and self._reason is None else []

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = ()) -> None:
        self._send_frame(frame(envelope, parts) if parts else [head_of(envelope)])

    def backlogged(self) -> bool:
        return self._reason is None and (bool(self._backlog) or self._writing.locked())

    def close(self, reason: str) -> None:
        if self._reason is not None:
            return
        self._reason = reason
        if not self._started:
            self._pipe.close()
            return
        with contextlib.suppress(OSError):
            self._pipe.shutdown(socket.SHUT_RDWR)  # the reader gets what has arrived, then the end

    def _send_frame(self, buffers: list[Buffer]) -> None:
        if self._reason is not None:
            return
        if not self._backlog and self._writing.acquire(False):
            try:
                if self._backlog:
                    self._backlog.append(self._pool.copy_of(buffers))
                elif unsent := self._write_directly(buffers):
                    self._backlog.appendleft(self._pool.copy_of(unsent))
            except OSError as error:
                self.close(f"its connection failed ({describe(error)})")
            except BaseException as error:
                self.close(f"a message to it was cut short ({describe(error)})")
                raise
            finally:
                self._writing.release()
        else:
            self._backlog.append(self._pool.copy_of(buffers))
        if self._backlog:
            self._flush()

    def _write_directly(self, buffers: list[Buffer]) -> list[Buffer]:
        """Write what the socket will take soon, and return the rest."""
        try:
            sent = self._pipe.sendmsg(buffers[:_IOV_MAX])
        except BlockingIOError:
            sent = 0
        left = sum(map(len, buffers)) - sent
        if not left:
            return []
        queue = deque(buffers)
        _consume(queue, sent)
        room = select.poll()
        room.register(self._write_fd, select.POLLOUT)
        while left and room.poll(_PATIENCE_MS if left >= LARGE_PART else 0):
            left -= self._write_some(queue)
        return list(queue)

    def _write_some(self, queue: deque[Buffer]) -> int:
        try:
            sent = self._pipe.sendmsg(list(itertools.islice(queue, _IOV_MAX)))
        except BlockingIOError:
            return 0
        _consume(queue, sent)
        return sent

    def _flush(self) -> None:
        # Whoever lets go of the lock looks again, so nothing that was queued meanwhile is stranded.
        while self._backlog and not self._awaiting_room and self._writing.acquire(False):
            try:
                if self._reason is not None:
                    self._backlog.clear()
                elif self._backlog and not self._write_some(self._backlog):
                    self._awaiting_room = True
                    self._executor.arm(self._write_fd, select.EPOLLOUT)
            except OSError as error:
                self.close(f"its connection failed ({describe(error)})")
            finally:
                self._writing.release()

    def _on_room(self) -> None:
        self._awaiting_room = False
        self._flush()

    def _on_readable(self) -> None:
        # epoll reports a hang-up even on a descriptor that is not armed yet, so this may come twice.
        with self._reading:
            if self._read_fd < 0:
                return
            if not self._ended:
                self._read()
            if not self._ended:
                self._executor.arm(self._read_fd, select.EPOLLIN)
                return
            self._release()
        self._closed(self._reason or "")

    def read_here(self, arrived: Callable[[], object], expecting: bool) -> None:
        policy = self._reply_spins if expecting else self._request_spins
        spin = policy.worth_trying()
        if not (spin or expecting) or not self._reading.acquire(False):
            return
        try:
            if self._reason is None:
                self._executor.arm(self._read_fd, 0)
                self._read_until(arrived, policy if spin else None, _REPLY_SECONDS if expecting else SPIN_SECONDS)
        finally:
            if self._read_fd >= 0:
                self._executor.arm(self._read_fd, select.EPOLLIN)
            self._reading.release()

    def _read_until(self, arrived: Callable[[], object], spinning: SpinPolicy | None, seconds: float) -> None:
        readable, clock = self._readable.poll, time.monotonic
        start = now = clock()
        spin_until = start + SPIN_SECONDS if spinning else 0
        while not arrived() and now < start + seconds and not self._ended:
            if readable(0 if now < spin_until else 1):
                self._read()
            elif now < spin_until:
                os.sched_yield()
            now = clock()
        if spinning:
            spinning.record(hit=now < spin_until)

    def _read(self) -> None:
        """Deliver what has arrived. At the end of the stream, a pool thread is woken to release the lane."""
        reader = self._reader
        try:
            for _ in self._read_turns:
                space = reader.space()
                count = self._pipe.recv_into(space)
                if not count:
                    self._end("its connection closed, so its process has probably ended")
                    return
                reader.advance(count)
                if count < len(space) and self._short_read_is_last:
                    return
        except BlockingIOError:
            pass
        except OSError as error:
            self._end(f"its connection failed ({describe(error)})")
        except BaseException as error:
            self._end(f"what it sent could not be received ({describe(error)})")
            if not isinstance(error, Exception):
                raise

    def _end(self, reason: str) -> None:
        self._ended = True
        self.close(reason)

    def _release(self) -> None:
        with self._writing:
            self._executor.unwatch(self._read_fd)
            self._executor.unwatch(self._write_fd)
            os.close(self._write_fd)
            self._pipe.close()
            self._backlog.clear()
            self._read_fd = -1
        del self._reader


def _consume(queue: deque[Buffer], count: int) -> None:
    while count:
        first = queue.popleft()
        if count < len(first):
            queue.appendleft(memoryview(first)[count:])
            return
        count -= len(first)


class SharedMemoryLane(SocketLane):
    name = "shm"

    def share(self, outgoing: SendArena, incoming: ReceiveArena) -> None:
        self._outgoing: SendArena | None = outgoing
        self._incoming: ReceiveArena | None = incoming
        self._open_shared = incoming.open

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = ()) -> None:
        outgoing = self._outgoing
        if not parts or outgoing is None or sum(map(len, parts)) < _SHARE_FROM:
            super().send(envelope, parts)
            return
        regions = lay_out(envelope, parts)
        offsets = outgoing.store(regions)
        if offsets is None:  # the receiver keeps everything; the socket still works
            self._send_frame([head_of(envelope), *itertools.chain.from_iterable(regions)])
        else:
            envelope.shared_offsets.extend(offsets)
            self._send_frame([head_of(envelope)])

    def trim(self) -> None:
        if outgoing := self._outgoing:
            outgoing.trim()

    def _release(self) -> None:
        super()._release()
        if self._incoming is not None:
            self._incoming.close()
        self._outgoing = self._incoming = self._open_shared = None
