"""Moves tensors between devices, remat's among them. This is where the rest of cudarpc meets remat.

Loading remat changes torch, so it is loaded only for a remat tensor or a device such as "cuda:0+remat".
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from cudarpc._tensors.kinds import StandIn, is_dense
from cudarpc._tensors.remat_hooks import engines

Device = str | torch.device
Movable = TypeVar("Movable", bound=torch.Tensor | torch.nn.Module | PackedSequence)

_SUFFIX = "+remat"


@functools.cache
def _remat() -> Any:
    from cudarpc import remat

    return remat


def is_remat(value: object) -> bool:
    """Whether `value` is a tensor on a remat device."""
    return bool(engines) and _remat().is_remat(value)


def device_of(tensor: torch.Tensor) -> str:
    """Text such as "cuda:0", or "cuda:0+remat" for a remat tensor."""
    return f"{tensor.device}{_SUFFIX}" if is_remat(tensor) else str(tensor.device)


def split_device(device: Device) -> tuple[str, bool]:
    """The text before "+remat", and whether that followed. Nothing is checked: it may be another worker's."""
    text = str(device)
    return text.removesuffix(_SUFFIX), text.endswith(_SUFFIX)


def parse_device(device: Device) -> tuple[torch.device, bool]:
    """A device of this process, indexed unless it is the CPU, and whether "+remat" followed it."""
    problem = f"device must be one such as 'cpu', 'cpu+remat' or 'cuda:1+remat', not {device!r}"
    if not isinstance(device, str | torch.device):
        raise TypeError(problem)
    text, remat = split_device(device)
    try:
        parsed = torch.device(text)
    except RuntimeError:
        raise ValueError(problem) from None
    if parsed.type == "cpu":
        return torch.device("cpu"), remat
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == parsed.type else 0
    if (parsed.index or 0) >= count:
        raise ValueError(f"Cannot use {device!r}: this process sees {count} {parsed.type} device(s)")
    index = torch.accelerator.current_device_index() if parsed.index is None else parsed.index
    return torch.device(parsed.type, index), remat


def to_device(value: Movable, device: Device, offload: bool = False) -> Movable:
    """As `value.to(device)`, also onto a remat device and off one. `offload` counts only on such a device.

    Only dense tensors can be under remat. The others go to the plain device.
    """
    target, remat = (device, False) if isinstance(device, torch.device) else parse_device(device)
    if isinstance(value, torch.nn.Module):
        needs_remat = remat or any(map(is_remat, (*value.parameters(), *value.buffers())))
    else:
        needs_remat = is_remat(value) or (remat and is_dense(value))
    movable: Any = value
    return _remat().to(value, device, offload and remat) if needs_remat else movable.to(target)  # type: ignore[no-any-return]


def beside(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`tensor` on the device of `other`, under remat if that is."""
    return to_device(tensor, device_of(other) if is_remat(other) else other.device)


def plain(tensor: torch.Tensor, device: Device | None = None, *, copy: bool = False) -> torch.Tensor:
    """`tensor` with real memory in this process: neither under remat nor a stand-in. It is differentiable.

    It is on `device`, by default its own. With `copy` it shares no memory with `tensor`.
    """
    device = tensor.device if device is None else device
    if is_remat(tensor):
        return to_device(tensor, device)
    return tensor.to(device, copy=copy or isinstance(tensor, StandIn))


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in row-major order, in a new plain tensor on its device. It has no graph."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def allow_mixing(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Let plain tensors meet those of `device`, if it is a remat one. As a block, only until its end."""
    text, remat = split_device(device)
    return _remat().allow_mixing(device=text) if remat else contextlib.nullcontext()


def budget_of(device: Device) -> int | None:
    """Remat's budget on `device`, in bytes, if it has one."""
    return _remat().get_budget(device) if engines else None


def idle_reader(weights: Iterable[torch.Tensor]) -> Callable[[], None]:
    """A function that starts to read those of `weights` that are then offloaded into the page cache."""
    return _remat()._IdleReader(weights).start if engines else lambda: None
