"""A Pipeline's `tied` argument, on the caller. `_training.ties` has the workers' side."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc.nn._remote_module import RemoteModule

_EXAMPLE = "tied must list groups of two or more names, such as [('0.embed.weight', '2.head.weight')]"


class _TiedName(NamedTuple):
    """A tied name, and the parameter that it was found to mean."""

    name: str
    stage: RemoteModule
    own_name: str
    identity: tuple[str, int]
    form: tuple[tuple[int, ...], torch.dtype]


def tie_weights(stages: Sequence[RemoteModule], tied: Iterable[Sequence[str]]) -> list[list[str]]:
    """Give each group the value of its first, and keep it so. Nothing changes unless all are in order."""
    groups = [[] if isinstance(group, str) else list(group) for group in tied]
    if not all(len(group) > 1 and all(isinstance(name, str) for name in group) for group in groups):
        raise TypeError(f"{_EXAMPLE}, not {tied!r}")
    found = [[_find(stages, name) for name in group] for group in groups]
    group_of: dict[tuple[str, int], int] = {}
    for index, (first, *others) in enumerate(found):
        for each in (first, *others):
            if each.form != first.form:
                raise ValueError(
                    f"Cannot tie {first.name!r}, of {first.form}, to {each.name!r}, of {each.form}"
                )
            if group_of.setdefault(each.identity, index) != index:
                raise ValueError(f"{each.name!r} is in two groups of `tied`. Make them one")
    for first, *others in found:
        replicas = {
            each.identity: each.stage._stage.rpc_sync().make_replica(each.own_name)
            for each in others
            if each.identity != first.identity
        }
        first.stage._stage.rpc_sync(timeout=0).tie(first.own_name, replicas)
    return groups


def complete_tied_state(state: dict[str, Any], prefix: str, groups: list[list[str]]) -> None:
    """Give every name of a group the value that `state` has for any of them."""
    for group in groups:
        names = [prefix + name for name in group]
        if not (present := [name for name in names if name in state]):
            continue
        value = state[present[0]]
        for name in present[1:]:
            if state[name] is not value and not _same(state[name], value):
                raise ValueError(
                    f"{present[0]!r} and {name!r} are tied, but the state dict has different values for "
                    "them. Delete the one that you do not want"
                )
        state.update(dict.fromkeys(names, value))


def _find(stages: Sequence[RemoteModule], name: str) -> _TiedName:
    index, _, own_name = name.partition(".")
    if not index.isdecimal() or int(index) >= len(stages):
        raise ValueError(f"The tied name {name!r} must start with the number of a stage, as in state_dict()")
    stage = stages[int(index)]
    try:
        identity, shape, dtype = stage._stage.rpc_sync().describe_weight(own_name)
    except AttributeError:
        raise ValueError(f"The tied name {name!r} is not a parameter of stage {index}") from None
    return _TiedName(name, stage, own_name, (stage.on, identity), (tuple(shape), dtype))


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other.to(one), rtol=0, atol=0, equal_nan=True)
