"""Messages as a byte stream. Pure.

A frame is a little-endian uint32 length, an Envelope of that length, and the envelope's parts in
"regions": all the small parts together, then each large part. A region is one block of memory on
arrival. Sizes are checked before any memory is taken for them.

A large message sends its regions ahead, cut into frames of their own, so that it holds up no other.
"""

import itertools
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from cudarpc._proto.worker_pb2 import Envelope, Piece
from cudarpc._wire.memory import LARGE_PART, Buffer
from cudarpc.agent._transport.lane import Deliver

MAX_ENVELOPE_BYTES = 64 << 20

_LENGTH = struct.Struct("<I")
_INBOX_BYTES = 128 << 10
_PIECE_BYTES = 1 << 20
_pieces_ids = itertools.count(1)


class FramingError(Exception):
    """The peer sent bytes that are no frame."""


def head_of(envelope: Envelope) -> bytes:
    data = envelope.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def lay_out(envelope: Envelope, parts: Sequence[Buffer]) -> list[list[Buffer]]:
    """Note the parts' sizes in `envelope`, and group the parts into regions."""
    sizes = list(map(len, parts))
    envelope.part_sizes.extend(sizes)
    if sizes and all(sizes) and max(sizes) < LARGE_PART:
        return [list(parts)]
    small = [part for part in parts if 0 < len(part) < LARGE_PART]
    large = [[part] for part in parts if len(part) >= LARGE_PART]
    return [small, *large] if small else large


def frames_of(envelope: Envelope, regions: list[list[Buffer]]) -> Iterator[list[Buffer]]:
    """The frames of a message that has been laid out."""
    buffers = list(itertools.chain.from_iterable(regions))
    if sum(map(len, buffers)) <= 2 * _PIECE_BYTES:
        yield [head_of(envelope), *buffers]
        return
    envelope.pieces_id = next(_pieces_ids)
    piece = Piece(part_sizes=envelope.part_sizes)
    for run in cut(buffers, _PIECE_BYTES):
        size = sum(map(len, run))
        yield [head_of(Envelope(piece=piece, pieces_id=envelope.pieces_id, part_sizes=(size,))), *run]
        piece = Piece()
    yield [head_of(envelope)]


def cut(buffers: Iterable[Buffer], size: int) -> Iterator[list[Buffer]]:
    """The same bytes in runs of `size`, with the rest in the last."""
    run: list[Buffer] = []
    room = size
    for buffer in buffers:
        while len(buffer) >= room:
            view = memoryview(buffer)
            yield [*run, view[:room]]
            buffer, run, room = view[room:], [], size
        if buffer:
            run.append(buffer)
            room -= len(buffer)
    if run:
        yield run


def region_sizes(part_sizes: Sequence[int]) -> list[int]:
    if max(part_sizes) < LARGE_PART:
        return [small] if (small := sum(part_sizes)) else []
    small = sum(size for size in part_sizes if size < LARGE_PART)
    large = [size for size in part_sizes if size >= LARGE_PART]
    return [small, *large] if small else large


def split_regions(part_sizes: Sequence[int], regions: Sequence[memoryview]) -> list[Buffer]:
    if len(regions) == 1 and max(part_sizes) < LARGE_PART:
        (small,), ends = regions, list(itertools.accumulate(part_sizes, initial=0))
        return [small[start:end] for start, end in itertools.pairwise(ends)]
    has_small = any(0 < size < LARGE_PART for size in part_sizes)
    small = regions[0] if has_small else memoryview(bytearray())
    large = iter(regions[has_small:])
    parts: list[Buffer] = []
    offset = 0
    for size in part_sizes:
        if size < LARGE_PART:
            parts.append(small[offset : offset + size])
            offset += size
        else:
            parts.append(next(large))
    return parts


class _Assembly:
    """The parts of a message whose pieces are arriving."""

    def __init__(self, part_sizes: list[int], regions: list[memoryview]) -> None:
        self.parts = split_regions(part_sizes, regions)
        self.unfilled = deque(regions)

    def next_spaces(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self.unfilled:
                raise FramingError("more pieces than its message has room for")
            region = self.unfilled.popleft()
            if len(region) > size:
                self.unfilled.appendleft(region[size:])
            yield region[:size]
            size -= min(size, len(region))


class FrameReader:
    """Put bytes into `space()`, then call `advance`. Large regions are received in place."""

    def __init__(
        self,
        deliver: Deliver,
        allocate: Callable[[int], memoryview],
        max_message_bytes: int,
        open_shared: Callable[[int, int], memoryview] | None = None,
    ) -> None:
        self._deliver = deliver
        self._allocate = allocate
        self._max_message_bytes = max_message_bytes
        self._open_shared = open_shared
        self._inbox = memoryview(bytearray(_INBOX_BYTES))
        self._start = self._end = 0
        self._unfilled: deque[memoryview] = deque()
        self._when_filled: Callable[[], None] | None = None
        self._assemblies: dict[int, _Assembly] = {}

    def space(self) -> memoryview:
        return self._unfilled[0] if self._unfilled else self._inbox[self._end :]

    def mid_frame(self) -> bool:
        return bool(self._unfilled)

    def advance(self, count: int) -> None:
        if self._unfilled:
            self._mark_filled(count)
        else:
            self._end += count
        while (
            self._fill_from_inbox()
            if self._when_filled
            else self._start < self._end and self._read_envelope()
        ):
            pass
        if self._start:
            left = self._end - self._start
            if left:
                self._inbox[:left] = self._inbox[self._start : self._end]
            self._start, self._end = 0, left

    def feed(self, data: Buffer) -> None:
        view = memoryview(data)
        while view:
            space = self.space()
            count = min(len(space), len(view))
            space[:count] = view[:count]
            view = view[count:]
            self.advance(count)

    def _mark_filled(self, count: int) -> None:
        target = self._unfilled.popleft()
        if count < len(target):
            self._unfilled.appendleft(target[count:])

    def _fill_from_inbox(self) -> bool:
        while self._unfilled:
            count = min(len(self._unfilled[0]), self._end - self._start)
            if not count:
                return False
            self._unfilled[0][:count] = self._inbox[self._start : self._start + count]
            self._start += count
            self._mark_filled(count)
        finish, self._when_filled = self._when_filled, None
        if finish is not None:
            finish()
        return True

    def _read_envelope(self) -> bool:
        first = self._start + _LENGTH.size
        if first > self._end:
            return False
        (length,) = _LENGTH.unpack_from(self._inbox, self._start)
        if first + length <= self._end:
            self._start = first + length
            self._open(self._inbox[first : first + length])
            return True
        if length > MAX_ENVELOPE_BYTES:
            raise FramingError(f"an envelope of {length} bytes")
        if _LENGTH.size + length <= _INBOX_BYTES:
            return False
        self._start = first
        data = self._allocate(length)
        self._unfilled.append(data)
        self._when_filled = lambda: self._open(data)
        return True

    def _open(self, data: memoryview) -> None:
        try:
            envelope = Envelope.FromString(data)  # type: ignore[arg-type]
        except DecodeError:
            raise FramingError("an envelope that does not parse") from None
        if not envelope.part_sizes:
            self._deliver(envelope, ())
            return
        part_sizes = list(envelope.part_sizes)
        if envelope.pieces_id:
            self._assemble(envelope, part_sizes)
            return
        sizes = self._checked_region_sizes(part_sizes)
        if not envelope.shared_offsets:
            regions = [self._allocate(size) for size in sizes]
            self._unfilled.extend(regions)
        elif self._open_shared is not None and len(envelope.shared_offsets) == len(sizes):
            regions = list(map(self._open_shared, envelope.shared_offsets, sizes))
        else:
            raise FramingError("shared-memory offsets that match no parts")
        self._when_filled = lambda: self._deliver(envelope, split_regions(part_sizes, regions))

    def _checked_region_sizes(self, part_sizes: list[int]) -> list[int]:
        if sum(part_sizes) > self._max_message_bytes:
            raise FramingError(f"a message of {sum(part_sizes)} bytes, which is over max_message_bytes")
        return region_sizes(part_sizes)

    def _assemble(self, envelope: Envelope, part_sizes: list[int]) -> None:
        if announced := list(envelope.piece.part_sizes):
            regions = [self._allocate(size) for size in self._checked_region_sizes(announced)]
            self._assemblies[envelope.pieces_id] = _Assembly(announced, regions)
        assembly = self._assemblies.get(envelope.pieces_id)
        if assembly is None:
            raise FramingError("a piece of no message")
        if envelope.HasField("piece"):
            self._unfilled.extend(assembly.next_spaces(sum(part_sizes)))
            self._when_filled = lambda: None
        elif assembly.unfilled or list(map(len, assembly.parts)) != part_sizes:
            raise FramingError("a message that its pieces do not match")
        else:
            self._deliver(envelope, self._assemblies.pop(envelope.pieces_id).parts)
