"""Shared memory for one direction of a lane.

The sender copies each region into a block of one large, sparse memfd, and the receiver's tensors
wrap the block. One descriptor serves any number of blocks, nothing appears in /dev/shm, and the
kernel frees it all when both processes are gone.

The file starts with a ring in which the receiver writes the offset of each block that it is done
with, so that giving a block back costs no message.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections import defaultdict

from cudarpc._base.reentry import tracked_lock
from cudarpc._base.sizes import size_class
from cudarpc._native.core import FramingError, OffsetRing, cut, total_size, yield_cpu
from cudarpc._wire.memory import Buffer, copy_into
from cudarpc.agent._transport.pool import IdleBlocks, Leases

ARENA_BYTES = 128 << 30  # address space, not memory
_COPY_AT_ONCE = 8 << 20
_RING_ENTRIES = 1 << 16
_RING_BYTES = _RING_ENTRIES * 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc_mmap = _libc.mmap
_libc_mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1


def _free_pages(memory: mmap.mmap, offset: int, size: int) -> None:
    if size > 0:
        with contextlib.suppress(OSError):  # some sandboxes cannot punch holes
            memory.madvise(mmap.MADV_REMOVE, offset, size)


def _map(fd: int) -> mmap.mmap:
    memory = mmap.mmap(fd, ARENA_BYTES)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would read all 128 GiB
    return memory


def new_memory_file(name: str) -> int:
    """Conda's Pythons are built for a glibc so old that they have no `os.memfd_create`."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return fd


def new_arena_file() -> int:
    fd = new_memory_file("cudarpc")
    try:
        os.ftruncate(fd, ARENA_BYTES)
    except OSError:
        os.close(fd)
        raise
    return fd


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
        _free_pages(self._memory, offset, capacity)
        self._without_pages[capacity].append(offset)


class ReceiveArena:
    """The receiver's side: it wraps the blocks that messages name, and gives them back."""

    def __init__(self, fd: int) -> None:
        self._memory = _map(fd)
        self._ring = OffsetRing(memoryview(self._memory)[:_RING_BYTES])
        self._held: dict[int, tuple[int, weakref.ref[object]]] = {}
        self._leases: Leases[int] = Leases()
        self._sender_gone = False
        self._pid = os.getpid()
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd).atexit = False
        _receive_arenas.add(self)

    def open(self, offset: int, size: int) -> memoryview:
        self.return_freed()
        if (
            offset < _RING_BYTES
            or offset % mmap.PAGESIZE
            or offset + size > ARENA_BYTES
            or offset in self._held
        ):
            raise FramingError(f"a shared block at {offset} that cannot be")
        view = self._leases.lend(self._memory, offset, size, offset)
        self._held[offset] = (size_class(size), weakref.ref(view.obj))
        return view

    def close(self) -> None:
        """Free all but the blocks in use, which would otherwise keep the sender's whole pool alive."""
        self._sender_gone = True
        for offset, (_, reference) in self._held.copy().items():
            if (holder := reference()) is not None:  # from now on nobody calls `return_freed`
                weakref.finalize(holder, self._release, offset).atexit = False
        self.return_freed()
        start = 0
        for offset, (capacity, _) in sorted(self._held.copy().items()):
            _free_pages(self._memory, start, offset - start)
            start = offset + capacity
        _free_pages(self._memory, start, ARENA_BYTES - start)

    def return_freed(self) -> None:
        """Give the sender the blocks that have been freed."""
        for offset in self._leases.take_freed():
            self._release(offset)

    def _release(self, offset: int) -> None:
        held = self._held.pop(offset, None)
        if held is None or os.getpid() != self._pid:
            return
        if self._sender_gone:
            _free_pages(self._memory, offset, held[0])
        else:
            self._ring.put(offset)

    def blocks_in_use(self) -> list[object]:
        holders = (reference() for _, reference in self._held.copy().values())
        return [holder for holder in holders if holder is not None]

    def make_private(self) -> None:
        """In a forked child: its writes to a received tensor must not reach the parent."""
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for offset, (capacity, _) in self._held.copy().items():
            access = mmap.PROT_READ | mmap.PROT_WRITE
            _libc_mmap(base + offset, capacity, access, mmap.MAP_PRIVATE | _MAP_FIXED, self._fd, offset)


_receive_arenas: weakref.WeakSet[ReceiveArena] = weakref.WeakSet()


def receive_arenas() -> list[ReceiveArena]:
    """Every arena that this process still has tensors in or receives through."""
    return list(_receive_arenas)
