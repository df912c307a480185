"""Reduces tensors and NumPy arrays to their visible bytes, which travel beside the pickle."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from cudarpc._base import _torch
from cudarpc._devices.discovery import sparse_components
from cudarpc._native.core import FREED_STORAGE, arrive, borrow, over_bytes
from cudarpc._tensors import StandIn, identity_of, is_dense, is_remat, is_wrapper
from cudarpc._wire.memory import LARGE_PART, Buffer

Reduction = tuple[Any, ...]
Shape = tuple[int, ...]
Views = dict[object, torch.Tensor]
"""A message's dense tensors so far: the first at each address under that, the rest under `(identity,)`."""

_KNOWN_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def reduce_tensor(tensor: torch.Tensor, reduce_dense: Callable[[torch.Tensor], Reduction]) -> Any:
    """Peel off one layer (class and attributes, or layout) and leave plainer tensors to the pickler."""
    if _torch.dual_level() >= 0 and is_dense(tensor) and unpack_dual(tensor).tangent is not None:
        raise TypeError("forward-mode derivatives do not cross workers. Send what unpack_dual returns")
    kind = type(tensor)
    if kind is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
        if kind.__reduce_ex__ not in _KNOWN_REDUCERS or is_wrapper(tensor):
            return NotImplemented
        return _reduce_class_and_attributes(tensor)
    if tensor.is_nested:
        return _rebuild_nested, (list(tensor.unbind()), tensor.dtype)
    if tensor.layout is not torch.strided:
        return (torch.Tensor.to_mkldnn, (tensor.to_dense(),)) if tensor.is_mkldnn else _reduce_sparse(tensor)
    if tensor.is_quantized:
        # torch sends the whole storage, so a view is cloned first. Packed types cannot be.
        is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor.clone().__reduce_ex__(5) if is_view else NotImplemented
    if tensor.is_meta:
        return NotImplemented
    if _torch.is_zero_tensor(tensor):  # it has no memory. The gradient of `sgn` is one
        return reduce_dense(torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(FREED_STORAGE)
    return reduce_dense(tensor)


def _reduce_class_and_attributes(tensor: torch.Tensor) -> Reduction:
    if type(tensor) is torch.Tensor and not tensor.__dict__:  # as for every activation in training
        return _require_grad, (tensor.detach(),)
    with _torch.DisableTorchFunctionSubclass():
        arguments = (type(tensor), torch.Tensor.detach(tensor), tensor.requires_grad)
    state = tensor.__getstate__()
    return (_rebuild_as, arguments, state, None, None, _set_attributes) if state else (_rebuild_as, arguments)


def _require_grad(bare: torch.Tensor) -> torch.Tensor:
    return bare.requires_grad_()


def with_edge(reduction: Reduction, edge: int) -> Reduction:
    return _rebuild_with_edge, (*reduction[:2], edge), *reduction[2:]


def _rebuild_with_edge(rebuild: Callable[..., torch.Tensor], args: Any, edge: int) -> torch.Tensor:
    return arrive(rebuild(*args), edge)


def _rebuild_as(kind: type[torch.Tensor], bare: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if kind is torch.Tensor:
        return bare.requires_grad_(requires_grad)
    return _torch.make_subclass(kind, bare, requires_grad)  # type: ignore[no-any-return]


def _set_attributes(tensor: torch.Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    tensor.__dict__.update(attributes or {})
    for name, value in slots.items():
        setattr(tensor, name, value)


def _rebuild_nested(components: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return torch.nested.nested_tensor(components, dtype=dtype)


def _reduce_sparse(tensor: torch.Tensor) -> Reduction:
    coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
    return _rebuild_sparse, (tensor.layout, sparse_components(tensor), tuple(tensor.shape), coalesced)


def _rebuild_sparse(layout: torch.layout, parts: list[Any], shape: Shape, coalesced: bool) -> torch.Tensor:
    common: dict[str, Any] = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **common)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **common)


def dense_strides(tensor: torch.Tensor) -> Shape | None:
    """The strides of a permuted tensor (channels-last, say) with no gap or overlap, else None."""
    if tensor.is_contiguous():
        return None
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return None
        expected *= size
    return tensor.stride()


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """An alias of a dense tensor, which keeps its shape and its memory if the original is resized."""
    if is_wrapper(tensor) or isinstance(tensor, StandIn):
        return tensor.detach()  # it has no memory of its own
    if not (tensor.is_cpu and tensor.numel()):
        return tensor.detach()  # a device's allocator frees in the order of its streams
    shape, strides = tensor.shape, tensor.stride()
    elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = borrow(tensor.untyped_storage(), tensor.data_ptr(), elements * tensor.element_size())
    alias = over_bytes(torch.frombuffer(memory, dtype=torch.uint8), tensor.dtype, tuple(shape), strides)
    _torch.set_conjugate(alias, tensor.is_conj())
    _torch.set_negative(alias, tensor.is_neg())
    return alias


def compact(tensor: torch.Tensor) -> tuple[torch.Tensor, Shape | None]:
    """An equal tensor whose bytes are one run, and its strides unless it is contiguous."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = borrowed(tensor).resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor, None
    if strides := dense_strides(tensor):
        return tensor, strides
    tensor = borrowed(tensor)
    if tensor.element_size() == 1:  # some one-byte dtypes have no copy kernel
        return tensor.view(torch.uint8).contiguous().view(tensor.dtype), None
    return tensor.contiguous(), None


def reduce_repeated_view(tensor: torch.Tensor, views: Views) -> Reduction | None:
    """Send a view of memory that the message already has, as with tied weights, as an alias of the first."""
    first = views.setdefault(tensor.data_ptr(), tensor)
    if first is not tensor and (identity := identity_of(tensor)) != identity_of(first):
        first = views.setdefault((identity,), tensor)
    return None if first is tensor else (_alias, (first,))


def reduce_repeated_remat_view(tensor: torch.Tensor, views: Views) -> Reduction | None:
    """Send a repeated view of a remat tensor as an alias of its first copy."""
    if not is_remat(tensor) or tensor.requires_grad or vars(tensor).keys() - vars(tensor.detach()).keys():
        return None  # an alias would lose what the user has set on it
    first = views.setdefault((identity_of(tensor),), tensor)
    return None if first is tensor else (_alias, (first,))


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()  # which shares the count of writes, so autograd notices one through either


def reduce_array(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.hasobject or array.dtype.kind == "T" or not array.nbytes:
        return array.__reduce__()
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = np.ascontiguousarray(array.T if order == "F" else array).reshape(-1).view(np.uint8)
    # From a read-only buffer, pickle would make a read-only array.
    data = pickle.PickleBuffer(flat if flat.flags.writeable else flat.copy())  # type: ignore[arg-type, unused-ignore]
    return _rebuild_array, (data, array.dtype, array.shape, order)


def _rebuild_array(data: Buffer, dtype: np.dtype[Any], shape: Shape, order: Any) -> np.ndarray[Any, Any]:
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array if len(data) >= LARGE_PART else array.copy(order)
