"""Plugs counters and traces into a worker."""

import contextlib
import functools
import logging
import os
from typing import ClassVar

from cudarpc._base import pauses
from cudarpc._base.addresses import endpoint
from cudarpc._base.errors import RpcTimeoutError
from cudarpc._observability import breakpoints, notes
from cudarpc._observability.recorder import recorder
from cudarpc._observability.remote_recordings import RemoteRecordings
from cudarpc._observability.stats_collector import StatsCollector
from cudarpc._observability.status_service import StatusService
from cudarpc._observability.tracer import Tracer
from cudarpc._proto.observability_pb2 import ObservabilityNote, TraceBatch
from cudarpc._rpc.batching.queues import Batches
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc._rpc.streams.table import StreamTable
from cudarpc._serving.counters import ClientCounters
from cudarpc._serving.services import ServiceRegistry
from cudarpc.agent import Agent, Peer
from cudarpc.futures import wait_all

_log = logging.getLogger("cudarpc")

_SECONDS_FOR_LAST_EVENTS = 1.0
_SECONDS_FOR_NOTES = 2.0

tracers: dict[int, Tracer] = {}
"""This process's traces. One may begin before `init_rpc` and end after `shutdown`."""


class Observability:
    """A worker's stats collector, status service and part in traces."""

    current: ClassVar["Observability | None"] = None

    def __init__(
        self,
        agent: Agent,
        references: ReferenceTable,
        streams: StreamTable,
        batches: Batches,
        services: ServiceRegistry,
        clients: ClientCounters,
    ) -> None:
        self.agent = agent
        self.stats_collector = StatsCollector(agent, references, streams, batches, clients)
        self._clients = clients
        self._paused_by: Peer | None = None
        self._remote_recordings = RemoteRecordings()
        StatusService(agent, self.stats_collector, services)
        notes.listen(
            agent.dispatcher,
            stats_question=self.stats_collector.on_question,
            stacks_question=functools.partial(self.stats_collector.on_question, stacks=True),
            paused=self._on_paused,
            stats_answer=self.stats_collector.on_answer,
            trace_request=self._remote_recordings.on_request,
            trace_batch=self._on_batch,
            restarting=self._on_restarting,
        )
        agent.roster.on_join.append(self._on_join)
        agent.roster.on_loss.append(self._on_loss)

    def start(self) -> None:
        """Before the worker joins."""
        _log.debug("Worker %r is starting, with %r", self.agent.roster.me.name, self.agent.options)
        Observability.current = self
        breakpoints.hook.install()
        recorder.attach(self.agent, self._clients)
        for tracer in tracers.copy().values():
            tracer.follow(self.agent)

    def joined(self) -> None:
        me = self.agent.roster.me
        _log.info("Worker %r, of rank %d, listens at %s", me.name, me.rank, endpoint(me.host, me.port))
        for tracer in tracers.copy().values():
            tracer.await_recording(self.agent.options.dead_after)

    def stop(self, reason: str) -> None:
        """Before the worker says goodbye."""
        _log.info("Worker %r is stopping, because %s", self.agent.roster.me.name, reason)
        if Observability.current is self:
            Observability.current = None
            breakpoints.hook.uninstall()
            pauses.resume()
        try:
            self._remote_recordings.stop()
            for tracer in tracers.copy().values():
                tracer.let_go(_SECONDS_FOR_LAST_EVENTS)
        finally:
            recorder.detach(self.agent, self._clients)

    def announce_restart(self, victim: Peer) -> None:
        """Keep every worker from warning that it has lost `victim`."""
        with contextlib.ExitStack() as stack:
            answers = []
            for peer in self.agent.roster.peers.values():
                if peer is not victim:
                    notes.send(peer, ObservabilityNote(restarting=victim.incarnation))
                    # A lane keeps order, so the answer shows that the note has been read.
                    answers.append(stack.enter_context(self.stats_collector.asking(peer)))
            with contextlib.suppress(RpcTimeoutError):
                wait_all(answers, _SECONDS_FOR_NOTES)

    def announce_pause(self, is_paused: bool) -> None:
        """Tell every worker, this one too, whether a handler is stopped in the debugger."""
        for peer in self.agent.roster.peers.values():
            notes.send(peer, ObservabilityNote(paused=is_paused))

    def _on_paused(self, peer: Peer, is_paused: bool) -> None:
        self._paused_by = peer if is_paused else None
        (pauses.pause if is_paused else pauses.resume)()

    def _on_restarting(self, _peer: Peer, incarnation: bytes) -> None:
        self.agent.roster.expected_losses.add(incarnation)

    def _on_batch(self, peer: Peer, batch: TraceBatch) -> None:
        if tracer := tracers.get(batch.trace_id):
            tracer.on_batch(peer, batch)

    def _on_join(self, peer: Peer) -> None:
        for tracer in tracers.copy().values():
            tracer.on_join(peer)

    def _on_loss(self, peer: Peer) -> None:
        if peer is self._paused_by:
            self._on_paused(peer, False)
        self._remote_recordings.on_loss(peer)
        for tracer in tracers.copy().values():
            tracer.on_loss(peer)


def _after_fork_in_child() -> None:
    Observability.current = None
    tracers.clear()
    recorder.after_fork_in_child()


os.register_at_fork(after_in_child=_after_fork_in_child)
