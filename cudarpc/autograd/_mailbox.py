"""Carries gradients between the workers of one backward, as messages that need no answer."""

import queue
from collections.abc import Callable

import torch

from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._proto.worker_pb2 import BackwardNote, Envelope
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc.agent import Agent, IncomingMessage, Peer, explain
from cudarpc.autograd._exchange import GradientExchange, Gradients
from cudarpc.futures._blocking import block


class AbandonedError(Exception):
    """Ends a worker's part of a backward that has failed elsewhere."""


class Mailbox(GradientExchange):
    """The exchange of a part whose gradients come and go as messages of their own."""

    def __init__(self, agent: Agent, references: ReferenceTable, pass_id: bytes) -> None:
        super().__init__(agent, references)
        self._pass_id = pass_id
        self._inbox: TimedQueue[IncomingMessage | Exception | None] = TimedQueue()
        self._unopened: dict[int, IncomingMessage] = {}
        self._opened: dict[int, Gradients] = {}

    def deliver(self, news: IncomingMessage | Exception | None) -> None:
        """Gradients, an error for the waiting thread to raise, or None only to wake it."""
        self._inbox.put(news)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            block(self._sort_one, None)

    def take(self, time: int, slot: int) -> torch.Tensor | None:
        if time not in self._opened:
            self.wait_until(lambda: time in self._unopened)
            self._opened[time] = self._unopened.pop(time).open()
        return self._opened[time].pop(slot)

    def _sort_one(self, _blocking: bool, seconds: float) -> bool:
        try:
            news = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return False
        if isinstance(news, Exception):
            try:
                raise news
            finally:
                del news  # its traceback holds this frame
        if news is not None:
            self._unopened[news.envelope.backward_note.export] = news
        return True

    def _send(self, owner: Peer, time: int, gradients: Gradients) -> None:
        codec = self._agent.codec
        # Packed as a request, which does not wait for the work on our other devices as a reply does.
        note = BackwardNote(pass_id=self._pass_id, export=time)
        envelope = Envelope(kind=Envelope.KIND_REQUEST, backward_note=note)
        try:
            message = codec.pack(owner, envelope, gradients)
        except Exception as error:
            raise explain(error, f"A gradient for worker {owner.name!r}", "pickled") from error
        envelope.kind = Envelope.KIND_CONTROL
        uninterrupted(codec.ship, owner, message)
