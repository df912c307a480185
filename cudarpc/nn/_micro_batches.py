"""Cuts a pipeline's arguments into micro-batches, and joins their outputs."""

from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import map_tensors, put_together, take_apart, tensors_in


def split(arguments: Any, count: int) -> tuple[list[Any], list[float]]:
    """Up to `count` copies of `arguments` with some of the rows each, and each one's share of the rows."""
    if count == 1:
        return [arguments], [1.0]
    tensors = [tensor for tensor in tensors_in(arguments) if tensor.dim()]
    batched = [tensor for tensor in tensors if len(tensor) != 1]
    sizes = {len(tensor) for tensor in batched or tensors}
    if len(sizes) != 1:
        raise ValueError(
            f"To be cut into {count} micro-batches, the tensor arguments must have one size, or 1, in their "
            f"first dimension, but they have {sorted(sizes)}"
        )
    rows = sizes.pop()
    count = min(count, rows)
    if count <= 1:
        return [arguments], [1.0]
    pieces = {id(tensor): tensor.tensor_split(count) for tensor in batched}

    def micro_batch(index: int) -> Any:
        return map_tensors(
            lambda t: pieces[id(t)][index] if id(t) in pieces else t, arguments, (torch.Tensor,)
        )

    return list(map(micro_batch, range(count))), [len(piece) / rows for piece in pieces[id(batched[0])]]


def join(outputs: list[Any]) -> Any:
    """Tensors are concatenated, or stacked if they are scalars. Other values become lists."""
    return _torch.pytree.tree_map(_join, *outputs)


def _join(*pieces: Any) -> Any:
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces) if pieces[0].dim() else torch.stack(pieces)
    if tensors_in(pieces[0]):
        return put_together(_torch.pytree.tree_map(_join_field, *map(take_apart, pieces)))
    return None if all(piece is None for piece in pieces) else list(pieces)


def _join_field(*pieces: Any) -> Any:
    """In an object, a field on which the micro-batches agree stays as it is."""
    first = pieces[0]
    if not tensors_in(first) and all(piece is first or (piece == first) is True for piece in pieces):
        return first
    return _join(*pieces)
