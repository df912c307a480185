"""Finds and replaces the tensors in any value that can be sent.

An object is taken apart as pickle would take it apart, so dataclasses, mappings and the user's own classes
need no registration. What holds no replaced tensor is not copied.
"""

import copy
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from cudarpc._rpc.refs.rref import RRef


class Opaque:
    """A base for classes that hold no tensor to replace, and are not worth taking apart."""


_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, torch.dtype, torch.device})
_NOT_CONTAINERS = (Opaque, RRef, types.ModuleType, torch.Generator, torch.UntypedStorage)
TENSORS = (torch.Tensor, PackedSequence)


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: tuple[type, ...] = TENSORS) -> Any:
    """`value` with `function` applied to its instances of `kinds`. What occurs twice stays one object."""
    return _visit(value, function, kinds, {})


def tensors_in(value: Any, kinds: tuple[type, ...] = (torch.Tensor,)) -> list[Any]:
    """Each once, in the order in which `map_tensors` meets them."""
    found = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(note, value, kinds)
    return found


def take_apart(value: Any) -> list[Any] | None:
    """What pickle would store of a container, or None if `value` is not one."""
    is_array = hasattr(type(value), "__dlpack__")
    if is_array or callable(value) or isinstance(value, _NOT_CONTAINERS):
        return None
    try:
        parts = value.__reduce_ex__(4)
    except Exception:  # if it is to be sent, that is where this is reported
        return None
    if isinstance(parts, str):
        return None
    return [*parts[:3], *(None if items is None else list(items) for items in parts[3:5])]


def put_together(parts: list[Any]) -> Any:
    """The inverse of `take_apart`."""
    return copy.copy(_Parts(parts))


class _Parts:
    """An object's parts, of which `copy.copy` makes the object."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple(self._parts)


def _visit(
    value: Any, function: Callable[[Any], Any], kinds: tuple[type, ...], seen: dict[int, tuple[Any, Any]]
) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value  # ends a cycle, and keeps the id taken
    mapped = value
    if isinstance(value, kinds):
        mapped = function(value)
    elif kind is tuple or kind is list or kind is dict:
        items = value.values() if kind is dict else value
        new = [_visit(item, function, kinds, seen) for item in items]
        if any(map(operator.is_not, new, items)):
            mapped = dict(zip(value, new, strict=True)) if kind is dict else kind(new)
    elif (parts := take_apart(value)) is not None:
        new = _visit(parts, function, kinds, seen)
        if new is not parts:
            mapped = put_together(new)
    seen[id(value)] = value, mapped
    return mapped
