"""One trace under way: has every worker record, and fetches their events as it goes.

Fetching as it goes is what keeps the events of a worker that dies, and follows the drift of its clock.
"""

import dataclasses
import os
import secrets
import threading
import time
from collections.abc import Callable

from cudarpc._observability import notes
from cudarpc._observability.clock import Clock
from cudarpc._observability.recorder import recorder
from cudarpc._proto.observability_pb2 import ObservabilityNote, TraceBatch, TraceRequest
from cudarpc.agent import Agent, Peer

_FETCH_SECONDS = 0.25
_ROUND_TRIPS = 8
"""At each end of the trace, when workers are most likely to be idle and so quick to answer."""


@dataclasses.dataclass
class TraceSource:
    """What one process has recorded. The times are on its own clock, except for `gone`."""

    name: str
    rank: int | None = None
    batches: list[bytes] = dataclasses.field(default_factory=list)
    clock: Clock = dataclasses.field(default_factory=Clock)
    span: tuple[int, int] | None = None
    """From when and until when it is known to have missed nothing. None if it never answered."""
    dropped: int = 0
    gone: tuple[int, str] | None = None
    """When it was lost or left, and why."""
    silent: bool = False
    """Whether it lived but did not hand over the last of its events."""


@dataclasses.dataclass
class _Remote:
    """What the tracer knows of another worker that records."""

    peer: Peer
    source: TraceSource
    round_trips: int = _ROUND_TRIPS
    """How many more to make without a pause."""
    asked: bool = False
    ending: bool = False
    ended: bool = False


class Tracer:
    """The collector of one trace's events, from this process and from its peers."""

    def __init__(self, max_events: int) -> None:
        self.id = secrets.randbits(64)
        self.names: dict[bytes, str] = {}
        """Workers' names by incarnation."""
        self._max_events = max_events
        self._lock = threading.RLock()
        self._agent: Agent | None = None
        self._remotes: dict[bytes, _Remote] = {}
        self._local = TraceSource(f"process {os.getpid()}")
        self._recording = recorder.start(max_events)

    def follow(self, agent: Agent) -> None:
        """Trace the group of `agent`, and whoever joins it, until `let_go`."""
        me = agent.roster.me
        with self._lock:
            if self._agent is agent:
                return
            self._agent = agent
            self.names[me.incarnation], self._local.name, self._local.rank = me.name, me.name, me.rank
        for peer in agent.roster.others():
            self.on_join(peer)
        self._fetch_regularly(agent)

    def await_recording(self, timeout: float) -> None:
        self._await(lambda remote: remote.round_trips <= 0, timeout)

    def let_go(self, timeout: float) -> None:
        """Fetch the last events from the other workers, and end their recordings."""
        with self._lock:
            self._agent = None
            remotes = [remote for remote in self._remotes.values() if not remote.ended]
            for remote in remotes:
                if not remote.ending:
                    remote.ending, remote.round_trips = True, _ROUND_TRIPS
        try:
            for remote in remotes:
                self._ask(remote)
            self._await(lambda _: False, timeout)
        finally:
            for remote in remotes:
                if not remote.ended and remote.peer.departure is None:
                    remote.ended = remote.source.silent = True
                    self._send(remote.peer, last=True)  # for when it wakes

    def finish(self) -> list[TraceSource]:
        recording, local = self._recording, self._local
        recorder.stop(recording)
        local.batches, local.dropped = list(recording.take()), recording.dropped()
        local.span = (recording.began_at, recording.until())
        with self._lock:
            return [local, *(remote.source for remote in self._remotes.values())]

    def on_join(self, peer: Peer) -> None:
        with self._lock:
            if self._agent is None or peer.incarnation in self.names:
                return
            self.names[peer.incarnation] = peer.name
            self._remotes[peer.incarnation] = remote = _Remote(peer, TraceSource(peer.name, peer.info.id))
        self._ask(remote)

    def on_loss(self, peer: Peer) -> None:
        with self._lock:
            if self._agent is not None and (remote := self._remotes.get(peer.incarnation)):
                remote.source.gone = (time.monotonic_ns(), peer.departure or "")

    def on_batch(self, peer: Peer, batch: TraceBatch) -> None:
        now = time.monotonic_ns()
        with self._lock:
            remote = self._remotes[peer.incarnation]
            source = remote.source
            if source.silent:
                return
            if batch.events:
                source.batches.append(batch.events)
                return
            source.span, source.dropped = (batch.began_at, batch.until), batch.dropped
            remote.ended |= batch.last
            if not batch.HasField("sent_at"):
                return
            source.clock.add(batch.sent_at, batch.now, now)
            remote.asked = False
            remote.round_trips -= 1
            if remote.round_trips <= 0 and not remote.ending:
                return
        self._ask(remote)

    def _fetch_regularly(self, agent: Agent) -> None:
        if self._agent is agent:
            agent.timers.after(_FETCH_SECONDS, lambda: self._fetch_regularly(agent))
            for remote in self._remotes.copy().values():
                self._ask(remote)

    def _ask(self, remote: _Remote) -> None:
        with self._lock:
            if remote.asked or remote.ended or remote.peer.departure is not None:
                return
            remote.asked = True
            last = remote.ending and remote.round_trips <= 1
        self._send(remote.peer, last)
        if remote.source.silent and not last:  # this request may have overtaken the one that ends it
            self._send(remote.peer, last=True)

    def _send(self, peer: Peer, last: bool) -> None:
        request = TraceRequest(
            trace_id=self.id, max_events=self._max_events, last=last, sent_at=time.monotonic_ns()
        )
        notes.send(peer, ObservabilityNote(trace_request=request))

    def _await(self, enough: Callable[[_Remote], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for remote in self._remotes.copy().values():
            while not (enough(remote) or remote.ended or remote.peer.departure is not None):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)
