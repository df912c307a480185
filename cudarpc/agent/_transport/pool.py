"""Reusable memory. A copy into fresh pages is about eight times slower than one into used pages."""

import contextlib
import mmap
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from cudarpc._base.leases import Leases
from cudarpc._base.sizes import format_size, size_class
from cudarpc._base.threads import has_headroom
from cudarpc._wire.memory import Buffer, copy_into

_Block = TypeVar("_Block")

_POOLED_FROM = 64 << 10
_IDLE_SECONDS = 5.0
_MAX_IDLE_BYTES = 1 << 30


class IdleBlocks(Generic[_Block]):
    """Blocks that wait for reuse, by size class. Safe without a lock."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, deque[tuple[_Block, float]]] = defaultdict(deque)

    def put(self, size: int, block: _Block) -> bool:
        """Keep `block`, unless too much is idle already."""
        idle_bytes = sum(each * len(blocks) for each, blocks in list(self._blocks.items()))
        if idle_bytes + size > _MAX_IDLE_BYTES:
            return False
        self._blocks[size].append((block, time.monotonic()))
        return True

    def take(self, size: int) -> _Block | None:
        try:
            return self._blocks[size].pop()[0]  # the latest is the likeliest to be in a cache
        except IndexError:
            return None

    def take_stale(self) -> Iterator[tuple[int, _Block]]:
        cutoff = time.monotonic() - _IDLE_SECONDS
        for size, blocks in list(self._blocks.items()):
            try:
                while blocks[0][1] < cutoff:
                    yield size, blocks.popleft()[0]
            except IndexError:
                continue


class BufferPool:
    """Private memory for receiving, and for holding what cannot be sent yet."""

    def __init__(self) -> None:
        self._idle: IdleBlocks[mmap.mmap] = IdleBlocks()
        self._leases: Leases[mmap.mmap] = Leases()

    def take(self, size: int, leave_headroom: bool = False) -> memoryview:
        """Raises MemoryError if there is no room, or with `leave_headroom` if little would be left."""
        if size < _POOLED_FROM:
            return memoryview(bytearray(size))
        self._collect()
        capacity = size_class(size)
        block = self._idle.take(capacity) or _fresh_block(capacity, leave_headroom)
        if block is None:
            self._idle = IdleBlocks()  # which frees those of other sizes
            if (block := _fresh_block(capacity, leave_headroom)) is None:
                raise MemoryError(f"no room for a buffer of {format_size(size)}")
        return self._leases.view(block, block, 0, size)

    def copy_of(self, buffers: list[Buffer], leave_headroom: bool = False) -> memoryview:
        copy = self.take(sum(map(len, buffers)), leave_headroom)
        copy_into(copy, buffers)
        return copy

    def trim(self) -> None:
        self._collect()
        for _ in self._idle.take_stale():
            pass

    def clear(self) -> None:
        self._idle, self._leases = IdleBlocks(), Leases()

    def _collect(self) -> None:
        for block in self._leases.take_all():
            self._idle.put(len(block), block)


def _fresh_block(size: int, leave_headroom: bool) -> mmap.mmap | None:
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        return None
    if leave_headroom and not has_headroom():
        return None
    with contextlib.suppress(OSError):  # the kernel was built without them
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
