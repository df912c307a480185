"""Reusable memory. A copy into fresh pages is about eight times slower than one into used pages."""

import contextlib
import mmap
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from cudarpc._base.sizes import size_class
from cudarpc._wire.memory import Buffer, copy_into

_Block = TypeVar("_Block")

_POOLED_FROM = 64 << 10
_IDLE_SECONDS = 5.0
_MAX_IDLE_BYTES = 1 << 30


class _Lease(weakref.ref[Any], Generic[_Block]):
    """A weak reference to a view that has been lent, which remembers its block."""

    block: _Block


class Leases(Generic[_Block]):
    """Views that are lent out, and the blocks behind those that have been freed since. Safe without a lock.

    A view is freed on any thread, at any point of any code. So all that happens then is an append to a deque,
    with no Python code that could need a lock or be cut short by Ctrl-C.
    """

    def __init__(self) -> None:
        self._lent: dict[int, _Lease[_Block]] = {}
        self.freed: deque[_Lease[_Block]] = deque()

    def lend(self, memory: Any, offset: int, size: int, block: _Block) -> memoryview:
        """A view of `memory`, which counts as freed when it and everything made from it is gone."""
        holder = np.frombuffer(memory, np.uint8, size, offset)
        lease: _Lease[_Block] = _Lease(holder, self.freed.append)
        lease.block = block
        self._lent[id(lease)] = lease
        return holder.data

    def take_freed(self) -> Iterator[_Block]:
        try:
            while self.freed:
                yield self._lent.pop(id(self.freed.popleft())).block
        except IndexError:  # another thread took the last
            return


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

    def take(self, size: int) -> memoryview:
        if size < _POOLED_FROM:
            return memoryview(bytearray(size))
        self._collect()
        capacity = size_class(size)
        block = self._idle.take(capacity) or _fresh_block(capacity)
        return self._leases.lend(block, 0, size, block)

    def copy_of(self, buffers: list[Buffer]) -> memoryview:
        copy = self.take(sum(map(len, buffers)))
        copy_into(copy, buffers)
        return copy

    def trim(self) -> None:
        self._collect()
        for _ in self._idle.take_stale():
            pass

    def clear(self) -> None:
        self._idle, self._leases = IdleBlocks(), Leases()

    def _collect(self) -> None:
        for block in self._leases.take_freed():
            self._idle.put(len(block), block)


def _fresh_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # the kernel was built without them
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
