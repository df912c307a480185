"""Keeps one copy of each class that arrives by value. Later messages replace only what has changed.

An attribute's version covers all that it leads to, so a method is replaced when one of its globals changes.
"""

import contextlib
import enum
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cudarpc._wire.copying import kept, originals
from cudarpc._wire.copying.originals import Token, Version
from cudarpc._wire.copying.receiving import Arrival
from cudarpc._wire.copying.sending import Manifest
from cudarpc._wire.tensors import Reduction

Key = tuple[bytes, int]
"""An object in another process: that process's origin, and the object's `id` there."""

# Among the arguments of cloudpickle's empty class: what its body assigns, and the id that it has everywhere.
_BODY, _TRACKER = 3, -2

_sent: weakref.WeakKeyDictionary[type, dict[str, Version]] = weakref.WeakKeyDictionary()
_received: weakref.WeakKeyDictionary[type, dict[str, int]] = weakref.WeakKeyDictionary()
"""For each copy, the versions of the attributes that it has taken."""
_by_tracker: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_latest: dict[tuple[str, str], type] = {}
"""The last copy of each name. Without it, a class with no instances would lose its state to the collector."""
_sentinels: dict[Key, object] = {}
_sentinel_keys: dict[object, Key] = {}


def describe_class(
    cls: type, attributes: dict[str, Any], manifest: Manifest
) -> tuple[dict[str, Token], dict[str, int]]:
    """Its attributes' tokens and versions. A copy that is sent on keeps the versions that it came with."""
    data = {name: value for name, value in attributes.items() if not _is_machinery(name)}
    tokens = manifest.tokens_of(data, cls)
    if cls in _received:
        return tokens, {name: _received[cls].get(name, 0) for name in attributes}
    versions = _sent.setdefault(cls, {})
    states = {name: tokens.get(name) or manifest.contents_of(value) for name, value in attributes.items()}
    return tokens, {name: versions.setdefault(name, Version()).of(state) for name, state in states.items()}


def _is_machinery(name: str) -> bool:
    """Python and `enum` keep such names for themselves, and cloudpickle makes `_abc_impl` anew each time."""
    return name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))


def reduce_empty_class(cls: type, make: Callable[..., type], arguments: tuple[Any, ...]) -> Reduction:
    """The receiver's copy, or else `make(*arguments)`, which is cloudpickle's class with no attributes."""
    if issubclass(cls, enum.Enum):  # cloudpickle leaves out aliases
        arguments[_BODY].clear()
        arguments[_BODY].update({name: member.value for name, member in cls.__members__.items()})
    elif "__slots__" in vars(cls) and not issubclass(cls, tuple):  # they cannot be added later
        arguments[_BODY]["__slots__"] = vars(cls)["__slots__"]
    _by_tracker[arguments[_TRACKER]] = cls
    return _empty_class, (make, arguments, cls.__mro__[1:-1])


def _empty_class(make: Callable[..., type], arguments: tuple[Any, ...], ancestors: tuple[type, ...]) -> type:
    with kept.lock:
        # `make` would find it too, but only after it has shown the bases and the metaclass a second one.
        cls = _by_tracker.get(arguments[_TRACKER])
        if cls is None:
            with _without_subclass_hooks([each for each in ancestors if each in _received]):
                cls = _by_tracker[arguments[_TRACKER]] = make(*arguments)
        return cls


@contextlib.contextmanager
def _without_subclass_hooks(bases: list[type]) -> Iterator[None]:
    """They have run on the sender, with the class's keywords and attributes, which an empty class lacks."""
    hooks = {base: vars(base)["__init_subclass__"] for base in bases if "__init_subclass__" in vars(base)}
    for base in hooks:
        type.__delattr__(base, "__init_subclass__")
    try:
        yield
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, "__init_subclass__", hook)


def fill_class(cls: type, state: tuple[Any, ...]) -> None:
    fill, attributes, slots, members, tokens, versions, arrival = state
    if cls in _sent:  # it has come home
        return

    def settle(arrival: Arrival) -> None:
        values = arrival.values(attributes, tokens)
        for token in tokens.values():
            arrival.keep(token).stay()
        if new := {name: value for name, value in values.items() if versions[name] > taken.get(name, -1)}:
            fill(cls, (new, slots))
            taken.update((name, versions[name]) for name in new)

    with kept.lock:
        taken = _received.setdefault(cls, {})
        if not taken:  # unpickling its instances may need its methods before they have their kept values
            fill(cls, (attributes, slots))
    arrival.when_whole(settle)
    for name, own in members.items():
        member = vars(getattr(cls, name))
        member.update({key: value for key, value in own.items() if key not in member})
    if "<" not in cls.__qualname__:
        _latest[cls.__module__, cls.__qualname__] = cls


def reduce_sentinel(sentinel: object, in_class: bool) -> Any:
    """A script's or a class's `object()` is compared by identity, so each message brings the same one."""
    if sentinel not in _sentinel_keys:
        if not (in_class or any(each is sentinel for each in list(vars(sys.modules["__main__"]).values()))):
            return NotImplemented
        _sentinels[_sentinel_keys.setdefault(sentinel, (originals.origin, id(sentinel)))] = sentinel
    return _sentinel, (_sentinel_keys[sentinel],)


def _sentinel(key: Key) -> object:
    sentinel = _sentinels.setdefault(key, object())
    _sentinel_keys[sentinel] = key
    return sentinel
