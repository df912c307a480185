"""A model's weights by name, and the matching of a source's with a target's."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc._tensors import remat_hooks
from cudarpc._wire.distributed_tensors import is_dtensor
from cudarpc.weights._shards import Shard, shards_of


class Entry(NamedTuple):
    """A weight, as a source describes it to its targets. A tied one has several names."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weight(NamedTuple):
    """A parameter or a buffer, with its names and the parts of it that this process holds."""

    names: list[str]
    tensor: torch.Tensor
    shards: list[Shard]

    def entry(self) -> Entry:
        return Entry(self.names, tuple(self.tensor.shape), self.tensor.dtype)


def find(value: Any, attribute: str | None) -> Any:
    return value if attribute is None else operator.attrgetter(attribute)(value)


def require_module(value: object, what: str) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(
            f"{what} must be a module, not a {type(value).__name__}. "
            "`attribute` names the module inside a referenced object"
        )
    return value


def source_weights(source: torch.nn.Module | Mapping[str, Any]) -> list[Weight]:
    return _weights(source if isinstance(source, Mapping) else _state_of(source), "The source")


def target_weights(module: torch.nn.Module) -> list[Weight]:
    weights = _weights(_state_of(module), "The target")
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for weight in weights:
        if id(weight.tensor) not in own:
            raise ValueError(
                f"The target's state_dict() makes {weight.names[0]!r} anew, so it cannot be written"
            )
    return weights


def _state_of(module: torch.nn.Module) -> Mapping[str, Any]:
    if any(hasattr(type(each), "remote_parameters") for each in module.modules()):
        raise TypeError(
            f"This {type(module).__name__} has weights on other workers. Push from there, or pull"
        )
    # Not `named_parameters`: FSDP2 goes back to its shards in a hook of this, and wrappers mend their names.
    state = module.state_dict(keep_vars=True)
    is_replica = isinstance(module, torch.nn.parallel.DistributedDataParallel) or hasattr(
        type(module), "no_sync"
    )
    return {name.removeprefix("module."): value for name, value in state.items()} if is_replica else state


def _weights(state: Mapping[str, Any], whose: str) -> list[Weight]:
    weights: dict[object, Weight] = {}
    for name, tensor in state.items():
        if not isinstance(name, str):
            raise TypeError(f"{whose} must have names as its keys, not {name!r}")
        if name.endswith("_extra_state"):
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{whose} has a {type(tensor).__name__} as {name!r}, and only tensors are pushed")
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{whose} has no memory for {name!r} yet")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(f"{whose} has {name!r}, which is sparse, quantized or nested")
        identity = _identity(tensor)
        if identity not in weights:
            weights[identity] = Weight([], tensor, shards_of(name, tensor))
        weights[identity].names.append(name.replace("_orig_mod.", ""))  # as before `torch.compile`
    return list(weights.values())


def _identity(tensor: Any) -> object:
    """Equal for tied weights, which in a state dict are different tensors on the same memory."""
    local = tensor.to_local() if is_dtensor(tensor) else tensor
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or not local.numel():
        return id(tensor)
    return local.device, local.data_ptr(), local.dtype, local.stride(), tensor.shape, local is tensor


def match(entries: Sequence[Entry], weights: Sequence[Weight]) -> tuple[list[list[Weight]], list[list[int]]]:
    """For each of the source's entries, the target's weights that take it. Raises unless the two fit.

    Also returns the groups of entries that are one weight in the target, and so had better be equal.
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
    unexpected = [entry.names[0] for entry in entries if known.isdisjoint(entry.names)]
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


def write_counts(weights: Collection[Weight]) -> list[int]:
    """They change when a weight is written."""
    return [_torch.version_of(weight.tensor) for weight in weights if not weight.tensor.is_inference()]


def devices_of(weights: Collection[Weight]) -> set[torch.device]:
    return {tensor.device for weight in weights for _, tensor in weight.shards if tensor.device.type != "cpu"}


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy outside remat."""
    if not remat_hooks.engines or is_dtensor(tensor):
        return tensor
    from cudarpc import remat  # loading it changes torch, but it is loaded

    return remat.to(tensor, tensor.device) if remat.is_remat(tensor) else tensor
