"""A DistributedOptimizer's side on one worker."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from cudarpc import remat
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.containers import map_tensors
from cudarpc._training.placement import plain_copy
from cudarpc._training.remote_tensor import TensorRef
from cudarpc._training.ties import Replica, Tie, role_of
from cudarpc.autograd import get_gradients

Group = dict[str, Any]
Settings = list[dict[str, Any]]
"""For each group, some of its entries other than the parameters."""

_stepping = threading.Lock()  # several trainers' optimizers may share this worker's parameters


class LocalOptimizer:
    """A torch optimizer. With a `context_id`, a method works on that context's gradients, not on `.grad`."""

    def __init__(self, optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._keeps_groups = len(optimizer.param_groups) == len(groups)

    def settings(self) -> Settings:
        return list(map(settings_of, self._optimizer.param_groups)) if self._keeps_groups else []

    def add_group(self, group: Group) -> Settings:
        with _stepping:
            self._optimizer.add_param_group(group := _local_group(group))
            self._parameters += group["params"]
            return self.settings()

    def step(self, context_id: int | None, changes: Settings) -> None:
        with _stepping, contextlib.ExitStack() as stack:
            self._change(changes)
            gradients = self._gradients(context_id)
            if context_id is not None:
                stack.callback(self._set_gradients, [parameter.grad for parameter in self._parameters])
                self._set_gradients(gradients)
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                if gradient is not None and isinstance(tie := role_of(parameter), Tie):
                    stack.enter_context(tie.updating())
            self._optimizer.step()

    def zero_grad(self, set_to_none: bool) -> None:
        with _stepping:
            self._optimizer.zero_grad(set_to_none)
            for tie in self._ties():
                tie.drop_gradients()

    def norms(self, context_id: int | None, norm_type: float) -> list[torch.Tensor | None]:
        """Each parameter's, on the CPU."""
        with _stepping, torch.no_grad():
            norms = [
                None if each is None else torch.linalg.vector_norm(_values(each), norm_type)
                for each in self._gradients(context_id)
            ]
            return [None if norm is None else remat.to(norm, "cpu") for norm in norms]

    def scale(self, context_id: int | None, factor: torch.Tensor) -> None:
        with _stepping, torch.no_grad():
            for gradient in self._gradients(context_id):
                if gradient is not None:
                    gradient.mul_(factor)

    def unscale(self, context_id: int | None, factor: float) -> bool:
        """As `scale`, for `GradScaler`. Returns whether all the gradients are finite."""
        with _stepping, torch.no_grad():
            gradients = [each for each in self._gradients(context_id) if each is not None]
            if any(gradient.dtype == torch.float16 for gradient in gradients):
                raise ValueError("Attempting to unscale FP16 gradients.")
            checks = [_values(gradient.mul_(factor)).isfinite().all() for gradient in gradients]
            return all(checks)

    def state_dict(self, changes: Settings) -> Any:
        with _stepping:
            self._change(changes)
            return map_tensors(plain_copy, self._optimizer.state_dict())

    def state_by_reference(self, changes: Settings) -> tuple[Any, list[TensorRef]]:
        """The state dict, with references to its large tensors, and the parameters."""
        with _stepping:
            self._change(changes)
            state = self._optimizer.state_dict()
            state["state"] = {
                key: {name: by_reference(each) for name, each in values.items()}
                for key, values in state["state"].items()
            }
            state["param_groups"] = map_tensors(plain_copy, state["param_groups"])
            return state, list(map(TensorRef.to, self._parameters))

    def load_state_dict(self, state: dict[str, Any]) -> Settings:
        with _stepping:
            self._optimizer.load_state_dict(map_tensors(_to_keep, state, (TensorRef, torch.Tensor)))
            for parameter in filter(remat.is_remat, self._parameters):  # so that the budget covers it
                kept = self._optimizer.state.get(parameter, {})
                for name, value in kept.items():
                    if isinstance(value, torch.Tensor) and value.dim() and not value.is_sparse:
                        kept[name] = remat.to(value, remat.device_of(parameter))
            return self.settings()

    def _change(self, changes: Settings) -> None:
        if not any(changes):
            return
        if not self._keeps_groups:
            raise ValueError("optimizer_class made groups of its own, so `param_groups` cannot be changed")
        for group, changed in zip(self._optimizer.param_groups, changes, strict=True):
            for name, value in changed.items():
                if isinstance(group.get(name), torch.Tensor) and isinstance(value, torch.Tensor):
                    value = value.to(group[name].device, copy=True)
                group[name] = value

    def _ties(self) -> list[Tie]:
        ties = []
        for role in map(role_of, self._parameters):
            if isinstance(role, Replica):
                raise ValueError(
                    f"The optimizer has a stage's copy of the tied weight {role.name!r}. "
                    "Make it from remote_parameters(), after the Pipeline"
                )
            ties += [role] if role is not None else []
        return ties

    def _gradients(self, context_id: int | None) -> list[torch.Tensor | None]:
        for tie in self._ties():
            tie.collect_gradients(context_id)
        if context_id is None:
            return [parameter.grad for parameter in self._parameters]
        return list(map(get_gradients(context_id).get, self._parameters))

    def _set_gradients(self, gradients: Iterable[torch.Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient


def build(
    optimizer_class: Callable[..., torch.optim.Optimizer], groups: list[Group], args: Any, kwargs: Any
) -> tuple[RRef[LocalOptimizer], dict[str, Any], Settings]:
    """Returns the optimizer, its defaults, and the settings of its groups."""
    groups = list(map(_local_group, groups))
    ungrouped = len(groups) == 1 and len(groups[0]) == 1
    optimizer = optimizer_class(groups[0]["params"] if ungrouped else groups, *args, **kwargs)
    local = LocalOptimizer(optimizer, groups)
    return RRef(local), getattr(optimizer, "defaults", {}), local.settings()


def settings_of(group: Group) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _local_group(group: Group) -> Group:
    return group | {"params": [each.local_value() for each in group["params"]]}


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def by_reference(value: Any) -> Any:
    is_large = isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dim()
    return TensorRef.to(value) if is_large else map_tensors(plain_copy, value)


def _to_keep(value: TensorRef | torch.Tensor) -> torch.Tensor:
    """Torch would keep the caller's own tensors, and this worker may be the caller."""
    return value.tensor() if isinstance(value, TensorRef) else value.clone()
