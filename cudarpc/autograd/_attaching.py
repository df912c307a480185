"""Keeps tensors that require grad attached to their graphs as they travel in messages."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch

from cudarpc._base.errors import OwnerLostError
from cudarpc._base.reentry import tracked_lock
from cudarpc._native.core import DETACHED, OWN_LEAF
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._tensors import is_wrapper, memory_of
from cudarpc._wire.copying.kept import unclaimed_leaves
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Core, Peer, running_call
from cudarpc.autograd._contexts import Contexts
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._leaf_links import LeafLinks
from cudarpc.autograd._links import Link, Send, Ticket, attach, attach_leaf, live_tickets, record

PART_LOST = "The backward failed: a worker that had part of the graph is gone"
# A result's graphs are walked as it is sent, if they are few and small. Beside the backward of larger ones,
# a round trip to explore them hardly counts.
_MOST_TRACED_TENSORS, _MOST_TRACED_NODES = 8, 200


class Export(NamedTuple):
    """The sender's record of the attached tensors of one message."""

    receiver: Peer
    tokens: list[torch.Tensor]
    """The output of each tensor's `Send`, where backward starts on this worker."""
    graphs: list[Graph]
    """Each tensor's, if they were walked as the message was sent."""


class Attacher:
    """The codec's hook for tensors that require grad. It keeps this worker's exports and contexts."""

    def __init__(self, core: Core, on_arrival: Callable[[], None]) -> None:
        """`on_arrival` is called for each attached tensor that arrives."""
        self.contexts = Contexts(core)
        self.join = self.contexts.join
        self.exports: dict[int, Export] = {}
        self._me = core.roster.me.incarnation
        self._releases = core.releases
        self._on_arrival = on_arrival
        self._time = 0
        self._clock_lock = tracked_lock()
        core.dispatcher.register({"ticket_return": self._on_return})
        core.roster.on_loss.append(self._on_loss)

    def attach(self, message: tuple[Peer, Envelope], encoded: Any, tensor: torch.Tensor) -> int:
        envelope, is_leaf = message[1], tensor.is_leaf
        if envelope.no_grad or envelope.kind == Envelope.KIND_ERROR:
            return OWN_LEAF if is_leaf else DETACHED
        if is_leaf and envelope.kind == Envelope.KIND_RESULT and not envelope.autograd_context:
            return OWN_LEAF
        if encoded.export is None:
            encoded.export = []
        encoded.export.append(record(Send, tensor))
        return 2 * len(encoded.export) + is_leaf

    def issue_ticket(self, peer: Peer, envelope: Envelope, tokens: list[torch.Tensor]) -> None:
        is_result = envelope.kind == Envelope.KIND_RESULT or envelope.kind == Envelope.KIND_ITEM
        graphs = _trace(tokens, peer, envelope) if is_result and len(tokens) <= _MOST_TRACED_TENSORS else []
        envelope.ticket = time = self._tick(0)
        self.exports[time] = Export(peer, tokens, graphs)
        if peer.departure is not None:
            self.exports.pop(time, None)

    def accept_ticket(self, peer: Peer, envelope: Envelope) -> Callable[[torch.Tensor, int], torch.Tensor]:
        self._tick(time := envelope.ticket)
        lease = self._releases.token(
            functools.partial(self._releases.post, peer, Envelope(ticket_return=time))
        )
        dependencies = envelope.dependencies[:] if envelope.is_traced else None
        ticket = Ticket(self._me, peer, time, dependencies, lease)
        return functools.partial(self._arrive, ticket, envelope.autograd_context, {})

    def detached(self, result: Any) -> Any:
        kind = type(result)
        if kind is dict and any(map(_is_computed, result.values())):
            return {key: _without_graph(value) for key, value in result.items()}
        if (kind is tuple or kind is list) and any(map(_is_computed, result)):
            return kind(map(_without_graph, result))
        return _without_graph(result)

    def counts(self) -> tuple[int, int]:
        tickets = (reference() for reference in live_tickets.copy())
        return len(self.exports), sum(each is not None and each.holder == self._me for each in tickets)

    def export_at(self, time: int) -> Export:
        if (export := self.exports.get(time)) is None:  # only the death of its holder frees one in use
            raise OwnerLostError(PART_LOST)
        return export

    def _arrive(
        self,
        ticket: Ticket,
        context_id: int,
        first_edges: dict[Hashable, int],
        tensor: torch.Tensor,
        edge: int,
    ) -> torch.Tensor:
        """A leaf is linked in the graphs that its context makes, or without one in those of its call."""
        self._on_arrival()  # here an error fails one call, and not the connection
        link = Link(ticket, edge // 2 - 1)
        if not edge % 2:
            memory = None if is_wrapper(tensor) else memory_of(tensor)
            return attach(tensor, link, memory is not None and first_edges.setdefault(memory, edge) != edge)
        if not tensor.requires_grad:
            tensor.requires_grad_()
        if context_id:
            if context := self.contexts.live.get(context_id):
                node, link = attach_leaf(tensor, link)
                link.is_open = True
                context.held.append(node)
        elif (call := running_call.get()) is not None:
            call.leaf_links = leaf_links = cast(LeafLinks | None, call.leaf_links) or LeafLinks()
            leaf_links.add(tensor, link)
        return tensor

    def _tick(self, heard: int) -> int:
        with self._clock_lock:
            self._time = (heard if heard > self._time else self._time) + 1  # no call, so no finalizer
            return self._time

    def _on_return(self, _peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        self.exports.pop(envelope.ticket_return, None)

    def _on_loss(self, peer: Peer) -> None:
        for time, export in self.exports.copy().items():
            if export.receiver is peer:
                self.exports.pop(time, None)


def _trace(tokens: list[torch.Tensor], receiver: Peer, envelope: Envelope) -> list[Graph]:
    """Returns the graphs if they are small. If they lead to no worker but `receiver`, say where."""
    graphs, is_traced = [], True
    dependencies: list[int] = []
    for slot, token in enumerate(tokens):
        graphs.append(graph := Graph(selective=False))
        for worker, time, theirs in graph.explore([token.grad_fn], _MOST_TRACED_NODES):
            is_traced &= worker == receiver.incarnation
            dependencies += slot, time, theirs
        # A later call may link the copy of a function's global.
        has_copies = unclaimed_leaves and any(id(node.variable) in unclaimed_leaves for node in graph.leaves)
        if has_copies or not graph.is_settled:
            return []
    if is_traced:
        envelope.is_traced = True
        envelope.dependencies.extend(dependencies)
    return graphs


def _is_computed(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.grad_fn is not None


def _without_graph(value: Any) -> Any:
    return value.detach() if _is_computed(value) else value
