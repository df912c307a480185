"""Carries gradients between the workers of one backward, as messages that need no answer."""

import queue
from collections.abc import Callable

import torch

from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._proto.worker_pb2 import BackwardNote, Envelope
from cudarpc.agent import Agent, IncomingMessage, Peer, explain
from cudarpc.autograd._exchange import Exchange, Gradients
from cudarpc.autograd._links import Node
from cudarpc.autograd._part import Part
from cudarpc.futures._blocking import block


class AbandonedError(Exception):
    """Ends a worker's part of a backward that has failed elsewhere."""


class Mailbox(Exchange):
    """The exchange of a part whose gradients come and go as messages of their own."""

    _in_requests = True

    def __init__(self, agent: Agent, part: Part, pass_id: bytes) -> None:
        super().__init__(agent, part.sends)
        self.part, self.pass_id = part, pass_id
        self._inbox: TimedQueue[IncomingMessage | Exception | None] = TimedQueue()
        self._unopened: dict[int, IncomingMessage] = {}

    def deliver(self, news: IncomingMessage | Exception | None) -> None:
        """Gradients, an error for the waiting thread to raise, or None only to wake it."""
        self._inbox.put(news)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            block(self._sort_one, None)

    def take(self, send: Node) -> torch.Tensor | None:
        if (time := self._sends[send].time) not in self.arrived:
            self.arrived[time] = self._receive(time)
        return super().take(send)

    def _receive(self, time: int) -> Gradients:
        self.wait_until(lambda: time in self._unopened)
        return self._unopened.pop(time).open()  # type: ignore[no-any-return]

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
        note = BackwardNote(pass_id=self.pass_id, export=time)
        envelope = Envelope(kind=Envelope.KIND_REQUEST, backward_note=note)
        try:
            message = codec.pack(owner, envelope, gradients)
        except Exception as error:
            raise explain(error, f"A gradient for worker {owner.name!r}", "pickled") from error
        envelope.kind = Envelope.KIND_CONTROL
        uninterrupted(codec.ship, owner, message)
