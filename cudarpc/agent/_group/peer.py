"""A peer: one incarnation of another worker, or this worker as its own callee."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from cudarpc._base.options import RpcOptions
from cudarpc._proto.group_pb2 import Profile
from cudarpc._proto.worker_pb2 import Envelope, Goodbye
from cudarpc._wire.function_names import FunctionNames
from cudarpc._wire.memory import Buffer
from cudarpc._wire.objects import Recipient
from cudarpc.agent._group.membership import WorkerInfo
from cudarpc.agent._group.protocol.directory import DirectoryEntry
from cudarpc.agent._transport.lane import Lane

_State = TypeVar("_State")


class Peer:
    """Who a peer is, its lane, and whether it has gone. Only the roster changes it.

    What else a part of the worker knows of a peer, it keeps itself, in a `PerPeer`.
    """

    lane: Lane
    """Until there is a session, a `PendingLane`, which dials at the first message."""

    def __init__(self, entry: DirectoryEntry, me: str, options: RpcOptions) -> None:
        self.member = member = entry.member
        self.name: str = member.name
        self.incarnation: bytes = entry.id
        self.info = WorkerInfo(self.name, entry.rank)
        self.session_lane: Lane | None = None
        self.goodbye: Goodbye | None = None
        self.departure: str | None = None
        """Why it is lost, once it is."""
        self.unreachable_from = ""
        """This worker's name, if the two are both alive but cannot connect."""
        self.describe(entry, me, options)

    def describe(self, entry: DirectoryEntry, me: str, options: RpcOptions) -> None:
        """Take on the profile in `entry`, as this worker, named `me`, needs it."""
        self.entry = entry
        self.profile, definitions = _parse(entry.profile)
        maps = self.profile.device_maps
        self.device_map = dict(maps[me].devices) if me in maps else {}
        """Where tensors land in its calls to this worker. Empty pairs devices by position."""
        self.max_message_bytes = min(options.max_message_bytes, self.profile.max_message_bytes)
        self.function_names = FunctionNames(definitions)
        our_sources = options.device_maps.get(self.name, {})
        self.request_recipient = Recipient(definitions, any(device.type == "cpu" for device in our_sources))
        self.reply_recipient = Recipient(definitions, "cpu" in self.device_map.values())

    def absence(self) -> str:
        """The end of a sentence whose subject is this peer, once it is lost."""
        state = f"unreachable from worker {self.unreachable_from!r}" if self.unreachable_from else "gone"
        return f"is {state}, because {self.departure}"

    def finished_with_group(self) -> bool:
        """Whether it went because the whole group has shut down."""
        return self.goodbye is not None and self.goodbye.kind == Goodbye.KIND_FINISHED


@functools.lru_cache(maxsize=64)
def _parse(profile: bytes) -> tuple[Profile, dict[str, bytes]]:
    """Most workers of a group have the same profile, and so share one copy."""
    parsed = Profile.FromString(profile)
    return parsed, dict(parsed.main_definitions)


Receiver = Callable[[Peer, Envelope, Sequence[Buffer]], None]
"""Takes a message. It runs on a thread that serves sockets, so it must not block."""


class PerPeer(Generic[_State]):
    """A table of one state for each peer. A state is made on first use, and is dropped with its peer."""

    def __init__(self, make: Callable[[Peer], _State]) -> None:
        self._make = make
        self.states: dict[int, _State] = {}

    def __getitem__(self, peer: Peer) -> _State:
        key = id(peer)
        if key not in self.states:
            self.states.setdefault(key, self._make(peer))
            weakref.finalize(peer, self.states.pop, key, None).atexit = False
        return self.states[key]
