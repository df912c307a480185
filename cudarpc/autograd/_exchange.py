"""Gathers the gradients that a worker owes, so that those of one export leave together."""

from collections.abc import Iterable

import torch

from cudarpc._devices.streams import Fence
from cudarpc.agent import Agent, Peer
from cudarpc.autograd._links import Address, Link, Node

Gradients = dict[int, torch.Tensor | None]
"""Those of one export, by slot."""


class Exchange:
    """A part's gradients, by the time of their export. A subclass makes them come and go while it runs."""

    _in_requests = False

    def __init__(self, agent: Agent, sends: dict[Node, Address]) -> None:
        self.arrived: dict[int, Gradients] = {}
        self._agent = agent
        self._sends = sends
        self._unsent: dict[int, Gradients] = {}
        self._owed: dict[tuple[bytes, int], set[int]] = {}
        self._gathered: dict[tuple[bytes, int], tuple[Gradients, list[Fence]]] = {}
        self._fences: list[Fence] = []

    def take(self, send: Node) -> torch.Tensor | None:
        """Wait for a gradient, and make it safe on the current streams."""
        _, time, slot = self._sends[send]
        return self.arrived[time].pop(slot)

    def owe(self, addresses: Iterable[Address]) -> None:
        for worker, time, slot in addresses:
            self._owed.setdefault((worker, time), set()).add(slot)

    def put(self, link: Link, gradient: torch.Tensor | None) -> None:
        export, slot, owner = link.address[:2], link.address.slot, link.ticket.owner
        owed = self._owed.get(export, ())
        if slot not in owed:  # `backward(inputs=y)` runs the node of `y`, and wants nothing beyond it
            return
        gradients, fences = self._gathered.setdefault(export, ({}, []))
        gradients[slot] = gradient = None if gradient is None else self._fit_to_travel(gradient, owner)
        if len(gradients) == len(owed):
            del self._gathered[export]
            for fence in fences:
                fence.order_current_streams()
            self._send(owner, export[1], _unshared(gradients) if len(gradients) > 1 else gradients)
        elif gradient is not None and not gradient.is_cpu:  # the last one may come on another stream
            fences.append(Fence.after(gradient, (gradient.device,)))

    def unsent(self) -> dict[int, Gradients]:
        """What the part owes, once it has run, made safe on the current streams."""
        for fence in self._fences:
            fence.order_current_streams()
        return self._unsent

    def _send(self, owner: Peer, time: int, gradients: Gradients) -> None:
        self._unsent[time] = gradients
        if bounds := self._agent.devices.bounds:
            self._fences.append(Fence.after(gradients, bounds))

    def _fit_to_travel(self, gradient: torch.Tensor, owner: Peer) -> torch.Tensor:
        if gradient.requires_grad:
            if not torch.is_grad_enabled():
                gradient = gradient.detach()
            elif gradient.is_leaf:  # with create_graph, and a leaf would travel by value
                gradient = gradient.clone()
        if gradient.is_cpu or self._agent.devices.reaches(owner, gradient.device, self._in_requests):
            return gradient
        return gradient.cpu()  # its tensor came by a map that goes one way


def _unshared(gradients: Gradients) -> Gradients:
    """Identical views arrive sharing memory, and torch would make that the `.grad` of two leaves."""
    addresses = set()
    for slot, gradient in gradients.items():
        if type(gradient) is torch.Tensor and gradient.layout is torch.strided and not gradient.is_nested:
            if gradient.data_ptr() in addresses:
                gradients[slot] = gradient.clone()
            addresses.add(gradient.data_ptr())
    return gradients
