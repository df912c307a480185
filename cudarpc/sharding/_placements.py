"""How pieces make up a tensor."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, repr=False)
class Split:
    """Each worker has a slice along `axis`, cut as by `torch.tensor_split`."""

    axis: int

    def __post_init__(self) -> None:
        if isinstance(self.axis, bool) or not hasattr(self.axis, "__index__"):
            raise TypeError(f"Split takes the number of an axis, not {self.axis!r}")

    def __repr__(self) -> str:
        return f"Split({self.axis})"


@dataclass(frozen=True)
class Broadcast:
    """Each worker has the whole tensor."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum of the workers' pieces, each of which has its full shape."""


Placement = Split | Broadcast | Partial


def axis_of(axis: int, shape: Sequence[int]) -> int:
    """`axis` counted from the front."""
    if not -len(shape) <= operator.index(axis) < len(shape):
        raise IndexError(f"A tensor of shape {tuple(shape)} has no axis {axis}")
    return operator.index(axis) % len(shape)


def checked(placement: Placement, shape: Sequence[int]) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be Split(axis), Broadcast() or Partial(), not {placement!r}")
    return Split(axis_of(placement.axis, shape)) if isinstance(placement, Split) else placement


def slices(length: int, parts: int) -> list[tuple[int, int]]:
    """The start and the length of each part of a split axis."""
    lengths = [length // parts + (part < length % parts) for part in range(parts)]
    return list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))


def local_shapes(shape: Sequence[int], placement: Placement, parts: int) -> list[torch.Size]:
    if not isinstance(placement, Split):
        return [torch.Size(shape)] * parts
    axis = placement.axis
    return [
        torch.Size([*shape[:axis], length, *shape[axis + 1 :]]) for _, length in slices(shape[axis], parts)
    ]
