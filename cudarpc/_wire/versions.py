"""Version numbers for the state of a class that travels by value: its attributes and its methods' globals.

Such a class comes whole with every message that mentions it, while the receiver's copy has been running and
changing its own state. So the sender numbers each name's value, and counts up when that value changes. The
receiver takes a value only if its number is new. That also makes the order of messages irrelevant.
"""

import functools
import itertools
import logging
import pickle
import threading
import types
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc._tensors import Opaque
from cudarpc._wire.main_module import closure_of
from cudarpc._wire.memory import bytes_at

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_lock = threading.RLock()  # a finalizer may send a class
_counter = itertools.count(1)
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class SentVersions:
    """The versions of one class's attributes, or of one module's globals, where they were defined."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, int]] = {}

    def of(self, values: dict[str, Any], renew: bool) -> dict[str, int]:
        """`renew` counts every value as changed."""
        fingerprints = {name: _fingerprint(value) for name, value in values.items()}
        kept_leaves = []
        with _lock:
            for name, fingerprint in fingerprints.items():
                if renew or name not in self._latest or self._latest[name][0] != fingerprint:
                    self._latest[name] = fingerprint, next(_counter)
                elif fingerprint.has_leaves and torch.is_grad_enabled():
                    kept_leaves.append(name)
            versions = {name: self._latest[name][1] for name in values}
        for name in kept_leaves:
            _warn_of_kept_gradients(name)
        return versions


class ReceivedVersions:
    """The same for a copy. A copy that is sent on keeps the numbers that it came with."""

    def __init__(self) -> None:
        self._taken: dict[str, int] = {}

    def of(self, values: dict[str, Any], renew: bool) -> dict[str, int]:
        return {name: self._taken.get(name, 0) for name in values}

    def take(
        self, values: dict[str, Any], versions: dict[str, int], store: Callable[[dict[str, Any]], object]
    ) -> None:
        """Pass the values that are new to `store`."""
        with _lock:
            new = {
                name: value for name, value in values.items() if versions[name] > self._taken.get(name, -1)
            }
            if new:
                store(new)
                self._taken.update((name, versions[name]) for name in new)


@functools.lru_cache(maxsize=1024)
def _warn_of_kept_gradients(name: str) -> None:
    logging.getLogger("cudarpc").warning(
        "A class that is sent by value uses %r, which requires grad. Each worker keeps its own copy, and "
        "the gradients of later calls stay there. To train yours, pass it as an argument.",
        name,
    )


class _Fingerprint(NamedTuple):
    """Differs, in this process, once a name has been given another object or the object has been changed."""

    identity: object
    content: object
    has_leaves: bool = False


def _fingerprint(value: object) -> _Fingerprint:
    if type(value) in _ATOMS:
        return _Fingerprint(type(value), repr(value) if type(value) in (float, complex) else value)
    checksum = _Checksum()
    fingerprinter = _Fingerprinter(checksum, 5)
    try:
        fingerprinter.dump(value)
    except Exception:  # what only cloudpickle can send
        return _Fingerprint(id(value), None)
    return _Fingerprint(id(value), checksum.value, fingerprinter.has_leaves)


class _Checksum:
    """A file that keeps only the CRC of what is written to it."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.value)


class _Fingerprinter(pickle.Pickler):
    """Writes what an object holds, but nothing that has versions of its own. It is never unpickled."""

    has_leaves = False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is tuple:
            return NotImplemented
        if kind is types.FunctionType:
            return tuple, (), (obj.__code__, obj.__defaults__, obj.__kwdefaults__, vars(obj), closure_of(obj))
        if kind is types.CodeType or issubclass(kind, type | types.ModuleType):
            return tuple, (_serials.setdefault(obj, next(_counter)),)
        if issubclass(kind, torch.Tensor):
            self.has_leaves |= obj.requires_grad and obj.is_leaf
            return tuple, (_tensor_state(obj),)
        if issubclass(kind, Opaque):
            return tuple, (id(obj),)
        if kind is staticmethod or kind is classmethod:
            return tuple, (), obj.__func__
        try:
            make, arguments, *rest = obj.__reduce_ex__(5)
        except Exception:
            return tuple, (id(obj),)
        if type(make) is str:  # it goes by name
            return tuple, (id(obj),)
        return tuple, (getattr(make, "__name__", None), *arguments), *rest[:3]


def _tensor_state(tensor: torch.Tensor) -> object:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if plain and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested):
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        return tuple(tensor.shape), zlib.crc32(bytes_at(flat.data_ptr(), len(flat)))
    # Reading a device's memory would make the host wait.
    return id(tensor), tensor.is_inference() or _torch.version_of(tensor), plain and tensor.data_ptr()
