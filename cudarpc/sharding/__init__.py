"""Tensors that one process holds and that lie in pieces on workers. docs/replicas.md is the manual."""

from cudarpc.sharding._placements import Broadcast, Partial, Split
from cudarpc.sharding._reshaping import reshape_split_axes
from cudarpc.sharding._tensor import ShardedTensor, shard

__all__ = ["Broadcast", "Partial", "ShardedTensor", "Split", "reshape_split_axes", "shard"]
