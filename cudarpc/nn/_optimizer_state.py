"""An optimizer's part of a checkpoint, in which parameters go by their names and not by their positions."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._checkpoint import StoredTensor
from cudarpc._tensors import beside, identity_of
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc.optim._local import is_large
from cudarpc.optim._optimizer import DistributedOptimizer
from cudarpc.optim._restoring import restore_state, strides_like
from cudarpc.optim._state_dicts import StateDict, part_of, renamed, settings_of


class OptimizerState:
    """The state of a local or a distributed optimizer, whose large tensors stay where they are.

    `names` has the names of each of the model's weights, by its identity.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[Hashable, Sequence[str]]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        self._optimizer = optimizer
        if isinstance(optimizer, DistributedOptimizer):
            self._now, self._parameters = optimizer._state_by_reference()
        else:
            self._now = optimizer.state_dict()
            self._parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if foreign := [each for each in self._parameters if identity_of(each) not in names]:
            raise ValueError(
                f"The optimizer has {len(foreign)} parameters that are not the model's, such as one of "
                f"shape {tuple(foreign[0].shape)}. Give a module that has them all"
            )
        self._names: dict[int, str] = {}
        met: Counter[Hashable] = Counter()  # two parameters may share memory, and each has its own state
        for position, identity in enumerate(map(identity_of, self._parameters)):
            self._names[position] = names[identity][min(met[identity], len(names[identity]) - 1)]
            met[identity] += 1

    def export(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The notes, which have all that is small, and the large tensors by their names in the checkpoint."""
        state: dict[str, Any] = {}
        tensors: dict[str, torch.Tensor] = {}
        strides = {}  # of the tensors that are not laid out as their parameters are
        for position, name in self._names.items():
            if (values := self._now["state"].get(position)) is None:
                continue
            large = {key: f"optimizer/{name}/{key}" for key, each in values.items() if is_large(each)}
            state[name] = {key: each for key, each in values.items() if key not in large}, large
            for key, stored_as in large.items():
                tensor = tensors[stored_as] = values[key]
                if strides_like(tensor) != _usual_strides(self._parameters[position], tensor.shape):
                    strides[stored_as] = strides_like(tensor)
        rest = renamed(self._now, self._names)
        groups = [settings_of(group) | {"params": group["params"]} for group in rest.pop("param_groups")]
        rest["state"] = {key: each for key, each in self._now["state"].items() if key not in self._names}
        return {"state": state, "groups": groups, "strides": strides, "rest": rest}, tensors

    def require_fit(self, saved: Mapping[str, Any]) -> None:
        ours = [set(map(self._names.get, group["params"])) for group in self._now["param_groups"]]
        theirs = [set(group["params"]) for group in saved["groups"]]
        if ours != theirs:
            raise ValueError(
                f"The saved optimizer had other parameters than this one, in groups of "
                f"{list(map(len, theirs))} where this has {list(map(len, ours))}"
            )
        if isinstance(self._optimizer, DistributedOptimizer):
            self._optimizer._parts_of(self._without_parameter_state(saved))
        else:
            part_of(self._without_parameter_state(saved), self._names)

    def load(self, saved: Mapping[str, Any], files: Mapping[str, StoredTensor]) -> None:
        whole = self._without_parameter_state(saved)
        for position, name in self._names.items():
            if name not in saved["state"]:
                continue
            small, large = saved["state"][name]
            state = whole["state"][position] = dict(small)
            parameter = self._parameters[position]
            for key, stored_as in large.items():
                stored, tensor = files[stored_as], self._now["state"].get(position, {}).get(key)
                strides = saved.get("strides", {}).get(stored_as) or _usual_strides(parameter, stored.shape)
                form = stored.shape, strides, stored.dtype
                if not is_large(tensor) or (tensor.shape, tensor.stride(), tensor.dtype) != form:
                    tensor = _empty_beside(parameter, *form)
                stored.copy_to(tensor)
                state[key] = tensor
        if isinstance(self._optimizer, DistributedOptimizer):
            self._optimizer._load_by_reference(whole)
        else:
            restore_state(self._optimizer, part_of(whole, self._names))

    def _without_parameter_state(self, saved: Mapping[str, Any]) -> StateDict:
        """The saved state dict in this optimizer's numbering, but for the state of each parameter."""
        rest = saved.get("rest", {"state": {}})  # 0.1.0 stored neither this nor the strides
        positions = {name: position for position, name in self._names.items()}
        whole = renamed(rest | {"state": {}}, positions)
        pairs = zip(saved["groups"], self._now["param_groups"], strict=True)
        whole["param_groups"] = [theirs | {"params": ours["params"]} for theirs, ours in pairs]
        whole["state"] = dict(rest["state"])
        return whole


def _usual_strides(parameter: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return strides_like(parameter if parameter.shape == shape else torch.empty(shape, device="meta"))


def _empty_beside(
    parameter: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A new tensor on the worker and the device of `parameter`, under remat if that is."""
    if isinstance(parameter, RemoteTensor):
        return parameter.detach().new_empty_strided(shape, strides, dtype=dtype)
    return beside(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), parameter)
