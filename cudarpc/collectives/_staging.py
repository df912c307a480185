"""Conversions between users' tensors and the plain, contiguous ones that c10d takes."""

from typing import Any

import torch
import torch.distributed as dist

from cudarpc import remat
from cudarpc._base.device_sets import Devices
from cudarpc._devices.discovery import flat_bytes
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
    return (
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} by {carrier_of(tensor.device).type}"
    )


def require_writable(tensor: torch.Tensor) -> None:
    if any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ValueError(
            "The result cannot be written to an expanded tensor, whose elements overlap. Clone it"
        )


def bounds_of(tensor: torch.Tensor) -> Devices:
    return () if tensor.device.type == "cpu" else (tensor.device,)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, contiguous copy on the same device."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def stage(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`'s own memory if c10d can use it, and otherwise a copy."""
    plain = tensor.detach()
    if remat.is_remat(plain) or plain.is_conj() or plain.is_neg() or not plain.is_contiguous():
        plain = snapshot(plain)
    return plain.to(carrier_of(plain.device))


def write_back(tensor: torch.Tensor, staged: torch.Tensor) -> torch.Tensor:
    if (
        remat.is_remat(tensor)
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor.data_ptr() != staged.data_ptr()
    ):
        tensor.detach().copy_(staged)
    else:
        torch.autograd.graph.increment_version(tensor)
    return tensor


def as_numbers(staged: torch.Tensor) -> torch.Tensor:
    if staged.dtype == torch.bool:
        return flat_bytes(staged)
    return (torch.view_as_real(staged) if staged.is_complex() else staged).view(-1)
