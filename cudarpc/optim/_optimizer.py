"""DistributedOptimizer, on the worker that trains."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.containers import map_tensors
from cudarpc._training.remote_tensor import TensorRef
from cudarpc.autograd._api import in_context
from cudarpc.optim._local import Group, Settings, by_reference, settings_of
from cudarpc.optim._shards import Shards
from cudarpc.optim._stand_ins import stand_ins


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
        self._shards = Shards(optimizer_class, args, kwargs)
        self._sent: Settings = []
        """The settings that the workers have."""
        settings = self._shards.add_groups(groups, []) or [{} for _ in groups]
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
        unscaled, self._shards.unscaled = self._shards.unscaled, []
        if unscaled and unscaled != [context_id]:
            raise RuntimeError(
                "GradScaler has unscaled other gradients than this step would use. In a context's `with` "
                "block, call scaler.step(optimizer, context_id); with no context, call it outside any"
            )
        with in_context(context_id):
            self._call_with_changes("step", context_id)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` of every parameter."""
        self._shards.call("zero_grad", set_to_none)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, context_id: int | None = None
    ) -> torch.Tensor:
        """Scale the gradients so that their norm over all workers is at most `max_norm`.

        Returns the norm that they had, as `torch.nn.utils.clip_grad_norm_` does.
        """
        max_norm, norm_type = float(max_norm), float(norm_type)
        with in_context(context_id):
            norms = self._in_order(map(enumerate, self._shards.call("norms", context_id, norm_type)))
            found = [norm for norm in norms.values() if norm is not None]
            total: torch.Tensor = (
                torch.linalg.vector_norm(torch.stack(found), norm_type) if found else torch.tensor(0.0)
            )
            factor = max_norm / (total + 1e-6)
            if not factor >= 1:
                self._shards.call("scale", context_id, factor)
        return total

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose `"params"` are references."""
        if not isinstance(param_group, Mapping):
            raise TypeError(f"param_group must be a dict, not a {type(param_group).__name__}")
        if len(self.param_groups) == len(self._shards.group_sizes):  # else torch's constructor is calling
            settings = self._shards.add_groups(_groups_of([param_group]), self._sent)[-1]
            self._sent.append(copy.deepcopy(settings))
            param_group = settings
        size = self._shards.group_sizes[len(self.param_groups)]
        self.param_groups.append({**param_group, "params": stand_ins(size, self._shards.unscale)})

    def state_dict(self) -> dict[str, Any]:
        """What one optimizer would give if it had all the parameters, in plain CPU tensors."""
        return self._joined(self._call_with_changes("state_dict", timeout=0))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of any optimizer of this class that had the same parameters, wherever they were."""
        groups, state = state_dict["param_groups"], state_dict["state"]
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._shards.group_sizes:
            raise ValueError(
                f"The loaded state dict has groups of {sizes} parameters, "
                f"but the optimizer has groups of {self._shards.group_sizes}"
            )
        keys = [key for group in groups for key in group["params"]]
        parts = []
        for positions in self._shards.positions.values():
            own = {keys[position] for position in positions}
            part = {
                "state": {key: value for key, value in state.items() if key in own},
                "param_groups": [
                    settings_of(group) | {"params": [key for key in group["params"] if key in own]}
                    for group in groups
                ],
            }
            parts.append((part,))
        self._sent, *_ = self._shards.call_each("load_state_dict", parts, timeout=0)
        for group, settings in zip(self.param_groups, copy.deepcopy(self._sent), strict=True):
            parameters = group["params"]
            group.clear()
            group.update(settings, params=parameters)

    def __getstate__(self) -> dict[str, Any]:
        return {"shards": self._shards, "now": list(map(settings_of, self.param_groups)), "sent": self._sent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._shards = state["shards"]
        self._set_up(state["now"], state["sent"])

    def _state_by_reference(self) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """For `nn.save`: the state dict and the parameters, whose large tensors stay on their workers."""
        parts, parameters = zip(*self._call_with_changes("state_by_reference", timeout=0), strict=True)
        found = self._joined(parts), list(self._in_order(map(enumerate, parameters)).values())
        return map_tensors(TensorRef.tensor, found, (TensorRef,))  # type: ignore[no-any-return]

    def _load_by_reference(self, state_dict: dict[str, Any]) -> None:
        """For `nn.load`: take over large tensors that are beside their parameters already."""
        state = {
            key: {name: by_reference(each) for name, each in values.items()}
            for key, values in state_dict["state"].items()
        }
        self.load_state_dict(state_dict | {"state": state})

    def _joined(self, parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
        sizes = self._shards.group_sizes
        numbers = iter(range(sum(sizes)))
        groups = [
            group | {"params": [next(numbers) for _ in range(size)]}
            for group, size in zip(parts[0]["param_groups"], sizes, strict=True)
        ]
        return {"state": self._in_order(part["state"].items() for part in parts), "param_groups": groups}

    def _set_up(self, settings: Settings, sent: Settings) -> None:
        self._sent = sent
        super().__init__(settings, self._shards.defaults)

    def _call_with_changes(self, method: str, *args: Any, timeout: float = -1) -> list[Any]:
        """Only what has changed here is sent, since some optimizers keep state of their own in a group."""
        changes = [
            {name: value for name, value in settings_of(group).items() if _differs(value, sent, name)}
            for group, sent in zip(self.param_groups, self._sent, strict=True)
        ]
        results = self._shards.call(method, *args, changes, timeout=timeout)
        for sent, changed in zip(self._sent, changes, strict=True):
            if changed:
                sent.update(copy.deepcopy(changed))
        return results

    def _in_order(self, parts: Iterable[Iterable[tuple[int, Any]]]) -> dict[int, Any]:
        """Each worker's values, by their positions among all the parameters instead of among its own."""
        positions = self._shards.positions.values()
        found = {
            own[index]: value for own, part in zip(positions, parts, strict=True) for index, value in part
        }
        return dict(sorted(found.items()))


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
        if not isinstance(each, RRef):
            raise TypeError(
                f"params_rref must have RRefs, not a {type(each).__name__}. For a local one, use RRef(p)"
            )
    return groups


def _differs(value: Any, sent: Mapping[str, Any], name: str) -> bool:
    try:
        return name not in sent or bool(value != sent[name])
    except (RuntimeError, ValueError):  # a tensor or an array of several numbers
        return True
