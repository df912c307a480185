"""The public functions that move tensors and modules to remat devices, and say where they are."""

from typing import TypeVar, overload

import torch

from cudarpc.remat._frontend.arguments import Device, engine_of, parse_target, require_tensor
from cudarpc.remat._frontend.budgets import set_budget
from cudarpc.remat._frontend.mixing import MixingSetting
from cudarpc.remat._frontend.modules import move_module
from cudarpc.remat._frontend.tensor import transfer
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._operators.handle import Handle

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)


@overload
def to(tensor_or_module: torch.Tensor, device: Device, offload: bool = False) -> torch.Tensor: ...
@overload
def to(tensor_or_module: ModuleT, device: Device, offload: bool = False) -> ModuleT: ...
def to(
    tensor_or_module: torch.Tensor | ModuleT, device: Device, offload: bool = False
) -> torch.Tensor | ModuleT:
    """Move to a device such as "cpu+remat" or "cuda:1+remat", or back to a plain one such as "cpu".

    As with `.to()`, a module moves in place and a tensor is copied, differentiably. With `offload`, its
    weights, gradients and optimizer state may leave for host memory or disk when the budget is full.
    Moving a module allows mixing on that device, because libraries make plain tensors beside its own.
    """
    target, remat = parse_target(device, offload)
    if isinstance(tensor_or_module, torch.Tensor):
        moved = transfer(tensor_or_module, target, remat=remat)
        if offload and isinstance(moved, Handle):
            moved._cell.engine.mark_weight(moved._cell, offload)
        return moved
    if isinstance(tensor_or_module, torch.nn.Module):
        move_module(tensor_or_module, target, remat=remat, offload=offload, contents={})
        return tensor_or_module
    raise TypeError(f"remat.to() takes a tensor or a module, not {type(tensor_or_module).__name__}")


def manage(module: ModuleT, budget: int | float | str | None = "auto", offload: bool = False) -> ModuleT:
    """Set the budget of the device of `module`, and move it to that remat device, as `to` does.

    "auto" is the memory that the device has free, less some headroom. If this raises, nothing has changed.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"remat.manage() takes a module, not {type(module).__name__}")
    engine = engine_of(_only_device_of(module))
    before = engine.pool.residence.budget, engine.pool.residence.policy
    # Weights that stay in memory only change hands, and "auto" counts them as available once they have.
    set_budget(None if budget == "auto" and not offload else budget, engine.device)
    try:
        to(module, engine.name, offload)
    except BaseException:
        _restore_budget(engine.device, *before)
        raise
    if budget == "auto":
        set_budget(budget, engine.device)
    return module


def allow_mixing(allowed: bool = True, device: Device = "cpu") -> MixingSetting:
    """Let plain and remat tensors of `device` be combined anywhere, in every thread.

    As a `with` block it lasts until the block ends.
    """
    if not isinstance(allowed, bool):
        raise TypeError(f"allowed must be True or False, not {allowed!r}. A device is given as device=")
    return MixingSetting(engine_of(device), allowed)


def is_remat(t: object) -> bool:
    """Whether `t` is a tensor on a remat device."""
    return isinstance(t, Handle)


def device_of(t: torch.Tensor) -> str:
    """Text such as "cpu+remat", or "cpu" for a plain tensor. `t.device` is always the plain device."""
    require_tensor(t, "device_of")
    return t._cell.engine.name if isinstance(t, Handle) else str(t.device)


def _only_device_of(module: torch.nn.Module) -> torch.device:
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    if any(device.type == "meta" for device in devices):
        raise ValueError("remat.manage() needs a module with data. Fill a meta module with remat.load()")
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"remat.manage() takes a module on one device, but this one is on {names}")
    return devices.pop() if devices else torch.device("cpu")


def _restore_budget(device: torch.device, budget: int | None, policy: Policy | None) -> None:
    set_budget(budget, device, "coop" if policy is not None and policy.name == "coop" else None)
