"""For each operation: where its operands must be, and how its result then lies."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cudarpc._tensors import split_device
from cudarpc.sharding import _pieces
from cudarpc.sharding._layout import ShardedLayout, run, scatter
from cudarpc.sharding._placements import Broadcast, Partial, Placement, Split, axis_of, local_shapes
from cudarpc.sharding._reshaping import reshape_split_axes, resolved_shape

Operand = ShardedLayout | torch.Tensor | complex
Labels = Sequence[int | str | None]
"""A name for each axis. Axes that share one are split together. None marks one that is stretched."""


def reshape(x: ShardedLayout, wanted: Sequence[int]) -> ShardedLayout:
    shape, parts = resolved_shape(x.shape, wanted), len(x.pieces)
    placement = x.placement
    if isinstance(placement, Split):
        kept = reshape_split_axes(x.shape, shape, parts)
        axis: int | None = placement.axis
        if axis not in kept:
            spread = [each for each in kept if x.shape[each] > 1]
            axis = max(spread, key=lambda each: min(x.shape[each], parts), default=None)
            x = x.placed(Broadcast() if axis is None else Split(axis))
        placement = Broadcast() if axis is None else Split(kept[axis])
    pairs = zip(x.pieces, local_shapes(shape, placement, parts), strict=True)
    return x.run([(torch.reshape, (piece.reference, local)) for piece, local in pairs], shape, placement)


def transpose(x: ShardedLayout, first: int, second: int) -> ShardedLayout:
    first, second = (axis_of(axis, x.shape or (1,)) for axis in (first, second))
    swapped = {first: second, second: first}
    shape = [x.shape[swapped.get(axis, axis)] for axis in range(len(x.shape))]
    placement = x.placement
    if isinstance(placement, Split):
        placement = Split(swapped.get(placement.axis, placement.axis))
    return x.run(x.each(torch.transpose, first, second), shape, placement)


def total(x: ShardedLayout, dims: Sequence[int], keepdim: bool) -> ShardedLayout:
    axes = [axis_of(dim, x.shape or (1,)) for dim in dims] or list(range(len(x.shape)))
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"sum was given an axis twice, in {tuple(dims)}")
    remaining = [axis for axis in range(len(x.shape)) if keepdim or axis not in axes]
    if isinstance(x.placement, Partial) and not _is_inexact(x):  # summing would widen what has wrapped round
        x = x.placed(Broadcast())
    placement = x.placement
    if isinstance(placement, Split):
        placement = Partial() if placement.axis in axes else Split(remaining.index(placement.axis))
    shape = [1 if axis in axes else x.shape[axis] for axis in remaining]
    return x.run(x.each(torch.sum, axes, keepdim), shape, placement)


def mapped(x: ShardedLayout, function: Callable[[torch.Tensor], torch.Tensor]) -> ShardedLayout:
    if not isinstance(x.placement, Split):
        return x.computed_once(function)
    pieces = run(x.sites, [(_pieces.apply, (function, piece.reference)) for piece in x.pieces])
    found = [piece.shape for piece in pieces]
    shape = list(found[0])
    if len(shape) == len(x.shape):
        shape[x.placement.axis] = x.shape[x.placement.axis]
    if len(shape) != len(x.shape) or found != local_shapes(shape, x.placement, len(found)):
        raise ValueError(
            f"The function given to map made pieces of shapes {list(map(tuple, found))} from "
            f"{[tuple(piece.shape) for piece in x.pieces]}. On a split tensor it must keep the number of "
            "axes and the split axis's length, and the other axes must agree"
        )
    return ShardedLayout(torch.Size(shape), x.placement, pieces, x.home)


def elementwise(function: Callable[..., Any], *operands: Operand) -> ShardedLayout:
    lead = _lead(operands)
    shapes = [_shape(operand) for operand in operands]
    shape = _broadcast(shapes, f"{function.__name__} cannot broadcast the shapes {shapes}")
    if _is_linear(function, operands):
        return _combine(function, operands, [Partial()] * len(operands), lead, shape, Partial())
    labels = [_stretch_labels(each, shape) for each in shapes]
    return _by_labels(function, operands, labels, shape, range(-len(shape), 0))


def matmul(left: ShardedLayout | torch.Tensor, right: ShardedLayout | torch.Tensor) -> ShardedLayout:
    a, b = _shape(left), _shape(right)
    problem = f"Tensors of shapes {a} and {b} cannot be multiplied"
    if not a or not b or a[-1] != b[-2:][0]:
        raise RuntimeError(problem)
    batch = _broadcast([a[:-2], b[:-2]], problem)
    rows, columns = ["rows"] * (len(a) > 1), ["columns"] * (len(b) > 1)
    labels = [
        [*_stretch_labels(a[:-2], batch), *rows, "inner"],
        [*_stretch_labels(b[:-2], batch), "inner", *columns],
    ]
    shape = (*batch, *a[-2:-1], *b[1:][-1:])
    return _by_labels(torch.matmul, (left, right), labels, shape, [*range(-len(batch), 0), *rows, *columns])


def _by_labels(
    function: Callable[..., Any],
    operands: Sequence[Operand],
    labels: Sequence[Labels],
    shape: Sequence[int],
    result_labels: Labels,
) -> ShardedLayout:
    """Keeps the split of the largest operand that has one to keep."""
    splits = [
        (operand.shape.numel(), names[operand.placement.axis])
        for operand, names in zip(operands, labels, strict=True)
        if isinstance(operand, ShardedLayout) and isinstance(operand.placement, Split)
    ]
    usable = [split for split in splits if split[1] is not None]
    label = max(usable, key=lambda split: split[0])[1] if usable else None

    def along(names: Labels, otherwise: Placement) -> Placement:
        if label is None:
            return Broadcast()
        return Split(names.index(label)) if label in names else otherwise

    needed = [along(names, Broadcast()) for names in labels]
    return _combine(function, operands, needed, _lead(operands), shape, along(result_labels, Partial()))


def _combine(
    function: Callable[..., Any],
    operands: Sequence[Operand],
    needed: Sequence[Placement],
    lead: ShardedLayout,
    shape: Sequence[int],
    placement: Placement,
) -> ShardedLayout:
    def on_each_worker(operand: Operand, where: Placement) -> list[Any]:
        if isinstance(operand, torch.Tensor):
            operand = scatter(operand, lead.sites, where)
        if isinstance(operand, ShardedLayout):
            return [piece.reference for piece in operand.placed(where).pieces]
        return [operand] * len(lead.pieces)

    by_worker = zip(*map(on_each_worker, operands, needed), strict=True)
    return lead.run([(function, each) for each in by_worker], shape, placement)


def _lead(operands: Sequence[Operand]) -> ShardedLayout:
    """The operand whose devices the result takes: one that is under a budget, if there is one."""
    layouts = [operand for operand in operands if isinstance(operand, ShardedLayout)]
    first, last = ([piece.worker for piece in layout.pieces] for layout in (layouts[0], layouts[-1]))
    if first != last:
        raise ValueError(
            f"Both operands must be on the same workers in the same order, not {first} and {last}"
        )

    def rank(layout: ShardedLayout) -> tuple[bool, bool]:
        device, is_remat = split_device(layout.pieces[0].device)
        return is_remat, device != "cpu"

    return max(layouts, key=rank)


def _is_linear(function: Callable[..., Any], operands: Sequence[Operand]) -> bool:
    """Whether applying `function` to each term of a sum gives the terms of its result."""
    first, last = operands[0], operands[-1]
    sums = [
        each for each in operands if isinstance(each, ShardedLayout) and isinstance(each.placement, Partial)
    ]
    if not sums or not _is_inexact(sums[0]):
        return False
    if function in (operator.add, operator.sub, operator.neg):
        return len(sums) == len(operands) and sums[0].pieces[0].dtype == sums[-1].pieces[0].dtype
    factor = last if sums[0] is first else first if function is operator.mul else None
    scales = isinstance(factor, int | float) and factor != 0 and math.isfinite(factor)
    return scales and function in (operator.mul, operator.truediv)


def _is_inexact(x: ShardedLayout) -> bool:
    return x.pieces[0].dtype.is_floating_point or x.pieces[0].dtype.is_complex


def _shape(operand: Operand) -> tuple[int, ...]:
    return tuple(operand.shape) if isinstance(operand, ShardedLayout | torch.Tensor) else ()


def _broadcast(shapes: Sequence[tuple[int, ...]], problem: str) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)  # torch's imports its compiler, which takes seconds
    except ValueError:
        raise RuntimeError(problem) from None


def _stretch_labels(shape: Sequence[int], full: Sequence[int]) -> Labels:
    return [axis if shape[axis] == full[axis] else None for axis in range(-len(shape), 0)]
