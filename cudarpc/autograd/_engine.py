"""The distributed autograd engine: a worker's parts of the backward passes that are under way."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import OwnerLostError
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Agent, Peer
from cudarpc.autograd._attaching import Attacher
from cudarpc.autograd._links import Address
from cudarpc.autograd._mailbox import AbandonedError, Mailbox
from cudarpc.autograd._part import BackwardOptions, Job, Part
from cudarpc.futures import CUDAFuture


def current_engine() -> "DistributedEngine":
    return current_worker().autograd


class DistributedEngine:
    """A worker's state for backward across workers."""

    def __init__(self, agent: Agent, attacher: Attacher) -> None:
        self.agent = agent
        self.attacher = attacher
        self.contexts = attacher.contexts
        self.me: bytes = agent.roster.me.incarnation
        self.parts: dict[bytes, Mailbox] = {}
        self._numbers = itertools.count()
        agent.dispatcher.register({"backward_note": self._on_note})
        agent.roster.on_loss.append(self._on_loss)

    def new_pass_id(self) -> bytes:
        return self.me + next(self._numbers).to_bytes(8)

    def explore(self, part: Part, addresses: Iterable[Address]) -> list[Address]:
        """Gradients will come for these exports of ours. Returns the others that this makes us owe one."""
        found = [new for at in addresses for new in part.explore(at, self.attacher.export_at(at.time))]
        self.require_owners(part, found)
        return found

    def require_owners(self, part: Part, sinks: Iterable[Address]) -> None:
        for address in sinks:
            owner = part.graph.sinks[address][0].ticket.owner
            if self.agent.roster.peers.get(address.worker) is not owner:
                raise _lost_in_backward(owner)

    def job_for(self, options: BackwardOptions) -> Job:
        keep_graph, create_graph, accumulate, context_id, flags = options
        context = None if context_id is None else self.contexts.find(context_id)
        return Job((), (), keep_graph, create_graph, (), accumulate, context, flags)

    def call(
        self, peer: Peer, function: Callable[..., Any], *args: object, timeout: float | None = None
    ) -> CUDAFuture[Any]:
        seconds = self.agent.options.rpc_timeout if timeout is None else timeout
        return self.agent.caller.call(peer, (function, args, None), seconds, private=True)

    def _on_note(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        message = self.agent.codec.accept(peer, envelope, parts)
        note = envelope.backward_note
        if not note.export:
            self._abandon(note.pass_id)
        elif mailbox := self.parts.get(note.pass_id):
            mailbox.deliver(message)

    def _abandon(self, pass_id: bytes) -> None:
        if mailbox := self.parts.pop(pass_id, None):
            mailbox.deliver(AbandonedError())

    def _on_loss(self, peer: Peer) -> None:
        for pass_id, mailbox in list(self.parts.items()):
            if peer in mailbox.part.senders.values() or pass_id.startswith(peer.incarnation):
                mailbox.deliver(_lost_in_backward(peer))
            if pass_id.startswith(peer.incarnation):
                self._abandon(pass_id)


def _lost_in_backward(peer: Peer) -> OwnerLostError:
    why = peer.absence() if peer.departure else "had its part of the graph before the last shutdown"
    return OwnerLostError(f"The backward failed: worker {peer.name!r} {why}")
