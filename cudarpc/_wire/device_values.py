"""Pickling of values in device memory. All become plain, dense tensors, so that they obey the maps."""

from typing import Any

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._devices import cupy_arrays
from cudarpc._devices.discovery import bytes_of, recordable
from cudarpc._devices.faults import as_transfer_error
from cudarpc._devices.lifetime import keep_for
from cudarpc._devices.snapshot import is_private, mark_private
from cudarpc._native.core import borrow
from cudarpc._wire.tensors import Reduction, Shape, borrowed, compact

STORAGE_TYPES = (torch.UntypedStorage, torch.TypedStorage)


def compact_for_transfer(tensor: torch.Tensor) -> tuple[torch.Tensor, Shape | None]:
    """An equal tensor whose bytes are one run, and its strides. A copy is marked, and so not copied again."""
    with as_transfer_error():
        if not tensor.is_cpu:  # it is read on this stream, and the sender may free it at once
            keep_for(recordable(tensor), torch.accelerator.current_stream(tensor.get_device()))
        if not is_private(tensor):
            tensor = borrowed(tensor)  # the snapshot is taken later
        dense, strides = compact(tensor)
    return (dense if dense is tensor else mark_private(dense)), strides


def reduce_cupy_array(array: Any) -> Reduction:
    with as_transfer_error():
        flat, order = cupy_arrays.to_bytes(array)
    return cupy_arrays.over_bytes, (mark_private(flat), array.dtype, array.shape, order)


def reduce_storage(storage: Any) -> Any:
    """Quantized tensors and subclasses with their own pickling come to this.

    Torch's way blocks the host for a device's storage, and reads the CPU's while it may be resized.
    """
    typed = isinstance(storage, torch.TypedStorage)
    untyped = _torch.untyped_storage_of(storage) if typed else storage
    dtype = storage.dtype if typed else None
    if untyped.device.type not in ("cpu", "meta"):
        return _rebuild_storage, (bytes_of(untyped), dtype)
    if untyped.device.type == "meta" or not (size := untyped.nbytes()):
        return NotImplemented
    memory = np.frombuffer(borrow(untyped, untyped.data_ptr(), size), np.uint8)
    return _rebuild_host_storage, (memory, dtype)


def _rebuild_host_storage(memory: np.ndarray[Any, Any], dtype: torch.dtype | None) -> object:
    return _rebuild_storage(torch.from_numpy(memory).clone(), dtype)  # a copy, so that it can be resized


def _rebuild_storage(flat: torch.Tensor, dtype: torch.dtype | None) -> object:
    if dtype is None:
        return flat.untyped_storage()
    return _torch.typed_storage(flat.untyped_storage(), dtype)


class _MappedDevice:
    """Unpickles as the device to which the receiver's device map sends `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __reduce__(self) -> Reduction:
        return getattr, (torch.empty(0, device=self._device), "device")


def reduce_device_subclass(tensor: torch.Tensor) -> Any:
    """Pickle a subclass as torch does, except that a wrapper reports the device that it arrives on."""
    reduction = tensor.__reduce_ex__(5)
    if reduction[0] is not _torch.rebuild_subclass:
        return reduction
    rebuild, kind, arguments, state = reduction[1]
    arguments = tuple(_MappedDevice(each) if isinstance(each, torch.device) else each for each in arguments)
    return reduction[0], (rebuild, kind, arguments, state)
