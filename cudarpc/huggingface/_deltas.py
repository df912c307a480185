"""Keeps a tensor as its difference from an earlier one, bit for bit.

Each token's attention mask is the last one's and a column more, so whole copies would grow quadratically.
"""

import math
from typing import NamedTuple

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class BitRuns(NamedTuple):
    """The exclusive or of two tensors' bits, in run-length encoding."""

    shape: torch.Size
    dtype: torch.dtype
    values: torch.Tensor
    counts: torch.Tensor


def encoded(tensor: torch.Tensor, earlier: torch.Tensor | None) -> BitRuns | torch.Tensor:
    """The tensor itself, if that is smaller."""
    if tensor.itemsize not in _BITS or tensor.layout != torch.strided:
        return tensor
    bits = tensor.view(_BITS[tensor.itemsize]).clone(memory_format=torch.contiguous_format)
    _toggle(bits, earlier)
    values, counts = torch.unique_consecutive(bits.view(-1), return_counts=True)
    if values.nbytes + counts.nbytes >= tensor.nbytes:
        return tensor
    return BitRuns(
        tensor.shape, tensor.dtype, values.clone(), counts.clone()
    )  # torch leaves them room for all


def decoded(kept: BitRuns | torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    if not isinstance(kept, BitRuns):
        return kept
    bits = kept.values.repeat_interleave(kept.counts, output_size=math.prod(kept.shape)).view(kept.shape)
    _toggle(bits, earlier)
    return bits.view(kept.dtype)


def _toggle(bits: torch.Tensor, earlier: torch.Tensor | None) -> None:
    """Where the two overlap."""
    if earlier is None or earlier.layout != torch.strided:
        return
    if (earlier.dim(), earlier.itemsize) == (bits.dim(), bits.itemsize):
        corner = tuple(map(slice, map(min, bits.shape, earlier.shape)))
        bits[corner].bitwise_xor_(earlier[corner].view(bits.dtype))
