"""Messages as a byte stream. Pure.

A frame is a little-endian uint32 length, an Envelope of that length, and the envelope's parts in
"regions": all the small parts together, then each large part. A region is one block of memory on
arrival. Sizes are checked before any memory is taken for them.
"""

import struct
from collections import deque
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import LARGE_PART, Buffer
from cudarpc.agent._transport.lane import Deliver

MAX_ENVELOPE_BYTES = 64 << 20

_LENGTH = struct.Struct("<I")
_INBOX_BYTES = 128 << 10


class FramingError(Exception):
    """The peer sent bytes that are no frame."""


def head_of(envelope: Envelope) -> bytes:
    data = envelope.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def lay_out(envelope: Envelope, parts: Sequence[Buffer]) -> list[list[Buffer]]:
    """Note the parts' sizes in `envelope`, and group the parts into regions."""
    envelope.part_sizes.extend(map(len, parts))
    small = [part for part in parts if 0 < len(part) < LARGE_PART]
    large = [[part] for part in parts if len(part) >= LARGE_PART]
    return [small, *large] if small else large


def frame(envelope: Envelope, parts: Sequence[Buffer]) -> list[Buffer]:
    regions = lay_out(envelope, parts) if parts else ()
    return [head_of(envelope), *(part for region in regions for part in region)]


def region_sizes(part_sizes: Sequence[int]) -> list[int]:
    small = sum(size for size in part_sizes if size < LARGE_PART)
    large = [size for size in part_sizes if size >= LARGE_PART]
    return [small, *large] if small else large


def split_regions(part_sizes: Sequence[int], regions: Sequence[memoryview]) -> list[Buffer]:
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

    def space(self) -> memoryview:
        return self._unfilled[0] if self._unfilled else self._inbox[self._end :]

    def advance(self, count: int) -> None:
        if self._unfilled:
            self._mark_filled(count)
        else:
            self._end += count
        while self._fill_from_inbox() if self._when_filled else self._read_envelope():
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
        if sum(part_sizes) > self._max_message_bytes:
            raise FramingError(f"a message of {sum(part_sizes)} bytes, which is over max_message_bytes")
        sizes = region_sizes(part_sizes)
        if not envelope.shared_offsets:
            regions = [self._allocate(size) for size in sizes]
            self._unfilled.extend(regions)
        elif self._open_shared is not None and len(envelope.shared_offsets) == len(sizes):
            regions = list(map(self._open_shared, envelope.shared_offsets, sizes))
        else:
            raise FramingError("shared-memory offsets that match no parts")
        self._when_filled = lambda: self._deliver(envelope, split_regions(part_sizes, regions))
