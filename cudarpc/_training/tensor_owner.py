"""What a stand-in has done to the real tensor, on the worker that owns it. Each function takes that first."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._rpc.abandoned import wait_for_abandoned
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import beside, checksum, device_of, plain


def serve(function: Callable[..., Any], reference: RRef[torch.Tensor], *args: Any) -> Any:
    real = reference.local_value()
    wait_for_abandoned(lambda: [real])
    return function(real, *args)


def read(real: torch.Tensor) -> torch.Tensor:
    return plain(real.detach(), "cpu", copy=True)


def write(real: torch.Tensor, value: torch.Tensor) -> None:
    real.detach().copy_(value)


def write_unless_changed(real: torch.Tensor, value: torch.Tensor, expected: int) -> int | None:
    """Returns the new checksum, or None if `real` has neither the `expected` one nor these values."""
    if checksum(real.detach()) != expected and not torch.equal(read(real), value):
        return None
    write(real, value)
    return checksum(real.detach())


def view(real: torch.Tensor, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return operator.attrgetter(name)(torch.ops)(real.detach(), *args, **kwargs)


def rebind(real: torch.Tensor, value: torch.Tensor | RRef[torch.Tensor]) -> torch.Tensor:
    """`real.data = value`, which returns the old data. The strides stay, as the stand-in's must."""
    new = value.local_value().detach() if isinstance(value, RRef) else value
    if not isinstance(value, RRef) or _layout_of(new) != _layout_of(real):
        copy = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=new.device)
        new = beside(copy.copy_(new), real)
    if _layout_of(new) != _layout_of(real):
        raise RuntimeError("The .data of a view on another worker cannot be set. Write to it with copy_()")
    old, real.data = real.detach(), new
    return old


def _layout_of(tensor: torch.Tensor) -> object:
    return device_of(tensor), tensor.stride(), tensor.storage_offset()


def gradient(real: torch.Tensor) -> torch.Tensor | None:
    return real.grad


def set_gradient(real: torch.Tensor, value: torch.Tensor | None) -> None:
    real.grad = None if value is None else beside(value, real)


def add_gradient(real: torch.Tensor, value: torch.Tensor) -> None:
    real.requires_grad_().backward(beside(value, real))
