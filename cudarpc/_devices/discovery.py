"""Finds the device memory that a value uses.

The search follows the garbage collector's view of each object. Unlike a search by pickling, it runs no
user code, copies nothing, and works on values that cannot be pickled.
"""

import concurrent.futures
import gc
import logging
import threading
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._devices import cupy_arrays


class Opaque:
    """The base of objects that synchronise their own contents, so the search stops at them."""

    __slots__ = ()


@dataclass
class DeviceUse:
    """The device memory that a value uses."""

    devices: set[torch.device] = field(default_factory=set)
    tensors: list[torch.Tensor] = field(default_factory=list)
    """Dense tensors that between them cover the value's storages."""
    arrays: list[Any] = field(default_factory=list)
    """CuPy's."""


_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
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


def find_device_use(value: object) -> DeviceUse:
    use = DeviceUse()
    seen: dict[int, object] = {}  # keeps temporaries alive, so that no id is used twice
    stack: list[Any] = [value]
    cupy_array = cupy_arrays.array_type() or ()
    while stack:
        item = stack.pop()
        kind = type(item)
        if kind in _ATOMS or id(item) in seen or issubclass(kind, _BOUNDARIES):
            continue
        seen[id(item)] = item
        if issubclass(kind, torch.Tensor):
            stack.extend(_visit_tensor(item, use))
        elif kind is types.FunctionType:
            stack.extend((item.__closure__, item.__defaults__, item.__kwdefaults__))
        elif issubclass(kind, np.ndarray):
            stack.extend(item.flat if item.dtype == object else ())
        elif issubclass(kind, cupy_array):
            use.devices.add(cupy_arrays.device_of(item))
            use.arrays.append(item)
        else:
            stack.extend(gc.get_referents(item))
    return use


def _visit_tensor(tensor: torch.Tensor, use: DeviceUse) -> Iterable[object]:
    """Note what `tensor` uses, and return what else it holds."""
    on_device = not (tensor.is_cpu or tensor.is_meta)
    if on_device:
        use.devices.add(tensor.device)
    attributes = list(vars(tensor).values())
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # A wrapper has no memory of its own, and its other attributes are its machinery.
        flatten = getattr(tensor, "__tensor_flatten__", None)
        if flatten is not None:
            return [getattr(tensor, name) for name in flatten()[0]]
        return [item for item in attributes if isinstance(item, torch.Tensor)]
    if on_device and tensor.layout is torch.strided:
        use.tensors.append(recordable(tensor))
    elif on_device:
        attributes += sparse_components(tensor)
    return attributes


def recordable(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that takes `record_stream`.

    Quantized and nested ones lack it. On a conjugate or negative view, torch corrupts the heap.
    """
    if tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested:
        return bytes_of(tensor.untyped_storage())
    return tensor


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def flat_bytes(dense: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor with no gap or overlap, in the order of its memory."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def span(flat: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """`flat[start : start + count]`, without the CUDA calls that indexing makes."""
    return flat.as_strided((count,), (1,), flat.storage_offset() + start)


def sparse_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The index tensors and then the values, in the order that the constructors take them."""
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        return [_torch.coo_indices(tensor), _torch.coo_values(tensor)]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
