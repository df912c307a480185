"""The two ends of a graph's edge between workers.

The sender keeps an `Export`: a `Send` node for each attached tensor of one message. The message's header has
a `Ticket` for it, which each copy's `Link` holds, so the export lives as long as any graph that leads to it.
A ticket's number is the time of a Lamport clock, so an export that depends on another has the later time.
"""

import threading
import weakref
from typing import Any, NamedTuple, Protocol

import torch

from cudarpc._base import _torch
from cudarpc._rpc.abandoned import ModelWork
from cudarpc.agent import Peer

Node = Any

_LINK = "cudarpc link"


class Address(NamedTuple):
    """One tensor of one export."""

    worker: bytes
    time: int
    slot: int


live_tickets: set["weakref.ref[Ticket]"] = set()


class Ticket:
    """The receiver's hold on an export. The owner is told when `lease` is freed."""

    __slots__ = ("__weakref__", "dependencies", "holder", "lease", "owner", "time")

    def __init__(
        self, holder: bytes, owner: Peer, time: int, dependencies: list[int] | None, lease: object
    ) -> None:
        self.owner, self.time, self.lease = owner, time, lease
        self.holder = holder
        """The incarnation that took it. A tensor may keep it after that has shut down."""
        self.dependencies = dependencies
        """As in the envelope. None unless the export is known to lead to no worker but its owner and us."""
        live_tickets.add(weakref.ref(self, live_tickets.discard))


class Link:
    """Where the gradient of a tensor that was received must go."""

    __slots__ = ("__weakref__", "address", "is_open", "ticket")

    def __init__(self, ticket: Ticket, slot: int) -> None:
        self.ticket = ticket
        self.address = Address(ticket.owner.incarnation, ticket.time, slot)
        self.is_open = True
        """Whether gradients go through. See `LeafLinks`."""


class NodeExchange(Protocol):
    """What the nodes of a running backward use to send and receive gradients."""

    def put(self, link: Link, gradient: torch.Tensor | None) -> None: ...

    def take(self, send: Node) -> torch.Tensor | None: ...


class _Running(threading.local):
    """The backward that this thread is running."""

    exchange: NodeExchange | None = None
    work: ModelWork | None = None  # if it is for another worker


running = _Running()


def _exchange() -> NodeExchange:
    if running.exchange is None:
        raise RuntimeError(
            "This graph spans workers, so its backward must start from Tensor.backward, "
            "torch.autograd.backward or torch.autograd.grad"
        )
    return running.exchange


class Send(torch.autograd.Function):
    """The node on the sender, whose backward waits for the receiver's gradient. Its output is a token."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.device = tensor.device
        return new_token()

    @staticmethod
    def backward(ctx: Any, _token: torch.Tensor) -> torch.Tensor | None:
        gradient = _exchange().take(ctx)
        return gradient if gradient is None or gradient.device == ctx.device else gradient.to(ctx.device)


class Receive(torch.autograd.Function):
    """The node on the receiver, whose backward hands the gradient over to be sent."""

    @staticmethod
    def forward(ctx: Any, _anchor: object, link: Link, boxed: list[torch.Tensor], as_view: bool) -> Any:
        """Asking for the anchor's gradient makes this node run. Unboxed, the result would be a view."""
        ctx.link = link
        ctx.set_materialize_grads(False)
        return boxed[0].as_subclass(type(boxed[0])) if as_view else boxed[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        _exchange().put(ctx.link, gradient)
        return None, None, None, None


RECEIVE_NODE = _torch.node_type_of(Receive)
LEAF_NODE = _torch.AccumulateGrad


def new_token() -> torch.Tensor:
    return _torch.empty_strided_cpu((0,), (1,), torch.float32)  # type: ignore[no-any-return]


def attach(tensor: torch.Tensor, link: Link, shares_memory: bool) -> torch.Tensor:
    """Give a tensor that has just arrived its `grad_fn`.

    If it `shares_memory` with another that has one, a write to either would miss the other's graph. So it
    becomes a view made in a custom function, which torch refuses to write, or to use after a write.
    """
    if tensor.requires_grad:
        tensor.requires_grad_(False)
    return record(Receive, new_token().requires_grad_(), link, [tensor], shares_memory)


def attach_leaf(leaf: torch.Tensor, link: Link) -> tuple[Node, Link]:
    """Link a leaf for as long as the returned node lives, which every graph made meanwhile holds too.

    A copied function's global is one leaf in many calls. If it has a link already, that is kept and returned,
    since it leads to the same original and earlier results may have told their callers of it.
    """
    node = node_of(leaf)
    return node, node.metadata.setdefault(_LINK, link)


def link_of(end: Node) -> Link | None:
    """The link of a leaf's node or of a `Receive`."""
    link: Link | None = end.metadata.get(_LINK) if type(end) is LEAF_NODE else end.link
    return link


def node_of(start: Any) -> Node:
    """The node at which the gradient of a tensor or a `GradientEdge` arrives, if there is one."""
    if not isinstance(start, torch.Tensor):
        return start.node
    if (node := start.grad_fn) is not None or not start.requires_grad:
        return node
    if type(start) is torch.Tensor and start.layout is torch.strided and not start.is_nested:
        with torch.inference_mode(False):  # unlike `Send`, this works inside `torch.func.grad`
            return torch.autograd.graph.get_gradient_edge(start).node
    token = record(Send, start)  # torch's own way takes a view, which sparse and lazy ones lack
    return node_of(token).next_functions[0][0]


def record(function: Any, *args: object) -> torch.Tensor:
    """Apply `function` with its node recorded, whatever this thread's grad mode is."""
    # Outside `torch.func`, `Function.apply` adds only its own cost to that of its base class.
    base: Any = function if _torch.transforms_are_active() else super(torch.autograd.Function, function)
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return base.apply(*args)  # type: ignore[no-any-return]
    with torch.inference_mode(False), torch.enable_grad():
        return base.apply(*args)  # type: ignore[no-any-return]
