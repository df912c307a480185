"""The public functions for budgets, statistics, and the residence of single tensors."""

from dataclasses import dataclass
from typing import Literal

import torch

from cudarpc._base.sizes import parse_size
from cudarpc.remat._frontend.arguments import Device, engine_of, require_remat, require_tensor
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._operators.engine import RematEngine, engine_for
from cudarpc.remat._operators.handle import Handle, PlainActivation
from cudarpc.remat._policies.coop import Coop
from cudarpc.remat._policies.steps import Planned
from cudarpc.remat._storage.capacity import free_bytes
from cudarpc.remat._tapes.survivors import is_survivor

_AUTO_SHARE = 0.85
# The heap lets the process outgrow the budget by a quarter, and on the CPU running out is fatal.
_AUTO_SHARE_ON_CPU = 0.7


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
    and changes nothing. `policy` is "dtr", the default, or "coop". A `size` of "auto" is what remat holds
    and the device has free, less headroom for kernels' workspaces and plain tensors.
    """
    if policy not in (None, "dtr", "coop"):
        raise ValueError(f"policy must be 'dtr' or 'coop', not {policy!r}")
    engine = engine_of(device)
    if size == "auto":
        size = _auto_budget(engine)
    budget = None if size is None else parse_size(size, "The remat budget")
    chosen: Policy | None = None
    if budget is not None:
        chosen = Coop(budget) if policy == "coop" else Planned(engine.pool, budget)
    engine.set_budget(budget, chosen)


def _auto_budget(engine: RematEngine) -> int:
    with engine.exclusive() as pool:
        residence = pool.residence
        held = max(residence.nbytes, residence.policy.arena_bytes if residence.policy else 0)
        free = free_bytes(engine.device)
        needed = residence.unevictable_bytes()
    share = _AUTO_SHARE_ON_CPU if engine.device_type == "cpu" else _AUTO_SHARE
    # Weights that fill most of the device have no temporaries, and leave a share of the rest.
    return needed + int((held + free - needed) * share)


def get_budget(device: Device = "cpu") -> int | None:
    """The budget of `device` in bytes, or None if it has none."""
    return engine_of(device).pool.residence.budget


def is_resident(t: torch.Tensor) -> bool:
    """Whether the data of `t` is in memory now. That of a plain tensor always is."""
    require_tensor(t, "is_resident")
    return not isinstance(t, Handle) or t._cell.value.resident


def evict(t: torch.Tensor) -> bool:
    """Free the memory of `t` and its views until their next use.

    Returns False, and does nothing, if it is pinned, or has no recipe and cannot be offloaded.
    """
    if _is_plain_by_plan(t):
        return False
    cell = require_remat(t, "evict")._cell
    with cell.engine.exclusive() as pool:
        cell.engine.end_tape()
        if cell.value.evictable:
            pool.residence.evict(cell.value)
        elif pool.residence.offloading.may_leave(cell.value):
            pool.residence.offload(cell.value)
        return not cell.value.resident


def pin(t: torch.Tensor) -> None:
    """Bring `t` and its views into memory, and keep them there until `unpin`. Pins do not nest."""
    if _is_plain_by_plan(t):
        return
    cell = require_remat(t, "pin")._cell
    with cell.engine.exclusive() as pool:
        cell.engine.end_tape()
        pool.set_pinned(cell.value, True)


def unpin(t: torch.Tensor) -> None:
    """Let `t` and its views be evicted again."""
    if _is_plain_by_plan(t):
        return
    cell = require_remat(t, "unpin")._cell
    with cell.engine.exclusive() as pool:
        pool.set_pinned(cell.value, False)


def _is_plain_by_plan(t: torch.Tensor) -> bool:
    """Whether `t` may be an activation or a gradient that a tape has made plain. If so, the tape ends."""
    engine = engine_for(t.device) if type(t) is torch.Tensor and not t.is_meta else None
    if engine is None:
        return isinstance(t, PlainActivation)
    was_taped = engine.tape is not None or engine.backward is not None
    engine.leave_tape()
    return was_taped or is_survivor(engine, t)


def stats(device: Device = "cpu") -> Stats:
    """The accounts of `device` as they are now."""
    with engine_of(device).exclusive() as pool:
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
    with engine_of(device).exclusive() as pool:
        pool.residence.peak_bytes = pool.residence.nbytes
        pool.residence.evictions = pool.residence.planned_evictions = pool.replayer.recomputations = 0
        pool.residence.offloading.writes = pool.residence.offloading.reads = 0
