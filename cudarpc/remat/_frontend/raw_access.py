"""`data_ptr()` and `untyped_storage()` of a remat tensor, whose memory otherwise comes and goes.

Either *exposes* the value: it keeps its address, and may be written from outside. As a rule that is for good.
But whoever saves a model asks for the address of every weight, so through a tensor of `state_dict()` it
lasts only while that tensor, a view of it or its storage does.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NoReturn

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.values import Value
from cudarpc.remat._operators.cell import SecondCell
from cudarpc.remat._operators.handle import Handle


class _StateCell(SecondCell):
    """The cell of a state dict's tensor, and so of its views. The module's own cell drops the value."""


class _StorageIdentity(torch.UntypedStorage):
    """A stand-in for the storage of an accelerator's offloaded weight, which has no address while away.

    It is on the meta device, and tells savers the size and which weights are tied. No memory has its address.
    """

    value: Value

    def data_ptr(self) -> int:
        return (1 << 62) + (id(self.value) << 8)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("The storage of an offloaded weight cannot be written. Write the tensor")

    copy_ = fill_ = resize_ = __setitem__ = _refuse


def expose(handle: Handle) -> torch.Tensor:
    """The real tensor behind `handle`, which the caller may write."""
    return handle._expose(handle._cell if isinstance(handle._cell, _StateCell) else None)


def storage_of(handle: Handle) -> torch.UntypedStorage:
    cell = handle._cell
    if not isinstance(cell, _StateCell):
        return expose(handle).untyped_storage()
    if cell.engine.device_type != "cpu" and cell.engine.pool.residence.offloading.applies_to(cell.value):
        identity = _StorageIdentity(cell.value.nbytes, device="meta")  # type: ignore[no-untyped-call]
        identity.value = cell.value
        return identity
    # A slice is a new object, which the value does not keep.
    storage: torch.UntypedStorage = expose(handle).untyped_storage()[:]
    vars(storage)["cell"] = cell
    return storage


class _StateHooks(UserDict[int, Callable[..., Any]]):
    """A module's state dict hooks, with ours in front. Unlike a registered one, it stays out of pickles."""

    def __init__(self, hooks: dict[int, Callable[..., Any]]) -> None:
        self.data = hooks

    def values(self) -> Iterable[Callable[..., Any]]:  # type: ignore[override]
        return [_give_own_cells, *self.data.values()]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StateHooks":
        return _StateHooks(copy.deepcopy(self.data, memo))

    def __reduce__(self) -> Any:
        return self.data.__reduce__()


def hook_state_dict(module: torch.nn.Module, remat: bool) -> None:
    """Add our hook to `module` alone, or take it away if that is no longer a remat module."""
    hooks = vars(module)[_torch.STATE_DICT_HOOKS]
    hooks = hooks.data if isinstance(hooks, _StateHooks) else hooks
    vars(module)[_torch.STATE_DICT_HOOKS] = _StateHooks(hooks) if remat else hooks


def _give_own_cells(
    module: torch.nn.Module, state: MutableMapping[str, Any], prefix: str, metadata: object
) -> None:
    for named in (module.named_parameters, module.named_buffers):
        for name, own in named(recurse=False, remove_duplicate=False):
            alias = state.get(prefix + name)
            if isinstance(alias, Handle) and alias is not own:
                alias._cell = _StateCell(alias._cell)
