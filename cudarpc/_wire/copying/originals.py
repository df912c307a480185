"""The sender's record of the objects that its copied functions have taken along.

Each object has a serial number for as long as it lives, and a version that rises when it changes. The record
must not keep a tensor or a reference alive, yet must never take a new object at the same address for the old.
"""

import functools
import gc
import operator
import os
import random
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from cudarpc._native.core import Held, drop_unshared
from cudarpc._tensors import ATOMS, is_remat
from cudarpc._wire.copying.fingerprints import numbers

Token = tuple[bytes, int, int]
"""One version of one object: the `origin` of its process, its serial number, and the version."""
Census = tuple[bytes, int, tuple[int, ...]]
"""An origin, a serial number that it had not yet given out, and those of its objects that were alive."""
IsAlive = Callable[[], bool]

_SMALL_CENSUS = 256

origin = os.urandom(8)
"""This process's name in tokens, which is its worker's incarnation once it has one."""
_lock = threading.RLock()  # a finalizer may send a function
_random = random.Random()
_originals: dict[int, "Original"] = {}
_has_recorded = False


class Version:
    """A number that rises whenever it is shown a state that differs from the last. At first that is None."""

    def __init__(self) -> None:
        self._state: object = None
        self._number = 0

    def of(self, state: object, renew: bool = False) -> int:
        with _lock:
            if renew or state != self._state:
                self._state, self._number = state, next(numbers)
            return self._number


class Original:
    """The record of one object."""

    def __init__(self, is_alive: IsAlive, is_exact: bool) -> None:
        """Unless it `is_exact`, `is_alive` tells only of something that the object holds or belongs to."""
        self.serial = next(numbers)
        self.contents = Version()
        """Of what it holds."""
        self.version = Version()
        """Of that, and of the variables of the functions in it."""
        self.is_alive = is_alive
        self.is_exact = is_exact
        self.last_owner: Callable[[], object] = lambda: None
        """A weak reference to the function or class that last took it along."""


def is_held(value: object) -> bool:
    found = _originals.get(id(value))
    return found is not None and isinstance(found.is_alive, Held) and found.is_alive.value is value


def while_alive(value: object) -> IsAlive:
    reference = weakref.ref(value)
    return lambda: reference() is not None


def original_of(value: Any, may_hold: bool, otherwise: Callable[[], IsAlive]) -> Original:
    """A list, a dict or a cell is held until nobody else has it, or else is known by `otherwise()`."""
    global _has_recorded
    identified, _has_recorded = _identified_by(value), True
    with _lock:
        found = _originals.get(id(value))
        if found is not None and found.is_exact and isinstance(found.is_alive, Held):
            if found.is_alive.value is not identified:
                found = None
            elif identified is value and not may_hold:  # it has been filled since
                found.is_alive, found.is_exact = otherwise(), False
        if found is None or not found.is_alive():
            if type(identified).__weakrefoffset__:
                found = Original(while_alive(value), True)
            elif may_hold or identified is not value:
                found = Original(Held(identified), True)
            else:
                found = Original(otherwise(), False)
            _originals[id(value)] = found
        return found


def _identified_by(value: Any) -> object:
    """A tensor's own `__dict__` stands for it, since `swap_tensors` refuses one that has a weak reference."""
    if not issubclass(type(value), torch.Tensor):
        return value
    attributes = vars(value)
    return attributes if is_remat(value) or ATOMS.issuperset(map(type, attributes.values())) else value


def census() -> Census | None:
    """Lets a receiver drop its copies of what is gone. A long list goes with only some of the messages."""
    if not _has_recorded or len(_originals) * _random.random() > _SMALL_CENSUS:
        return None
    _sweep()
    with _lock:
        return origin, next(numbers), tuple(each.serial for each in _originals.copy().values())


def _sweep() -> None:
    for key, original in _originals.copy().items():
        if not original.is_alive() and key in _originals and _originals[key] is original:
            del _originals[key]


def _become_another_origin() -> None:
    global origin, _lock
    origin, _lock = os.urandom(8), threading.RLock()


gc.callbacks.append(functools.partial(drop_unshared, _originals, operator.attrgetter("is_alive")))
os.register_at_fork(after_in_child=_become_another_origin)
