"""Rectangular parts of a tensor, by which a weight is sharded, sent and stored."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

PIECE_BYTES = 1 << 20
"""So small that a copy of one piece hardly adds to a budget."""


class Box(NamedTuple):
    """A rectangular part of a tensor: its first index and its size along each dimension."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    def numel(self) -> int:
        return math.prod(self.shape)

    def narrow(self, dim: int, start: int, size: int) -> "Box":
        """As `Tensor.narrow`: `start` counts from this box's own first index."""
        return Box(_with(self.start, dim, self.start[dim] + start), _with(self.shape, dim, size))

    def overlap(self, other: "Box") -> "Box | None":
        """The elements that are in both, if there are any."""
        start = tuple(map(max, self.start, other.start))
        ends = map(min, self._ends(), other._ends())
        shape = tuple(end - first for first, end in zip(start, ends, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def take(self, count: int) -> tuple["Box", list["Box"]]:
        """The box of the first elements, at most `count` of them, and a stack of the boxes that remain.

        Popping that stack goes on in row-major order.
        """
        box, rest = self, []
        while box.numel() > count:
            dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
            size = max(1, count * box.shape[dim] // box.numel())
            rest.append(box.narrow(dim, size, box.shape[dim] - size))
            box = box.narrow(dim, 0, size)
        return box, rest

    def run_in(self, held: "Box") -> int | None:
        """The place of its first element among those of `held`, if it is one run of them."""
        if self == held:
            return 0
        first, is_wide = 0, False
        for start, size, own_start, length in zip(*self, *held, strict=True):
            if not 0 <= start - own_start <= length - size or (is_wide and size != length):
                return None
            first, is_wide = first * length + start - own_start, is_wide or size > 1
        return first

    def view(self, tensor: torch.Tensor, held: "Box | None" = None) -> torch.Tensor:
        """This box of `tensor`, which is the whole, or else the part `held` of the whole."""
        held = held or Box.whole(tensor.shape)
        for dim, size in enumerate(self.shape):
            if size != held.shape[dim]:
                tensor = tensor.narrow(dim, self.start[dim] - held.start[dim] if size else 0, size)
        return tensor

    def _ends(self) -> list[int]:
        return [first + size for first, size in zip(self.start, self.shape, strict=True)]


def pieces_of(tensor: torch.Tensor, max_bytes: int = PIECE_BYTES) -> Iterator[torch.Tensor]:
    """Detached views that cover `tensor` in row-major order. It may be under remat, or a stand-in."""
    tensor = tensor.detach()
    count = max(1, max_bytes // tensor.element_size())
    uncut = [Box.whole(tensor.shape)]
    while uncut:
        box, rest = uncut.pop().take(count)
        uncut += rest
        yield box.view(tensor)


def _with(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])
