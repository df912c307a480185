"""Autograd contexts. One spreads with the calls made in it, and its end follows those calls' paths."""

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from cudarpc._base import _torch
from cudarpc._base.interrupts import uninterrupted
from cudarpc._devices.streams import Fence
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Core, Peer, Releases
from cudarpc.autograd._links import Node

_RANK_SHIFT = 48  # as in torch


class ContextListener(Protocol):
    """A module that acts on a context's gradients, as DistributedDataParallel does."""

    def on_context_backward(self, context: "Context", leaves: Iterable[torch.Tensor]) -> None:
        """This worker's part of a backward has added the gradients of `leaves` to `context`."""


context_listeners: "weakref.WeakKeyDictionary[ContextListener, None]" = weakref.WeakKeyDictionary()
"""In the order in which they were added."""


class Context:
    """One autograd context on one worker: its gradients, and the workers that it has spread to."""

    def __init__(
        self, table: dict[int, "Context"], releases: Releases, context_id: int, source: Peer | None
    ) -> None:
        self.id = context_id
        self.source = source
        """The worker that brought it here."""
        self.held: list[object] = []
        self._table = table
        self._releases = releases
        self._ended = False
        self._callees: set[Peer] = set()
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._fences: dict[torch.Tensor, Fence] = {}
        self._adding = threading.Lock()

    def reached(self, peer: Peer) -> None:
        self._callees.add(peer)
        if self._ended:  # which is set before the callees are read, so one of the two tells it
            self._tell([peer])

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._table.pop(self.id, None)
            self._gradients, self._fences, self.held = {}, {}, []
            self._tell(tuple(self._callees))

    def add(self, pending: list[tuple[Node, torch.Tensor | None]]) -> None:
        """Take gradients out of the list, each with its leaf's node, so that each is freed once copied."""
        with self._adding:
            while pending:
                node, gradient = pending.pop()
                if gradient is None:
                    continue
                leaf, gradient = node.variable, gradient.detach()
                if (earlier := self._gradients.get(leaf)) is not None:
                    if fence := self._fences.get(leaf):
                        fence.order_current_streams()
                    gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
                elif not (gradient.layout is leaf.layout is torch.strided):
                    gradient = gradient.clone()
                elif not _can_keep(gradient, leaf):  # autograd may give several leaves one tensor
                    gradient = torch.empty_like(leaf).copy_(gradient)
                self._keep(leaf, gradient)

    def replace(self, leaf: torch.Tensor, gradient: torch.Tensor) -> None:
        with self._adding:
            self._keep(leaf, gradient)

    def _keep(self, leaf: torch.Tensor, gradient: torch.Tensor) -> None:
        self._gradients[leaf] = gradient
        if not gradient.is_cpu:
            self._fences[leaf] = Fence.after(gradient, (gradient.device,))

    def gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """The gradient of each leaf so far, ready for use on the current streams."""
        with self._adding:
            for fence in self._fences.values():
                fence.order_current_streams()
            return dict(self._gradients)

    def _tell(self, peers: Iterable[Peer]) -> None:
        for peer in peers:
            uninterrupted(self._releases.post, peer, Envelope(context_end=self.id))


def _can_keep(gradient: torch.Tensor, leaf: torch.Tensor) -> bool:
    """Whether it is a plain tensor with the leaf's strides, and has all of its storage to itself."""
    if type(gradient) is not torch.Tensor or gradient.is_nested or gradient.is_conj() or gradient.is_neg():
        return False
    storage = gradient.untyped_storage()  # which is one more user
    is_alone = _torch.storage_use_count(_torch.storage_address(storage)) == 2
    return is_alone and gradient.stride() == leaf.stride() and storage.nbytes() == gradient.nbytes


class Contexts:
    """The table of a worker's live contexts."""

    def __init__(self, core: Core) -> None:
        self.live: dict[int, Context] = {}
        self._me = core.roster.me
        self._releases = core.releases
        self._numbers = itertools.count(1)
        core.dispatcher.register({"context_end": self._on_end})
        core.roster.on_loss.append(self._on_loss)

    def open(self) -> Context:
        return self.join(None, self._me.rank << _RANK_SHIFT | next(self._numbers))

    def join(self, source: Peer | None, context_id: int) -> Context:
        return self.live.get(context_id) or self.live.setdefault(
            context_id, Context(self.live, self._releases, context_id, source)
        )

    def find(self, context_id: int) -> Context:
        if isinstance(context_id, bool) or not isinstance(context_id, int):
            raise TypeError(f"context_id must be the number that context() gave, not {context_id!r}")
        found = self.live.get(context_id)
        if found is None:
            raise RuntimeError(
                f"Could not find autograd context with id: {context_id}. "
                f"It has ended, or no call made in it has reached worker {self._me.name!r}"
            )
        return found

    def _on_end(self, _peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        if found := self.live.get(envelope.context_end):
            found.end()

    def _on_loss(self, peer: Peer) -> None:
        for found in list(self.live.values()):
            if found.source is peer:
                found.end()
