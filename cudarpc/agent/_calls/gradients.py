"""What the agent knows of autograd, which is a layer above it."""

import contextvars
from typing import Protocol

import torch

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.objects import Encoded
from cudarpc._wire.tensors import Reduction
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

    def reduce(
        self, message: tuple[Peer, Envelope], encoded: Encoded, tensor: torch.Tensor, by_value: Reduction
    ) -> Reduction:
        """How to pickle a tensor that requires grad, given how to pickle it as a leaf."""

    def readdress(self, encoded: Encoded, peer: Peer) -> None:
        """A request that was encoded earlier is going to `peer`, so its gradients will come from there."""

    def detached(self, result: object) -> object:
        """What to keep of the result of a `remote` call that was made with gradients turned off."""

    def join(self, peer: Peer, context_id: int) -> AutogradContext:
        """Called as a request that was made in a context arrives, in order."""


opened_context: contextvars.ContextVar[AutogradContext | None] = contextvars.ContextVar(
    "autograd context", default=None
)
"""It comes before the context of the call that is running."""
