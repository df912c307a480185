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
from typing import Any

from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.memory_files import free_pages, map_again, new_memory_file
from cudarpc._base.reentry import tracked_lock
from cudarpc._base.sizes import format_size
from cudarpc._native.core import HeldBlock, ReceiveArenaBase, SendArenaBase, rewrite_pages

ARENA_BYTES = 128 << 30  # address space, not memory
_COPY_AT_ONCE = 8 << 20


def new_arena_file() -> int:
    return new_memory_file("cudarpc", ARENA_BYTES)


def _map(fd: int) -> mmap.mmap:
    memory = mmap.mmap(fd, ARENA_BYTES)
    _leave_out_of_core_dumps(memory, 0, ARENA_BYTES)
    return memory


def _leave_out_of_core_dumps(memory: mmap.mmap, offset: int, size: int) -> None:
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_DONTDUMP, offset, size)  # a dump would read all 128 GiB


class SendArena(SendArenaBase):
    """The sender's side: it owns the file, and the base class lends its blocks."""

    def __init__(self, fd: int) -> None:
        self._memory = _map(fd)
        super().__init__(self._memory)

    def _free_pages(self, offset: int, capacity: int) -> None:
        with contextlib.suppress(OSError):  # some sandboxes cannot punch holes
            self._memory.madvise(mmap.MADV_REMOVE, offset, capacity)


class ReceiveArena(ReceiveArenaBase):
    """The receiver's side. The base class gives a block back, unless there has been a fork or a death."""

    def __init__(self, fd: int) -> None:
        super().__init__(_map(fd))
        self._unsharing = tracked_lock()
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd).atexit = False
        _receive_arenas.add(self)

    def open(self, offset: int, size: int, stays_shared: bool = False) -> memoryview:
        """`stays_shared` is for a block that the sender goes on writing to."""
        if self._freed:
            self.return_freed()
        view = self._open(offset, size, stays_shared)
        if _forking:
            self._unshare(offset, self._held[offset])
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
        """Release the blocks that the base class has left."""
        with contextlib.suppress(IndexError):
            while True:
                self._release(self._freed.popleft())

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

    def _unshare(self, offset: int, block: HeldBlock) -> None:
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
            view = memoryview(holder)
            for start in range(0, len(view), _COPY_AT_ONCE):
                rewrite_pages(view[start : start + _COPY_AT_ONCE])
                free_pages(self._fd, offset + start, min(_COPY_AT_ONCE, block.capacity - start))

    def _share(self, offset: int, block: HeldBlock) -> None:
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
