"""The public functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, overload

import torch

from cudarpc._sizes import parse_size
from cudarpc.remat._checkpoints import Files, contents_for
from cudarpc.remat._coop import Coop
from cudarpc.remat._engine import Engine, engine_for
from cudarpc.remat._handle import Handle
from cudarpc.remat._modules import move_module
from cudarpc.remat._policy import Policy
from cudarpc.remat._steps import Planned
from cudarpc.remat._tensor import transfer

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)
Device = str | torch.device


@dataclass(frozen=True)
class Stats:
    """One device's accounts. The peak and the counts run from the last `reset_stats`."""

    budget: int | None
    policy: str | None
    resident_bytes: int
    pinned_bytes: int
    """The part of `resident_bytes` that cannot be evicted."""
    peak_bytes: int
    evictions: int
    planned_evictions: int
    """The part of `evictions` that followed the plan of a step that had been seen before."""
    recomputations: int
    offloaded_bytes: int
    """What is in host memory or on disk, and not resident."""
    offload_writes: int
    offload_reads: int


def set_budget(
    size: int | float | str | None, device: Device = "cpu", policy: Literal["dtr", "coop"] | None = None
) -> None:
    """Cap the bytes of the remat tensors that are resident on `device`, or lift the cap with None.

    It takes effect at once. If what cannot be evicted is more than `size`, this raises `BudgetError`
    and changes nothing. `policy` is "dtr", the default, or "coop".
    """
    if policy not in (None, "dtr", "coop"):
        raise ValueError(f"policy must be 'dtr' or 'coop', not {policy!r}")
    budget = None if size is None else parse_size(size, "The remat budget")
    engine = _engine(device)
    chosen: Policy | None = None
    if budget is not None:
        chosen = Coop(budget) if policy == "coop" else Planned(engine.pool, budget)
    engine.set_budget(budget, chosen)


def get_budget(device: Device = "cpu") -> int | None:
    """The budget of `device` in bytes, or None if it has none."""
    return _engine(device).pool.residence.budget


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
    """
    target, remat = _parse_target(device, offload)
    if isinstance(tensor_or_module, torch.Tensor):
        moved = transfer(tensor_or_module, target, remat=remat)
        if offload and isinstance(moved, Handle):
            moved._cell.engine.mark_weight(moved._cell, offload)
        return moved
    if isinstance(tensor_or_module, torch.nn.Module):
        move_module(tensor_or_module, target, remat=remat, offload=offload, contents={})
        return tensor_or_module
    raise TypeError(f"remat.to() takes a tensor or a module, not {type(tensor_or_module).__name__}")


def load(
    module: ModuleT, files: Files, device: Device, offload: bool = False, rename: Callable[[str], str] = str
) -> ModuleT:
    """As `to`, for a module built on the meta device, whose tensors are read from safetensors `files`.

    They are read one at a time, so with `offload` the module is never whole in memory. `files` is a file,
    a directory, or several. `rename` turns a name of the module's into the files' name for it.
    """
    target, remat = _parse_target(device, offload)
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"remat.load() takes a module, not {type(module).__name__}")
    move_module(module, target, remat=remat, offload=offload, contents=contents_for(module, files, rename))
    return module


def is_remat(t: object) -> bool:
    """Whether `t` is a tensor on a remat device."""
    return isinstance(t, Handle)


def device_of(t: torch.Tensor) -> str:
    """Text such as "cpu+remat", or "cpu" for a plain tensor. `t.device` is always the plain device."""
    _require_tensor(t, "device_of")
    return t._cell.engine.name if isinstance(t, Handle) else str(t.device)


def is_resident(t: torch.Tensor) -> bool:
    """Whether the data of `t` is in memory now. That of a plain tensor always is."""
    _require_tensor(t, "is_resident")
    return not isinstance(t, Handle) or t._cell.value.resident


def evict(t: torch.Tensor) -> bool:
    """Free the memory of `t` and its views until their next use.

    Returns False, and does nothing, if it is pinned, or has no recipe and cannot be offloaded.
    """
    cell = _require_remat(t, "evict")._cell
    with cell.engine.exclusive() as pool:
        if cell.value.evictable:
            pool.residence.evict(cell.value)
        elif pool.residence.offloading.may_leave(cell.value):
            pool.residence.offload(cell.value)
        return not cell.value.resident


def pin(t: torch.Tensor) -> None:
    """Bring `t` and its views into memory, and keep them there until `unpin`. Pins do not nest."""
    cell = _require_remat(t, "pin")._cell
    with cell.engine.exclusive() as pool:
        pool.set_pinned(cell.value, True)


def unpin(t: torch.Tensor) -> None:
    """Let `t` and its views be evicted again."""
    cell = _require_remat(t, "unpin")._cell
    with cell.engine.exclusive() as pool:
        pool.set_pinned(cell.value, False)


def stats(device: Device = "cpu") -> Stats:
    """The accounts of `device` as they are now."""
    with _engine(device).exclusive() as pool:
        residence = pool.residence
        return Stats(
            budget=residence.budget,
            policy=None if residence.policy is None else residence.policy.name,
            resident_bytes=residence.nbytes,
            pinned_bytes=residence.unevictable_bytes(),
            peak_bytes=residence.peak_bytes,
            evictions=residence.evictions,
            planned_evictions=residence.planned_evictions,
            recomputations=pool.replayer.recomputations,
            offloaded_bytes=residence.offloading.offloaded_bytes,
            offload_writes=residence.offloading.writes,
            offload_reads=residence.offloading.reads,
        )


def reset_stats(device: Device = "cpu") -> None:
    """Zero the counts, and let the peak start from what is resident now."""
    with _engine(device).exclusive() as pool:
        pool.residence.peak_bytes = pool.residence.nbytes
        pool.residence.evictions = pool.residence.planned_evictions = pool.replayer.recomputations = 0
        pool.residence.offloading.writes = pool.residence.offloading.reads = 0


def _engine(device: Device) -> Engine:
    return engine_for(_parse_device(device)[0])


def _parse_target(device: Device, offload: bool) -> tuple[torch.device, bool]:
    target, remat = _parse_device(device)
    if offload and not remat:
        raise ValueError(f"offload=True needs a remat device, such as '{device}+remat'")
    return target, remat


def _parse_device(device: Device) -> tuple[torch.device, bool]:
    """The device, indexed unless it is the CPU, and whether "+remat" followed it."""
    problem = f"device must be one such as 'cpu', 'cpu+remat' or 'cuda:1+remat', not {device!r}"
    if not isinstance(device, str | torch.device):
        raise TypeError(problem)
    text = str(device)
    try:
        parsed = torch.device(text.removesuffix("+remat"))
    except RuntimeError:
        raise ValueError(problem) from None
    remat = text.endswith("+remat")
    if parsed.type == "cpu":
        return torch.device("cpu"), remat
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == parsed.type else 0
    if (parsed.index or 0) >= count:
        raise ValueError(f"Cannot use {device!r}: this process sees {count} {parsed.type} device(s)")
    index = torch.accelerator.current_device_index() if parsed.index is None else parsed.index
    return torch.device(parsed.type, index), remat


def _require_tensor(t: object, function: str) -> None:
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"remat.{function}() takes a tensor, not {type(t).__name__}")


def _require_remat(t: torch.Tensor, function: str) -> Handle:
    _require_tensor(t, function)
    if not isinstance(t, Handle):
        raise ValueError(f"remat.{function}() takes a remat tensor, but this one is on {t.device}")
    return t
