"""Pickles the tensors of torch.distributed, whose bytes alone are not their value.

A DTensor travels as the sender's shard. It stands for the whole only on the rank that the shard belongs to.
Anywhere else, torch would compute with the shard as if it were the whole, so there it refuses to be used.
"""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from cudarpc._base import _torch
from cudarpc._tensors import is_dtensor, is_instance
from cudarpc._wire.tensors import Reduction

Place = tuple[int, list[list[int]]] | None
"""A process's rank, and the ranks of its group along each dimension of a mesh."""

_HOME = "_cudarpc_home"
_SHARD_WISE = frozenset({"aten::detach", "aten::alias", "aten::clone", "aten::_to_copy"})


def await_collective(tensor: Any) -> None:
    """The result of a functional collective is filled in only when it is first used."""
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor.wait()


def with_mesh_check(tensor: Any, reduction: Reduction) -> Reduction:
    if not is_dtensor(tensor):
        return reduction
    mesh = tensor.device_mesh
    is_whole = all(each.is_replicate() or mesh.size(dim) == 1 for dim, each in enumerate(tensor.placements))
    if is_whole and mesh.get_coordinate() is not None:
        return reduction
    return _arrive, (*reduction[:2], type(tensor), _place_in(mesh)), *reduction[2:]


def _place_in(mesh: Any) -> Place:
    try:
        return dist.get_rank(), [dist.get_process_group_ranks(group) for group in mesh.get_all_groups()]
    except (RuntimeError, ValueError, KeyError, AttributeError, IndexError):  # it has no such groups
        return None


def _arrive(rebuild: Any, arguments: tuple[Any, ...], kind: type, place: Place) -> torch.Tensor:
    tensor: Any = rebuild(*arguments)
    kind, place = vars(tensor).pop(_HOME, (kind, place))  # it may have been passed on
    if place is not None and place == _place_in(tensor.device_mesh):
        tensor.__class__ = kind
        return tensor  # type: ignore[no-any-return]
    return _as_shard(tensor, (kind, place))


def _as_shard(tensor: torch.Tensor, home: tuple[type, Place]) -> torch.Tensor:
    tensor.__class__ = _shard_type()
    vars(tensor)[_HOME] = home
    return tensor


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} needs the whole of a DTensor, but this one came in a message and is only the shard of "
        "another rank. Call to_local() for the shard. For the whole, call full_tensor() on every rank of "
        "its mesh, and send that"
    )


@functools.cache
def _shard_type() -> type[torch.Tensor]:
    from torch.distributed.tensor import DTensor

    class DTensorShard(DTensor):
        """A DTensor away from its rank. It can be copied, moved and sent on, and `to_local` works."""

        __slots__ = ()
        __qualname__ = "DTensorShard"

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # Torch 2.11 never asks a subclass of DTensor about an operator, but it does ask a mode.
            with _torch.DisableTorchFunctionSubclass(), ShardMode():  # type: ignore[no-untyped-call]
                return func(*args, **kwargs or {})

        @classmethod
        def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            if func.name() not in _SHARD_WISE:
                _refuse(str(func))
            shard = args[0]
            names, layout = shard.__tensor_flatten__()
            parts = {name: getattr(shard, name) for name in names}
            parts[names[0]] = func(parts[names[0]], *args[1:], **kwargs or {})
            result = DTensor.__tensor_unflatten__(parts, layout, shard.shape, shard.stride())
            return _as_shard(result.requires_grad_(False), vars(shard)[_HOME])

        def redistribute(self, *args: Any, **kwargs: Any) -> NoReturn:
            _refuse("redistribute()")

        def full_tensor(self, **kwargs: Any) -> NoReturn:
            _refuse("full_tensor()")

    class ShardMode(_torch.TorchDispatchMode):
        """The mode that hands every operator on a shard to its class."""

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(type(each) is DTensorShard for each in _torch.pytree.tree_leaves((args, kwargs))):
                return DTensorShard.__torch_dispatch__(func, types, args, kwargs)
            return func(*args, **kwargs or {})

    return DTensorShard


def __getattr__(name: str) -> type:
    """Lets pickle find the class."""
    if name != "DTensorShard":
        raise AttributeError(name)
    return _shard_type()
