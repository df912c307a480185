"""Runs the group's protocol on the worker's loop, with real sessions and the real clock."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from cudarpc._base.addresses import port_is_free
from cudarpc._base.errors import RpcError, RpcTimeoutError
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._proto.group_pb2 import Answer, GroupNote, Question
from cudarpc._proto.worker_pb2 import Envelope, Refusal
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry
from cudarpc.agent._group.protocol.environment import DialFailure, Note
from cudarpc.agent._group.protocol.node import Node
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._runtime.loop import LoopThread
from cudarpc.agent._transport.connecting.handshake import Refused
from cudarpc.agent._transport.connecting.sessions import Sessions
from cudarpc.futures._blocking import block

_log = logging.getLogger("cudarpc")

EXPELLED = (
    "it declared this worker dead, after a freeze or a cut network. "
    "To rejoin, call shutdown(graceful=False) and then init_rpc"
)
_LAST_MESSAGES_SECONDS = 0.2
"""How long a session outlives the news that its other end has died."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_TRANSIENT = (Refusal.REASON_BUSY, Refusal.REASON_REDUNDANT, Refusal.REASON_TAKEN)
_NO_ROUTE = (os.strerror(errno.EHOSTUNREACH), os.strerror(errno.ENETUNREACH))  # gRPC gives only the text
_FIELDS = {field.message_type: field.name for field in GroupNote.DESCRIPTOR.oneofs_by_name["body"].fields}


class GroupRuntime:
    """This worker's `Node`, and that node's `Environment`. Any thread may call the methods before `now`."""

    def __init__(
        self,
        roster: Roster,
        sessions: Sessions,
        loop: LoopThread,
        dead_after: float,
        activity: Callable[[], int | None],
    ) -> None:
        """`activity()` is None while this worker is busy, else a count that changes when it has been."""
        self.activity = activity
        self._changes: TimedQueue[None] = TimedQueue()  # which a signal's handler may use
        self.ready_to_stop = False
        self.notes_sent = 0
        self.receivers = {"group_note": self._on_note}
        self._roster = roster
        self._sessions = sessions
        self._loop = loop
        self._dead_after = dead_after
        self._events: deque[Callable[[], object]] = deque()
        self._scheduled = False
        self._seen: tuple[object, ...] = ()
        self._asking: set[threading.Semaphore] = set()
        roster.on_session.append(self._on_session)
        roster.on_first_use.append(lambda peer: self._post(lambda: self._node.connect(peer.entry)))
        roster.on_loss.append(self._on_loss)

    @functools.cached_property
    def _node(self) -> Node:
        """Made once the worker listens, and so knows its own address."""
        me = self._roster.peers[self._roster.me.incarnation]
        return Node(me.entry, self._roster.directory, self, self._dead_after)

    @property
    def welcomed(self) -> bool:
        return self._node.welcomed

    def coordinator(self) -> DirectoryEntry | None:
        route = self._node.route
        return route and route.coordinator

    def start(self) -> None:
        """On the loop, once the worker has its port and before any session."""
        self._node.step()

    def stop(self) -> None:
        """After the roster has begun to stop."""
        self.note_change()
        for answered in self._asking.copy():
            answered.release()

    def note_change(self) -> None:
        if self._changes.empty():
            self._changes.put(None)

    def await_change(self, timeout: float) -> None:
        """For `init_rpc` and `shutdown`: until the path to the coordinator changes, or they may return."""
        with contextlib.suppress(queue.Empty):
            self._changes.get(timeout=timeout)

    def ask_for_welcome(self) -> None:
        self._post(self._node.ask_for_welcome)

    def get_ready_to_stop(self) -> None:
        self.ready_to_stop = True
        self._post(self._node.get_ready_to_stop)

    def find_name(self, name: str, timeout: float) -> list[bytes]:
        """The incarnations that hold an actor's name."""
        return list(self._ask(Question(find=name), timeout).workers)

    def claim_name(self, name: str, timeout: float) -> list[bytes]:
        """As `find_name`, but this worker gets a free name. Even if it raises, `release_name` is owed."""
        return list(self._ask(Question(claim=name), timeout).workers)

    def release_name(self, name: str) -> None:
        self._post(lambda: self._node.release(name))

    def latecomers(self, timeout: float) -> list[int] | None:
        """The ranks that have not joined, or else not called `shutdown`. None if no coordinator answers."""
        try:
            return list(self._ask(Question(latecomers=True), timeout).ranks)
        except RpcError:
            return None

    def _ask(self, question: Question, timeout: float) -> Answer:
        answers: list[Answer] = []
        answered = threading.Semaphore(0)

        def take(answer: Answer) -> None:
            answers.append(answer)
            answered.release()

        self._asking.add(answered)
        try:
            self._post(lambda: self._node.ask(question, take))
            if not self._roster.stopping and not block(answered.acquire, timeout or None):
                raise RpcTimeoutError(f"The group's coordinator did not answer within {timeout:g} s")
        finally:
            self._asking.discard(answered)
        if not answers:
            raise RpcError(f"Worker {self._roster.me.name!r} has shut down")
        return answers[0]

    def _post(self, event: Callable[[], object]) -> None:
        self._events.append(event)
        if not self._scheduled:
            self._scheduled = True
            self._loop.call(self._run)

    def _run(self) -> None:
        self._scheduled = False
        roster = self._roster
        for _ in range(len(self._events)):
            event = self._events.popleft()
            if not (roster.stopping or roster.finished):
                event()
        if roster.stopping or roster.finished:
            return
        node = self._node
        node.step()
        if (node.route, node.welcomed) != self._seen:
            self._seen = node.route, node.welcomed
            roster.towards_coordinator = node.route and roster.peers.get(node.route.hop)
            for listener in roster.on_new_path:
                listener()
            self.note_change()

    def _on_session(self, peer: Peer) -> None:
        if peer.member is not self._roster.me:
            self._post(lambda: self._node.on_session(peer.entry))

    def _on_loss(self, peer: Peer) -> None:
        if peer.finished_with_group() and self.ready_to_stop:
            self.finish()
        if not self._roster.stopping:
            self._post(lambda: self._node.on_loss(peer.incarnation, peer.departure or "", peer.goodbye))
        if not self._roster.joined:
            self.note_change()

    def _on_note(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        note = GroupNote.FromString(envelope.group_note)
        body = getattr(note, note.WhichOneof("body") or "")
        origin, target = note.origin or peer.incarnation, note.target or self._roster.me.incarnation
        self._post(lambda: self._node.on_note(peer.incarnation, Note(origin, target, note.epoch, body)))

    # The environment of the node.

    def now(self) -> float:
        return time.monotonic()

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        self._loop.loop.call_later(seconds, self._post, event)

    def send(self, worker: bytes, note: Note) -> None:
        if peer := self._roster.peers.get(worker):
            message = GroupNote(epoch=note.epoch)
            getattr(message, _FIELDS[note.body.DESCRIPTOR]).CopyFrom(note.body)
            if note.target != worker or note.origin != self._roster.me.incarnation:
                message.origin, message.target = note.origin, note.target
            self.notes_sent += 1
            peer.lane.send(Envelope(group_note=message.SerializeToString()))

    def dial(self, entry: DirectoryEntry) -> None:
        self._loop.spawn(self._dial(entry))

    async def _dial(self, entry: DirectoryEntry) -> None:
        failure, reason, start = None, "", time.monotonic()
        try:
            await self._dial_until_routed(entry, start + 0.9 * self._dead_after)
        except Refused as refused:
            failure, reason = DialFailure.REFUSED, self._sessions.describe_failure(entry.member, refused)
            if refused.reason in _TRANSIENT:
                failure = DialFailure.BUSY
            elif refused.reason == Refusal.REASON_EXPELLED:
                failure, reason = DialFailure.EXPELLED, EXPELLED
            elif entry.member.host_id == self._roster.me.host_id and port_is_free(entry.member.port):
                failure, reason = DialFailure.GONE, "its process ended"
            elif time.monotonic() - start > 0.9 * self._dead_after:
                state = "had no route" if _lacks_route(refused) else "was silent"
                failure, reason = DialFailure.SILENT, f"it {state} for {self._dead_after:g} s (dead_after)"
            _log.debug("Worker %r failed to dial: %s", self._roster.me.name, reason)
        except asyncio.CancelledError:
            return
        self._post(lambda: self._node.on_dialled(entry.id, failure, reason))

    async def _dial_until_routed(self, entry: DirectoryEntry, deadline: float) -> None:
        """A link that is down fails a dial at once, but gets as long to come back as a session's does."""
        pause = _FIRST_PAUSE
        while True:
            try:
                return await self._sessions.dial(entry.member)
            except Refused as refused:
                if (
                    not _lacks_route(refused)
                    or time.monotonic() > deadline
                    or self._roster.has_met(entry.member)
                ):
                    raise
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def publish(self, directory: Directory) -> None:
        roster = self._roster
        roster.update(directory)
        for worker in roster.peers.keys() & directory.departed.keys():
            peer, departure = roster.peers.get(worker), directory.departed[worker]
            if peer is not None and not departure.HasField("goodbye"):
                self._loop.loop.call_later(_LAST_MESSAGES_SECONDS, peer.lane.close, departure.reason)

    def give_up(self, worker: bytes, failure: DialFailure, reason: str) -> None:
        if peer := self._roster.peers.get(worker):
            self._roster.drop([peer], reason, unreachable=failure is DialFailure.REFUSED)
            if failure is DialFailure.EXPELLED:
                _log.warning("Worker %r cannot reach %r, because %s", self._roster.me.name, peer.name, reason)
        else:
            self._post(lambda: self._node.on_loss(worker, reason))

    def finish(self) -> None:
        self._roster.finished = True
        self.note_change()


def _lacks_route(refused: Refused) -> bool:
    return refused.reason == Refusal.REASON_UNSPECIFIED and any(text in str(refused) for text in _NO_ROUTE)
