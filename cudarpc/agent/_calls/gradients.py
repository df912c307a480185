"""What the agent knows of autograd, which is a layer above it."""

import contextvars
from collections.abc import Callable
from typing import Any, Protocol

import torch

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc.agent._group.peer import Peer


class AutogradContext(Protocol):
    """An autograd context, which spreads with the calls that are made in it."""

    id: int

    def reached(self, peer: Peer) -> None:
        """A call made in this context has been sent to `peer`."""


class LeafArguments(Protocol):
    """The arguments of a call that are leaves and require grad."""

    def settle(self, result: object, final: bool = True) -> None:
        """Called before anybody else sees the call's result, or an item of its stream."""


class Gradients(Protocol):
    """Autograd's part in sending and receiving messages."""

    def attach(self, message: tuple[Peer, Envelope], encoded: Any, tensor: torch.Tensor) -> int:
        """The edge of a tensor that requires grad. If it stays attached, it joins `encoded.export`.

        That edge is twice its place there, counted from 1, and one more for a leaf.
        """

    def issue_ticket(self, peer: Peer, envelope: Envelope, export: list[torch.Tensor], /) -> None:
        """Keep `export` until `peer` returns the ticket. The message is certain to be sent."""

    def accept_ticket(self, peer: Peer, envelope: Envelope) -> Callable[[torch.Tensor, int], torch.Tensor]:
        """Called as a message with a ticket arrives. What it returns attaches a tensor by its edge."""

    def counts(self) -> tuple[int, int]:
        """How many tickets this worker has issued and not got back, and how many it holds."""

    def detached(self, result: object) -> object:
        """What to keep of the result of a `remote` call that was made with gradients turned off."""

    def join(self, peer: Peer, context_id: int) -> AutogradContext:
        """Called as a request that was made in a context arrives, in order."""


opened_context: contextvars.ContextVar[AutogradContext | None] = contextvars.ContextVar(
    "autograd context", default=None
)
"""It comes before the context of the call that is running."""
