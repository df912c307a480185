"""The distributed autograd engine: a worker's parts of the backward passes that are under way."""

from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import WorkerLostError
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Agent, Peer
from cudarpc.autograd._attaching import Attacher
from cudarpc.autograd._mailbox import AbandonedError, Mailbox
from cudarpc.autograd._part import BackwardOptions, Job, Part
from cudarpc.futures import CUDAFuture


def current_engine() -> "DistributedEngine":
    return current_worker().autograd


class DistributedEngine:
    """A worker's state for backward across workers."""

    def __init__(self, agent: Agent, references: ReferenceTable, attacher: Attacher) -> None:
        self.agent = agent
        self.references = references
        self.attacher = attacher
        self.contexts = attacher.contexts
        self.parts: dict[bytes, tuple[Part, Mailbox]] = {}
        agent.dispatcher.register({"backward_note": self._on_note})
        agent.roster.on_loss.append(self._on_loss)

    def enrol(self, pass_id: bytes, part: Part) -> tuple[Part, Mailbox]:
        entry = self.parts[pass_id] = part, Mailbox(self.agent, self.references, pass_id)
        return entry

    def job_for(self, options: BackwardOptions) -> Job:
        keep_graph, create_graph, accumulate, context_id, flags = options
        context = None if context_id is None else self.contexts.find(context_id)
        return Job((), (), keep_graph, create_graph, (), accumulate, context, flags)

    def call(
        self, peer: Peer, function: Callable[..., Any], *args: object, timeout: float | None = None
    ) -> CUDAFuture[Any]:
        seconds = self.agent.options.rpc_timeout if timeout is None else timeout
        return self.agent.caller.call(peer, (function, args, None), seconds)

    def _on_note(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        message = self.agent.codec.accept(peer, envelope, parts)
        note = envelope.backward_note
        if not note.export:
            self._abandon(note.pass_id)
        elif entry := self.parts.get(note.pass_id):
            entry[1].deliver(message)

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
    return WorkerLostError(f"The backward failed: worker {peer.name!r} {peer.absence()}")
