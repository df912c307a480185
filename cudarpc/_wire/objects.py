"""Pickles any value, leaving tensors' bytes, references and device tensors outside the pickle."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from cudarpc._base.errors import describe
from cudarpc._devices import cupy_arrays
from cudarpc._native import core
from cudarpc._native.core import Encoded
from cudarpc._tensors import Opaque
from cudarpc._wire import device_values, distributed_tensors
from cudarpc._wire.copying.definitions import DEFINITION_TYPES, Definitions
from cudarpc._wire.decoding import decode, received_device_tensor, received_reference
from cudarpc._wire.exceptions import reduce_exception
from cudarpc._wire.function_names import function_named
from cudarpc._wire.main_module import MAIN_NAMES, CachedFunction
from cudarpc._wire.sources.loaded import loaded
from cudarpc._wire.tensors import (
    Reduction,
    compact,
    reduce_array,
    reduce_repeated_remat_view,
    reduce_repeated_view,
    reduce_tensor,
    with_edge,
)

__all__ = ["Attach", "Encoded", "Recipient", "Reference", "decode", "encode", "encoder"]

_Tensor = torch.Tensor
_Function = types.FunctionType


class Reference(Opaque):
    """The base of objects that an upper layer sends, and that the pickle only points to."""

    __slots__ = ()

    def _value_here(self) -> object:
        """What a handler would get from it without asking its owner, or `ENCODED` if that is not known."""
        raise NotImplementedError


ENCODED = Opaque()


class Recipient(NamedTuple):
    """What the pickler must know of the receiver."""

    main_definitions: dict[str, bytes]
    maps_cpu: bool = False
    """Whether CPU tensors land on a device there."""


Attach = Callable[[Any, Encoded, torch.Tensor], int]
"""Given the message, returns the edge with which a tensor that requires grad travels. See `core.arrive`."""


class _MessagePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler of messages. The compiled core drives it, and reduces ordinary CPU tensors itself."""

    reducer_override = core.reducer_override
    definitions: Definitions | None = None
    reusable = True

    def __init__(self, copy_failure: str = "") -> None:
        self.packing = packing = core.Packing()
        self._copy_failure = copy_failure
        # Writing to a file, pickle hands over large `bytes` objects without copying them.
        super().__init__(packing, 5, packing.buffers.append)

    def second_try(self, error: Exception) -> "_MessagePickler | None":
        """The culprit may be a global of a function that the receiver has defined since we met."""
        if not (self.definitions and self.definitions.copied_main):
            return None
        pickler = _MessagePickler(f", and it could not be sent by value ({describe(error)})")
        pickler.reusable = False
        return pickler

    def reduce_other(self, obj: Any) -> Any:
        kind, packing = type(obj), self.packing
        if issubclass(kind, _Tensor):
            reduction = reduce_tensor(obj, self._reduce_dense)
            if reduction is NotImplemented:
                reduction = reduce_repeated_remat_view(obj, packing.views) or _reduce_as_torch_does(obj)
            if packing.attach is None or not obj.requires_grad:
                return reduction
            return with_edge(reduction, packing.attach(packing.message, packing.encoded, obj))
        if kind is _Function or issubclass(kind, type):
            module = getattr(obj, "__module__", None)
            importable = getattr(sys.modules.get(module or ""), obj.__qualname__, None) is obj
            if importable and module not in MAIN_NAMES and not cloudpickle.list_registry_pickle_by_value():
                return NotImplemented  # cloudpickle would say the same, slowly
            return self._reduce_definition(obj)
        if kind is np.ndarray:
            return reduce_array(obj)
        if issubclass(kind, Reference):
            packing.encoded.references.append(obj)
            return received_reference, (len(packing.encoded.references) - 1,)
        if issubclass(kind, BaseException):
            return reduce_exception(obj, self._encode_apart, packing.depth)
        if kind in DEFINITION_TYPES:
            return self._reduce_definition(obj)
        if kind in device_values.STORAGE_TYPES:
            return device_values.reduce_storage(obj)
        if issubclass(kind, cupy_arrays.array_type() or ()):
            return device_values.reduce_cupy_array(obj)
        return NotImplemented

    def _reduce_dense(self, tensor: torch.Tensor) -> Reduction:
        packing = self.packing
        if repeated := reduce_repeated_view(tensor, packing.views):
            return repeated
        if tensor.is_cpu and not packing.recipient.maps_cpu:
            if reduction := packing.reduce_dense(compact(tensor)[0]):
                return reduction
            raise ValueError(core.FREED_STORAGE)  # another thread has just changed its shape
        dense, strides = device_values.compact_for_transfer(tensor)
        packing.encoded.device_tensors.append(dense)
        index = len(packing.encoded.device_tensors) - 1
        return received_device_tensor, (index, tensor.dtype, tuple(tensor.shape), strides)

    def _reduce_definition(self, definition: object) -> Any:
        if type(definition) in (_Function, CachedFunction) and (
            successor := loaded.successors.get(definition)
        ):
            return function_named, (":".join(successor),)
        if self.definitions is None:
            packing = self.packing
            attach = packing.attach and functools.partial(packing.attach, packing.message, packing.encoded)
            is_sent = packing.message is not None or packing.depth > 0
            known = packing.recipient.main_definitions
            self.definitions = Definitions(known, self._copy_failure, attach, is_sent)
            self.reusable = False
        return self.definitions.reduce(definition, self)

    def _encode_apart(self, value: object) -> tuple[bytes, list[bytearray]] | None:
        encoded = encode(value, self.packing.recipient, self.packing.depth + 1)
        if encoded.references or encoded.device_tensors:
            return None
        return b"".join(encoded.pieces), list(map(bytearray, encoded.buffers))


encoder = core.Encoder(_MessagePickler)
encode = encoder.encode


def _reduce_as_torch_does(tensor: torch.Tensor) -> Reduction:
    distributed_tensors.await_collective(tensor)
    on_host = tensor.is_cpu or tensor.is_meta
    reduction: Any = tensor.__reduce_ex__(5) if on_host else device_values.reduce_device_subclass(tensor)
    return distributed_tensors.with_mesh_check(tensor, reduction)
