"""Merges one PEFT layer's adapters into its weights, by PEFT's own code, on a copy of that layer."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import StandIn, is_dtensor, plain

_FRESH = vars(torch.nn.Module())


class LayerMerge:
    """A layer's structure, and its tensors or references to them. It can be sent to their worker."""

    def __init__(self, layer: torch.nn.Module, tensors: Mapping[str, Any]) -> None:
        self._hollow = _copy_with(layer, {}, "")
        self.tensors = dict(tensors)
        self.latest: dict[LayerMerge, dict[str, torch.Tensor]] = {}
        """Shared by the layers of a push, of which only one is in memory at a time."""

    def sendable(self) -> "LayerMerge":
        """With references in place of stand-ins."""
        tensors = {
            path: each.settled().reference if isinstance(each, StandIn) else each.detach()  # type: ignore[attr-defined]
            for path, each in self.tensors.items()
        }
        return LayerMerge(self._hollow, tensors)

    def merged(self, name: str) -> torch.Tensor:
        """The weight `name` of the plain layer. For DTensors it is whole, and all their ranks call it."""
        if self not in self.latest:
            self.latest.clear()
            self.latest[self] = self._merge()
        if name not in self.latest[self]:
            raise TypeError(f"Merging a {type(self._hollow).__name__} does not give its weight {name!r}")
        return self.latest[self][name]

    def _merge(self) -> dict[str, torch.Tensor]:
        copies = {path: _own_copy(each) for path, each in self.tensors.items()}
        # An adapter that was added to a split model is on the caller until the next forward.
        device = next((each.device for each in copies.values() if not each.is_cpu), torch.device("cpu"))
        layer: Any = _copy_with(self._hollow, {path: each.to(device) for path, each in copies.items()}, "")
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if hasattr(type(layer), "unload_and_optionally_merge_module"):
                result = layer.unload_and_optionally_merge_module(True, safe_merge=False, adapter_names=None)
            else:
                layer.merge()
                result = layer.get_base_layer()
        return dict(result.state_dict())


def _own_copy(given: Any) -> torch.Tensor:
    if isinstance(given, RRef):
        given = given.local_value() if given.is_owner() else given.to_here()
    return plain(given.detach().full_tensor() if is_dtensor(given) else given.detach(), copy=True)


def _copy_with(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], prefix: str) -> torch.nn.Module:
    """A copy with `tensors` as its own, and with no hooks, which belong to the original."""
    new = object.__new__(type(module))
    for name, value in vars(module).items():
        if name in _FRESH and "hook" in name:
            value = _FRESH[name]
        if name != "forward":
            vars(new)[name] = copy.copy(value) if type(value) in _CONTAINERS else value
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        vars(new)["_parameters"][name] = torch.nn.Parameter(tensors.get(prefix + name, torch.empty(0)), False)
    for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
        vars(new)["_buffers"][name] = tensors.get(prefix + name, torch.empty(0))
    for name, child in vars(module)["_modules"].items():
        if child is not None:
            vars(new)["_modules"][name] = _copy_with(child, tensors, f"{prefix}{name}.")
    return new


_CONTAINERS = {list, set, dict, *(type(each) for each in _FRESH.values() if isinstance(each, dict))}
