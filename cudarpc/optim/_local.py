"""A DistributedOptimizer's side on one worker."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from cudarpc._rpc.abandoned import ModelWork, wait_for_abandoned
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import is_dense, map_tensors, plain
from cudarpc._training.remote_tensor import TensorRef
from cudarpc._training.ties import Replica, Tie, role_of
from cudarpc.autograd import get_gradients
from cudarpc.optim._claims import MID_STEP
from cudarpc.optim._restoring import restore_state
from cudarpc.optim._state_dicts import Group, StateDict, renamed, settings_of

Settings = list[dict[str, Any]]
"""For each group, some of its entries other than the parameters."""

_stepping = threading.RLock()  # several trainers' optimizers may share this worker's parameters


class LocalOptimizer:
    """A torch optimizer. With a `context_id`, a method works on that context's gradients, not on `.grad`."""

    def __init__(self, optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
        self._optimizer = optimizer
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._keeps_groups = len(optimizer.param_groups) == len(groups)
        self._is_busy = False

    def serve(self, method: str, *args: Any) -> Any:
        """Call a method for another worker. If that gives up, later uses of the weights wait for the end."""
        with ModelWork(lambda: self._parameters):
            return getattr(self, method)(*args)

    def parameter_ids(self) -> list[int]:
        return list(map(id, self._parameters))

    def settings(self) -> Settings:
        return list(map(settings_of, self._optimizer.param_groups)) if self._keeps_groups else []

    def add_group(self, group: Group) -> Settings:
        with self._exclusive():
            self._optimizer.add_param_group(group := _local_group(group))
            self._parameters += group["params"]
            return self.settings()

    def step(self, context_id: int | None, changes: Settings) -> None:
        with self._exclusive(), contextlib.ExitStack() as stack:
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
        with self._exclusive():
            for tie in self._ties():
                if set_to_none:
                    tie.drop_gradients()
                else:  # so that the parameter has zeros even if only a replica had a gradient
                    tie.collect_gradients(None)
            self._optimizer.zero_grad(set_to_none)

    def norms(self, context_id: int | None, norm_type: float) -> list[torch.Tensor | None]:
        """Each parameter's, on the CPU."""
        with self._exclusive(), torch.no_grad():
            norms = [
                None if each is None else torch.linalg.vector_norm(_values(each), norm_type)
                for each in self._gradients(context_id)
            ]
            return [None if norm is None else plain(norm, "cpu") for norm in norms]

    def scale(self, context_id: int | None, factor: torch.Tensor) -> None:
        with self._exclusive(), torch.no_grad():
            for gradient in self._gradients(context_id):
                if gradient is not None:
                    gradient.mul_(factor)

    def unscale(self, context_id: int | None, factor: float) -> bool:
        """Multiply the gradients by `factor` for `GradScaler`, and return whether they are all finite."""
        with self._exclusive(), torch.no_grad():
            gradients = [each for each in self._gradients(context_id) if each is not None]
            if any(gradient.dtype == torch.float16 for gradient in gradients):
                raise ValueError("Attempting to unscale FP16 gradients.")
            checks = [_values(gradient.mul_(factor)).isfinite().all() for gradient in gradients]
            return all(checks)

    def state_dict(self, changes: Settings, positions: list[int]) -> StateDict:
        """In plain copies. `positions` says where this worker's parameters come among all."""
        with self._exclusive():
            self._change(changes)
            return map_tensors(_plain_copy, self._part(positions))  # type: ignore[no-any-return]

    def state_by_reference(
        self, changes: Settings, positions: list[int]
    ) -> tuple[StateDict, list[TensorRef]]:
        """As `state_dict`, but with references to the large tensors, and with the parameters."""
        with self._exclusive():
            self._change(changes)
            part = with_references(self._part(positions), positions)
            return map_tensors(_plain_copy, part), list(map(TensorRef.to, self._parameters))

    def load_state_dict(self, part: StateDict, keys: list[Any]) -> Settings:
        """`keys` are those that `part` has for this worker's parameters."""
        with self._exclusive():
            held = self._held(keys)
            numbers = {key: number for number, key in enumerate(itertools.chain(*held))}
            groups = [group | {"params": own} for group, own in zip(part["param_groups"], held, strict=True)]
            left_out = set(keys) - numbers.keys()
            state = {key: each for key, each in part["state"].items() if key not in left_out}
            part = renamed(part | {"state": state, "param_groups": groups}, numbers)
            restore_state(self._optimizer, map_tensors(_to_keep, part, (TensorRef, torch.Tensor)))
            return self.settings()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        wait_for_abandoned(lambda: self._parameters)
        with _stepping:
            if self._is_busy:
                raise RuntimeError(MID_STEP)
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False

    def _part(self, positions: list[int]) -> StateDict:
        state_dict = self._optimizer.state_dict()
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        return renamed(state_dict, dict(zip(keys, itertools.chain(*self._held(positions)), strict=True)))

    def _held(self, keys: list[Any]) -> list[list[Any]]:
        """The keys of the parameters in each group. `keys` has one for each that the optimizer was given.

        A factory may have left parameters out, reordered them, or put master copies in their places.
        """
        groups = [group["params"] for group in self._optimizer.param_groups]
        key_of = dict(zip(map(id, self._parameters), keys, strict=True))
        held = list(itertools.chain(*groups))
        if not all(id(each) in key_of for each in held):
            key_of = dict(zip(map(id, held), keys, strict=True)) if len(held) == len(keys) else {}
        if not self._keeps_groups or (held and not key_of):
            raise ValueError("optimizer_class made groups of its own, so its state cannot be saved or loaded")
        return [[key_of[id(each)] for each in group] for group in groups]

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


def _local_group(group: Group) -> Group:
    return group | {"params": [each.local_value() for each in group["params"]]}


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def is_large(value: Any) -> bool:
    """Whether this entry of a parameter's state is saved and loaded a piece at a time."""
    return is_dense(value) and value.dim() > 0


def with_references(state_dict: StateDict, parameters: Iterable[int]) -> StateDict:
    """`state_dict` with a reference in place of each large tensor of these parameters' state."""
    state = dict(state_dict["state"])
    for key in state.keys() & parameters:
        state[key] = {
            name: TensorRef.to(each) if is_large(each) else each for name, each in state[key].items()
        }
    return state_dict | {"state": state}


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    return plain(tensor, "cpu", copy=True)


def _to_keep(value: TensorRef | torch.Tensor) -> torch.Tensor:
    """Torch would keep the caller's own tensors, and this worker may be the caller."""
    return value.tensor() if isinstance(value, TensorRef) else value.clone()
