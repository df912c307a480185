"""Leaf arguments. Each is the callee's own, unless the result of its call turns out to have a graph.

So `loss = rpc_sync(w, f, (weight,))` trains the caller's weight, and a model that is handed to a remote
trainer sends nothing back, even if something there, as DistributedDataParallel does, keeps its nodes.
"""

import gc
import logging
import threading
import types
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from cudarpc._devices.discovery import Opaque
from cudarpc._rpc.refs.rref import RRef
from cudarpc.autograd._links import Link, Node, attach_leaf

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# Through these the whole program is reachable, and none of it belongs to the result.
_NOT_DATA = (type, types.ModuleType, types.FrameType, threading.Thread, logging.Logger, Opaque)


class LeafLinks:
    """The links of one call's leaf arguments."""

    def __init__(self) -> None:
        self._links: list[tuple[weakref.ref[Link], int]] = []
        self._nodes: list[Node] = []

    def add(self, leaf: torch.Tensor, link: Link) -> None:
        link.is_open = False
        self._links.append((weakref.ref(link), id(leaf)))
        self._nodes.append(attach_leaf(leaf, link))

    def settle(self, result: object, final: bool = True) -> None:
        """A stream's item is not `final`, since a later one may have a graph."""
        if final:
            self._nodes.clear()  # which frees every link that no graph leads to
        links = [(link, leaf) for reference, leaf in self._links if (link := reference()) is not None]
        if not links:
            return
        search = _GraphSearch()
        if search.finds_graph([result], enter_modules=False):
            opened = links
        elif search.finds_graph(search.modules, enter_modules=True):
            # What a module computes from its own weights, as `weight_norm` does, is not meant for the caller.
            own = {id(each) for module in search.modules for each in torch.nn.Module.parameters(module)}
            opened = [(link, leaf) for link, leaf in links if leaf not in own]
        else:
            opened = []
        for link, _ in opened:
            link.is_open = True
        if final or len(opened) == len(links):
            self._links.clear()
            self._nodes.clear()


class _GraphSearch:
    """A breadth-first search for a tensor with a `grad_fn`. It follows the collector's view of each object.

    `isinstance` would ask the objects for their class, and so run users' code.
    """

    def __init__(self) -> None:
        self.modules: list[Any] = []
        """Those that the search did not enter."""
        self._seen: set[int] = set()

    def finds_graph(self, starts: list[Any], *, enter_modules: bool) -> bool:
        self._seen.difference_update(map(id, starts))
        pending = deque(starts)
        while pending:
            value = pending.popleft()
            kind = type(value)
            if kind in _ATOMS or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if issubclass(kind, torch.Tensor):
                if value.grad_fn is not None:
                    return True
                pending.extend(list(vars(value).values()))
            elif issubclass(kind, RRef):
                owned = value._fork.owned
                if owned is None or not owned.done(0):
                    return True  # for all that we can see
                pending.append(owned.peek())
            elif issubclass(kind, torch.nn.Module) and not enter_modules:
                self.modules.append(value)
            elif kind is types.FunctionType:
                pending += value.__closure__, value.__defaults__, value.__kwdefaults__
            elif kind is np.ndarray:
                pending.extend(value.flat if value.dtype == object else ())
            elif not issubclass(kind, _NOT_DATA):
                pending.extend(gc.get_referents(value))
        return False
