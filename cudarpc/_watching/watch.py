"""Plugs counters and traces into a worker."""

import logging
import os
from typing import ClassVar

from cudarpc._proto.watching_pb2 import TraceBatch
from cudarpc._refs.keeper import Keeper
from cudarpc._serving.door import Door
from cudarpc._serving.tally import Tally
from cudarpc._watching import notes
from cudarpc._watching.census import Census
from cudarpc._watching.informant import Informant
from cudarpc._watching.recorder import recorder
from cudarpc._watching.status_service import StatusService
from cudarpc._watching.tracer import Tracer
from cudarpc.agent._peer import Peer
from cudarpc.agent._transport.sessions import endpoint

_log = logging.getLogger("cudarpc")

_SECONDS_FOR_LAST_EVENTS = 1.0

tracers: dict[int, Tracer] = {}
"""This process's traces. One may begin before `init_rpc` and end after `shutdown`."""


class Watch:
    current: ClassVar["Watch | None"] = None

    def __init__(self, keeper: Keeper, door: Door, clients: Tally) -> None:
        self.agent = agent = keeper.agent
        self.census = Census(keeper, clients)
        self._clients = clients
        self._informant = Informant()
        StatusService(agent, self.census, door)
        notes.listen(
            agent.roster,
            stats_question=self.census.on_question,
            stats_answer=self.census.on_answer,
            trace_request=self._informant.on_request,
            trace_batch=self._on_batch,
        )
        agent.roster.on_link.append(self._on_link)
        agent.roster.on_loss.append(self._on_loss)

    def start(self) -> None:
        """Before the worker joins."""
        _log.debug("Worker %r is starting, with %r", self.agent.roster.me.name, self.agent.options)
        Watch.current = self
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
        if Watch.current is self:
            Watch.current = None
        try:
            self._informant.stop()
            for tracer in tracers.copy().values():
                tracer.let_go(_SECONDS_FOR_LAST_EVENTS)
        finally:
            recorder.detach(self.agent, self._clients)

    def _on_batch(self, peer: Peer, batch: TraceBatch) -> None:
        if tracer := tracers.get(batch.trace_id):
            tracer.on_batch(peer, batch)

    def _on_link(self, peer: Peer) -> None:
        for tracer in tracers.copy().values():
            tracer.on_link(peer)

    def _on_loss(self, peer: Peer) -> None:
        self._informant.on_loss(peer)
        for tracer in tracers.copy().values():
            tracer.on_loss(peer)


def _after_fork_in_child() -> None:
    Watch.current = None
    tracers.clear()
    recorder.after_fork_in_child()


os.register_at_fork(after_in_child=_after_fork_in_child)
