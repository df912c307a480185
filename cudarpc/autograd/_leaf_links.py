"""Leaf arguments. Each is the callee's own, unless the result of its call turns out to have a graph.

So `loss = rpc_sync(w, f, (weight,))` trains the caller's weight, and a model that is handed to a remote
trainer sends nothing back, even if something there, as DistributedDataParallel does, keeps its nodes.
"""

import concurrent.futures
import gc
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import contents_of, reachable
from cudarpc.autograd._links import Link, Node, attach_leaf

# A reference's value may be one of these, and what they hold is then the caller's to fetch.
_UNFINISHED = (_torch.Future, concurrent.futures.Future, types.GeneratorType, types.CoroutineType)


class LeafLinks:
    """The links of one call's leaf arguments."""

    def __init__(self) -> None:
        self._links: list[tuple[weakref.ref[Link], int]] = []
        self._nodes: list[Node] = []

    def add(self, leaf: torch.Tensor, link: Link) -> None:
        link.is_open = False
        node, link = attach_leaf(leaf, link)
        self._links.append((weakref.ref(link), id(leaf)))
        self._nodes.append(node)

    def settle(self, result: object, final: bool = True) -> None:
        """A stream's item is not `final`, since a later one may have a graph."""
        if final:
            self._nodes.clear()  # which frees every link that no graph leads to
        links = [(link, leaf) for reference, leaf in self._links if (link := reference()) is not None]
        if not links:
            return
        modules: list[Any] = []
        if _has_graph(result, modules):
            opened = links
        elif _has_graph(modules, None):
            # What a module computes from its own weights, as `weight_norm` does, is not meant for the caller.
            own = {id(each) for module in modules for each in torch.nn.Module.parameters(module)}
            opened = [(link, leaf) for link, leaf in links if leaf not in own]
        else:
            opened = []
        for link, _ in opened:
            link.is_open = True
        if final or len(opened) == len(links):
            self._links.clear()
            self._nodes.clear()


def _has_graph(value: object, modules: list[Any] | None) -> bool:
    """Whether `value` holds a tensor with a `grad_fn`. Given a list, modules go there and are not entered."""

    def contents(item: Any) -> Iterable[object]:
        kind = type(item)
        if issubclass(kind, RRef):
            return (item._fork.owned.peek(),)
        if modules is not None and issubclass(kind, torch.nn.Module):
            modules.append(item)
            return ()
        return gc.get_referents(item) if issubclass(kind, _UNFINISHED) else contents_of(item)

    for item in reachable(value, contents):
        if issubclass(type(item), torch.Tensor) and item.grad_fn is not None:
            return True
        if issubclass(type(item), RRef) and (item._fork.owned is None or not item._fork.owned.done(0)):
            return True  # for all that we can see
    return False
