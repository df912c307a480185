"""Searches for device memory that a handler shares with the rest of its process.

A search runs only while the default stream is busy, and ends with that work, so it needs no limit.
A global counts whatever its version says, since `.data`, a graph's replay and NCCL all leave that alone.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._devices import cupy_arrays
from cudarpc._devices.discovery import find_device_use
from cudarpc._devices.global_tensors import named_storages
from cudarpc._devices.named_values import ProgramCode, entry_points, named_by
from cudarpc._tensors.walks import contents_of, reachable


def through_code(handler: object, args: Sequence[object], device: torch.device) -> Iterator[bool]:
    """Finds what is named by `handler`, or by any function or class of the program that it can reach.

    What its receiver and arguments hold is in order already, unless it is also some handler's global.
    """
    entries = entry_points(handler, args)
    program, code = ProgramCode(entries), list(named_by(handler, args))

    def held_by(item: Any) -> Iterable[object]:
        if program.has(item):
            code.append(item)
            return ()
        if program.has(type(item)):
            code.append(type(item))
        return () if _is_ours(item) else contents_of(item)

    def named_in(item: Any) -> Iterable[object]:
        if program.has(item):
            return program.values_in(item)
        return [*contents_of(item), type(item)]

    for item in reachable([*entries, *args], held_by):
        yield _is_on(device, item) and any(each in named_storages for each, _ in _versions_in(item))
    for item in reachable(code, named_in):
        yield _is_on(device, item) or type(item) is torch.cuda.CUDAGraph


class HandedOver:
    """A reference's value as it was when code on the default stream, which may go on writing it, had it."""

    def __init__(self, value: object) -> None:
        self._versions = weakref.WeakKeyDictionary(_versions_in(value))

    def changes(self, value: object, device: torch.device) -> Iterator[bool]:
        """Finds the tensors that are new or written since."""
        for item in reachable(value):
            yield _is_on(device, item) and any(
                self._versions.get(storage) != version for storage, version in _versions_in(item)
            )


def _is_ours(item: object) -> bool:
    """Through such an object the whole worker may be reachable."""
    return str(type(item).__module__).startswith("cudarpc.")


def _is_on(device: torch.device, item: Any) -> bool:
    if issubclass(type(item), torch.Tensor):
        return bool(item.device == device)
    return issubclass(type(item), cupy_arrays.array_type() or ()) and cupy_arrays.device_of(item) == device


def _versions_in(value: object) -> Iterator[tuple[torch.UntypedStorage, int]]:
    for tensor in find_device_use(value).tensors:
        with contextlib.suppress(RuntimeError):  # it has no memory of its own, as inside `vmap`
            yield tensor.untyped_storage(), 0 if tensor.is_inference() else _torch.version_of(tensor)
