"""Rematerialization: tensors that are evicted when a memory budget is full, and recomputed on demand.

    remat.set_budget("2GiB", device="cuda")
    model = remat.to(model, "cuda+remat")
    model(remat.to(batch, "cuda+remat")).sum().backward()

docs/remat.md is the manual, and docs/architecture.md has a map of this package.
"""

from cudarpc.remat._frontend.budgets import (
    evict,
    get_budget,
    is_resident,
    pin,
    reset_stats,
    set_budget,
    stats,
    unpin,
)
from cudarpc.remat._frontend.checkpoints import load, save
from cudarpc.remat._frontend.compiler import keep_out_of_graphs as _keep_out_of_graphs
from cudarpc.remat._frontend.functions import allow_mixing, device_of, is_remat, manage, to
from cudarpc.remat._frontend.idle_reading import IdleReader as _IdleReader  # noqa: F401
from cudarpc.remat._frontend.profiling import profile
from cudarpc.remat._graph.errors import BudgetError

__all__ = [
    "BudgetError",
    "allow_mixing",
    "device_of",
    "evict",
    "get_budget",
    "is_remat",
    "is_resident",
    "load",
    "manage",
    "pin",
    "profile",
    "reset_stats",
    "save",
    "set_budget",
    "stats",
    "to",
    "unpin",
]

_keep_out_of_graphs(map(globals().get, __all__))
