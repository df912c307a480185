"""The NIXL lane, which wraps the TCP lane.

A message's large parts go ahead of it in pieces. The sender copies each into a slot of a registered ring,
which captures it, and names the slot over TCP. The receiver reads the slot, and gives it back. If no slot
comes back in time the piece itself goes over TCP, so a slow peer never holds up a sender.

The receiver starts with all the slots, and gives them up once it has read the ring. So where UCX cannot
connect, as to a worker behind NAT, or cannot register memory, everything stays on TCP.

A message that has arrived waits for its pieces. Those after it wait too, which keeps the order. Rings of
device memory are only set up here, and their ends move the pieces.
"""

import functools
import itertools
import logging
import mmap
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from cudarpc._base.errors import describe
from cudarpc._base.reentry import tracked_lock
from cudarpc._devices.ring import Ring
from cudarpc._devices.ring_ends import Reading
from cudarpc._native.core import STALL_SECONDS, FramingError, LostParts, cut, total_size, yield_cpu
from cudarpc._proto.worker_pb2 import Envelope, NixlBlock, NixlPiece, RingOffer
from cudarpc._wire.memory import LARGE_PART, Buffer, copy_into
from cudarpc.agent._transport.lane import Deliver, Lane
from cudarpc.agent._transport.nixl.channel import CPU, Channel, MirroredBlock
from cudarpc.agent._transport.nixl.endpoint import Endpoint, Task
from cudarpc.agent._transport.pool import BufferPool

_log = logging.getLogger("cudarpc")

SLOT_BYTES, SLOTS = 2 << 20, 4
_PROBE_BYTES = 8
_NOT_REGISTERED = "Tensors go to %r by TCP, because NIXL cannot register memory: %s. Look at `ulimit -l`"
_LAST_READS_SECONDS = 0.5
"""How long the reads that are under way may take once the connection has ended."""


class _PendingMessage:
    """A message on its way in, which may be delivered when no read is `missing`."""

    envelope: Envelope
    parts: Sequence[Buffer]

    def __init__(self, missing: int, size: int = 0) -> None:
        self.missing = missing
        self.size = size
        """The bytes of the message's large parts."""
        self.large_parts: dict[int, memoryview] = {}
        self.unnamed: deque[list[Buffer]] = deque([] for _ in range(missing))
        """For each piece that the sender has yet to name, where it goes. Nowhere, if the parts are lost."""
        self.lost_by_sender: bool | None = None

    def allocate(self, sizes: list[tuple[int, int]], pool: BufferPool) -> None:
        try:
            self.large_parts = {index: pool.take(size) for index, size in sizes}
        except MemoryError:
            self.lose(by_sender=False)
        else:
            self.unnamed = deque(cut(self.large_parts.values(), SLOT_BYTES))

    def lose(self, by_sender: bool) -> None:
        self.lost_by_sender, self.large_parts = by_sender, {}
        self.unnamed = deque([] for _ in self.unnamed)

    def joined_with(self, small_parts: Sequence[Buffer]) -> Sequence[Buffer]:
        """All the parts, given those that came with the envelope."""
        if isinstance(small_parts, LostParts):
            return LostParts(self.size + small_parts.size, small_parts.by_sender)
        if self.lost_by_sender is not None:
            return LostParts(self.size + total_size(small_parts), self.lost_by_sender)
        return [self.large_parts.get(*each) for each in enumerate(small_parts)]


class NixlLane(Lane):
    """`inner` carries the envelopes, the small parts and the news of the peer's end."""

    name = "nixl"

    def __init__(
        self, inner: Lane, peer_name: str, endpoint: Endpoint, pool: BufferPool, max_message_bytes: int
    ) -> None:
        self._inner = inner
        self._peer_name = peer_name
        self._endpoint = endpoint
        self._channel = Channel(endpoint)
        self._pool = pool
        self._max_message_bytes = max_message_bytes
        self._ids = itertools.count(1)
        self._ring: Ring | None = None
        self._ring_is_read = self._ring_is_refused = False
        self._lending = tracked_lock()
        self._stalled = False
        self._their_ring: MirroredBlock | None = None
        self._announced: dict[int, _PendingMessage] = {}
        self._arrived: deque[_PendingMessage] = deque()
        self._delivering = tracked_lock()
        self._open = True
        self._broken = False

    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        self._deliver, self._closed = deliver, closed
        self._inner.start(self._on_message, self._on_closed)

    def send(self, envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None:
        if large := {index: part for index, part in enumerate(parts) if len(part) >= LARGE_PART}:
            envelope.nixl_id = next(self._ids)
            piece = NixlPiece(part_sizes={index: len(part) for index, part in large.items()})
            for run in cut(large.values(), SLOT_BYTES):
                self._send_piece(envelope.nixl_id, piece, run)
                piece = NixlPiece()
            parts = [b"" if index in large else part for index, part in enumerate(parts)]
        self._inner.send(envelope, parts, more)

    def close(self, reason: str) -> None:
        self._open = False
        self._inner.close(reason)

    def read_here(self, arrived: Callable[[], object], expecting: bool, again: bool = False) -> None:
        if not self._arrived:
            self._inner.read_here(lambda: arrived() or self._arrived, expecting, again)

    def watch(self) -> None:
        self._inner.watch()

    def backlogged(self) -> bool:
        ring = self._ring if self._open and self._ring_is_read else None
        return (ring is not None and ring.in_use()) or self._inner.backlogged()

    def descriptors(self) -> list[int]:
        return self._inner.descriptors()

    def trim(self) -> None:
        self._inner.trim()

    def lend_device_ring(self, device: torch.device, offer: RingOffer) -> tuple[torch.Tensor, memoryview]:
        """Registered memory on `device`, and for its progress. `offer` is told how to reach them."""
        memory, block = self._channel.lend(device, offer.size)
        offer.nixl_block.CopyFrom(block)
        return memory, self._channel.lend_progress(offer.nixl_block)

    def mirror_device_ring(self, offer: RingOffer, device: torch.device) -> tuple[torch.Tensor, Reading]:
        """Memory on `device` into which the peer's ring is read, and the way to do that.

        This blocks until it has read the offer's probe.
        """
        mirror = self._channel.mirror(offer.nixl_block, device)
        page = self._endpoint.take(CPU, mmap.PAGESIZE)
        outcome: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._channel.read(mirror, 0, len(offer.probe), outcome.put)
        while outcome.empty() and self._open:
            time.sleep(0.002)
        if failure := outcome.get() if self._open else "the lane has closed":
            raise ConnectionError(failure)
        return mirror.block.memory, functools.partial(self._channel.reading_ring, mirror, page, self._fail)

    def _send_piece(self, message_id: int, piece: NixlPiece, run: list[Buffer]) -> None:
        if self._open and (ring := self._own_ring()):
            try:
                slot = ring.take(0 if self._stalled else STALL_SECONDS)
            except queue.Empty:
                self._stalled = True
            else:
                copy_into(ring.memory(slot).numpy().data, run)
                piece.slot, run, self._stalled = slot, [], False
        self._inner.send(Envelope(nixl_id=message_id, nixl_piece=piece), run)
        yield_cpu()

    def _own_ring(self) -> Ring | None:
        """Our ring, which is offered to the peer on first use. None if it has no registered memory."""
        with self._lending:
            if self._ring is None and not self._ring_is_refused:
                try:
                    memory, offer = self._channel.lend(CPU, SLOTS * SLOT_BYTES)
                except (OSError, MemoryError):  # the next message tries again
                    return None
                except Exception as error:
                    self._ring_is_refused = True
                    _log.warning(_NOT_REGISTERED, self._peer_name, describe(error))
                    return None
                self._ring = ring = Ring.over(memory, SLOTS)
                for _ in range(SLOTS):  # the receiver starts with them all
                    ring.take()
                self._inner.send(Envelope(nixl_ring=offer))
            return self._ring

    def _on_message(self, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        control = None if envelope.kind else envelope.WhichOneof("control")
        if control == "nixl_return":
            if own_ring := self._ring:
                own_ring.give_back(envelope.nixl_return)
                self._ring_is_read = True
        elif control == "nixl_ring":
            self._on_ring(envelope.nixl_ring)
        elif control == "nixl_piece":
            self._on_piece(envelope.nixl_id, envelope.nixl_piece, parts)
        elif envelope.nixl_id:
            arrival = self._announced.pop(envelope.nixl_id)
            if arrival.unnamed:
                raise FramingError("a message that its pieces do not match")
            self._queue(arrival, envelope, arrival.joined_with(parts))
        else:
            with self._delivering:
                if self._arrived or self._broken:
                    self._queue(_PendingMessage(0), envelope, parts)
                else:
                    self._deliver(envelope, parts)

    def _on_ring(self, offer: NixlBlock) -> None:
        try:
            self._their_ring = self._channel.mirror(offer, CPU)
        except Exception as error:
            self._on_probed(describe(error))
        else:
            self._channel.read(self._their_ring, 0, _PROBE_BYTES, self._on_probed)

    def _on_probed(self, failure: str | None) -> None:
        if failure is None:
            _log.info("Tensors from %r are read by NIXL", self._peer_name)
            for slot in range(SLOTS):
                self._inner.send(Envelope(nixl_return=slot))
        elif self._open:
            _log.warning(
                "Tensors from %r come by TCP, because NIXL cannot read them: %s", self._peer_name, failure
            )

    def _on_piece(self, message_id: int, piece: NixlPiece, parts: Sequence[Buffer]) -> None:
        if sizes := sorted(piece.part_sizes.items()):
            if (total := sum(size for _, size in sizes)) > self._max_message_bytes:
                raise FramingError(f"a message of {total} bytes, which is over max_message_bytes")
            self._announced[message_id] = _PendingMessage(-(-total // SLOT_BYTES), total)
            self._announced[message_id].allocate(sizes, self._pool)
        arrival = self._announced[message_id]
        if isinstance(parts, LostParts):
            arrival.lose(parts.by_sender)
        if not (places := arrival.unnamed.popleft()):
            if piece.HasField("slot"):
                self._inner.send(Envelope(nixl_return=piece.slot))
            self._on_read(arrival, None)
        elif not piece.HasField("slot"):
            for place, part in zip(places, parts, strict=True):
                copy_into(memoryview(place), [part])
            self._on_read(arrival, None)
        elif (ring := self._their_ring) is None:
            raise FramingError("a slot of no ring")
        else:
            done = functools.partial(self._on_slot_read, arrival, ring, piece.slot, places)
            self._channel.read(ring, piece.slot * SLOT_BYTES, sum(map(len, places)), done)

    def _on_slot_read(
        self,
        arrival: _PendingMessage,
        ring: MirroredBlock,
        slot: int,
        places: list[Buffer],
        failure: str | None,
    ) -> None:
        if failure is None:
            rest = ring.block.memory.numpy().data[slot * SLOT_BYTES :]
            for place in places:
                copy_into(memoryview(place), [rest[: len(place)]])
                rest = rest[len(place) :]
            self._inner.send(Envelope(nixl_return=slot))
        self._on_read(arrival, failure)

    def _on_read(self, arrival: _PendingMessage, failure: str | None) -> None:
        with self._delivering:
            if failure is None:
                arrival.missing -= 1
                self._deliver_complete()
            else:
                self._fail(failure)

    def _fail(self, failure: str) -> None:
        with self._delivering:
            self._break(f"NIXL could not read its tensors ({failure})")

    def _queue(self, arrival: _PendingMessage, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        arrival.envelope, arrival.parts = envelope, parts
        with self._delivering:
            if not self._broken:
                self._arrived.append(arrival)
                self._deliver_complete()

    def _deliver_complete(self) -> None:
        try:
            while self._arrived and not self._arrived[0].missing:
                arrival = self._arrived.popleft()
                self._deliver(arrival.envelope, arrival.parts)
        except BaseException as error:
            self._break(f"what it sent could not be received ({describe(error)})")

    def _break(self, reason: str) -> None:
        """A message is lost, so none may follow it."""
        self._broken = True
        self._arrived.clear()
        self.close(reason)

    def _on_closed(self, reason: str) -> None:
        self._open = False
        if self._arrived:
            self._endpoint.start(self._end_after_reads(reason))
        else:
            self._end(reason)

    def _end_after_reads(self, reason: str) -> Task:
        deadline = time.monotonic() + _LAST_READS_SECONDS
        while self._arrived and time.monotonic() < deadline:
            yield
        self._end(reason)

    def _end(self, reason: str) -> None:
        with self._delivering:
            self._break(reason)
        self._channel.close()
        self._ring = self._their_ring = None
        self._announced = {}
        closed = self._closed
        del self._deliver, self._closed
        closed(reason)
