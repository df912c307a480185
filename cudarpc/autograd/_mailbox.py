"""Carries gradients between the workers of one backward, one message for each export."""

import queue
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import torch

from cudarpc._devices.streams import Fence
from cudarpc._proto.worker_pb2 import BackwardNote, Envelope
from cudarpc._refs.keeper import Keeper
from cudarpc.agent._courier import Delivery, explain
from cudarpc.agent._interrupts import uninterrupted
from cudarpc.autograd._links import Address, Link
from cudarpc.futures._blocking import block

Gradients = dict[int, torch.Tensor | None]
"""By slot."""


class AbandonedError(Exception):
    """Ends a worker's part of a backward that has failed elsewhere."""


class Mailbox:
    def __init__(self, keeper: Keeper, pass_id: bytes) -> None:
        self._keeper = keeper
        self._agent = keeper.agent
        self._pass_id = pass_id
        self._inbox: queue.SimpleQueue[Delivery | Exception | None] = queue.SimpleQueue()
        self._unopened: dict[int, Delivery] = {}
        self._opened: dict[int, Gradients] = {}
        self._owed: Counter[tuple[bytes, int]] = Counter()
        self._outgoing: defaultdict[tuple[bytes, int], Gradients] = defaultdict(dict)
        self._fences: defaultdict[tuple[bytes, int], list[Fence]] = defaultdict(list)

    def owe(self, addresses: Iterable[Address]) -> None:
        self._owed.update(address[:2] for address in addresses)

    def deliver(self, news: Delivery | Exception | None) -> None:
        """Gradients, an error for the waiting thread to raise, or None only to wake it."""
        self._inbox.put(news)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            block(self._sort_one, None)

    def take(self, time: int, slot: int) -> torch.Tensor | None:
        """Wait for a gradient. It is unpickled here, so it is safe on this thread's streams."""
        if time not in self._opened:
            self.wait_until(lambda: time in self._unopened)
            self._opened[time] = self._unopened.pop(time).open()
        return self._opened[time].pop(slot)

    def put(self, link: Link, gradient: torch.Tensor | None) -> None:
        export = link.address[:2]
        if gradient is not None and gradient.requires_grad:
            if not torch.is_grad_enabled():
                gradient = gradient.detach()
            elif gradient.is_leaf:  # with create_graph, and a leaf would travel by value
                gradient = gradient.clone()
        gradients = self._outgoing[export]
        gradients[link.address.slot] = gradient
        if len(gradients) == self._owed[export]:
            for fence in self._fences.pop(export, ()):
                fence.order_current_streams()
            self._send(link, self._outgoing.pop(export))
        elif gradient is not None and not gradient.is_cpu:  # the last one may come on another stream
            self._fences[export].append(Fence.after(gradient, self._agent.devices.bounds))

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

    def _send(self, link: Link, gradients: Gradients) -> None:
        agent, owner = self._agent, self._keeper.owner_of(link.export._share)
        for slot, gradient in gradients.items():
            if not (
                gradient is None or gradient.is_cpu or agent.devices.reaches(owner, gradient.device, True)
            ):
                gradients[slot] = gradient.cpu()  # it came by a map that only the sender has
        # Packed as a request, which does not wait for the work on our other devices as a reply does.
        note = BackwardNote(pass_id=self._pass_id, export=link.address.time)
        envelope = Envelope(kind=Envelope.KIND_REQUEST, backward_note=note)
        try:
            parcel = agent.courier.pack(owner, envelope, gradients)
        except Exception as error:
            raise explain(error, f"A gradient for worker {owner.name!r}", "pickled") from error
        envelope.kind = Envelope.KIND_CONTROL
        uninterrupted(agent.courier.ship, owner, parcel)
