"""A worker's state for autograd: it attaches tensors as they travel, and holds the parts under way."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch

from cudarpc._errors import OwnerLostError, WorkerLostError
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._refs.keeper import Keeper
from cudarpc._refs.rref import RRef, wrap
from cudarpc._wire.memory import Buffer
from cudarpc._wire.objects import Encoded
from cudarpc._wire.tensors import Reduction
from cudarpc.agent._callee import running_call
from cudarpc.agent._peer import Peer
from cudarpc.autograd._contexts import Context, Contexts
from cudarpc.autograd._graph import look_onward
from cudarpc.autograd._links import Address, Export, Link, Onward, attach, attach_leaf
from cudarpc.autograd._loans import Loan
from cudarpc.autograd._mailbox import AbandonedError, Mailbox
from cudarpc.autograd._part import Job, Manner, Part
from cudarpc.futures import CUDAFuture

PART_LOST = "The backward failed: a worker that had part of the graph is gone"
_FORETOLD_TENSORS = 8  # in one result. Each costs a walk through its graph


def current_engine() -> "Engine":
    return cast(Engine, RRef._current_keeper().agent.courier.gradients)


class Engine:
    def __init__(self, keeper: Keeper, on_link: Callable[[], None]) -> None:
        """`on_link` is called whenever a tensor arrives attached."""
        self.keeper = keeper
        self.agent = agent = keeper.agent
        self.contexts = Contexts(agent.roster)
        self.parts: dict[bytes, tuple[Part, Mailbox]] = {}
        self._on_link = on_link
        self._exports: weakref.WeakValueDictionary[int, Export] = weakref.WeakValueDictionary()
        self._time = 0
        self._clock_lock = threading.Lock()
        agent.courier.gradients = self
        agent.roster.receivers["backward_note"] = self._on_note
        agent.roster.on_loss.append(self._on_loss)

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
            encoded.export = export, wrap(self.keeper.own(export))
        export, reference = encoded.export
        arguments = (*by_value[:2], reference, export.time, export.add(tensor))
        if is_leaf:
            return (_arrive_as_leaf, (*arguments, envelope.autograd_context), *by_value[2:])
        is_foretold = envelope.kind == Envelope.KIND_RESULT and len(export.tokens) <= _FORETOLD_TENSORS
        onward = look_onward(tensor.grad_fn, peer.incarnation) if is_foretold else None
        return (_arrive, (*arguments, onward), *by_value[2:])

    def detached(self, result: Any) -> Any:
        kind = type(result)
        if kind is dict and any(map(_is_computed, result.values())):
            return {key: _without_graph(value) for key, value in result.items()}
        if (kind is tuple or kind is list) and any(map(_is_computed, result)):
            return kind(map(_without_graph, result))
        return _without_graph(result)

    def link(self, export: RRef[Export], time: int, slot: int, onward: Onward = None) -> Link:
        self._tick(time)
        self._on_link()
        return Link(export, time, slot, onward)

    def enrol(self, pass_id: bytes, part: Part) -> tuple[Part, Mailbox]:
        entry = self.parts[pass_id] = part, Mailbox(self.keeper, pass_id)
        return entry

    def job_for(self, manner: Manner) -> Job:
        keep_graph, create_graph, accumulate, context_id = manner
        context = None if context_id is None else self.contexts.find(context_id)
        return Job((), (), keep_graph, create_graph, (), accumulate, context)

    def exports_at(self, addresses: Iterable[Address]) -> list[tuple[Address, Export]]:
        try:
            return [(address, self._exports[address.time]) for address in addresses]
        except KeyError:  # only the death of its holder frees an export that can be reached
            raise OwnerLostError(PART_LOST) from None

    def call(
        self, peer: Peer, function: Callable[..., Any], *args: object, timeout: float | None = None
    ) -> CUDAFuture[Any]:
        seconds = self.agent.options.rpc_timeout if timeout is None else timeout
        return self.agent.caller.call(peer, (function, args, None), seconds)

    def _tick(self, heard: int) -> int:
        with self._clock_lock:
            self._time = max(self._time, heard) + 1
            return self._time

    def _on_note(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        delivery = self.agent.courier.accept(peer, envelope, parts)
        note = envelope.backward_note
        if not note.export:
            self._abandon(note.pass_id)
        elif entry := self.parts.get(note.pass_id):
            entry[1].deliver(delivery)

    def _abandon(self, pass_id: bytes) -> None:
        if entry := self.parts.pop(pass_id, None):
            entry[1].deliver(AbandonedError())

    def _on_loss(self, peer: Peer) -> None:
        for pass_id, (part, mailbox) in list(self.parts.items()):
            if peer.incarnation in part.senders or pass_id.startswith(peer.incarnation):
                mailbox.deliver(lost_in_backward(peer))
            if pass_id.startswith(peer.incarnation):
                self._abandon(pass_id)


def lost_in_backward(peer: Peer) -> WorkerLostError:
    return WorkerLostError(f"The backward failed: worker {peer.name!r} is gone, because {peer.departure}")


def _is_computed(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None


def _without_graph(value: Any) -> Any:
    return value.detach() if _is_computed(value) else value


Rebuild = Callable[..., torch.Tensor]


def _arrive(
    rebuild: Rebuild, args: Any, export: RRef[Export], time: int, slot: int, onward: Onward
) -> torch.Tensor:
    return attach(rebuild(*args), current_engine().link(export, time, slot, onward))


def _arrive_detached(rebuild: Rebuild, args: Any) -> torch.Tensor:
    return rebuild(*args).requires_grad_(False)


def _arrive_as_leaf(
    rebuild: Rebuild, args: Any, export: RRef[Export], time: int, slot: int, context_id: int
) -> torch.Tensor:
    """It is linked in the graphs that its context makes, or without one in those that its call makes."""
    leaf, engine = rebuild(*args), current_engine()
    link = engine.link(export, time, slot)
    if context_id:
        if context := engine.contexts.live.get(context_id):
            context.held.append(attach_leaf(leaf, link))
    elif (call := running_call.get()) is not None:
        call.loan = loan = cast(Loan | None, call.loan) or Loan()
        loan.add(leaf, link)
    return leaf
