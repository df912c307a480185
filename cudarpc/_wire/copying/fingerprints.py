"""Tells whether a value has changed, by hashing what pickle would write of it."""

import enum
import itertools
import pickle
import threading
import types
import weakref
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from xxhash import xxh3_64

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS, Opaque, StandIn, checksum, is_dense, is_remat, is_wrapper, reachable
from cudarpc._wire.copying.bytecode import is_importable
from cudarpc._wire.main_module import CachedFunction
from cudarpc._wire.tensors import borrowed

LOCKS: tuple[type, ...] = (type(threading.Lock()), type(threading.RLock()))
_FUNCTIONS = (types.FunctionType, CachedFunction)
_BY_IDENTITY = (*_FUNCTIONS, type, types.ModuleType, types.CodeType, Opaque, StandIn)
_CONSTANTS = (*_BY_IDENTITY, enum.Enum, range, slice, torch.dtype, torch.device, np.dtype, np.generic)
_DESCRIPTORS = (staticmethod, classmethod, property, types.MemberDescriptorType, types.GetSetDescriptorType)
_UNCHANGING = _CONSTANTS + _DESCRIPTORS

numbers = itertools.count(1)
"""The source of all serial numbers and versions."""
_serials: dict[int, tuple[int, weakref.ref[Any]]] = {}


def serial_of(value: object) -> int:
    """A number that, unlike an `id`, no later object gets."""
    key = id(value)
    if key not in _serials:
        try:
            reference = weakref.ref(value, lambda _, pop=_serials.pop: pop(key, None))  # type: ignore[misc]
        except TypeError:
            return -key
        _serials.setdefault(key, (next(numbers), reference))
    return _serials[key][0]


def exactly(atom: Any) -> tuple[type, object]:
    """Equal only for the same value of the same type, although 1 == True, 0.0 == -0.0 and NaN != NaN."""
    kind = type(atom)
    return kind, repr(atom) if kind is float or kind is complex else atom


def can_change(value: Any) -> bool:
    """Whether a write could change `value`. A function's or a class's own variables are treated apart."""
    kind = type(value)
    if kind in ATOMS or kind is object or issubclass(kind, _UNCHANGING):
        return False
    if kind is types.BuiltinFunctionType:
        return can_change(value.__self__)
    return any(map(can_change, value)) if kind is tuple or kind is frozenset else True


class Fingerprint(NamedTuple):
    """What one value holds at one moment. It leaves out the variables of the functions in it."""

    structure: int
    elements: tuple[object, ...]
    """Those of its tensors and arrays."""
    size: int
    """The bytes that `structure` covers."""


class Survey(NamedTuple):
    """A value's fingerprint, and what was met in taking it."""

    fingerprint: Fingerprint
    tensors: list[Any]
    """With NumPy's arrays."""
    functions: list[Any]
    """Those that are copied."""
    references: list[object]
    objects: dict[int, tuple[int, object]]
    """Pickle's memo, which has every object under its `id`."""

    def is_plain(self) -> bool:
        """Whether keeping the value alive keeps nothing that matters."""
        return not (self.tensors or self.functions or self.references)


class Surveyor:
    """Surveys values at one moment, so that it reads each tensor once."""

    def __init__(self, *, reads_devices: bool) -> None:
        """Unless it `reads_devices`, which makes the host wait, a tensor on one always counts as changed."""
        self._reads_devices = reads_devices
        self._surveys: dict[int, tuple[object, Survey]] = {}
        self._elements: dict[int, tuple[object, object]] = {}

    def survey(self, value: object) -> Survey:
        if id(value) not in self._surveys:
            self._surveys[id(value)] = value, self._survey(value)
        return self._surveys[id(value)][1]

    def _survey(self, value: object) -> Survey:
        file = _HashingFile()
        pickler = _Describer(file)
        try:
            pickler.dump(value)
            elements = tuple(map(self._elements_of, pickler.tensors))
        except Exception:  # what cannot be read may have changed
            elements = (next(numbers),)
        tensors = pickler.tensors
        if tensors and tensors[0] is not value:  # a `__reduce__` may have made some for the occasion
            held = set(map(id, reachable(value)))
            tensors = [each for each in tensors if id(each) in held]
        fingerprint = Fingerprint(file.hash.intdigest(), elements, file.size)
        return Survey(fingerprint, tensors, pickler.functions, pickler.references, pickler.memo.copy())

    def _elements_of(self, tensor: Any) -> object:
        if id(tensor) not in self._elements:
            self._elements[id(tensor)] = tensor, self._read(tensor)
        return self._elements[id(tensor)][1]

    def _read(self, tensor: Any) -> object:
        if type(tensor) is np.ndarray:
            file = _HashingFile()
            pickle.Pickler(file, 5).dump(tensor)
            return file.hash.intdigest()
        if not _has_checksum(tensor):
            return None
        with _torch.DisableTorchFunctionSubclass():
            if self._reads_devices or ((tensor.is_cpu or tensor.is_meta) and not is_wrapper(tensor)):
                return checksum(tensor.dequantize() if tensor.is_quantized else borrowed(tensor))
            return next(numbers)


def _has_checksum(tensor: torch.Tensor) -> bool:
    return tensor.is_quantized or (is_dense(tensor) and (is_remat(tensor) or not is_wrapper(tensor)))


class _HashingFile:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self) -> None:
        self.hash, self.size = xxh3_64(), 0

    def write(self, data: Any) -> None:
        raw = data.raw() if type(data) is pickle.PickleBuffer else data
        self.hash.update(raw)
        self.size += len(raw)


class _Describer(pickle.Pickler):
    """Writes a value's structure, and lists what it leaves out. Nothing reads its output back."""

    def __init__(self, file: _HashingFile) -> None:
        super().__init__(file, 5)
        self.tensors: list[Any] = []
        self.functions: list[Any] = []
        self.references: list[object] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is tuple:
            return NotImplemented
        if issubclass(kind, _BY_IDENTITY):
            if kind in _FUNCTIONS and not is_importable(obj):
                self.functions.append(obj)
            elif issubclass(kind, Opaque | StandIn):
                self.references.append(obj)
            return tuple, (id(obj) if issubclass(kind, StandIn) else serial_of(obj),)
        if kind is np.ndarray and not obj.dtype.hasobject:
            self.tensors.append(obj)
            return tuple, ()
        if issubclass(kind, torch.Tensor):
            self.tensors.append(obj)
            if _has_checksum(obj):
                # One that has a graph arrives without it under `no_grad`.
                is_attached = obj.grad_fn is not None and torch.is_grad_enabled()
                return tuple, (kind, obj.requires_grad, is_attached), None if is_remat(obj) else vars(obj)
        if kind in LOCKS:
            return tuple, (repr(obj),)  # which says whether it is held
        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        try:
            reduction = reducer(obj) if reducer else obj.__reduce_ex__(5)
        except Exception:
            return tuple, (id(obj),)
        if type(reduction) is str:  # it goes by name
            return tuple, (reduction,)
        make, arguments, *rest = reduction
        return tuple, (getattr(make, "__name__", None), *arguments), *rest[:3]
