"""The lane to a worker that is not connected yet."""

from collections.abc import Callable, Sequence

from cudarpc._base.reentry import tracked_lock
from cudarpc._native.core import total_size
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._transport.lane import Deliver, Lane

# One for all, since a worker has such a lane for every member of its group. It is never held for long.
_lock = tracked_lock()


class PendingLane(Lane):
    """Asks for a connection at the first message, and keeps copies of the messages until it has one.

    Afterwards it passes everything on, since another thread may still hold it.
    """

    name = "none"

    def __init__(self, connect: Callable[[], None], close: Callable[[str], None]) -> None:
        self._connect = connect
        self._close = close
        self._queue: list[tuple[Envelope, list[Buffer]]] | None = []
        """None once it has been handed over or discarded."""
        self._successor: Lane | None = None

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        raise NotImplementedError("Nothing arrives before there is a session")

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None:
        if self._queue is not None:
            message = _copy_of(envelope, parts)
            with _lock:
                if (queue := self._queue) is not None:
                    queue.append(message)
            if queue is not None:
                self._connect()
                return
        if self._successor is not None:
            self._successor.send(envelope, parts, more)

    def close(self, reason: str) -> None:
        self._close(reason)

    def open_block(self, offset: int, size: int) -> memoryview:
        assert self._successor is not None
        return self._successor.open_block(offset, size)

    def hand_over(self, lane: Lane, start: Callable[[], None]) -> None:
        """Call `start`, which starts `lane`, and send what has been kept. More may queue meanwhile."""
        self._successor = lane
        start()
        while True:
            with _lock:
                kept = self._queue
                self._queue = [] if kept else None
            if not kept:
                return
            kept.reverse()
            while kept:
                lane.send(*kept.pop())

    def discard(self) -> None:
        with _lock:
            self._queue = None


def _copy_of(envelope: Envelope, parts: Sequence[Buffer]) -> tuple[Envelope, list[Buffer]]:
    copy = Envelope()
    copy.CopyFrom(envelope)
    try:
        return copy, [bytes(part) for part in parts]
    except MemoryError:
        copy.abandoned = True
        copy.part_sizes.append(total_size(parts))
        return copy, []
