"""What runs on the workers that have the pieces."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._rpc.api import rpc_async
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import device_of, to_device
from cudarpc._training.placement import Modes, for_caller
from cudarpc.futures import CUDAFuture, wait_all

Cut = tuple[int, int, int] | None
"""The arguments of `narrow`, or None for a whole piece."""


class RemotePiece(NamedTuple):
    """One worker's part of a sharded tensor."""

    reference: RRef[torch.Tensor]
    shape: torch.Size
    dtype: torch.dtype
    device: str

    @property
    def worker(self) -> str:
        return self.reference.owner_name()


def make(modes: Modes, device: str, function: Callable[..., Any], operands: Sequence[Any]) -> RemotePiece:
    """Keep `function(*operands)` here. Pieces and tensors among the operands are put on `device` first."""

    def here(operand: Any) -> Any:
        value = operand.local_value() if isinstance(operand, RRef) else operand
        return to_device(value, device) if isinstance(value, torch.Tensor) else value

    with modes.applied():
        result = function(*map(here, operands))
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"The function given to map must return a tensor, not {type(result).__name__}")
    return RemotePiece(RRef(result), result.shape, result.dtype, device_of(result))


def fetch(piece: RemotePiece, cut: Cut = None) -> CUDAFuture[torch.Tensor]:
    return rpc_async(piece.worker, _hand_over, (piece.reference, cut, torch.is_grad_enabled()))


def assemble(sources: Sequence[RemotePiece], cut: Cut, axis: int | None, device: str) -> torch.Tensor:
    """The same `cut` of every source, joined along `axis` or else summed."""
    fetches = [None if source.reference.is_owner() else fetch(source, cut) for source in sources]
    fetched = iter(wait_all([each for each in fetches if each is not None]))
    parts = [
        to_device(_cut(source.reference, cut) if each is None else next(fetched), device)
        for source, each in zip(sources, fetches, strict=True)
    ]
    if axis is not None:
        return torch.cat(parts, axis)
    return sum(parts[1:], parts[0]) if len(parts) > 1 else parts[0].clone()


def apply(function: Callable[[torch.Tensor], torch.Tensor], piece: torch.Tensor) -> torch.Tensor:
    return function(piece.clone())  # it may write to its argument, and a sharded tensor never changes


def keep(piece: torch.Tensor) -> torch.Tensor:
    return piece


def keep_slice(whole: torch.Tensor, axis: int, start: int, length: int) -> torch.Tensor:
    return whole.narrow(axis, start, length).clone()  # a view would keep the whole alive


def zeros(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_zeros(shape)


def pad(piece: torch.Tensor, axis: int, start: int, shape: Sequence[int]) -> torch.Tensor:
    return piece.new_zeros(shape).slice_scatter(piece, axis, start, start + piece.shape[axis])


def _cut(reference: RRef[torch.Tensor], cut: Cut) -> torch.Tensor:
    piece = reference.local_value()
    return piece if cut is None else piece.narrow(*cut)


def _hand_over(reference: RRef[torch.Tensor], cut: Cut, grad: bool) -> Any:
    with torch.set_grad_enabled(grad):
        part = _cut(reference, cut)
        return for_caller(part if grad else part.detach())
