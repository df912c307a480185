"""Refuses a backward whose gradient would end in a copy of a global weight, where nobody would use it.

A copied function's or class's weight is linked to its original only in the call that brings it. An actor's
later calls use the bare copy, and the sender's optimizer could neither see its gradient nor update it.
"""

import gc
from collections.abc import Iterable
from typing import Any

import torch

from cudarpc._base.current import current_worker
from cudarpc._tensors import reachable
from cudarpc._wire.copying.kept import unclaimed_leaves
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import LEAF_NODE, node_of


def refuse_stranded_gradients(roots: Iterable[Any]) -> None:
    """Call this before a backward from `roots`, tensors or edges, that is run for another worker."""
    if not unclaimed_leaves:
        return
    graph = Graph(selective=False)
    graph.explore(map(node_of, roots))
    leaves = (node.variable for node in graph.leaves if type(node) is LEAF_NODE)
    copies = [leaf for leaf in leaves if id(leaf) in unclaimed_leaves]
    if not copies:
        return
    references = current_worker().references
    # Such a search is slow, but a leaf that it finds is this worker's own from then on.
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    for each in reachable([optimizers, references.owned_values()]):
        unclaimed_leaves.pop(id(each), None)
    for leaf in copies:
        if id(leaf) in unclaimed_leaves:
            raise RuntimeError(
                f"This backward would lose the gradient of a tensor of shape {tuple(leaf.shape)}. It came to "
                f"worker {references.core.roster.me.name!r} in an earlier call, as a global, closure or "
                "attribute of a copied class or function, so the original would get nothing. Pass it as an "
                "argument of each call, or store it on `self` and train it on that worker, or freeze it with "
                "requires_grad_(False) before you send it"
            )
