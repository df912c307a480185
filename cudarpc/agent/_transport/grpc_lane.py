"""The lane that always works: frames over the gRPC session itself.

Packets of frames are written and read by hand, because protobuf would copy their bytes four more times.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from cudarpc._base.errors import describe
from cudarpc._base.reentry import tracked_lock
from cudarpc._base.threads import has_headroom
from cudarpc._native.core import (
    LONG_STALL_SECONDS,
    STALL_SECONDS,
    FrameReader,
    abandon,
    cut,
    frames_of,
    lay_out,
    total_size,
)
from cudarpc._proto.worker_pb2 import Envelope, Packet
from cudarpc._wire.memory import LARGE_PART, Buffer
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.lane import Deliver, Lane
from cudarpc.agent._transport.pool import BufferPool

_PACKET_BYTES = 3 << 20
_PREFIX_BYTES = 5
_FRAMES_TAG = Packet.FRAMES_FIELD_NUMBER << 3 | 2
_PACKETS_AHEAD = 2
"""How many packets of a large message may be queued. More would only keep small ones waiting."""


def _prefix(size: int) -> bytes:
    """The tag of `Packet.frames`, and its size as a varint of four bytes."""
    return bytes((_FRAMES_TAG, size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21))


def _packet_of(buffers: Sequence[Buffer]) -> bytes:
    return b"".join([_prefix(sum(map(len, buffers))), *buffers])


def _as_packets(frame: list[Buffer]) -> list[bytes]:
    return list(map(_packet_of, cut(frame, _PACKET_BYTES)))


def serialize(packet: Packet | bytes) -> bytes:
    return packet if isinstance(packet, bytes) else packet.SerializeToString()


def parse(data: bytes) -> Packet | memoryview:
    """A packet, or the frames that it holds."""
    if len(data) > _PREFIX_BYTES and data.startswith(_prefix(len(data) - _PREFIX_BYTES & (1 << 28) - 1)):
        return memoryview(data)[_PREFIX_BYTES:]
    try:
        packet = Packet.FromString(data)
    except Exception:  # gRPC would log a traceback for each garbled packet
        return Packet()
    return memoryview(packet.frames) if packet.frames else packet


class GrpcLane(Lane):
    """Made and started on the loop. The session feeds it frames and runs `write_forever`."""

    name = "grpc"

    def __init__(self, loop: LoopThread, pool: BufferPool, max_message_bytes: int) -> None:
        self._loop = loop
        self._pool = pool
        self._max_message_bytes = max_message_bytes
        self._backlog: deque[bytes] = deque()
        self._lock = tracked_lock()
        self._shrunk = threading.Condition(self._lock)
        self._stalled = False
        self._writer_idle = False
        self._wake_writer = asyncio.Event()
        self._reason: str | None = None
        self._reader: FrameReader | None = None

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        self._reader = FrameReader(deliver, self._pool.take, self._max_message_bytes)
        self._closed = closed

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None:
        for index, frame in enumerate(frames_of(envelope, lay_out(envelope, parts) if parts else [])):
            if self._reason is not None:
                return
            packets = self._packets_of(frame)
            with self._lock:
                while index and len(self._backlog) >= _PACKETS_AHEAD and not self._stalled:
                    self._stalled = not self._shrunk.wait(STALL_SECONDS)
                self._backlog += packets or _as_packets([abandon(envelope)])
                was_idle, self._writer_idle = self._writer_idle, False
            if was_idle:
                self._loop.call(self._wake_writer.set)
            if not packets:
                return

    def _packets_of(self, frame: list[Buffer]) -> list[bytes] | None:
        """A copy of `frame`. None if there is no memory to spare, and the peer takes nothing meanwhile."""
        if (
            len(self._backlog) >= _PACKETS_AHEAD
            and total_size(frame[1:]) >= LARGE_PART
            and not has_headroom()
        ):
            with self._lock:
                if self._backlog and not self._shrunk.wait(LONG_STALL_SECONDS):
                    return None
        try:
            return _as_packets(frame)
        except MemoryError:
            if len(frame) == 1:  # it has no parts to leave out
                raise
            return None

    def backlogged(self) -> bool:
        return self._reason is None and not self._writer_idle

    def close(self, reason: str) -> None:
        if self._reason is None:
            self._reason = reason
            self._loop.call(self._release, reason)

    def receive(self, frames: memoryview) -> None:
        try:
            if self._reader is not None:
                self._reader.feed(frames)
        except Exception as error:
            self._release(f"what it sent could not be received ({describe(error)})")

    async def write_forever(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            with self._lock:
                self._writer_idle = not self._backlog
                packet = self._next_packet() if self._backlog else None
                self._stalled = False
                self._shrunk.notify_all()
            if packet is not None:
                await write(packet)
            else:
                await self._wake_writer.wait()
                self._wake_writer.clear()

    def _next_packet(self) -> bytes:
        """Small packets are merged."""
        backlog = self._backlog
        packets = [backlog.popleft()]
        size = len(packets[0])
        while backlog and (size := size + len(backlog[0])) < LARGE_PART:
            packets.append(backlog.popleft())
        return packets[0] if len(packets) == 1 else _packet_of([each[_PREFIX_BYTES:] for each in packets])

    def _release(self, reason: str) -> None:
        if self._reader is not None:
            self._reason = self._reason or reason
            self._reader = None
            self._backlog.clear()
            self._closed(self._reason)
