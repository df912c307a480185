"""Conversions between users' tensors and the plain, contiguous ones that c10d takes."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist

from cudarpc._base import _torch
from cudarpc._base.device_sets import Devices
from cudarpc._devices.discovery import flat_bytes
from cudarpc._tensors import contiguous_copy, is_dtensor, is_wrapper
from cudarpc._wire.tensors import borrowed
from cudarpc.collectives._backends import carrier_of

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.SUM,  # Gloo has no average
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_REALS = _FLOATS | {torch.int8, torch.uint8, torch.int32, torch.int64}
_COMPLEX = {torch.complex64, torch.complex128}
_DTYPES = {
    "sum": _REALS | _COMPLEX,
    "avg": _FLOATS | _COMPLEX,
    "product": _REALS,
    "min": _REALS | {torch.bool},
    "max": _REALS | {torch.bool},
}


class Reduction:
    """A reduction such as "sum", checked against the dtype that it is for."""

    def __init__(self, op: Any, dtype: torch.dtype) -> None:
        self.name = str(getattr(getattr(op, "op", op), "name", op)).lower()
        if self.name not in _OPS:
            raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, not {op!r}")
        if dtype not in _DTYPES[self.name]:
            raise TypeError(f"The reduction {self.name!r} does not support {dtype}")

    def configure(self, options: Any) -> Any:
        options.reduceOp = _OPS[self.name]
        return options

    def finish(self, total: torch.Tensor, members: int) -> torch.Tensor:
        return total.div_(members) if self.name == "avg" else total


def describe(tensor: torch.Tensor) -> str:
    """What all members' tensors must have in common. It refuses one that cannot travel."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"A collective takes a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError("A collective takes dense tensors: not sparse, nested, quantized or meta ones")
    if is_dtensor(tensor):
        raise TypeError("A collective does not take a DTensor. Give it to_local() or full_tensor()")
    return (
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} by {carrier_of(tensor.device).type}"
    )


def prepare_to_overwrite(tensor: torch.Tensor) -> None:
    """Its graph will no longer say how its values were made, so a backward through it must raise."""
    if any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ValueError(
            "The result cannot be written to an expanded tensor, whose elements overlap. Clone it"
        )
    whole = tensor if (base := _torch.base_of(tensor)) is None else base
    if torch.is_grad_enabled() and whole.grad_fn is not None:
        _Overwritten.apply(whole)  # type: ignore[no-untyped-call]


class _Overwritten(torch.autograd.Function):
    """Stands in a tensor's graph where a collective has written to it."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "This backward has reached a tensor that a collective overwrote, and collectives are not "
            "differentiable. Give the collective `tensor.detach().clone()` to leave the tensor as it is, or "
            "`tensor.detach()` to overwrite it and get only this worker's gradient"
        )


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy, during which another thread may resize `tensor`."""
    return contiguous_copy(borrowed(tensor))


def bounds_of(tensor: torch.Tensor) -> Devices:
    return () if tensor.device.type == "cpu" else (tensor.device,)


def stage(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`'s own memory if c10d can use it, and otherwise a copy."""
    usable = _has_own_bytes(tensor) and tensor.is_contiguous()
    return (borrowed(tensor) if usable else snapshot(tensor)).to(carrier_of(tensor.device))


def write_back(tensor: torch.Tensor, staged: torch.Tensor) -> torch.Tensor:
    if tensor.shape != staged.shape:
        raise RuntimeError("A tensor was resized while a collective was overwriting it")
    if not _has_own_bytes(tensor) or tensor.data_ptr() != staged.data_ptr():
        tensor.detach().copy_(staged)
    else:
        torch.autograd.graph.increment_version(tensor)
    return tensor


def _has_own_bytes(tensor: torch.Tensor) -> bool:
    """Whether the bytes at its address are its values."""
    return not (is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg())


def as_numbers(staged: torch.Tensor) -> torch.Tensor:
    if staged.dtype == torch.bool:
        return flat_bytes(staged)
    return (torch.view_as_real(staged) if staged.is_complex() else staged).view(-1)
