"""The receiver's copies of the objects that came with functions. Calls that bring one version share one copy.

A copy lives while a function that has it does. It then stays only if it may have been written to, since the
next message brings the same values. It goes when the sender changes or drops the original, or is lost.
"""

import sys
import threading
import weakref
from typing import Any

import torch

from cudarpc._devices.streams import Fence
from cudarpc._wire.copying.fingerprints import Fingerprint, Surveyor
from cudarpc._wire.copying.originals import Census, Token

lock = threading.RLock()  # a finalizer may receive a function. No `__del__` here takes it

_by_token: "weakref.WeakValueDictionary[Token, Kept]" = weakref.WeakValueDictionary()
_by_id: "weakref.WeakValueDictionary[int, Kept]" = weakref.WeakValueDictionary()
_in_use: dict[int, list["Kept"]] = {}
_staying: dict[tuple[bytes, int], "Kept"] = {}
_released: dict[Token, tuple[weakref.ref[Any], Fingerprint | None]] = {}
"""Unchanged copies that something else, such as an RRef or a thread, still has."""
_censuses: dict[bytes, tuple[int, frozenset[int]]] = {}
unclaimed_leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
"""By id, the copies that require grad, but for those that this worker is known to train itself."""


class Kept:
    """This process's copy of one version of one object."""

    def __init__(self, token: Token, value: Any, fingerprint: Fingerprint | None = None) -> None:
        self.token = token
        self.value = value
        self.fingerprint = fingerprint
        """As it arrived."""
        self.parts: list[Kept] = []
        """The copies inside it that other variables may have too."""
        self.fence: Fence | None = None
        self.stays = False
        _by_token[token] = _by_id[id(value)] = self
        if (earlier := _staying.get(token[:2])) and earlier.token < token:
            _staying.pop(token[:2], None)

    def has_changed(self, surveyor: Surveyor) -> bool:
        return surveyor.survey(self.value).fingerprint != self.fingerprint

    def has_other_structure(self, surveyor: Surveyor) -> bool:
        """Whether more has changed than the elements of its tensors."""
        structure = surveyor.survey(self.value).fingerprint.structure
        return self.fingerprint is not None and structure != self.fingerprint.structure

    def stay(self) -> None:
        self.stays = True
        if not _is_gone(self.token) and _staying.get(self.token[:2], self).token <= self.token:
            _staying[self.token[:2]] = self

    def release(self, surveyor: Surveyor) -> None:
        if self.stays or self.has_changed(surveyor):
            self.stay()
        elif type(self.value).__weakrefoffset__ and not isinstance(self.value, torch.nn.Parameter):
            token = self.token
            reference = weakref.ref(self.value, lambda _, pop=_released.pop: pop(token, None))  # type: ignore[misc]
            _released[token] = reference, self.fingerprint


class Hold:
    """Keeps copies for as long as it lives, and then has those stay that have changed."""

    def __init__(self, copies: list[Kept]) -> None:
        # Not an attribute, or the collector could take the copies for garbage together with this.
        _in_use[id(self)] = copies

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            surveyor = Surveyor(reads_devices=False)
            for each in _in_use[id(self)]:
                each.release(surveyor)
            del _in_use[id(self)]


def find(token: Token) -> Kept | None:
    found = _by_token.get(token)
    if found is None and (released := _released.get(token)) and (value := released[0]()) is not None:
        found = Kept(token, value, released[1])
    return found


def record_of(value: object) -> Kept | None:
    """The record of `value`, or None if it is not a kept copy."""
    return _by_id.get(id(value))


def take_census(census: Census) -> None:
    """Drop the copies whose originals are gone."""
    origin, newest, alive = census
    if newest >= _censuses.get(origin, (0,))[0]:
        _censuses[origin] = newest, frozenset(alive)
        for key, each in _staying.copy().items():
            if _is_gone(each.token):
                _staying.pop(key, None)


def forget(origin: bytes) -> None:
    take_census((origin, sys.maxsize, ()))


def forget_all() -> None:
    _censuses.clear()
    _staying.clear()


def is_forgotten(origin: bytes) -> bool:
    return _censuses.get(origin, (0,))[0] == sys.maxsize


def _is_gone(token: Token) -> bool:
    newest, alive = _censuses.get(token[0], (0, ()))
    return token[1] < newest and token[1] not in alive
