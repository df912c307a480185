"""DistributedOptimizer, on the worker that trains."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.refs.snapshots import refuse_snapshot
from cudarpc._tensors import map_tensors
from cudarpc._training.remote_tensor import TensorRef
from cudarpc.autograd._api import in_context
from cudarpc.optim._claims import stepping
from cudarpc.optim._local import Settings, with_references
from cudarpc.optim._stand_ins import StateElsewhere, stand_ins
from cudarpc.optim._state_dicts import Group, StateDict, join, part_of, settings_of
from cudarpc.optim._workers import WorkerOptimizers


class DistributedOptimizer(torch.optim.Optimizer):
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of `params_rref`.

    `params_rref` is a list of references to parameters, or of groups, such as `{"params": [...], "lr": 0.1}`.
    Changes to `param_groups`, such as a scheduler's, travel with the next step. Steps on one worker run one
    at a time.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[RRef[Any]] | Iterable[Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        groups = _groups_of(params_rref)
        self._workers = WorkerOptimizers(optimizer_class, args, kwargs)
        self._sent: Settings = []
        """The settings that the workers have."""
        settings = self._workers.add_groups(groups, []) or [{} for _ in groups]
        self._set_up(settings, copy.deepcopy(settings))

    def step(  # type: ignore[override]
        self, context_id: int | None = None, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Update the parameters from the gradients in that context, or with none from their `.grad`.

        A `closure` is called once, here, before the update, and its result is returned.
        """
        if callable(context_id):  # where torch's optimizers take it
            context_id, closure = None, context_id
        with torch.enable_grad():
            loss = None if closure is None else closure()
        unscaled, self._workers.unscaled = self._workers.unscaled, []
        if unscaled and unscaled != [context_id]:
            raise RuntimeError(
                "GradScaler has unscaled other gradients than this step would use. In a context's `with` "
                "block, call scaler.step(optimizer, context_id); with no context, call it outside any"
            )
        with in_context(context_id), self._sending_changes() as changes, stepping(self._workers.weights):
            self._workers.call("step", context_id, changes)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` of every parameter."""
        self._workers.call("zero_grad", set_to_none)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, context_id: int | None = None
    ) -> torch.Tensor:
        """Scale the gradients so that their norm over all workers is at most `max_norm`.

        Returns the norm that they had, as `torch.nn.utils.clip_grad_norm_` does.
        """
        max_norm, norm_type = float(max_norm), float(norm_type)
        with in_context(context_id):
            norms = self._in_order(self._workers.call("norms", context_id, norm_type))
            found = [norm for norm in norms if norm is not None]
            total: torch.Tensor = (
                torch.linalg.vector_norm(torch.stack(found), norm_type) if found else torch.tensor(0.0)
            )
            factor = max_norm / (total + 1e-6)
            if not factor >= 1:
                self._workers.call("scale", context_id, factor)
        return total

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose `"params"` are references."""
        if not isinstance(param_group, Mapping):
            raise TypeError(f"param_group must be a dict, not a {type(param_group).__name__}")
        if len(self.param_groups) == len(self._workers.group_sizes):  # else torch's constructor is calling
            settings = self._workers.add_groups(_groups_of([param_group]), self._sent)[-1]
            self._sent.append(copy.deepcopy(settings))
            param_group = settings
        size = self._workers.group_sizes[len(self.param_groups)]
        self.param_groups.append({**param_group, "params": stand_ins(size, self._workers.unscale)})

    def state_dict(self) -> dict[str, Any]:
        """What one optimizer would give if it had all the parameters, in plain CPU tensors."""
        joined = join(self._state_of_each("state_dict"), self._workers.group_sizes)
        return self._rewritten_by_hooks("state_dict_post", joined)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of any optimizer of this class that had the same parameters, wherever they were."""
        self._load(self._rewritten_by_hooks("load_state_dict_pre", dict(state_dict)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state" and isinstance(now := vars(self).get(name), StateElsewhere) and value is not now:
            now.refuse()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "workers": self._workers,
            "now": list(map(settings_of, self.param_groups)),
            "sent": self._sent,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._workers = state["workers"]
        self._set_up(state["now"], state["sent"])

    def _state_by_reference(self) -> tuple[StateDict, list[torch.Tensor]]:
        """For `nn.save`: the state dict and the parameters, whose large tensors stay on their workers."""
        parts, parameters = zip(*self._state_of_each("state_by_reference"), strict=True)
        found = join(parts, self._workers.group_sizes), self._in_order(parameters)
        state_dict, tensors = map_tensors(TensorRef.tensor, found, (TensorRef,))
        return self._rewritten_by_hooks("state_dict_post", state_dict), tensors

    def _load_by_reference(self, state_dict: StateDict) -> None:
        """For `nn.load`: take over large tensors that are beside their parameters already."""
        state_dict = self._rewritten_by_hooks("load_state_dict_pre", state_dict)
        self._load(with_references(state_dict, range(sum(self._workers.group_sizes))))

    def _load(self, state_dict: StateDict) -> None:
        parts = self._parts_of(state_dict)
        loaded = self._workers.call_each("load_state_dict", parts, timeout=0)
        for index, group in enumerate(self.param_groups):
            holders = (n for n, (part, _) in enumerate(parts) if part["param_groups"][index]["params"])
            self._sent[index] = loaded[next(holders, 0)][index]
            parameters = group["params"]
            group.clear()
            group.update(copy.deepcopy(self._sent[index]), params=parameters)
        for hook in _torch.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _rewritten_by_hooks(self, event: str, state_dict: StateDict) -> StateDict:
        for hook in _torch.optimizer_hooks(self, event):
            if (replacement := hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def _parts_of(self, state_dict: Mapping[str, Any]) -> list[tuple[StateDict, list[Any]]]:
        """Each worker's part of `state_dict`, and the keys of its parameters. Raises if it does not fit."""
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != self._workers.group_sizes:
            raise ValueError(
                f"The loaded state dict has groups of {sizes} parameters, "
                f"but the optimizer has groups of {self._workers.group_sizes}"
            )
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        each_workers = [[keys[position] for position in own] for own in self._workers.positions.values()]
        return [(part_of(state_dict, own), own) for own in each_workers]

    def _state_of_each(self, method: str) -> list[Any]:
        for hook in _torch.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        with self._sending_changes() as changes:
            arguments = [(changes, own) for own in self._workers.positions.values()]
            return self._workers.call_each(method, arguments, timeout=0)

    def _set_up(self, settings: Settings, sent: Settings) -> None:
        self._sent = sent
        super().__init__(settings, self._workers.defaults)
        vars(self)["state"] = StateElsewhere()

    @contextlib.contextmanager
    def _sending_changes(self) -> Iterator[Settings]:
        """The settings that have changed here. The rest are not sent, since they may be a worker's state."""
        if [len(group["params"]) for group in self.param_groups] != self._workers.group_sizes:
            raise ValueError("The parameters in param_groups were changed. Only add_param_group can add some")
        changes = list(map(_changes, map(settings_of, self.param_groups), self._sent))
        yield changes
        for sent, changed in zip(self._sent, changes, strict=True):
            if changed:
                sent.update(copy.deepcopy(changed))

    def _in_order(self, parts: Iterable[Iterable[Any]]) -> list[Any]:
        """Each worker's values, one for each of its parameters, in the order of all the parameters."""
        pairs = zip(self._workers.positions.values(), parts, strict=True)
        found = {position: value for own, part in pairs for position, value in zip(own, part, strict=True)}
        return [found[position] for position in range(len(found))]


def _groups_of(params_rref: Any) -> list[Group]:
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
        refuse_snapshot(each, "A parameter")
        if not isinstance(each, RRef):
            raise TypeError(
                f"params_rref must have RRefs, not a {type(each).__name__}. For a local one, use RRef(p)"
            )
    return groups


def _changes(settings: dict[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
    if not _differ(settings, sent):
        return {}
    return {name: value for name, value in settings.items() if name not in sent or _differ(value, sent[name])}


def _differ(one: Any, other: Any) -> bool:
    try:
        return bool(one != other)
    except (RuntimeError, ValueError):  # a tensor or an array of several numbers
        return True
