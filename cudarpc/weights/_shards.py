"""Which boxes of a weight this process holds: all of a plain tensor, or its own shard of a DTensor."""

import functools
import itertools
import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from cudarpc._tensors import Box, StandIn, is_dtensor

Shard = tuple[Box, torch.Tensor]
"""A box of a weight, and the tensor that holds it."""


def shards_of(name: str, tensor: Any) -> list[Shard]:
    """With gradients off, under which a DTensor gives its own local tensor."""
    if isinstance(tensor, StandIn):
        return []
    if not is_dtensor(tensor):
        return [(Box.whole(tensor.shape), tensor)]
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name!r} is a sum that its ranks have yet to reduce. Redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = tensor.to_local()
    runs = [
        _runs(tensor.device_mesh, tuple(tensor.placements), tensor.dim(), dim, size)
        for dim, size in enumerate(tensor.shape)
    ]
    if not local.numel():
        return []
    if tuple(sum(size for _, _, size in each) for each in runs) != local.shape:
        raise ValueError(f"{name!r} has a shard of shape {tuple(local.shape)}, unlike its placements")
    shards = []
    for chosen in itertools.product(*runs):
        box = Box(tuple(first for first, _, _ in chosen), tuple(size for _, _, size in chosen))
        shards.append((box, Box(tuple(at for _, at, _ in chosen), box.shape).view(local)))
    return shards


@functools.lru_cache(maxsize=256)
def _runs(
    mesh: Any, placements: tuple[Any, ...], dims: int, dim: int, size: int
) -> list[tuple[int, int, int]]:
    """Each run of this rank's indices along `dim`: its start in the whole and in the shard, and its size.

    Torch shards the indices themselves, with no communication. So uneven and strided shards come out right.
    """
    from torch.distributed.tensor import Replicate, distribute_tensor

    along = [Replicate() if each.is_replicate() or each.dim % dims != dim else each for each in placements]
    if all(each.is_replicate() for each in along):
        return [(0, 0, size)]
    indices = torch.arange(size).view([size if each == dim else 1 for each in range(dims)])
    own = distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().tolist()
    starts = [at for at, index in enumerate(own) if not at or index != own[at - 1] + 1]
    return [(own[at], at, end - at) for at, end in itertools.pairwise([*starts, len(own)])]


class Senders(NamedTuple):
    """The processes that make one push together."""

    push_id: str
    total: int = 1
    position: int = 0
    is_split: bool = False
    """Whether each has other weights than the rest, as the workers of a split model do."""

    def sends(self, tensor: Any) -> bool:
        """Whether this member sends its part of `tensor`. Of the members with equal parts, the first does."""
        if not is_dtensor(tensor):
            return self.is_split or self.position == 0
        places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        return not any(index and placement.is_replicate() for index, placement in places)


_pushes_made = WeakIdKeyDictionary()
"""For the default process group: a name that no other has, and how often each set of ranks has pushed."""


def senders_of(tensors: Iterable[Any]) -> Senders:
    """For the next push of `tensors`. Ranks agree by counting their pushes, since a collective could hang."""
    meshes = {tensor.device_mesh for tensor in tensors if is_dtensor(tensor)}
    ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))
    if len(ranks) <= 1:
        return Senders(secrets.token_hex(8))
    if dist.get_rank() not in ranks:
        raise ValueError(f"The source is sharded over the ranks {ranks}, and this is rank {dist.get_rank()}")
    world: Any = dist.group.WORLD
    if world not in _pushes_made:
        name = world.get_group_store().compare_set("cudarpc/weights", "", secrets.token_hex(8))
        _pushes_made[world] = name.decode(), Counter()
    name, counts = _pushes_made[world]
    counts[ranks] += 1
    return Senders(f"{name} {ranks} {counts[ranks]}", len(ranks), ranks.index(dist.get_rank()))
