"""The two ends of a graph's edge between workers.

The sender keeps an `Export`: a `Send` node for each attached tensor of one message. The receiver's copy
has a `Link` back to it, which holds an RRef, so the export lives as long as any graph that leads to it.
Exports are stamped by a Lamport clock, so one that depends on another, anywhere, has the later time.
"""

import threading
import weakref
from typing import Any, NamedTuple, Protocol

import torch

from cudarpc._base import _torch
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import Opaque
from cudarpc.agent import Peer

Node = Any
Dependencies = list[tuple[int, int]] | None
"""The times and slots of our tensors that a result depends on. None unless it is known to depend on no
worker but its sender and us."""

_LINK = "cudarpc link"


class Address(NamedTuple):
    """One tensor of one export."""

    worker: bytes
    time: int
    slot: int


class Export(Opaque):
    """The sender's record of the attached tensors of one message."""

    __slots__ = ("__weakref__", "receiver", "time", "tokens")

    def __init__(self, time: int, receiver: Peer) -> None:
        self.time = time
        self.receiver = receiver
        self.tokens: list[torch.Tensor] = []
        """The output of each tensor's `Send`, where backward starts on this worker."""

    def add(self, tensor: torch.Tensor) -> int:
        token = _record(Send, tensor, self.time, len(self.tokens))
        _torch.sequence_number_setter(node_of(token))(self.time)  # see `Graph.put_sends_last`
        self.tokens.append(token)
        return len(self.tokens) - 1


live_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    """Where the gradient of a tensor that was received must go."""

    __slots__ = ("__weakref__", "address", "dependencies", "export", "is_open")

    def __init__(self, export: RRef[Export], time: int, slot: int, dependencies: Dependencies = None) -> None:
        self.dependencies = dependencies
        self.export = export
        self.address = Address(export._fork.owner.incarnation, time, slot)
        self.is_open = True
        """Whether gradients go through. See `LeafLinks`."""
        live_links.add(self)


class Exchange(Protocol):
    """What the nodes of a running backward use to send and receive gradients."""

    def put(self, link: Link, gradient: torch.Tensor | None) -> None: ...

    def take(self, time: int, slot: int) -> torch.Tensor | None: ...


class _Running(threading.local):
    """The exchange of the backward that this thread is running."""

    exchange: Exchange | None = None


running = _Running()


def _exchange() -> Exchange:
    if running.exchange is None:
        raise RuntimeError(
            "This graph spans workers, so its backward must start from Tensor.backward, "
            "torch.autograd.backward or torch.autograd.grad"
        )
    return running.exchange


class Send(torch.autograd.Function):
    """The node on the sender, whose backward waits for the receiver's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, time: int, slot: int) -> torch.Tensor:
        ctx.place, ctx.device = (time, slot), tensor.device
        return new_token()

    @staticmethod
    def backward(ctx: Any, _token: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        gradient = _exchange().take(*ctx.place)
        return None if gradient is None else gradient.to(ctx.device), None, None


class Receive(torch.autograd.Function):
    """The node on the receiver, whose backward hands the gradient over to be sent."""

    @staticmethod
    def forward(ctx: Any, _anchor: torch.Tensor, link: Link, boxed: list[torch.Tensor]) -> torch.Tensor:
        """Asking for the anchor's gradient makes this node run. Unboxed, the result would be a view."""
        ctx.link = link
        ctx.set_materialize_grads(False)
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, None, None]:
        _exchange().put(ctx.link, gradient)
        return None, None, None


_RECEIVE_NODE = _torch.node_type_of(Receive)
LEAF_NODE = _torch.AccumulateGrad
END_NODES = frozenset({_RECEIVE_NODE, LEAF_NODE})


def new_token() -> torch.Tensor:
    return _torch.empty_strided_cpu((0,), (1,), torch.float32)  # type: ignore[no-any-return]


def attach(tensor: torch.Tensor, link: Link) -> torch.Tensor:
    """Give a tensor that has just arrived its `grad_fn`."""
    return _record(Receive, new_token().requires_grad_(), link, [tensor.requires_grad_(False)])


def attach_leaf(leaf: torch.Tensor, link: Link) -> tuple[Node, Link]:
    """Link a leaf for as long as the returned node lives, which every graph made meanwhile holds too.

    A copied function's global is one leaf in many calls. If it has a link already, that is kept and returned,
    since it leads to the same original and earlier results may have told their callers of it.
    """
    node = node_of(leaf)
    return node, node.metadata.setdefault(_LINK, link)


def link_of(node: Node) -> Link | None:
    if type(node) not in END_NODES:
        return None
    link: Link | None = node.metadata.get(_LINK) if type(node) is LEAF_NODE else node.link
    return link


def node_of(start: Any) -> Node:
    """The node at which the gradient of a tensor or a `GradientEdge` arrives, if there is one."""
    if not isinstance(start, torch.Tensor):
        return start.node
    if start.grad_fn is not None or not start.requires_grad:
        return start.grad_fn
    if type(start) is torch.Tensor and start.layout is torch.strided and not start.is_nested:
        with torch.inference_mode(False):  # unlike `Send`, this works inside `torch.func.grad`
            return torch.autograd.graph.get_gradient_edge(start).node
    token = _record(Send, start, 0, 0)  # torch's own way takes a view, which sparse and lazy ones lack
    return node_of(token).next_functions[0][0]


def _record(function: Any, *args: object) -> torch.Tensor:
    """Apply `function` with its node recorded, whatever this thread's grad mode is."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return function.apply(*args)  # type: ignore[no-any-return]
    with torch.inference_mode(False), torch.enable_grad():
        return function.apply(*args)  # type: ignore[no-any-return]
