"""Tells the kinds of tensor apart."""

import sys
from collections.abc import Hashable
from typing import Any

import torch

from cudarpc._base import _torch


class StandIn(torch.Tensor):
    """The base of tensors whose values are in another process. `plain` makes an ordinary tensor of one."""

    def identity(self) -> Hashable:
        """What `identity_of` returns for this tensor."""
        raise NotImplementedError

    def leaf_elsewhere(self) -> Any:
        """A reference to the real tensor, if the graphs of its own worker lead to that."""
        raise NotImplementedError


def is_dense(value: object) -> bool:
    """Whether `value` is a tensor of which a dtype, a shape, strides and the elements say everything."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or _torch.is_zero_tensor(value))
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class runs its operators itself, as a DTensor's does. It then has no usable address."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class whose module is slow to import. Until it is imported, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
