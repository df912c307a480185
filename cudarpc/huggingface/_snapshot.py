"""Tells quickly whether anything about a module has changed, but for the values of its weights."""

import functools
from collections.abc import Iterable
from dataclasses import is_dataclass
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from cudarpc._base import _torch
from cudarpc._tensors import checksum, is_dense, is_remat, is_wrapper
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc._wire.copying.bytecode import is_importable, variables_of


def fingerprint(tensor: torch.Tensor) -> tuple[int | None, int | None]:
    """Changes when `tensor` is written, also through `.data`. On a device this waits for its stream."""
    version = None if tensor.is_inference() else _torch.version_of(tensor)
    is_readable = is_dense(tensor) and (is_remat(tensor) or not is_wrapper(tensor))
    return version, checksum(tensor.detach()) if is_readable else None


class Snapshot:
    """The classes and attributes of a module, its descendants and their configurations.

    That includes the variables of those of their functions that are copied when they are pickled.

    A tensor has also changed if it was frozen or unfrozen, or was written. Only stand-ins and the given
    `weights` may be written, since the caller and the worker share those.
    """

    def __init__(self, module: torch.nn.Module, weights: Iterable[torch.Tensor] = ()) -> None:
        self._weights = set(map(id, weights))
        modules = dict(module.named_modules())
        self._now: dict[str, Any] = {name: vars(each) for name, each in modules.items()}
        self._modules = list(modules.values())
        self._classes = list(map(type, self._modules))
        self._functions = _copied_functions(self._modules)
        self._read_variables()
        records = _records_in(self._now.values())
        self._now |= {f"config{index or ''}": each for index, each in enumerate(records)}
        self._then: dict[str, Any] = self._frozen(self._now)

    def holds(self) -> bool:
        self._read_variables()
        return _equal(self._then, self._now) and self._classes == list(map(type, self._modules))

    def changes(self) -> list[tuple[str, str]]:
        """The attributes that have changed, each with the name of its module."""
        return [
            (path, name)
            for path, then in self._then.items()
            for name in {*then, *self._now[path]}
            if not _equal([then.get(name, self)], [self._now[path].get(name, self)])
        ] or [("", "__class__")]

    def _read_variables(self) -> None:
        for path, function in self._functions.items():
            self._now[path] = _variables_of(function)

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._frozen(each) for key, each in value.items()}
        if type(value) in (list, tuple, set):
            return set(value) if type(value) is set else type(value)(map(self._frozen, value))
        if isinstance(value, torch.Tensor) and id(value) not in self._weights:
            return _SameState(value)
        return _Same(value) if isinstance(value, torch.Tensor | np.ndarray) else value


def _copied_functions(modules: list[torch.nn.Module]) -> dict[str, FunctionType]:
    """Those that are set on these modules, or belong to a script's own classes, and those that they use."""
    classes = {kind for each in modules for kind in type(each).__mro__ if not is_importable(kind)}
    pending = [value for owner in (*modules[1:], *classes) for value in vars(owner).values()]
    pending += [value for name, value in vars(modules[0]).items() if name != "forward"]  # which stays behind
    found: dict[FunctionType, None] = {}
    for value in pending:
        if type(value) in (MethodType, functools.partial):
            pending.append(value.__func__ if type(value) is MethodType else value.func)
        elif type(value) is FunctionType and value not in found and not is_importable(value):
            found[value] = None
            pending += _variables_of(value).values()
    return {f"{each.__name__}#{index}": each for index, each in enumerate(found)}


def _variables_of(function: FunctionType) -> dict[str, Any]:
    cells = function.__code__.co_freevars
    found = variables_of(function).items()
    return {cells[name] if kind == "cell" else str(name): value for (kind, name), value in found}


def _records_in(tables: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The attributes of the configurations and dataclasses that these hold, at any depth."""
    pending, found = list(tables), {}
    for table in pending:
        for value in table.values():
            is_record = isinstance(value, PreTrainedConfig | SimpleNamespace) or is_dataclass(type(value))
            if is_record and id(value) not in found and hasattr(value, "__dict__"):
                found[id(value)] = vars(value)
                pending.append(vars(value))
    return list(found.values())


class _Same:
    """Equal to one object alone, whose own `==` compares elements."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return other is self._value


class _SameState(_Same):
    """Equal to one tensor alone, and only until that is frozen, unfrozen or written."""

    def __init__(self, value: torch.Tensor) -> None:
        super().__init__(value)
        self._requires_grad = value.requires_grad
        self._fingerprint = None if isinstance(value, RemoteTensor) else fingerprint(value)

    def __eq__(self, other: object) -> bool:
        tensor = self._value
        if tensor.requires_grad is not self._requires_grad or other is not tensor:
            return False
        return self._fingerprint is None or self._fingerprint == fingerprint(self._value)


def _equal(then: Any, now: Any) -> bool:
    try:
        return bool(then == now)
    except (RuntimeError, ValueError):  # a number has become an array
        return False
