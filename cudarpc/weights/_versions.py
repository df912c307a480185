"""Which version a module's weights are. A version goes with checksums, and counts only while they hold."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cudarpc._tensors import Box, is_dtensor
from cudarpc.weights._remote import checksums_at
from cudarpc.weights._shards import shards_of
from cudarpc.weights._state import StateEntry, Weight, own_tensors

Checksums = dict[tuple[str, Box], int]
"""Of boxes that cover what a process holds of some weights, by each weight's first name."""


class Label:
    """A version, and the values that were pushed under it."""

    def __init__(self, version: int, entries: Sequence[StateEntry], checksums: Checksums) -> None:
        self.version = version
        self._entries = list(entries)
        self._checksums = checksums

    def fits(self, weights: Sequence[Weight], known: Checksums) -> bool:
        """Whether `weights` have those values. It reads all but the boxes whose checksums are `known`."""
        if [weight.entry() for weight in weights] != self._entries:
            return False
        by_name = {weight.names[0]: weight for weight in weights}
        unknown = [key for key in self._checksums if key not in known]
        read = checksums_at([(by_name[name], box) for name, box in unknown])
        found = known | dict(zip(unknown, read, strict=True))
        return all(found[key] == expected for key, expected in self._checksums.items())


class Receipt:
    """The label of a push into a module, and where in the module each weight lies.

    So the weights can be found while the module runs. `state_dict` will not do, since it runs hooks, and in
    one of them FSDP2 frees the parameters that it has gathered for a forward.
    """

    def __init__(self, label: Label, module: torch.nn.Module, weights: Sequence[Weight]) -> None:
        self.label = label
        paths = {id(tensor): path for path, tensor in own_tensors(module).items()}
        self._places = [(weight.names, paths.get(id(weight.tensor), "")) for weight in weights]
        self._sharded = {
            weight.names[0]: weakref.ref(weight.tensor) for weight in weights if is_dtensor(weight.tensor)
        }
        self._parameters = _parameter_paths(module)

    def is_current(self, module: torch.nn.Module) -> bool:
        """Whether the module still has the values that the push wrote, and no other parameters."""
        tensors, weights = own_tensors(module), []
        for names, path in self._places:
            tensor = tensors.get(path)
            if names[0] in self._sharded:
                sharded = self._sharded[names[0]]()
                if sharded is not None and _sharding_of(tensor) != _sharding_of(sharded):
                    tensor = sharded  # the module has a gathered copy in its place, for a forward
            if tensor is None:
                return False
            weights.append(Weight(names, tensor, shards_of(names[0], tensor)))
        return _parameter_paths(module) == self._parameters and self.label.fits(weights, {})


def _sharding_of(tensor: Any) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _parameter_paths(module: torch.nn.Module) -> set[str]:
    """A tied parameter has one, so untying it shows."""
    return {path for path, _ in module.named_parameters()}


class PushHistory:
    """What pushes have done with one module, or with an object that has a loader."""

    def __init__(self) -> None:
        self.last_whole = 0
        """The version of the last push into the module, from which a push with no version counts on."""
        self.receipt: Receipt | None = None
        """Of the last push into the module, unless that broke off."""
        self.label: Label | None = None
        """Of the last push into the module or from it, for whoever pulls it."""
        self.only_adapters_mixed = False
        """Whether the push that broke off had written nothing else."""
        self.loaded: list[Weight] = []
        """What the last delta gave to its loader."""

    def record(
        self,
        module: torch.nn.Module,
        version: int | Literal["next"] | None,
        weights: Sequence[Weight],
        checksums: Checksums,
    ) -> None:
        """Note a complete push."""
        self.receipt = self.label = None
        if version is not None:
            self.last_whole = self.last_whole + 1 if version == "next" else version
            self.label = Label(self.last_whole, [weight.entry() for weight in weights], checksums)
            self.receipt = Receipt(self.label, module, weights)

    def version(self, module: torch.nn.Module) -> int | None:
        receipt = self.receipt
        with torch.no_grad():
            return receipt.label.version if receipt and receipt.is_current(module) else None


_histories = WeakIdKeyDictionary()


def history_of(target: object) -> PushHistory:
    return _histories.setdefault(target, PushHistory())  # type: ignore[no-any-return]
