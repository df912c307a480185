"""The roster of a worker's peers: it admits them, finds them by name, and notes their loss."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base.addresses import host_id
from cudarpc._base.errors import MisuseError, UnknownWorkerError
from cudarpc._base.options import RpcOptions
from cudarpc._base.reentry import tracked_lock
from cudarpc._proto.worker_pb2 import Envelope, Goodbye, Introduction, Member, Refusal
from cudarpc._wire import main_module
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.membership import Membership, WorkerInfo
from cudarpc.agent._group.peer import Peer, Receiver
from cudarpc.agent._transport.lane import Lane

_log = logging.getLogger("cudarpc")

_CONFLICTS = (Refusal.REASON_CONFLICT, Refusal.REASON_VERSION)

former_peers: set[bytes] = set()
"""Members of fixed groups that this process has left. One may still be running when we join anew."""


class Roster:
    """The live peers. Listeners for changes run on threads that serve sockets, and must not block."""

    def __init__(self, me: Member, options: RpcOptions, receive: Receiver, infers_devices: bool) -> None:
        """`receive` gets every message of every peer."""
        self.me = me
        self.joined = False
        self.finished = False
        """Whether the whole group is known to be shutting down."""
        self.stopping = False
        self.infers_devices = infers_devices
        self.ipc_host = host_id() if options.cuda_ipc else ""
        self.conflict: str | None = None
        """Why the group cannot form, if a peer has shown that it cannot."""
        self.peers: dict[bytes, Peer] = {}
        """The live ones by incarnation, this worker included. It is replaced, never changed."""
        self.latest: dict[str | int, Peer] = {}
        """By name and by rank, the latest incarnation, which may be gone."""
        self.expected_losses: set[bytes] = set()
        """Incarnations that are being killed on purpose."""
        self.receivers: dict[str, Receiver] = {"goodbye": self._on_goodbye}
        self.on_introduction: list[Callable[[Introduction], None]] = []
        """Called before the peer's first message can arrive."""
        self.on_join: list[Callable[[Peer], None]] = []
        self.on_loss: list[Callable[[Peer], None]] = []
        self._options = options
        self._receive = receive
        self._membership = Membership(me)
        self._lock = tracked_lock()

    def find(self, to: Any) -> Peer:
        if type(to) is not str:
            if isinstance(to, WorkerInfo):
                to = to.name
            elif hasattr(to, "__index__") and not isinstance(to, bool):
                to = operator.index(to)
            elif not isinstance(to, str):
                raise MisuseError(f"A worker is given by its name, rank or WorkerInfo, not by {to!r}")
        peer = self.latest.get(to)
        if peer is None:
            names = sorted(peer.name for peer in self.peers.values())
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            wanted = f"named {to!r}" if isinstance(to, str) else f"of rank {to}"
            raise UnknownWorkerError(f"There is no worker {wanted}. The workers are: {listed}")
        return peer

    def others(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.incarnation != self.me.incarnation]

    def knows(self, member: Member) -> bool:
        return self._membership.knows(member.incarnation)

    def leave(self) -> None:
        self.stopping = True
        if self.me.world_size and self.joined:
            former_peers.update(self.peers)

    def broadcast(self, envelope: Envelope) -> None:
        for peer in self.others():
            peer.lane.send(envelope)

    def introduction(self, to: Member) -> Introduction:
        options = self._options
        return Introduction(
            member=self.me,
            peers=[peer.member for peer in self.others()],
            joined=self.joined,
            max_inflight_bytes=options.max_inflight_bytes,
            max_message_bytes=options.max_message_bytes,
            main_definitions=main_module.definitions(),
            devices=map(str, options.devices),
            infers_devices=self.infers_devices,
            ipc_host=self.ipc_host,
            device_map={
                str(here): str(there) for here, there in options.device_maps.get(to.name, {}).items()
            },
        )

    def objection(self, member: Member) -> Refusal | None:
        if self.stopping or member.incarnation in former_peers:
            return Refusal(reason=Refusal.REASON_ABSENT, detail="it has left that group")
        with self._lock:
            objection = self._membership.objection(member)
        if objection and objection.reason in _CONFLICTS and self.me.world_size:
            self.conflict = objection.detail
        if objection and objection.reason == Refusal.REASON_VERSION and self.joined:
            _log.warning("Worker %r cannot join: %s", member.name, objection.detail)
        return objection

    def admit(self, introduction: Introduction, lane: Lane, ended: Callable[[], None]) -> None:
        for prepare in self.on_introduction:
            prepare(introduction)
        peer = Peer(introduction, lane, self._options)
        with self._lock:
            self._membership.admit(peer.member)
            self.peers = {**self.peers, peer.incarnation: peer}
            self.latest[peer.name] = self.latest[peer.info.id] = peer
            lane.start(functools.partial(self._receive, peer), functools.partial(self._remove, peer, ended))
            for listener in self.on_join:
                listener(peer)
        if peer.incarnation != self.me.incarnation:
            _log.info("%r is connected to %r by the %s lane", self.me.name, peer.name, lane.name)

    def correct_departure(self, peer: Peer, reason: str) -> None:
        """A better reason for a peer's loss has come to light."""
        peer.departure = reason

    def _on_goodbye(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        peer.goodbye = envelope.goodbye
        if envelope.goodbye.kind == Goodbye.KIND_MISCONFIGURED and self.me.world_size:
            self.conflict = envelope.goodbye.detail
        peer.lane.close(envelope.goodbye.detail)

    def _remove(self, peer: Peer, ended: Callable[[], None], reason: str) -> None:
        if peer.goodbye is not None:
            reason = peer.goodbye.detail
        elif self.stopping:
            reason = f"{self.me.name!r} has shut down"
        with self._lock:
            self._membership.lose(peer.incarnation)
            self.peers = {key: other for key, other in self.peers.items() if other is not peer}
            peer.departure = reason
            for listener in self.on_loss:
                listener(peer)
        ended()
        expected = self.stopping or (peer.goodbye and peer.goodbye.kind != Goodbye.KIND_ABRUPT)
        level = logging.INFO if expected or peer.incarnation in self.expected_losses else logging.WARNING
        if peer.incarnation != self.me.incarnation:
            _log.log(level, "Worker %r has lost worker %r, because %s", self.me.name, peer.name, reason)
