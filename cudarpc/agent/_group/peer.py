"""A peer: one incarnation of another worker, or this worker as its own callee."""

import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from cudarpc._base.options import RpcOptions
from cudarpc._proto.worker_pb2 import Envelope, Goodbye, Introduction
from cudarpc._wire.function_names import FunctionNames
from cudarpc._wire.memory import Buffer
from cudarpc._wire.objects import Recipient
from cudarpc.agent._group.membership import WorkerInfo
from cudarpc.agent._transport.lane import Lane

_State = TypeVar("_State")


class Peer:
    """Who a peer is, its lane, and whether it has gone. Only the roster changes it.

    What else a part of the worker knows of a peer, it keeps itself, in a `PerPeer`.
    """

    def __init__(self, introduction: Introduction, lane: Lane, options: RpcOptions) -> None:
        self.introduction = introduction
        self.member = member = introduction.member
        self.name: str = member.name
        self.incarnation: bytes = member.incarnation
        self.info = WorkerInfo(member.name, member.rank)
        self.lane = lane
        self.max_message_bytes = min(options.max_message_bytes, introduction.max_message_bytes)
        definitions = dict(introduction.main_definitions)
        self.function_names = FunctionNames(definitions)
        our_sources = options.device_maps.get(member.name, {})
        self.request_recipient = Recipient(definitions, any(device.type == "cpu" for device in our_sources))
        self.reply_recipient = Recipient(definitions, "cpu" in introduction.device_map.values())
        self.goodbye: Goodbye | None = None
        self.departure: str | None = None
        """Why it is gone, once it is."""

    def finished_with_group(self) -> bool:
        """Whether it went because the whole group has shut down."""
        return self.goodbye is not None and self.goodbye.kind == Goodbye.KIND_FINISHED


Receiver = Callable[[Peer, Envelope, Sequence[Buffer]], None]
"""Takes a message. It runs on a thread that serves sockets, so it must not block."""


class PerPeer(Generic[_State]):
    """A table of one state for each peer. A state is made on first use, and is dropped with its peer."""

    def __init__(self, make: Callable[[Peer], _State]) -> None:
        self._make = make
        self._states: dict[int, _State] = {}

    def __getitem__(self, peer: Peer) -> _State:
        key = id(peer)
        if key not in self._states:
            self._states.setdefault(key, self._make(peer))
            weakref.finalize(peer, self._states.pop, key, None).atexit = False
        return self._states[key]
