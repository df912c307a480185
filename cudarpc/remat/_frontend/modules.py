"""Moves a module in place. Parameters keep their identity, so tied weights and optimizers hold."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch.nn.parameter import is_lazy

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._frontend.mixing import MixingSetting
from cudarpc.remat._frontend.parameters import move_parameter
from cudarpc.remat._frontend.raw_access import hook_state_dict
from cudarpc.remat._frontend.scope import ScopedCall
from cudarpc.remat._frontend.tensor import RematTensor, require_ordinary, transfer
from cudarpc.remat._frontend.training import note_module
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import engine_for
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._storage.layout import layout_of

Contents = Mapping[int, Callable[[], torch.Tensor]]
"""By the id of a module's tensor, a way to read what it should hold instead."""


def move_module(
    module: torch.nn.Module, device: torch.device, *, remat: bool, offload: bool, contents: Contents
) -> None:
    _move(module, device, remat=remat, offload=offload, contents=contents)
    if remat:
        MixingSetting(engine_for(device), True)


def _move(
    module: torch.nn.Module, device: torch.device, *, remat: bool, offload: bool, contents: Contents
) -> None:
    mover = _Mover(module, device, remat, offload, contents)
    with torch.no_grad():
        _torch.apply_of(module)(mover.move)  # modules override this to refresh their own references
    for each in module.modules():
        hook_state_dict(each, remat)
        if remat:
            lazy = any(map(is_lazy, (*each.parameters(recurse=False), *each.buffers(recurse=False))))
            move = functools.partial(_move, device=device, remat=True, offload=offload, contents={})
            ScopedCall(each, engine_for(device).device, move if lazy else None)
        else:
            ScopedCall.remove(each)
    if remat:
        note_module(engine_for(device), module)


class _Mover:
    """One move of a module, which keeps shared storages shared."""

    def __init__(
        self, module: torch.nn.Module, device: torch.device, remat: bool, offload: bool, contents: Contents
    ) -> None:
        self._offload = offload
        self._contents = contents
        self._device = device
        self._remat = remat
        self._buffers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the original keeps its id taken
        self._cells: dict[int, Cell] = {}

        tensors = [*module.parameters(), *module.buffers()]
        tensors += [p.grad for p in module.parameters() if p.grad is not None]
        tensors = [tensor for tensor in tensors if not is_lazy(tensor) and self._must_move(tensor)]
        # Refuse now rather than leave the module half moved.
        copied = [tensor for tensor in tensors if id(tensor) not in contents]
        for tensor in copied if remat else ():
            require_ordinary(tensor)
        storages = Counter(_storage_id(tensor) for tensor in copied if not isinstance(tensor, Handle))
        self._shared = {storage for storage, users in storages.items() if users > 1}
        if remat:
            self._require_room(tensors)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_lazy(tensor):  # it becomes a remat tensor in its module's first call
            return tensor.to(self._device)
        if not self._must_move(tensor):
            return self._marked(tensor) if isinstance(tensor, torch.nn.Parameter) or self._offload else tensor
        if isinstance(tensor, torch.nn.Parameter):
            self._move_parameter(tensor)
            return tensor
        if id(tensor) not in self._buffers:
            self._buffers[id(tensor)] = tensor, self._marked(self._copy(tensor))
        return self._buffers[id(tensor)][1]

    def _move_parameter(self, parameter: torch.Tensor) -> None:
        grad = parameter.grad
        move_parameter(parameter, self._marked(self._copy(parameter)))
        if grad is not None:
            parameter.grad = self._copy(grad) if is_dense(grad) else grad.to(self._device)

    def _marked(self, weight: torch.Tensor) -> torch.Tensor:
        if isinstance(weight, Handle):
            weight._cell.engine.mark_weight(weight._cell, self._offload)
        return weight

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta and id(tensor) in self._contents:
            return transfer(self._contents[id(tensor)](), self._device, remat=self._remat)
        if self._remat and not isinstance(tensor, Handle) and (key := _storage_id(tensor)) in self._shared:
            if key not in self._cells:
                self._cells[key] = engine_for(self._device).take_in_storage(tensor.untyped_storage())
            return RematTensor._on(self._cells[key], layout_of(tensor))
        return transfer(tensor, self._device, remat=self._remat)

    def _must_move(self, tensor: torch.Tensor) -> bool:
        remat = self._remat and is_dense(tensor)
        return isinstance(tensor, Handle) != remat or tensor.device != self._device

    def _require_room(self, tensors: list[torch.Tensor]) -> None:
        sizes = {}
        for tensor in tensors:
            if not isinstance(tensor, Handle) and _storage_id(tensor) in self._shared:
                sizes[_storage_id(tensor)] = tensor.untyped_storage().nbytes()
            else:
                sizes[id(tensor)] = tensor.numel() * tensor.element_size()
        with engine_for(self._device).exclusive() as pool:
            if pool.residence.budget is not None:
                if self._offload:
                    pool.require(
                        max(sizes.values(), default=0), pool.residence.budget, "this module's largest weight"
                    )
                else:
                    pool.require(sum(sizes.values()), pool.residence.budget, "the weights of this module")


def _storage_id(tensor: torch.Tensor) -> int:
    return int(_torch.storage_address(tensor.untyped_storage())) if is_dense(tensor) else id(tensor)
