"""A worker's lane to itself. Parts are copied all the same, so a call behaves as any other."""

from collections.abc import Callable, Sequence

from cudarpc._native.core import LostParts, lay_out, split_regions, total_size
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._transport.lane import Deliver, Lane
from cudarpc.agent._transport.pool import BufferPool


class LoopbackLane(Lane):
    """Delivers on the sender's thread, so several threads may deliver at once."""

    name = "self"

    def __init__(self, pool: BufferPool) -> None:
        self._pool = pool
        self._open = False

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        self._deliver, self._closed = deliver, closed
        self._open = True

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None:
        if self._open:
            self._deliver(envelope, self._copies_of(envelope, parts) if parts else ())

    def _copies_of(self, envelope: Envelope, parts: Sequence[Buffer]) -> Sequence[Buffer]:
        try:
            regions = [self._pool.copy_of(region) for region in lay_out(envelope, parts)]
        except MemoryError:
            return LostParts(total_size(parts), False)
        return split_regions(envelope.part_sizes, regions)

    def close(self, reason: str) -> None:
        if self._open:
            self._open = False
            self._closed(reason)
