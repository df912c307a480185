"""Joins the state dicts of the workers' optimizers into that of one optimizer, and takes it apart again.

A *part* is one worker's state dict, with its parameters numbered by their positions among all workers'.

An optimizer may also keep state in its groups, or for no parameter at all, such as a count of steps or an
estimate of the learning rate. Each worker then has its own. The joined dict has the values of the first
worker that holds some of the group. If another's differ, the key "workers" lists each worker's parameters
and what it has in their place. Torch's optimizers ignore that key.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import torch

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS

StateDict = dict[str, Any]
Group = dict[str, Any]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's entries other than its parameters."""
    settings = dict(group)
    settings.pop("params", None)
    settings.pop("param_names", None)
    return settings


def renamed(state_dict: Mapping[str, Any], keys: Mapping[Any, Any]) -> StateDict:
    """`state_dict` with other keys for its parameters. `keys` has the new one for each old one."""
    found = {**state_dict, "state": {keys.get(key, key): each for key, each in state_dict["state"].items()}}
    for table in ("param_groups", "workers"):
        if table in found:
            found[table] = [each | {"params": [keys[key] for key in each["params"]]} for each in found[table]]
    return found


def join(parts: Sequence[StateDict], group_sizes: Sequence[int]) -> StateDict:
    """One state dict of all the workers' `parts`."""
    positions = iter(range(sum(group_sizes)))
    groups = []
    for size, copies in zip(
        group_sizes, zip(*(part["param_groups"] for part in parts), strict=True), strict=True
    ):
        first = next((group for group in copies if group["params"]), copies[0])
        groups.append(settings_of(first) | {"params": [next(positions) for _ in range(size)]})
    everyone = range(sum(group_sizes))
    state = {key: each for part in reversed(parts) for key, each in part["state"].items()}
    joined: StateDict = {
        **_other_entries(parts[0]),
        "state": {key: state[key] for key in everyone if key in state} | _unattached(state, everyone),
        "param_groups": groups,
    }
    workers = [
        {
            "params": [key for group in part["param_groups"] for key in group["params"]],
            "groups": list(map(_differences, map(settings_of, part["param_groups"]), groups)),
            "state": _differences(_unattached(part["state"], everyone), state),
            "entries": _differences(_other_entries(part), joined),
        }
        for part in parts
    ]
    differ = any(any(each["groups"]) or each["state"] or each["entries"] for each in workers)
    if differ or (len(parts) > 1 and _undividable(joined)):
        joined["workers"] = workers
    return joined


def part_of(state_dict: Mapping[str, Any], keys: Collection[Any]) -> StateDict:
    """The state dict of an optimizer that has only the parameters with these `keys`."""
    everyone = {key for group in state_dict["param_groups"] for key in group["params"]}
    own, workers = set(keys), state_dict.get("workers", ())
    same = [each for each in workers if set(each["params"]) == own]

    if own != everyone and not same and (names := _undividable(state_dict)):
        raise ValueError(
            f"The state dict has an entry {names[0]!r} of its own, which cannot be divided among workers. "
            "Put the parameters on workers as they were when it was saved"
        )

    def holders(keys: Iterable[Any]) -> list[Any]:
        wanted = set(keys)
        return same or [each for each in workers if not wanted.isdisjoint(each["params"])]

    groups = []
    for index, group in enumerate(state_dict["param_groups"]):
        params = [key for key in group["params"] if key in own]
        differences = _agreed([each["groups"][index] for each in holders(params)])
        groups.append(settings_of(group) | differences | {"params": params})
    state = {key: each for key, each in state_dict["state"].items() if key in own or key not in everyone}
    return {
        **_other_entries(state_dict),
        **_agreed([each["entries"] for each in holders(own)]),
        "state": state | _agreed([each["state"] for each in holders(own)]),
        "param_groups": groups,
    }


def _unattached(state: Mapping[Any, Any], parameters: Collection[Any]) -> dict[Any, Any]:
    return {key: each for key, each in state.items() if key not in parameters}


def _other_entries(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """What a subclass adds to its state dict."""
    return {key: each for key, each in state_dict.items() if key not in ("state", "param_groups", "workers")}


def _undividable(state_dict: Mapping[str, Any]) -> list[str]:
    """The other entries that may hold something for each parameter, in a form that only their class knows."""
    return [name for name, each in _other_entries(state_dict).items() if type(each) not in ATOMS]


def _differences(own: Mapping[Any, Any], common: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: each for key, each in own.items() if key not in common or not _same(each, common[key])}


def _agreed(differences: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    for other in differences[1:]:
        if keys := [*_differences(other, differences[0]), *_differences(differences[0], other)]:
            raise ValueError(
                f"The saved optimizer had a different {keys[0]!r} on each of its workers, and this one has "
                "their parameters together. Put the parameters on workers as they were when it was saved"
            )
    return differences[0] if differences else {}


def _same(one: Any, other: Any) -> bool:
    (ones, structure), (others, other_structure) = map(_torch.pytree.tree_flatten, (one, other))
    return structure == other_structure and all(map(_same_leaf, ones, others))


def _same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        return alike and torch.allclose(one.to_dense(), other.to_dense(), rtol=0, atol=0, equal_nan=True)
    return one is other or cloudpickle.dumps(one) == cloudpickle.dumps(other)  # many classes have no `==`
