"""The direct lanes: frames over TCP, or over a Unix socket with the parts in shared memory."""

import contextlib
import select
import socket
from collections.abc import Callable

from cudarpc._native.core import FrameReader, SocketLaneBase, head_of, total_size
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._runtime.executor import HandlerPool
from cudarpc.agent._transport.lane import Deliver, Lane
from cudarpc.agent._transport.pool import BufferPool
from cudarpc.agent._transport.shared_memory import ReceiveArena, SendArena
from cudarpc.agent._transport.tls_pipe import TlsPipe

Pipe = socket.socket | TlsPipe

_SHARE_FROM = 32 << 10


class SocketLane(SocketLaneBase, Lane):
    """A lane over one non-blocking socket. This is its life cycle, and the base class moves the bytes."""

    name = "tcp"
    _open_shared: Callable[[int, int], memoryview] | None = None

    def __init__(self, pipe: Pipe, executor: HandlerPool, pool: BufferPool, max_message_bytes: int) -> None:
        super().__init__(pipe.fileno(), pipe.stream if isinstance(pipe, TlsPipe) else None, executor, pool)
        self._pipe = pipe
        self._executor = executor
        self._pool = pool
        self._max_message_bytes = max_message_bytes
        self._started = False
        self._reason: str | None = None

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        self._closed = closed
        self._executor.watch(self._read_fd, self._on_readable)
        self._reader = FrameReader(deliver, self._pool.take, self._max_message_bytes, self._open_shared)
        self._started = True
        # TLS may have read past the handshake. A new socket is writable, so this asks for one read at once.
        at_once = select.EPOLLOUT if isinstance(self._pipe, TlsPipe) else 0
        self._executor.arm(self._read_fd, select.EPOLLIN | at_once)

    def descriptors(self) -> list[int]:
        return [self._read_fd, self._writer.fd] if self._reason is None else []

    def backlogged(self) -> bool:
        return self._writer.backlogged()

    def close(self, reason: str) -> None:
        if self._reason is not None:
            return
        self._reason = reason
        self._writer.open = False
        if not self._started:
            self._release()
            return
        with contextlib.suppress(OSError):
            self._pipe.shutdown(socket.SHUT_RDWR)  # the reader gets what has arrived, then the end

    def _release(self) -> None:
        self._writer.release()
        self._reader = None
        if self._started:
            self._executor.unwatch(self._read_fd)
        self._pipe.close()

    def _report_closed(self) -> None:
        self._closed(self._reason or "")


class SharedMemoryLane(SocketLane):
    """A socket lane between two workers on one host, whose large parts go through shared memory."""

    name = "shm"
    shares_memory = True

    def share(self, outgoing: SendArena, incoming: ReceiveArena) -> None:
        self._outgoing: SendArena | None = outgoing
        self._incoming: ReceiveArena | None = incoming
        self._open_shared = incoming.open

    def _send_parts(self, envelope: Envelope, regions: list[list[Buffer]]) -> None:
        outgoing = self._outgoing
        offsets = (
            outgoing.store(regions) if outgoing and sum(map(total_size, regions)) >= _SHARE_FROM else None
        )
        if offsets is None:  # also if the receiver keeps everything: the socket still works
            super()._send_parts(envelope, regions)
        else:
            envelope.shared_offsets.extend(offsets)
            self._writer.write_head(head_of(envelope), False)

    def lend_block(self, size: int) -> tuple[int, memoryview]:
        if not (outgoing := self._outgoing):
            raise ConnectionError("the lane has closed")
        return outgoing.lend(size)

    def open_block(self, offset: int, size: int) -> memoryview:
        assert self._incoming is not None
        return self._incoming.open(offset, size, stays_shared=True)

    def trim(self) -> None:
        if outgoing := self._outgoing:
            outgoing.trim()
        if incoming := self._incoming:
            incoming.return_freed()

    def _release(self) -> None:
        super()._release()
        if self._incoming is not None:
            self._incoming.close()
        self._outgoing = self._incoming = self._open_shared = None
