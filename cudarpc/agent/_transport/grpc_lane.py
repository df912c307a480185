"""The lane that always works: frames over the gRPC session itself."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from cudarpc._proto.worker_pb2 import Envelope, Packet
from cudarpc._wire.exceptions import describe
from cudarpc._wire.memory import Buffer
from cudarpc.agent._loop import LoopThread
from cudarpc.agent._transport.framing import FrameReader, frame
from cudarpc.agent._transport.lane import Deliver, Lane
from cudarpc.agent._transport.pool import BufferPool

_PACKET_BYTES = 1 << 20


class GrpcLane(Lane):
    """Made and started on the loop. The session feeds it packets and runs `write_forever`."""

    name = "grpc"

    def __init__(self, loop: LoopThread, pool: BufferPool, max_message_bytes: int) -> None:
        self._loop = loop
        self._pool = pool
        self._max_message_bytes = max_message_bytes
        self._backlog: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._writer_idle = False
        self._wake_writer = asyncio.Event()
        self._reason: str | None = None
        self._reader: FrameReader | None = None

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        self._reader = FrameReader(deliver, self._pool.take, self._max_message_bytes)
        self._closed = closed

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = ()) -> None:
        if self._reason is not None:
            return
        data = self._pool.copy_of(frame(envelope, parts))
        with self._lock:
            self._backlog.append(data)
            was_idle, self._writer_idle = self._writer_idle, False
        if was_idle:
            self._loop.call(self._wake_writer.set)

    def backlogged(self) -> bool:
        return self._reason is None and not self._writer_idle

    def close(self, reason: str) -> None:
        if self._reason is None:
            self._reason = reason
            self._loop.call(self._release, reason)

    def receive(self, packet: Packet) -> None:
        try:
            if self._reader is not None:
                self._reader.feed(packet.frames)
        except Exception as error:
            self._release(f"what it sent could not be received ({describe(error)})")

    async def write_forever(self, write: Callable[[Packet], Awaitable[None]]) -> None:
        while True:
            with self._lock:
                self._writer_idle = not self._backlog
            if self._backlog:
                await write(Packet(frames=self._next_packet()))
            else:
                await self._wake_writer.wait()
                self._wake_writer.clear()

    def _next_packet(self) -> bytes:
        pieces = []
        room = _PACKET_BYTES
        while self._backlog and room:
            data = self._backlog.popleft()
            if len(data) > room:
                self._backlog.appendleft(data[room:])
            pieces.append(data[:room])
            room -= len(pieces[-1])
        return b"".join(pieces)

    def _release(self, reason: str) -> None:
        if self._reader is not None:
            self._reason = self._reason or reason
            self._reader = None
            self._backlog.clear()
            self._closed(self._reason)
