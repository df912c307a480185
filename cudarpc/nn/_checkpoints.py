"""`save` and `load`. The files are on the caller, and tensors pass through it a small piece at a time."""

import io
import os
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from cudarpc._checkpoint import StoredTensor, first_names_of, open_checkpoint, write_checkpoint
from cudarpc._tensors import identity_of, is_dense
from cudarpc.nn._optimizer_state import OptimizerState
from cudarpc.nn._pipeline import Pipeline
from cudarpc.nn._random_state import random_state, restore_random_state
from cudarpc.nn._remote_module import RemoteModule
from cudarpc.nn._renumbering import renumbered
from cudarpc.nn._state import State, state_by_reference
from cudarpc.optim._claims import between_steps

_NOTES = "cudarpc/notes"
"""The bytes of a `torch.save` of whatever is not a large tensor."""


def save(
    model: torch.nn.Module, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Write a model whose parts may be on other workers, and its optimizer, within every worker's budget.

    With an optimizer, the workers' random state is written too. The layout is that of `remat.save`, and
    `folder` always holds one whole checkpoint, also if this fails or another save overlaps it.
    """
    state, first_names = _state_of(model, "save")
    weights = {name: state.values[name] for name in first_names.values() if is_dense(state.values[name])}
    notes = {
        "first_names": first_names,
        "others": {name: each for name, each in state.values.items() if not is_dense(each)},
        "is_split": _is_split(model),
    }
    with between_steps(weights.values()):
        extra: dict[str, torch.Tensor] = {}
        if optimizer is not None:
            notes["optimizer"], extra = OptimizerState(
                optimizer, _names_by_identity(state, first_names)
            ).export()
            notes["random"] = random_state(model, weights.values())
        torch.save(notes, file := io.BytesIO())
        extra[_NOTES] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        _parse_notes(extra[_NOTES])  # rather than find out when it is needed
        write_checkpoint(folder, weights, extra=extra)
        _note_stored(model, folder)


def load(
    model: torch.nn.Module, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Fill a model and its optimizer from what `save` wrote, within every worker's budget.

    The model may be split otherwise than it was. If the checkpoint does not fit, nothing is changed.
    With an optimizer the run resumes, so the random state is restored too. Without one it is left alone.
    """
    state, first_names = _state_of(model, "load")
    checkpoint = open_checkpoint(folder, extra=True)
    files, extra = checkpoint.weights, checkpoint.extra
    notes = _parse_notes(extra[_NOTES].read()) if _NOTES in extra else {}
    stored: dict[str, Any] = files | notes.get("others", {})
    stored_as = {name: name for name in stored} | notes.get("first_names", {})
    sources = _match(first_names, stored_as, _is_split(model) or notes.get("is_split", False), str(folder))
    for name, first in first_names.items():
        if name in state.own and state.values[name].is_meta:  # a copy into it would do nothing
            raise ValueError(f"{name!r} is on the meta device. Call to_empty() first, or use remat.load")
        if name in state.own and not isinstance(stored[sources[first][0]], StoredTensor):
            raise ValueError(f"The checkpoint's value for {name!r} is not a dense tensor")
        _require_fit(name, state.values[name], *(stored[each] for each in sources[first]))
    if optimizer is not None:
        if "optimizer" not in notes:
            raise ValueError(f"{folder} has no optimizer. It was saved without one")
        stored_names = {name: sources[first][0] for name, first in first_names.items()}
        moments = OptimizerState(optimizer, _names_by_identity(state, stored_names))
        moments.require_fit(notes["optimizer"])
    values = {name: stored[sources[first][0]] for name, first in first_names.items()}
    for name in {identity_of(state.values[name]): name for name in values if name in state.own}.values():
        values[name].copy_to(state.values[name])
    # Even with nothing left to load, this lets hooks refresh what a module derives from its weights.
    model.load_state_dict(
        {name: _whole(each) for name, each in values.items() if name not in state.own}, strict=False
    )
    _note_stored(model, folder)
    if optimizer is not None:
        moments.load(notes["optimizer"], extra)
        if "random" in notes:  # 0.1.0 stored none
            restore_random_state(notes["random"], model, state.values.values())


def _note_stored(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """A split model that recovers from the loss of a worker can now find its weights in `folder`."""
    for module in torch.nn.Module.modules(model):
        if note := getattr(type(module), "_note_stored_in", None):
            note(module, folder)


def _state_of(model: torch.nn.Module, function: str) -> tuple[State, dict[str, str]]:
    """The state, and for each name in it the first one that is tied to it."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"nn.{function}() takes a module, not {type(model).__name__}")
    state = state_by_reference(model)
    first_names = first_names_of(
        {name: each if name in state.own else None for name, each in state.values.items()}
    )
    order = {name: number for number, name in enumerate(first_names)}
    for path, module in model.named_modules():
        for group in module._tied if isinstance(module, Pipeline) else ():
            tied = {first_names[f"{path}.{name}".lstrip(".")] for name in group}
            first = min(tied, key=order.__getitem__)
            first_names = {name: first if each in tied else each for name, each in first_names.items()}
    return state, first_names


def _names_by_identity(state: State, stored_as: Mapping[str, str]) -> dict[Hashable, list[str]]:
    """Each weight's names. The first is the one under which the checkpoint has it."""
    names: dict[Hashable, list[str]] = {}
    for name in filter(state.own.__contains__, state.values):
        own = names.setdefault(identity_of(state.values[name]), [])
        own.append(name if own else stored_as[name])
    return names


def _is_split(model: torch.nn.Module) -> bool:
    return sum(isinstance(each, RemoteModule) for each in model.modules()) > 1


def _match(
    first_names: Mapping[str, str], stored_as: Mapping[str, str], may_renumber: bool, folder: str
) -> dict[str, list[str]]:
    """For each weight's first name, the tensors that are stored for any of its names."""
    theirs = {name: name for name in first_names if name in stored_as}
    unexpected = [name for name in stored_as if name not in first_names]
    filled = {first_names[name] for name in theirs}
    missing = [name for name, first in first_names.items() if first not in filled]
    if missing or unexpected:
        if not may_renumber or (found := renumbered(first_names, stored_as)) is None:
            raise ValueError(
                f"{folder} does not fit the model. It lacks {len(missing)} names, such as {missing[:3]}, and "
                f"has {len(unexpected)} others, such as {unexpected[:3]}"
            )
        theirs = found
    sources: dict[str, dict[str, None]] = {}
    for name, stored_name in theirs.items():
        sources.setdefault(first_names[name], {})[stored_as[stored_name]] = None
    return {name: list(each) for name, each in sources.items()}


def _require_fit(name: str, value: Any, stored: Any, *tied: Any) -> None:
    if is_dense(value) and isinstance(stored, StoredTensor):
        if stored.shape != value.shape:
            raise ValueError(
                f"The checkpoint's tensor for {name!r} has the shape {stored.shape}, not {tuple(value.shape)}"
            )
        if stored.dtype.is_complex and not value.is_complex():
            raise ValueError(f"The checkpoint's tensor for {name!r} is complex, and the model's is not")
    for other in tied:
        if not other.equals(stored):
            raise ValueError(f"{name!r} is tied, but the checkpoint has different values for its names")


def _whole(stored: Any) -> Any:
    return stored.read() if isinstance(stored, StoredTensor) else stored


def _parse_notes(data: torch.Tensor) -> dict[str, Any]:
    try:
        return torch.load(io.BytesIO(data.numpy().tobytes()), "cpu", weights_only=True)  # type: ignore[no-any-return]
    except Exception as error:
        raise ValueError(
            "The state of the model or of the optimizer has an object that torch.load does not trust. "
            "Allow its class with torch.serialization.add_safe_globals"
        ) from error
