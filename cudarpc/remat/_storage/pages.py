"""Host memory for the outputs that kernels can be told where to write. Freed pages stay warm for the next."""

import mmap
import weakref
from collections import deque

import torch

from cudarpc.remat._graph.values import Value
from cudarpc.remat._policies.arena import Arena
from cudarpc.remat._storage.layout import Layout


class _BlockReference(weakref.ref[memoryview]):
    """A weak reference to the memory of one storage. It costs a third of a finalizer."""

    __slots__ = ("block",)
    block: Value


_references: dict[int, _BlockReference] = {}  # only one that is itself alive is called back


class Pages:
    """One mapping, filled from its start. Only what has been written takes memory."""

    def __init__(self, nbytes: int) -> None:
        nbytes = _whole_pages(nbytes)
        self._mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        self._memory = memoryview(self._mapping)
        self._arena = Arena(nbytes)
        self._freed: deque[Value] = deque()  # a storage may die on any thread
        self._closed = False

    def take(self, nbytes: int, layout: Layout) -> torch.Tensor | None:
        """A tensor whose storage cannot grow. Its pages come back when the last tensor on them has gone."""
        self._collect()
        block = Value(_whole_pages(nbytes))
        if nbytes % layout.dtype.itemsize or not self._arena.allocate(block, from_start=True):
            return None
        assert block.address is not None
        view = self._memory[block.address : block.address + nbytes]
        reference = _BlockReference(view, self._note_freed)
        reference.block = block
        _references[id(reference)] = reference
        tensor = torch.frombuffer(view, dtype=layout.dtype).as_strided(
            layout.shape, layout.strides, layout.offset
        )
        return layout.with_bits(tensor) if layout.conjugate or layout.negative else tensor

    def holes(self) -> list[tuple[int, int]]:
        """The start and end of each free stretch, beginning with those that would be used last."""
        self._collect()
        return self._arena.holes[::-1]

    def give_back(self, start: int, end: int) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)

    def give_back_all(self) -> None:
        for hole in self.holes():
            self.give_back(*hole)

    def close(self) -> None:
        """Nothing more will be taken. The mapping itself goes with its last storage."""
        self._closed = True
        self.give_back_all()

    def _note_freed(self, reference: _BlockReference) -> None:
        block = _references.pop(id(reference)).block
        assert block.address is not None
        if self._closed:
            self.give_back(block.address, block.address + block.nbytes)
        else:
            self._freed.append(block)

    def _collect(self) -> None:
        while self._freed:
            self._arena.free(self._freed.popleft())


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
