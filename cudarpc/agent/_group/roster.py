"""The roster of a worker's peers: it admits them, finds them by name, and notes their loss.

A peer comes from the directory or by a session, whichever is first. One that has a session goes when that
ends, so that its last messages are read. Any other goes when the directory says so, or it proves unreachable.
"""

import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cudarpc._base.addresses import host_id
from cudarpc._base.errors import MisuseError, UnknownWorkerError
from cudarpc._base.options import RpcOptions
from cudarpc._base.reentry import tracked_lock
from cudarpc._proto.group_pb2 import Entries, Profile
from cudarpc._proto.worker_pb2 import Envelope, Goodbye, Introduction, Member, Refusal
from cudarpc._wire import main_module
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.descriptors import shortage
from cudarpc.agent._group.membership import Membership, WorkerInfo
from cudarpc.agent._group.peer import Peer, PerPeer, Receiver
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry, pack, unpack
from cudarpc.agent._transport.lane import Lane
from cudarpc.agent._transport.pending_lane import PendingLane
from cudarpc.futures._blocking import block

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
        self.met_running_group = False
        """Whether it has had a session with a worker that had joined."""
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
        self.directory = Directory()
        self.towards_coordinator: Peer | None = None
        """The coordinator, which may be this worker, or else a peer that has a session with it."""
        self.expected_losses: set[bytes] = set()
        """Incarnations that are being killed on purpose."""
        self.receivers: dict[str, Receiver] = {"goodbye": self._on_goodbye, "owners": self._on_owners}
        self.on_join: list[Callable[[Peer], None]] = []
        """Called before the peer's first message can arrive. A message from here would connect every pair."""
        self.on_loss: list[Callable[[Peer], None]] = []
        self.on_session: list[Callable[[Peer], None]] = []
        self.on_first_use: list[Callable[[Peer], None]] = []
        self.on_new_path: list[Callable[[], None]] = []
        """Called when `towards_coordinator` has changed."""
        self._options = options
        self._receive = receive
        self._membership = Membership(me)
        self._in_use: dict[bytes, Peer] = {}
        self._awaiting_name: dict[bytes, DirectoryEntry] = {}
        """Listed workers whose name or rank is still that of a peer with a session."""
        self._owners_told: PerPeer[set[bytes]] = PerPeer(lambda _: set())
        self._waiters: set[threading.Semaphore] = set()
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

    def in_use(self) -> list[Peer]:
        """Those that have a session or are being dialled, this worker included."""
        return list(self._in_use.values())

    def connected(self) -> list[Peer]:
        """The others that have a session."""
        return [peer for peer in self.in_use() if peer.session_lane and peer.member is not self.me]

    def connect(self, peers: Iterable[Peer]) -> None:
        """Return once each of them has its own lane or is lost. Only a choice by the lane needs this."""
        waiting, changed = list(peers), threading.Semaphore(0)
        self._waiters.add(changed)
        try:
            for peer in waiting:
                self._use(peer)
            for peer in waiting:
                while peer.lane is not peer.session_lane and peer.departure is None:
                    block(changed.acquire, None)
        finally:
            self._waiters.discard(changed)

    def introduce(self, owner: Peer, to: Peer) -> None:
        """Before a reference of `owner` goes to a third worker, which may not have heard of it yet."""
        told = self._owners_told[to]
        if owner.incarnation not in told:
            to.lane.send(Envelope(owners=pack([owner.entry]).SerializeToString()))
            told.add(owner.incarnation)

    def has_met(self, member: Member) -> bool:
        """Whether there is or was a session with it, or it is known to be lost."""
        peer = self.peers.get(member.incarnation)
        return peer.session_lane is not None if peer else member.incarnation in self._membership.lost

    def leave(self) -> None:
        self.stopping = True
        if self.me.world_size and self.joined:
            former_peers.update(self.peers)

    def profile(self) -> bytes:
        options = self._options
        maps = {
            name: Profile.DeviceMap(devices={str(here): str(there) for here, there in device_map.items()})
            for name, device_map in options.device_maps.items()
        }
        return Profile(
            max_inflight_bytes=options.max_inflight_bytes,
            max_message_bytes=options.max_message_bytes,
            main_definitions=main_module.definitions(),
            devices=map(str, options.devices),
            device_maps=maps,
            infers_devices=self.infers_devices,
            ipc_host=self.ipc_host,
        ).SerializeToString(deterministic=True)

    def introduction(self) -> Introduction:
        return Introduction(member=self.me, joined=self.joined, profile=self.profile())

    def objection(self, member: Member) -> Refusal | None:
        if self.stopping or member.incarnation in former_peers:
            return Refusal(reason=Refusal.REASON_ABSENT, detail="it has left that group")
        with self._lock:
            peer = self.peers.get(member.incarnation)
            objection = None if peer and not peer.session_lane else self._membership.objection(member)
        if objection and objection.reason in _CONFLICTS and self.me.world_size:
            self.conflict = objection.detail
        if objection and objection.reason == Refusal.REASON_VERSION and self.joined:
            _log.warning("Worker %r cannot join: %s", member.name, objection.detail)
        return objection

    def shortage(self) -> str | None:
        """Why this process cannot afford another session, if it cannot."""
        return shortage(self.me.name, sessions=1)

    def admit(self, introduction: Introduction, lane: Lane, ended: Callable[[], None]) -> None:
        """A session has begun."""
        member = self.me if introduction.member.incarnation == self.me.incarnation else introduction.member
        entry = DirectoryEntry.of(member, introduction.profile)
        with self._lock:
            if entry.id not in self.peers and (member is self.me or not self._membership.objection(member)):
                self._add([entry])
            if (peer := self.peers.get(entry.id)) is None:  # another thread has just lost it
                lane.close("it has been lost")
                ended()
                return
            if entry.profile != peer.entry.profile:  # its script may have defined more since it joined
                peer.describe(entry, self.me.name, self._options)
            pending, peer.session_lane, self._in_use[entry.id] = peer.lane, lane, peer
            self.met_running_group |= introduction.joined
            for listener in self.on_session:
                listener(peer)
        assert isinstance(pending, PendingLane)
        deliver, closed = functools.partial(self._receive, peer), functools.partial(self._on_end, peer, ended)
        pending.hand_over(lane, lambda: lane.start(deliver, closed))
        peer.lane = lane
        self._wake_waiters()
        if member is not self.me:
            _log.info("%r is connected to %r by the %s lane", self.me.name, peer.name, lane.name)

    def update(self, directory: Directory) -> None:
        """Lose the unconnected peers that it says have departed, and add the workers that it lists."""
        with self._lock:
            self.directory = directory
            departed = [self.peers[worker] for worker in self.peers.keys() & directory.departed.keys()]
            reasons = {}
            for peer in departed:
                if peer.session_lane is None:
                    departure = directory.departed[peer.incarnation]
                    peer.goodbye = departure.goodbye if departure.HasField("goodbye") else None
                    reasons[peer] = departure.reason
            self._awaiting_name = {}
            self._remove(reasons)
            new = directory.members.keys() - self.peers.keys()
            self._add_unless_known(sorted(directory.members[worker] for worker in new))

    def drop(self, peers: Iterable[Peer], reason: str, unreachable: bool = False) -> None:
        """Lose those of `peers` that have no session."""
        with self._lock:
            dropped = [peer for peer in peers if peer.session_lane is None and peer.departure is None]
            for peer in dropped:
                peer.unreachable_from = self.me.name if unreachable else ""
            self._remove(dict.fromkeys(dropped, reason))

    def correct_departure(self, peer: Peer, reason: str) -> None:
        """A better reason for a peer's loss has come to light."""
        peer.departure = reason

    def _use(self, peer: Peer) -> None:
        # It takes no lock, since a sender may hold one that a listener needs.
        if peer.incarnation not in self._in_use and peer.departure is None:
            self._in_use[peer.incarnation] = peer
            for listener in self.on_first_use:
                listener(peer)
            if peer.departure is not None:
                self._in_use.pop(peer.incarnation, None)

    def _close_pending(self, peer: Peer, reason: str) -> None:
        self.drop([peer], reason)
        if peer.session_lane is not None:
            peer.session_lane.close(reason)

    def _add_unless_known(self, entries: Iterable[DirectoryEntry]) -> None:
        fitting = []
        for entry in entries:
            if self.stopping or self._membership.knows(entry.id) or entry.id in self.directory.departed:
                continue
            if self._membership.has_room_for(entry.member):
                self._membership.admit(entry.member)
                fitting.append(entry)
            elif entry.id in self.directory.members:
                self._awaiting_name[entry.id] = entry
        self._add(fitting)

    def _add(self, entries: list[DirectoryEntry]) -> None:
        if not entries:
            return
        added = {entry.id: Peer(entry, self.me.name, self._options) for entry in entries}
        for peer in added.values():
            self._membership.admit(peer.member)
            peer.lane = PendingLane(
                functools.partial(self._use, peer), functools.partial(self._close_pending, peer)
            )
        self.peers = self.peers | added
        for peer in added.values():
            self.latest[peer.name] = self.latest[peer.info.id] = peer
        for peer in added.values():
            for listener in self.on_join:
                listener(peer)

    def _on_owners(self, _peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        with self._lock:
            self._add_unless_known(unpack(Entries.FromString(envelope.owners)))

    def _on_goodbye(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        peer.goodbye = envelope.goodbye
        if envelope.goodbye.kind == Goodbye.KIND_MISCONFIGURED and self.me.world_size:
            self.conflict = envelope.goodbye.detail
        peer.lane.close(envelope.goodbye.detail)

    def _on_end(self, peer: Peer, ended: Callable[[], None], reason: str) -> None:
        with self._lock:
            self._remove({peer: reason})
        ended()

    def _remove(self, reasons: dict[Peer, str]) -> None:
        if not reasons:
            return
        peers = self.peers.copy()
        for peer, reason in reasons.items():
            self._membership.lose(peer.incarnation)
            del peers[peer.incarnation]
            if peer.goodbye is not None:
                reason = peer.goodbye.detail
            elif self.stopping:
                reason = f"{self.me.name!r} has shut down"
            peer.departure = reason
            self._in_use.pop(peer.incarnation, None)
            if isinstance(peer.lane, PendingLane):
                peer.lane.discard()
        self.peers = peers
        for peer in reasons:
            for listener in self.on_loss:
                listener(peer)
            self._log_loss(peer)
        self._wake_waiters()
        waiting, self._awaiting_name = self._awaiting_name, {}
        self._add_unless_known(waiting.values())

    def _log_loss(self, peer: Peer) -> None:
        expected = self.stopping or (peer.goodbye and peer.goodbye.kind != Goodbye.KIND_ABRUPT)
        level = logging.INFO if expected or peer.incarnation in self.expected_losses else logging.WARNING
        if peer.member is not self.me and (peer.session_lane or not self.stopping):
            _log.log(
                level, "Worker %r has lost worker %r, because %s", self.me.name, peer.name, peer.departure
            )

    def _wake_waiters(self) -> None:
        for waiter in self._waiters.copy():
            waiter.release()
