"""A pool of pinned host memory that knows how much is really pinned.

Torch's pinned allocator rounds each block up to a power of two, and keeps freed blocks pinned. So the pool
asks it only for slabs of such sizes, keeps them, and shares them out. A value may lie in several pieces.
"""

import weakref
from collections import deque
from collections.abc import Callable

import torch

from cudarpc.remat._graph.values import Value
from cudarpc.remat._policies.arena import ALIGNMENT, Arena

_LEAST_SLAB = 1 << 20
_GROWTH = 8  # a new slab is at least this part of the pool, so that there are few

_Block = tuple[Arena, Value]


class PinnedPool:
    """Slabs of pinned memory. The caller holds the engine's lock, but room may be freed on any thread."""

    def __init__(self, room: Callable[[int], int]) -> None:
        """`room` says how much more may be pinned, given what the pool has."""
        self._room = room
        self.nbytes = 0
        self._slabs: dict[Arena, torch.Tensor] = {}
        self._freed: deque[_Block] = deque()

    def take(self, nbytes: int, owner: object) -> list[torch.Tensor] | None:
        """Vectors of `nbytes` in all, for as long as `owner` lives. None if there is no room for them."""
        while self._freed:
            arena, block = self._freed.popleft()
            arena.free(block)
        blocks: list[_Block] = []
        pieces = []
        while nbytes and (slab := self._slab_for(nbytes)) is not None:
            block = Value(min(nbytes, _largest_hole(slab)))
            slab.allocate(block, from_start=True)
            assert block.address is not None
            blocks.append((slab, block))
            pieces.append(self._slabs[slab][block.address : block.address + block.nbytes])
            nbytes -= block.nbytes
        if nbytes:
            self._freed += blocks
            return None
        weakref.finalize(owner, self._freed.extend, blocks).atexit = False
        return pieces

    def _slab_for(self, nbytes: int) -> Arena | None:
        """One with room for all of `nbytes` or for a large piece, else a new one, else any with room."""
        roomiest = max(self._slabs, key=_largest_hole, default=None)
        room = 0 if roomiest is None else _largest_hole(roomiest)
        if room >= min(nbytes, _LEAST_SLAB):
            return roomiest
        return self._grow(nbytes) or (roomiest if room else None)

    def _grow(self, nbytes: int) -> Arena | None:
        most = min(max(nbytes, _LEAST_SLAB, self.nbytes // _GROWTH), self._room(self.nbytes))
        if most < ALIGNMENT:
            return None
        size = 1 << (most.bit_length() - 1)
        try:
            with torch.inference_mode(False):  # it outlives the caller's mode
                memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # the driver may refuse to pin more
            return None
        self.nbytes += size
        self._slabs[arena := Arena(size)] = memory
        return arena


def _largest_hole(arena: Arena) -> int:
    return max((end - start for start, end in arena.holes), default=0)
