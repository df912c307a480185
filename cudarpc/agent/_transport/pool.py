"""Reusable memory. A copy into fresh pages is about eight times slower than one into used pages."""

import contextlib
import mmap

from cudarpc._base.threads import has_headroom
from cudarpc._native.core import BufferPoolBase, total_size
from cudarpc._wire.memory import Buffer, copy_into


class BufferPool(BufferPoolBase):
    """Private memory for receiving, and for holding what cannot be sent yet. The base class lends it."""

    def copy_of(self, buffers: list[Buffer], leave_headroom: bool = False) -> memoryview:
        copy = self.take(total_size(buffers), leave_headroom)
        copy_into(copy, buffers)
        return copy

    def _fresh_block(self, capacity: int, leave_headroom: bool) -> mmap.mmap | None:
        try:
            block = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            return None
        if leave_headroom and not has_headroom():
            return None
        with contextlib.suppress(OSError):  # the kernel was built without them
            block.madvise(mmap.MADV_HUGEPAGE)
        return block
