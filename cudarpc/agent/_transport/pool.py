"""Reusable memory. A copy into fresh pages is about eight times slower than one into used pages."""

import mmap
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from cudarpc._sizes import size_class
from cudarpc._wire.memory import Buffer, copy_into

_Block = TypeVar("_Block")

_POOLED_FROM = 64 << 10
_IDLE_SECONDS = 5.0
_MAX_IDLE_BYTES = 1 << 30


def lease(memory: Any, offset: int, size: int, returned: Callable[..., object], *args: object) -> memoryview:
    """A view of `memory`. `returned(*args)` is called when it and everything made from it is gone.

    That happens on any thread, at any point of any code, so `returned` must take no lock.
    """
    holder = np.frombuffer(memory, np.uint8, size, offset)
    weakref.finalize(holder, returned, *args).atexit = False
    return holder.data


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

    def take(self, size: int) -> memoryview:
        if size < _POOLED_FROM:
            return memoryview(bytearray(size))
        capacity = size_class(size)
        block = self._idle.take(capacity) or _fresh_block(capacity)
        return lease(block, 0, size, _return_block, weakref.ref(self._idle), block)

    def copy_of(self, buffers: list[Buffer]) -> memoryview:
        copy = self.take(sum(map(len, buffers)))
        copy_into(copy, buffers)
        return copy

    def trim(self) -> None:
        for _ in self._idle.take_stale():
            pass

    def clear(self) -> None:
        self._idle = IdleBlocks()


def _return_block(pool: "weakref.ref[IdleBlocks[mmap.mmap]]", block: mmap.mmap) -> None:
    if idle := pool():
        idle.put(len(block), block)


def _fresh_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    try:
        block.madvise(mmap.MADV_HUGEPAGE)
    except OSError:  # the kernel was built without them
        return block
    return block
