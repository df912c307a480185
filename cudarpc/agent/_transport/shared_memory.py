"""Shared memory for one direction of a lane.

The sender copies each region into a block of one large, sparse memfd, and the receiver's tensors
wrap the block. One descriptor serves any number of blocks, nothing appears in /dev/shm, and the
kernel frees it all when both processes are gone.

The file starts with a ring in which the receiver writes the offset of each block that it is done
with, so that giving a block back costs no message.

Before the receiver forks, it turns the blocks that it holds into private memory at the same addresses.
Parent and child then each have their own tensors, as with any other memory.
"""

import contextlib
import mmap
import os
import threading
import weakref
from collections import defaultdict
from typing import Any

from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.leases import Leases
from cudarpc._base.memory_files import free_pages, map_again, new_memory_file
from cudarpc._base.reentry import tracked_lock
from cudarpc._base.sizes import format_size, size_class
from cudarpc._native.core import FramingError, OffsetRing, cut, rewrite_pages, total_size, yield_cpu
from cudarpc._wire.memory import Buffer, copy_into
from cudarpc.agent._transport.pool import IdleBlocks

ARENA_BYTES = 128 << 30  # address space, not memory
_COPY_AT_ONCE = 8 << 20
_RING_ENTRIES = 1 << 16
_RING_BYTES = _RING_ENTRIES * 8


def new_arena_file() -> int:
    return new_memory_file("cudarpc", ARENA_BYTES)


def _map(fd: int) -> mmap.mmap:
    memory = mmap.mmap(fd, ARENA_BYTES)
    _leave_out_of_core_dumps(memory, 0, ARENA_BYTES)
    return memory


def _leave_out_of_core_dumps(memory: mmap.mmap, offset: int, size: int) -> None:
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_DONTDUMP, offset, size)  # a dump would read all 128 GiB


class SendArena:
    """The sender's side: it owns the file, and lends its blocks."""

    def __init__(self, fd: int) -> None:
        self._memory = _map(fd)
        self._view = memoryview(self._memory)
        self._ring = OffsetRing(self._view[:_RING_BYTES])
        self._lock = tracked_lock()
        self._lent: dict[int, int] = {}
        self._idle: IdleBlocks[int] = IdleBlocks()
        self._without_pages: defaultdict[int, list[int]] = defaultdict(list)
        self._unused_from = _RING_BYTES

    def store(self, regions: list[list[Buffer]]) -> list[int] | None:
        """Copy each region into a block and return the offsets, or None if the arena is full."""
        sizes = list(map(total_size, regions))
        capacities = [size_class(size) for size in sizes]
        with self._lock:
            self._collect_returns()
            offsets = [offset for offset in map(self._lend, capacities) if offset is not None]
            if len(offsets) < len(regions):
                for offset in offsets:
                    self._take_back(offset)
                return None
        for offset, size, region in zip(offsets, sizes, regions, strict=True):
            block = self._view[offset : offset + size]
            if size <= _COPY_AT_ONCE:
                copy_into(block, region)
                continue
            for index, run in enumerate(cut(region, _COPY_AT_ONCE)):
                copy_into(block[index * _COPY_AT_ONCE :], run)
                yield_cpu()
        return offsets

    def lend(self, size: int) -> tuple[int, memoryview]:
        """The offset and the memory of a block for the sender to fill in place."""
        with self._lock:
            offset = self._lend(size_class(size))
        if offset is None:
            raise MemoryError("the lane's shared memory is full")
        return offset, self._view[offset : offset + size]

    def trim(self) -> None:
        with self._lock:
            self._collect_returns()
            for capacity, offset in self._idle.take_stale():
                self._discard(offset, capacity)

    def _lend(self, capacity: int) -> int | None:
        if len(self._lent) >= _RING_ENTRIES:
            return None
        offset = self._idle.take(capacity)
        if offset is None and self._without_pages[capacity]:
            offset = self._without_pages[capacity].pop()
        if offset is None:
            if self._unused_from + capacity > ARENA_BYTES:
                return None
            offset = self._unused_from
            self._unused_from += capacity
        self._lent[offset] = capacity
        return offset

    def _collect_returns(self) -> None:
        while offset := self._ring.take():
            self._take_back(offset)

    def _take_back(self, offset: int) -> None:
        capacity = self._lent.pop(offset, 0)
        if capacity and not self._idle.put(capacity, offset):
            self._discard(offset, capacity)

    def _discard(self, offset: int, capacity: int) -> None:
        with contextlib.suppress(OSError):  # some sandboxes cannot punch holes
            self._memory.madvise(mmap.MADV_REMOVE, offset, capacity)
        self._without_pages[capacity].append(offset)


class _HeldBlock:
    """A block that the receiver has open."""

    __slots__ = ("capacity", "holder", "private", "refused", "stays_shared")

    def __init__(self, capacity: int, holder: object, stays_shared: bool) -> None:
        self.capacity = capacity
        self.holder = weakref.ref(holder)
        self.stays_shared = stays_shared
        self.private = self.refused = False


class ReceiveArena:
    """The receiver's side: it wraps the blocks that messages name, and gives them back."""

    def __init__(self, fd: int) -> None:
        self._memory = _map(fd)
        self._ring = OffsetRing(memoryview(self._memory)[:_RING_BYTES])
        self._held: dict[int, _HeldBlock] = {}
        self._leases: Leases[int] = Leases()
        self._unsharing = tracked_lock()
        self._sender_gone = False
        self._pid = os.getpid()
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd).atexit = False
        _receive_arenas.add(self)

    def open(self, offset: int, size: int, stays_shared: bool = False) -> memoryview:
        """`stays_shared` is for a block that the sender goes on writing to."""
        self.return_freed()
        if (
            offset < _RING_BYTES
            or offset % mmap.PAGESIZE
            or offset + size > ARENA_BYTES
            or offset in self._held
        ):
            raise FramingError(f"a shared block at {offset} that cannot be")
        view = self._leases.view(offset, self._memory, offset, size)
        self._held[offset] = block = _HeldBlock(size_class(size), view.obj, stays_shared)
        if _forking:
            self._unshare(offset, block)
        return view

    def close(self) -> None:
        """Free all but the blocks in use, which would otherwise keep the sender's whole pool alive."""
        self._sender_gone = True
        for offset, block in self._held.copy().items():
            if (holder := block.holder()) is not None:  # from now on nobody calls `return_freed`
                weakref.finalize(holder, self._release, offset).atexit = False
        self.return_freed()
        start = 0
        for offset, block in sorted(self._held.copy().items()):
            free_pages(self._fd, start, offset - start)
            start = offset + block.capacity
        free_pages(self._fd, start, ARENA_BYTES - start)

    def return_freed(self) -> None:
        """Give the sender the blocks that have been freed."""
        for offset in self._leases.take_all():
            self._release(offset)

    def unshare_all(self) -> None:
        for offset, block in self._held.copy().items():
            self._unshare(offset, block)

    def refused_bytes(self) -> int:
        """After `unshare_all`: the size of the blocks for which the system had no private memory."""
        return sum(
            block.capacity
            for block in self._held.copy().values()
            if block.refused and block.holder() is not None
        )

    def _unshare(self, offset: int, block: _HeldBlock) -> None:
        """The kernel copies each page as it is written to, so other threads may use the block meanwhile."""
        with self._unsharing:
            holder: Any = block.holder()
            if holder is None or block.private or block.stays_shared:
                return
            try:
                map_again(self._memory, self._fd, offset, block.capacity, mmap.MAP_PRIVATE)
            except OSError:  # the child finds out. The kernel may have unmapped the block before it refused
                block.refused = True
                self._share(offset, block)
                return
            block.private, block.refused = True, False
            for start in range(0, len(holder), _COPY_AT_ONCE):
                rewrite_pages(holder[start : start + _COPY_AT_ONCE])
                free_pages(self._fd, offset + start, min(_COPY_AT_ONCE, block.capacity - start))

    def _share(self, offset: int, block: _HeldBlock) -> None:
        map_again(self._memory, self._fd, offset, block.capacity, mmap.MAP_SHARED)
        _leave_out_of_core_dumps(self._memory, offset, block.capacity)

    def _release(self, offset: int) -> None:
        block = self._held.pop(offset, None)
        if block is None or os.getpid() != self._pid:
            return
        if block.private:
            self._share(offset, block)
        if self._sender_gone:
            free_pages(self._fd, offset, block.capacity)
        else:
            self._ring.put(offset)


_NO_MEMORY_TO_FORK = (
    "cudarpc ends this forked process, since the system refuses the memory to give it its own copy of {} of "
    "received tensors. Free them before the fork, or start the process with 'spawn'\n"
)
_receive_arenas: weakref.WeakSet[ReceiveArena] = weakref.WeakSet()
"""The arenas that this process receives through, or still has tensors in."""
_inherited: list[ReceiveArena] = []
"""Never freed, since a daemon may have closed their descriptors and used the numbers again."""
_forking: set[int] = set()
"""The threads that are about to fork. Meanwhile, a block that arrives is made private at once."""


def _before_fork() -> None:
    _forking.add(threading.get_ident())
    for arena in list(_receive_arenas):
        arena.unshare_all()


def _after_fork_in_child() -> None:
    _forking.clear()
    if refused := sum(arena.refused_bytes() for arena in _receive_arenas):
        # A hook cannot fail the fork, as the system would have if those tensors had been ordinary ones.
        with contextlib.suppress(OSError):
            os.write(2, _NO_MEMORY_TO_FORK.format(format_size(refused)).encode())
        os._exit(1)
    _inherited.extend(_receive_arenas)
    _receive_arenas.clear()


os.register_at_fork(
    before=lambda: uninterrupted(_before_fork),
    after_in_parent=lambda: _forking.discard(threading.get_ident()),
    after_in_child=_after_fork_in_child,
)
