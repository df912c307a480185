"""Reads this worker's counters, and asks other workers for theirs.

Reading takes no lock, so that a worker which is stuck can still say where.
"""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Iterator

from cudarpc._base.addresses import endpoint
from cudarpc._base.errors import RpcTimeoutError, WorkerLostError
from cudarpc._observability import notes
from cudarpc._observability.running import running_handlers
from cudarpc._proto.observability_pb2 import (
    ClientStats,
    DeviceStats,
    ObservabilityNote,
    PeerStats,
    StatsAnswer,
    WorkerStats,
)
from cudarpc._rpc.batching.queues import Batches
from cudarpc._rpc.refs.table import ReferenceTable
from cudarpc._rpc.streams.table import StreamTable
from cudarpc._serving.counters import ClientCounters
from cudarpc._tensors.remat_hooks import engines
from cudarpc.agent import Agent, Peer
from cudarpc.futures import CUDAFuture

Answer = CUDAFuture[WorkerStats | None]
"""None if the worker is gone."""

_LARGEST = 2**64 - 1


class StatsCollector:
    """The source of `cudarpc.stats`, for this worker and for the others."""

    def __init__(
        self,
        agent: Agent,
        references: ReferenceTable,
        streams: StreamTable,
        batches: Batches,
        clients: ClientCounters,
    ) -> None:
        self._streams = streams
        self._batches = batches
        self._clients = clients
        self._references = references
        self._agent = agent
        self._started = time.monotonic()
        self._numbers = itertools.count(1)
        self._questions: dict[int, tuple[Peer, Answer]] = {}
        self._agent.roster.on_loss.append(self._on_loss)

    def snapshot(self, stacks: bool = False) -> WorkerStats:
        me = self._agent.roster.me
        latest = [peer for key, peer in self._agent.roster.latest.copy().items() if isinstance(key, str)]
        # Only those that it has dealt with, or a group's status would grow with the square of its size.
        used = [peer for peer in latest if peer.session_lane or peer.name in self._agent.counters]
        peers = sorted(used, key=lambda peer: peer.info.id)
        serving = [call for peer in peers for call in self._agent.callee.serving(peer)]
        owned, held = self._references.counts()
        issued, tickets = self._agent.codec.gradients.counts()
        queued = sum(1 for call in serving if call.unopened)
        clients = self._clients
        return WorkerStats(
            name=me.name,
            rank=me.rank,
            address=endpoint(me.host, me.port),
            pid=os.getpid(),
            uptime=time.monotonic() - self._started,
            handler_slots=self._agent.options.num_worker_threads,
            handlers_queued=queued + len(clients.queued),
            handlers_running=len(serving) - queued + len(clients.running),
            references_owned=owned + issued,
            references_held=held + tickets,
            streams_reading=len(self._streams.readers),
            streams_producing=len(self._streams.producers) + clients.streams,
            items_received=self._streams.counters.items_received,
            items_sent=self._streams.counters.items_sent + clients.items_sent,
            batches_run=self._batches.batches_run,
            calls_batched=self._batches.calls_batched,
            peers=map(self._peer_stats, peers),
            remat=remat_devices(),
            handlers=running_handlers(self._agent) if stacks else (),
            clients=ClientStats(
                calls_received=clients.calls_received,
                calls_failed=clients.calls_failed,
                bytes_sent=clients.bytes_sent,
                bytes_received=clients.bytes_received,
            ),
        )

    def of(self, peer: Peer, timeout: float, stacks: bool = False) -> WorkerStats:
        """`timeout` is 0 for no limit."""
        with self.asking(peer, stacks) as answer:
            try:
                stats = answer.wait(timeout or None)
            except RpcTimeoutError:
                raise RpcTimeoutError(
                    f"Worker {peer.name!r} did not give its stats within {timeout:g} s. "
                    "It is frozen or cut off, or one long operation holds its GIL"
                ) from None
        if stats is None:
            raise WorkerLostError(f"Worker {peer.name!r} has no stats: it {peer.absence()}")
        return stats

    @contextlib.contextmanager
    def asking(self, peer: Peer, stacks: bool = False) -> Iterator[Answer]:
        number, answer = next(self._numbers), Answer()
        self._questions[number] = (peer, answer)
        try:
            if peer.departure is None:
                note = (
                    ObservabilityNote(stacks_question=number)
                    if stacks
                    else ObservabilityNote(stats_question=number)
                )
                notes.send(peer, note)
            else:
                self._settle(number, None)
            yield answer
        finally:
            self._questions.pop(number, None)

    def on_question(self, peer: Peer, number: int, stacks: bool = False) -> None:
        answer = StatsAnswer(question=number, stats=self.snapshot(stacks))
        notes.send(peer, ObservabilityNote(stats_answer=answer))

    def on_answer(self, _peer: Peer, answer: StatsAnswer) -> None:
        self._settle(answer.question, answer.stats)

    def _settle(self, number: int, stats: WorkerStats | None) -> None:
        if question := self._questions.pop(number, None):
            question[1].set_result(stats)

    def _peer_stats(self, peer: Peer) -> PeerStats:
        return PeerStats(
            name=peer.name,
            rank=peer.info.id,
            alive=peer.departure is None,
            lane=peer.lane.name,
            calls_in_flight=self._agent.caller.in_flight(peer),
            **dataclasses.asdict(self._agent.counters[peer.name]),
        )

    def _on_loss(self, peer: Peer) -> None:
        for number, (asked, _) in self._questions.copy().items():
            if asked is peer:
                self._settle(number, None)


def remat_devices() -> list[DeviceStats]:
    devices = []
    for engine in sorted(engines.copy().values(), key=lambda engine: engine.name):
        residence = engine.pool.residence
        budget = residence.budget
        devices.append(
            DeviceStats(
                device=str(engine.device),
                budget=budget and min(budget, _LARGEST),
                resident_bytes=residence.nbytes,
                peak_bytes=residence.peak_bytes,
                offloaded_bytes=max(0, residence.offloading.offloaded_bytes),
                evictions=residence.evictions,
                recomputations=engine.pool.replayer.recomputations,
            )
        )
    return devices
