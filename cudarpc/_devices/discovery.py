"""Finds the device memory that a value uses."""

from dataclasses import dataclass, field
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._devices import cupy_arrays
from cudarpc._tensors import is_wrapper, reachable


@dataclass
class DeviceUse:
    """The device memory that a value uses."""

    devices: set[torch.device] = field(default_factory=set)
    tensors: list[torch.Tensor] = field(default_factory=list)
    """Dense tensors that between them cover the value's storages."""
    arrays: list[Any] = field(default_factory=list)
    """The CuPy arrays."""


def find_device_use(value: object) -> DeviceUse:
    use = DeviceUse()
    cupy_array = cupy_arrays.array_type() or ()
    for item in reachable(value):
        if issubclass(type(item), torch.Tensor) and not (item.is_cpu or item.is_meta):
            use.devices.add(item.device)
            if not is_wrapper(item):
                parts = [item] if item.layout is torch.strided else sparse_components(item)
                use.tensors += map(recordable, parts)
        elif issubclass(type(item), cupy_array):
            use.devices.add(cupy_arrays.device_of(item))
            use.arrays.append(item)
    return use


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
