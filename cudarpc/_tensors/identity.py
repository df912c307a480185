"""What it means for two weights to be tied."""

from collections.abc import Hashable
from typing import Any

import torch

from cudarpc._tensors.kinds import StandIn, is_dense, is_dtensor, is_wrapper
from cudarpc._tensors.placing import is_remat


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of one memory, as the names of a tied weight are.

    It holds for as long as the tensors live and keep their memory. A tensor whose memory cannot be told,
    such as an empty, sparse or meta one, is tied only to itself.
    """
    if isinstance(tensor, StandIn):
        return tensor.identity()
    if not is_dense(tensor) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    wrapper: Any = tensor
    memory: Hashable
    if not is_wrapper(tensor):
        if not tensor.untyped_storage().nbytes():  # freed, as FSDP leaves it
            return id(tensor)
        memory = tensor.device, tensor.data_ptr()
    elif is_remat(tensor):
        memory = id(wrapper._cell.value), tensor.storage_offset()
    elif is_dtensor(tensor):
        with torch.no_grad():  # so that it is the shard itself, and not a new tensor
            memory = identity_of(wrapper.to_local()), tuple(wrapper.placements)
    else:
        return id(tensor)
    return memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def memory_of(tensor: torch.Tensor) -> Hashable | None:
    """Equal for all the views of one memory, while they live. None if its memory cannot be told."""
    if not is_dense(tensor) or tensor.is_meta or not tensor.numel():
        return None
    if not is_wrapper(tensor):
        address = tensor.untyped_storage().data_ptr()
        return (tensor.device, address) if address else None
    wrapper: Any = tensor
    return id(wrapper._cell) if is_remat(tensor) else None
