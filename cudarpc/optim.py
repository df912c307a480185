"""An optimizer for parameters that are on several workers."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from cudarpc import remat
from cudarpc._api import rpc_async
from cudarpc._refs.rref import RRef
from cudarpc.autograd._api import get_gradients, in_context
from cudarpc.futures import CUDAFuture, wait_all

__all__ = ["DistributedOptimizer"]

_Group = dict[str, Any]
_stepping = threading.Lock()  # several trainers' optimizers may share this worker's parameters


class DistributedOptimizer:
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of `params_rref`.

    `params_rref` is a list of references to parameters, or of groups, such as `{"params": [...], "lr": 0.1}`.
    Steps on one worker run one at a time.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[RRef[Any]] | Iterable[_Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        groups = _groups_of(params_rref)
        self._group_sizes = [len(group["params"]) for group in groups]
        self._positions: defaultdict[str, list[int]] = defaultdict(list)
        """Where each worker's parameters come among all."""
        for position, reference in enumerate(each for group in groups for each in group["params"]):
            self._positions[reference.owner_name()].append(position)
        building = []
        for owner in self._positions:
            own = [g | {"params": [p for p in g["params"] if p.owner_name() == owner]} for g in groups]
            building.append(rpc_async(owner, _build, (optimizer_class, own, args, kwargs)))
        self._optimizers: list[RRef[_LocalOptimizer]] = wait_all(building)

    def step(self, context_id: int | None = None) -> None:
        """Update the parameters from the gradients in that context, or with none from their `.grad`."""
        with in_context(context_id):
            self._on_each("step", [(context_id,)] * len(self._optimizers))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` of every parameter."""
        self._on_each("zero_grad", [(set_to_none,)] * len(self._optimizers))

    def state_dict(self) -> dict[str, Any]:
        """What one optimizer would give if it had all the parameters, in plain CPU tensors."""
        parts = self._on_each("state_dict", [()] * len(self._optimizers), timeout=0)
        state = {
            positions[index]: value
            for positions, part in zip(self._positions.values(), parts, strict=True)
            for index, value in part["state"].items()
        }
        numbers = iter(range(sum(self._group_sizes)))
        groups = [
            group | {"params": [next(numbers) for _ in range(size)]}
            for group, size in zip(parts[0]["param_groups"], self._group_sizes, strict=True)
        ]
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of any optimizer of this class that had the same parameters, wherever they were."""
        groups, state = state_dict["param_groups"], state_dict["state"]
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._group_sizes:
            raise ValueError(
                f"The loaded state dict has groups of {sizes} parameters, "
                f"but the optimizer has groups of {self._group_sizes}"
            )
        keys = [key for group in groups for key in group["params"]]
        parts = []
        for positions in self._positions.values():
            own = {keys[position] for position in positions}
            part = {
                "state": {key: value for key, value in state.items() if key in own},
                "param_groups": [_narrowed(group, own) for group in groups],
            }
            parts.append((part,))
        self._on_each("load_state_dict", parts, timeout=0)

    def _on_each(self, method: str, arguments: Sequence[tuple[Any, ...]], timeout: float = -1) -> list[Any]:
        futures: list[CUDAFuture[Any]] = []
        here = None
        for optimizer, args in zip(self._optimizers, arguments, strict=True):
            if optimizer.is_owner():
                here = getattr(optimizer.local_value(), method), args, len(futures)
            else:
                futures.append(getattr(optimizer.rpc_async(timeout), method)(*args))
        if here is None:
            return wait_all(futures)
        run, args, index = here
        try:
            own = run(*args)  # on this thread, whose streams are those that made the gradients
        finally:
            results = wait_all(futures)
        return [*results[:index], own, *results[index:]]


class _LocalOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def step(self, context_id: int | None) -> None:
        with _stepping:
            if context_id is None:
                self._optimizer.step()
                return
            gradients = get_gradients(context_id)
            own_gradients = [parameter.grad for parameter in self._parameters]
            try:
                self._set_gradients(map(gradients.get, self._parameters))
                self._optimizer.step()
            finally:
                self._set_gradients(own_gradients)

    def zero_grad(self, set_to_none: bool) -> None:
        with _stepping:
            self._optimizer.zero_grad(set_to_none)

    def state_dict(self) -> Any:
        with _stepping:
            return tree_map_only(torch.Tensor, _plain_copy, self._optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with _stepping:
            # Torch would keep the caller's tensors, and this worker may be the caller.
            self._optimizer.load_state_dict(tree_map_only(torch.Tensor, torch.clone, state))
            for parameter in filter(remat.is_remat, self._parameters):  # so that the budget covers it
                kept = self._optimizer.state.get(parameter, {})
                for name, value in kept.items():
                    if isinstance(value, torch.Tensor) and value.dim() and not value.is_sparse:
                        kept[name] = remat.to(value, remat.device_of(parameter))

    def _set_gradients(self, gradients: Iterable[torch.Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient


def _build(
    optimizer_class: Callable[..., torch.optim.Optimizer], groups: list[_Group], args: Any, kwargs: Any
) -> RRef[_LocalOptimizer]:
    groups = [group | {"params": [each.local_value() for each in group["params"]]} for group in groups]
    ungrouped = len(groups) == 1 and len(groups[0]) == 1
    return RRef(
        _LocalOptimizer(optimizer_class(groups[0]["params"] if ungrouped else groups, *args, **kwargs))
    )


def _groups_of(params_rref: Any) -> list[_Group]:
    if isinstance(params_rref, RRef):
        raise TypeError("params_rref must be a list of RRefs, one for each parameter, not one RRef")
    given = list(params_rref)
    groups = given if given and isinstance(given[0], Mapping) else [{"params": given}]
    groups = [
        {**g, "params": [g["params"]] if isinstance(g["params"], RRef) else list(g["params"])} for g in groups
    ]
    references = [each for group in groups for each in group["params"]]
    if not references:
        raise ValueError("optimizer got an empty parameter list")
    for each in references:
        if not isinstance(each, RRef):
            raise TypeError(
                f"params_rref must have RRefs, not a {type(each).__name__}. For a local one, use RRef(p)"
            )
    return groups


def _narrowed(group: _Group, own: set[Any]) -> _Group:
    unnamed = {name: value for name, value in group.items() if name != "param_names"}
    return unnamed | {"params": [key for key in group["params"] if key in own]}


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    plain = remat.to(tensor, "cpu")
    return plain.clone() if plain is tensor else plain
