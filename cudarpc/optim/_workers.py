"""The workers' optimizers behind one DistributedOptimizer, and which parameters each has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc._rpc.api import rpc_async
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.contexts import open_context_id
from cudarpc._training.local_copies import fetch_remote_writes, send_local_writes
from cudarpc.futures import CUDAFuture, wait_all
from cudarpc.optim._claims import WeightId
from cudarpc.optim._local import LocalOptimizer, Settings, build
from cudarpc.optim._state_dicts import Group


class WorkerOptimizers:
    """The optimizers on the workers, as the caller sees them."""

    def __init__(self, optimizer_class: Callable[..., torch.optim.Optimizer], args: Any, kwargs: Any) -> None:
        self.defaults: dict[str, Any] = {}
        self.group_sizes: list[int] = []
        self.positions: dict[str, list[int]] = {}
        """Where each worker's parameters come among all."""
        self.weights: set[WeightId] = set()
        self.unscaled: list[int | None] = []
        """The context whose gradients `GradScaler` has unscaled since the last step, or None for `.grad`."""
        self._recipe = optimizer_class, args, kwargs
        self._optimizers: list[RRef[LocalOptimizer]] = []

    def add_groups(self, groups: list[Group], earlier: Settings) -> Settings:
        """Returns every group's settings, with the optimizer's defaults. `earlier` is of those it has."""
        references = [each for group in groups for each in group["params"]]
        newcomers = [
            owner for owner in dict.fromkeys(map(RRef.owner_name, references)) if owner not in self.positions
        ]
        optimizer_class, args, kwargs = self._recipe
        empty: list[Group] = [settings | {"params": []} for settings in earlier]
        built = wait_all(
            rpc_async(owner, build, (optimizer_class, empty + [_own(g, owner) for g in groups], args, kwargs))
            for owner in newcomers
        )
        for group in groups if self._optimizers else ():
            settings, *_ = self.call_each("add_group", [(_own(group, owner),) for owner in self.positions])
        if not self._optimizers:
            _, self.defaults, settings = built[0]
        self._optimizers += [optimizer for optimizer, _, _ in built]
        for position, reference in enumerate(references, sum(self.group_sizes)):
            self.positions.setdefault(reference.owner_name(), []).append(position)
        self.group_sizes += [len(group["params"]) for group in groups]
        found = zip(self.positions, self.call("parameter_ids"), strict=True)
        self.weights = {(owner, each) for owner, ids in found for each in ids}
        return settings  # type: ignore[no-any-return]

    def unscale(self, factor: float) -> bool:
        self.unscaled = [open_context_id()]
        return all(self.call("unscale", *self.unscaled, factor))

    def call(self, method: str, *args: Any, timeout: float = -1) -> list[Any]:
        return self.call_each(method, [args] * len(self._optimizers), timeout)

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]], timeout: float = -1) -> list[Any]:
        """Call each worker's optimizer with its own arguments, all at once."""
        send_local_writes()
        results = self._call_each(method, arguments, timeout)
        fetch_remote_writes()
        return results

    def _call_each(self, method: str, arguments: Sequence[tuple[Any, ...]], timeout: float) -> list[Any]:
        futures: list[CUDAFuture[Any]] = []
        here = None
        for optimizer, args in zip(self._optimizers, arguments, strict=True):
            if optimizer.is_owner():
                here = getattr(optimizer.local_value(), method), args, len(futures)
            else:
                futures.append(optimizer.rpc_async(timeout).serve(method, *args))
        if here is None:
            return wait_all(futures)
        run, args, index = here
        try:
            own = run(*args)  # on this thread, whose streams are those that made the gradients
        finally:
            results = wait_all(futures)
        return [*results[:index], own, *results[index:]]


def _own(group: Group, worker: str) -> Group:
    return group | {"params": [each for each in group["params"] if each.owner_name() == worker]}
