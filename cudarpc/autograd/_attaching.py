"""Keeps tensors that require grad attached to their graphs as they travel in messages."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import OwnerLostError
from cudarpc._base.reentry import tracked_lock
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.rref import RRef, wrap
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc._wire.objects import Encoded
from cudarpc._wire.tensors import Reduction
from cudarpc.agent import Core, Peer, running_call
from cudarpc.autograd._contexts import Context, Contexts
from cudarpc.autograd._graph import dependencies_of
from cudarpc.autograd._leaf_links import LeafLinks
from cudarpc.autograd._links import Address, Dependencies, Export, Link, attach, attach_leaf

PART_LOST = "The backward failed: a worker that had part of the graph is gone"
_MAX_TRACED_TENSORS = 8  # in one result. Each costs a walk through its graph


class Attacher:
    """The codec's hook for tensors that require grad. It keeps this worker's exports and contexts."""

    def __init__(self, core: Core, references: ReferenceTable, on_link: Callable[[], None]) -> None:
        """`on_link` is called whenever a tensor arrives attached."""
        self.contexts = Contexts(core)
        self._references = references
        self._on_link = on_link
        self._exports: weakref.WeakValueDictionary[int, Export] = weakref.WeakValueDictionary()
        self._time = 0
        self._clock_lock = tracked_lock()

    def join(self, peer: Peer, context_id: int) -> Context:
        return self.contexts.join(peer, context_id)

    def reduce(
        self, message: tuple[Peer, Envelope], encoded: Encoded, tensor: torch.Tensor, by_value: Reduction
    ) -> Reduction:
        peer, envelope = message
        is_leaf = tensor.is_leaf
        if envelope.no_grad or envelope.kind == Envelope.KIND_ERROR:
            return by_value if is_leaf else (_arrive_detached, by_value[:2], *by_value[2:])
        if is_leaf and envelope.kind == Envelope.KIND_RESULT and not envelope.autograd_context:
            return by_value
        if encoded.export is None:
            export = Export(self._tick(0), peer)
            self._exports[export.time] = export
            encoded.export = export, wrap(self._references.keep(export))
        export, reference = encoded.export
        arguments = (*by_value[:2], reference, export.time, export.add(tensor))
        if is_leaf:
            return (_arrive_as_leaf, (*arguments, envelope.autograd_context), *by_value[2:])
        is_traced = envelope.kind == Envelope.KIND_RESULT and len(export.tokens) <= _MAX_TRACED_TENSORS
        dependencies = dependencies_of(tensor.grad_fn, peer.incarnation) if is_traced else None
        return (_arrive, (*arguments, dependencies), *by_value[2:])

    def readdress(self, encoded: Encoded, peer: Peer) -> None:
        if encoded.export is not None:
            encoded.export[0].receiver = peer

    def detached(self, result: Any) -> Any:
        kind = type(result)
        if kind is dict and any(map(_is_computed, result.values())):
            return {key: _without_graph(value) for key, value in result.items()}
        if (kind is tuple or kind is list) and any(map(_is_computed, result)):
            return kind(map(_without_graph, result))
        return _without_graph(result)

    def link(self, export: RRef[Export], time: int, slot: int, dependencies: Dependencies = None) -> Link:
        self._tick(time)
        self._on_link()
        return Link(export, time, slot, dependencies)

    def exports_at(self, addresses: Iterable[Address]) -> list[tuple[Address, Export]]:
        try:
            return [(address, self._exports[address.time]) for address in addresses]
        except KeyError:  # only the death of its holder frees an export that can be reached
            raise OwnerLostError(PART_LOST) from None

    def _tick(self, heard: int) -> int:
        with self._clock_lock:
            self._time = (heard if heard > self._time else self._time) + 1  # no call, so no finalizer
            return self._time


def _is_computed(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.grad_fn is not None


def _without_graph(value: Any) -> Any:
    return value.detach() if _is_computed(value) else value


Rebuild = Callable[..., torch.Tensor]


def _arrive(
    rebuild: Rebuild, args: Any, export: RRef[Export], time: int, slot: int, dependencies: Dependencies
) -> torch.Tensor:
    return attach(rebuild(*args), current_worker().autograd.attacher.link(export, time, slot, dependencies))


def _arrive_detached(rebuild: Rebuild, args: Any) -> torch.Tensor:
    return rebuild(*args).requires_grad_(False)


def _arrive_as_leaf(
    rebuild: Rebuild, args: Any, export: RRef[Export], time: int, slot: int, context_id: int
) -> torch.Tensor:
    """It is linked in the graphs that its context makes, or without one in those that its call makes."""
    leaf, attacher = rebuild(*args), current_worker().autograd.attacher
    link = attacher.link(export, time, slot)
    if context_id:
        if context := attacher.contexts.live.get(context_id):
            node, link = attach_leaf(leaf, link)
            link.is_open = True
            context.held.append(node)
    elif (call := running_call.get()) is not None:
        call.leaf_links = leaf_links = cast(LeafLinks | None, call.leaf_links) or LeafLinks()
        leaf_links.add(leaf, link)
    return leaf
