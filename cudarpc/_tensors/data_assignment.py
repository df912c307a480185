"""Sees `tensor.data = other`, which would give a plain tensor the memory of a subclass that has none.

Torch keeps one kernel for that question, so all our subclasses answer through this one.
"""

import functools
from collections.abc import Callable

import torch

from cudarpc._base import _torch

Check = Callable[[torch.Tensor, torch.Tensor], bool]

_checks: list[Check] = []


def check_data_assignments(check: Check) -> None:
    """From now on, `tensor.data = other` with a subclass is an error unless `check(tensor, other)`."""
    _checks.append(check)
    _library()


def _can_take_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    if not all(check(tensor, other) for check in _checks):
        return False
    by_key = _torch.function_by_key_of(_torch.can_take_data)
    return bool(by_key(_torch.DispatchKey.CompositeImplicitAutograd, tensor, other))


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl(_torch.can_take_data, _can_take_data, _torch.SUBCLASS_KEY)
    return library  # the cache keeps it registered
