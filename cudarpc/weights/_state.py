"""A model's weights by name, and the matching of a source's with a target's."""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc._tensors import Box, identity_of, is_dense, is_instance
from cudarpc._wire.tensors import borrowed
from cudarpc.weights._merging import LayerMerge
from cudarpc.weights._shards import Shard, shards_of


class StateEntry(NamedTuple):
    """A weight, as a source describes it to its targets. A tied one has several names."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weight(NamedTuple):
    """A parameter or a buffer, with its names and the parts of it that this process holds."""

    names: list[str]
    tensor: torch.Tensor
    shards: list[Shard]
    merge: tuple[LayerMerge, str] | None = None
    """If its values are those with adapters merged in: its layer, and its name there."""

    def entry(self) -> StateEntry:
        return StateEntry(self.names, tuple(self.tensor.shape), self.tensor.dtype)

    def part(self, box: Box) -> torch.Tensor:
        """`box`, which lies within one of the shards, for reading while another thread may resize that."""
        if self.merge is not None:
            return box.view(self.merge[0].merged(self.merge[1]))
        views = (box.view(tensor, held) for held, tensor in self.shards if held == box or held.overlap(box))
        return borrowed(next(views))


def find(value: Any, attribute: str | None) -> Any:
    return value if attribute is None else operator.attrgetter(attribute)(value)


def require_module(value: object, what: str) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(
            f"{what} must be a module, not a {type(value).__name__}. "
            "`attribute` names the module inside a referenced object"
        )
    return value


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers, by their paths. It runs no hook."""
    return dict(
        [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    )


def source_weights(source: torch.nn.Module | Mapping[str, Any]) -> list[Weight]:
    return weights_in(_renamed(source) if isinstance(source, Mapping) else state_of(source), "The source")


def target_weights(module: torch.nn.Module) -> list[Weight]:
    return require_own(module, weights_in(state_of(module), "The target"))


def require_own(module: torch.nn.Module, weights: list[Weight]) -> list[Weight]:
    own = set(map(id, own_tensors(module).values()))
    for weight in weights:
        if id(weight.tensor) not in own:
            raise ValueError(
                f"The target's state_dict() makes {weight.names[0]!r} anew, so it cannot be written"
            )
    return weights


def is_remote_module(value: object) -> bool:
    return is_instance(value, "cudarpc.nn", "RemoteModule")


def state_of(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The state dict without extra state, under the names that it would have without wrappers."""
    modules = list(module.modules())
    if any(map(is_remote_module, modules)):
        raise TypeError(
            f"This {type(module).__name__} has weights on other workers. Push from there, or pull"
        )
    wrapped = {(name, id(getattr(each, name))) for each in modules if (name := _wrapped_child(each))}
    # Not `named_parameters`: FSDP2 goes back to its shards in a hook of this, and some wrappers mend names.
    state = module.state_dict(keep_vars=True)
    has_extra = any(key.endswith(_torch.EXTRA_STATE) for key in state)
    own = set(map(id, own_tensors(module).values())) if has_extra else set()
    if not (has_extra or wrapped):
        yield from state.items()
        return
    for key, value in state.items():
        *path, last = key.split(".")
        if last != _torch.EXTRA_STATE or id(value) in own:
            owner, kept = module, []
            for name in path:
                owner = getattr(owner, name, None)  # type: ignore[assignment]
                if (name, id(owner)) not in wrapped:
                    kept.append(name)
            yield ".".join([*kept, last]), value


def modules_by_name(module: torch.nn.Module, name: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """As `named_modules`, with the names that `state_of` uses. A shared module comes under each."""
    yield name, module
    wrapped = _wrapped_child(module)
    for own, child in vars(module)["_modules"].items():
        if child is not None:
            yield from modules_by_name(child, name if own == wrapped else f"{name}.{own}".lstrip("."))


def _wrapped_child(module: torch.nn.Module) -> str | None:
    """If `module` only wraps another, and so adds a prefix to its names: that prefix."""
    if is_instance(module, *_torch.COMPILED_MODULE):
        return _torch.COMPILED_CHILD
    is_replica = isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    return "module" if is_replica or is_instance(module, "cudarpc.nn", "DistributedDataParallel") else None


def _renamed(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A state dict has no types to go by, so only the two names that torch reserves are understood."""
    for key, value in state.items():
        if not isinstance(key, str):
            raise TypeError(f"The source must have names as its keys, not {key!r}")
        *path, last = key.split(".")
        if last != _torch.EXTRA_STATE:
            yield ".".join([*(name for name in path if name != _torch.COMPILED_CHILD), last]), value


def weights_in(state: Iterable[tuple[str, Any]], whose: str) -> list[Weight]:
    weights: dict[object, Weight] = {}
    identities: dict[str, object] = {}
    for name, tensor in state:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{whose} has a {type(tensor).__name__} as {name!r}, and only tensors are pushed")
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{whose} has no memory for {name!r} yet")
        if not is_dense(tensor) or is_instance(tensor, "torchao.utils", "TorchAOBaseTensor"):
            raise TypeError(f"{whose} has {name!r}, which is sparse, quantized or nested")
        identity = identity_of(tensor)
        if identities.setdefault(name, identity) != identity:
            raise ValueError(f"{whose} has two weights that are named {name!r} without their wrappers")
        if identity not in weights:
            weights[identity] = Weight([], tensor, shards_of(name, tensor))
        weights[identity].names.append(name)
    return list(weights.values())


def match(
    entries: Sequence[StateEntry], weights: Sequence[Weight], partial: bool
) -> tuple[list[list[Weight]], list[list[int]]]:
    """For each of the source's entries, the target's weights that take it. Raises unless the two fit.

    Also returns the groups of entries that are one weight in the target, and so had better be equal.
    If `partial`, `weights` are only some of the target's.
    """
    numbers = {name: number for number, entry in enumerate(entries) for name in entry.names}
    takers: list[list[Weight]] = [[] for _ in entries]
    tied, missing = [], []
    for weight in weights:
        found = sorted({numbers[name] for name in weight.names if name in numbers})
        for number in found:
            if entries[number].shape != weight.tensor.shape:
                raise ValueError(
                    f"{entries[number].names[0]!r} has the shape {entries[number].shape} in the source, "
                    f"and {tuple(weight.tensor.shape)} in the target"
                )
        if found:
            takers[found[0]].append(weight)
        else:
            missing.append(weight.names[0])
        if len(found) > 1:
            tied.append(found)
    known = {name for weight in weights for name in weight.names}
    unexpected = [entry.names[0] for entry in entries if not partial and known.isdisjoint(entry.names)]
    if missing or unexpected:
        lacks = (
            f"{who} lacks {_some(names)}"
            for who, names in (("source", missing), ("target", unexpected))
            if names
        )
        raise ValueError("The " + ", and the ".join(lacks))
    return takers, tied


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def devices_of(weights: Collection[Weight]) -> set[torch.device]:
    return {tensor.device for weight in weights for _, tensor in weight.shards if tensor.device.type != "cpu"}
