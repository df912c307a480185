"""The two ways to find tensors in a value.

`reachable` only reads, and finds whatever a value keeps alive. It follows the garbage collector's view of
each object, so it runs no user code, copies nothing, and works on values that cannot be pickled.

`map_tensors` rewrites, and finds a value's data. It takes an object apart as pickle would, so dataclasses,
mappings and the user's own classes need no registration. It leaves functions and modules alone.
"""

import concurrent.futures
import copy
import gc
import logging
import operator
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from cudarpc._base import _torch
from cudarpc._tensors.kinds import is_wrapper

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The exact types whose instances never change, hold no other object, and are pickled with no import."""
_BUILT_INS = frozenset({tuple, list, dict})


class Opaque:
    """The base of objects that look after their own contents, so that no walk enters them."""

    __slots__ = ()


# Through these the whole program is reachable, and none of it belongs to the value.
_BOUNDARIES = (
    Opaque,
    _torch.Future,
    concurrent.futures.Future,
    type,
    types.ModuleType,
    types.FrameType,
    types.TracebackType,
    types.GeneratorType,
    types.CoroutineType,
    threading.Thread,
    logging.Logger,
)
_NOT_CONTAINERS = (
    *_BOUNDARIES,
    bytearray,
    torch.dtype,
    torch.device,
    torch.Generator,
    torch.UntypedStorage,
)


def contents_of(item: Any) -> Iterable[object]:
    """The objects that `item` holds directly."""
    kind = type(item)  # `isinstance` would ask the object for its class, and so run the user's code
    if issubclass(kind, _BOUNDARIES):
        return ()
    if issubclass(kind, torch.Tensor):
        attributes = list(vars(item).values())
        if not is_wrapper(item):
            return attributes
        if hasattr(kind, "__tensor_flatten__"):  # torch's protocol for the tensors inside a wrapper
            return [getattr(item, name) for name in item.__tensor_flatten__()[0]]
        return [each for each in attributes if issubclass(type(each), torch.Tensor)]  # the rest is machinery
    if kind is types.FunctionType:
        return item.__closure__, item.__defaults__, item.__kwdefaults__
    if issubclass(kind, np.ndarray):
        return item.flat if item.dtype == object else ()
    return gc.get_referents(item)


def reachable(value: object, contents: Callable[[Any], Iterable[object]] = contents_of) -> Iterator[Any]:
    """`value` and every object in it but the atoms, each once, the shallowest first.

    A caller that must enter more objects, or fewer, passes `contents` of its own that ends in `contents_of`.
    """
    seen: dict[int, object] = {}  # keeps temporaries alive, so that no id is used twice
    pending = deque([value])
    while pending:
        item = pending.popleft()
        if type(item) not in ATOMS and id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending.extend(contents(item))


def map_tensors(
    function: Callable[[Any], Any], value: Any, kinds: tuple[type, ...] = (torch.Tensor, PackedSequence)
) -> Any:
    """`value` with `function` applied to its instances of `kinds`.

    What occurs twice stays one object, and what holds no replaced tensor is not copied.
    """
    if type(value) in kinds:
        return function(value)
    rewrite = _Rewrite(function, kinds)
    mapped = rewrite.visit(value)
    # A copy that is built from the inside out would still point back at the original.
    return copy.deepcopy(value, rewrite.leaves) if rewrite.copied_a_cycle else mapped


def tensors_in(value: Any, kinds: tuple[type, ...] = (torch.Tensor,)) -> list[Any]:
    """What `map_tensors` would replace: each once, in the order in which it meets them."""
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
    return copy.copy(_Reduced(parts))


class _Reduced:
    """An object's parts, of which `copy.copy` makes the object."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple(self._parts)


class _Rewrite:
    """One run of `map_tensors`. Its tables go by the ids of the original objects."""

    __slots__ = ("_function", "_kinds", "_met_again", "_seen", "copied_a_cycle", "leaves")

    def __init__(self, function: Callable[[Any], Any], kinds: tuple[type, ...]) -> None:
        self._function, self._kinds = function, kinds
        self._seen: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id taken
        self._met_again: set[int] = set()
        self.leaves: dict[int, Any] = {}
        """What became of each object that was not taken apart."""
        self.copied_a_cycle = False

    def visit(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or (kind in _BUILT_INS and not value):
            return value
        key = id(value)
        if key in self._seen:
            self._met_again.add(key)
            return self._seen[key][1]
        self._seen[key] = value, value
        mapped = value
        if kind not in _BUILT_INS and isinstance(value, self._kinds):  # which is slow for a tensor's class
            mapped = self.leaves[key] = self._function(value)
        elif kind in _BUILT_INS:
            items = value.values() if kind is dict else value
            new = list(map(self.visit, items))
            if any(map(operator.is_not, new, items)):
                mapped = dict(zip(value, new, strict=True)) if kind is dict else kind(new)
        elif (parts := take_apart(value)) is None:
            self.leaves[key] = value
        elif (new := self.visit(parts)) is not parts:
            mapped = put_together(new)
        if mapped is not value:
            self._seen[key] = value, mapped
            self.copied_a_cycle |= key in self._met_again
        return mapped
