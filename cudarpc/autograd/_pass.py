"""One backward across workers, led by the worker that starts it.

1. Explore: the leader follows the links from its roots, asking each owner where they lead, so that every
   worker learns which of its exports will get a gradient. One that nobody reaches is never waited for.
2. Select, if only some `inputs` are wanted: the same in the other direction, from those inputs.
3. Run: all run their parts at once, and send gradients straight to each other.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cudarpc._errors import OwnerLostError
from cudarpc._proto.worker_pb2 import BackwardNote, Envelope
from cudarpc.agent._interrupts import uninterrupted
from cudarpc.agent._peer import Peer
from cudarpc.autograd._engine import Engine, current_engine
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import Address, node_of
from cudarpc.autograd._mailbox import AbandonedError
from cudarpc.autograd._part import Job, Part, Results, run_locally
from cudarpc.futures import CUDAFuture

_Plain = list[tuple[bytes, int, int]]
"""Addresses as they travel."""


def explore_roots(job: Job) -> Graph:
    graph = Graph(selective=bool(job.inputs))
    graph.explore(map(node_of, job.roots))
    return graph


def run_backward(job: Job, graph: Graph | None = None) -> Results:
    graph = graph or explore_roots(job)
    if not graph.sinks:
        return run_locally(job, graph)
    engine = current_engine()
    return _Pass(engine, job, graph).lead()


class _Pass:
    def __init__(self, engine: Engine, job: Job, graph: Graph) -> None:
        self._engine = engine
        self._job = job
        self._selective = bool(job.inputs)
        self._id = engine.keeper.new_id()
        self._me = engine.agent.roster.me.incarnation
        self._part = engine.new_part(self._id, graph, self._selective)
        self._others: dict[bytes, Peer] = {}
        self._holders: dict[Address, bytes] = {}
        self._calls: list[CUDAFuture[Any]] = []

    def lead(self) -> Results:
        try:
            self._explore()
            if self._selective:
                self._select()
            return self._run()
        except BaseException as error:
            cause = self._abandon(error)
            if cause is error:
                raise
            raise cause from cause.__cause__
        finally:
            self._engine.parts.pop(self._id, None)
            self._calls.clear()
            cause = None  # type: ignore[assignment]  # its traceback holds this frame

    def _explore(self) -> None:
        self._engine.keeper.check([link.export for link, _ in self._part.graph.sinks.values()])
        found = [(self._me, list(self._part.graph.sinks))]
        while found:
            for holder, addresses in found:
                self._holders.update(dict.fromkeys(addresses, holder))
            asked = ((address.worker, address) for _, addresses in found for address in addresses)
            found = list(self._ask(_explore_part, asked))

    def _select(self) -> None:
        wanted = self._part.want([], self._job.inputs)
        while wanted:
            asked = [(self._holders[address], address) for address in wanted]
            wanted = [address for _, addresses in self._ask(_select_in_part, asked) for address in addresses]

    def _ask(
        self, step: Callable[..., _Plain], questions: Iterable[tuple[bytes, Address]]
    ) -> Iterator[tuple[bytes, list[Address]]]:
        """Have each worker take `step` with its addresses. Yields who answered, and with which."""
        grouped: defaultdict[bytes, _Plain] = defaultdict(list)
        for worker, address in questions:
            grouped[worker].append(address[:])
        own = grouped.pop(self._me, None)
        self._calls.clear()
        for worker, addresses in grouped.items():
            self._calls.append(
                self._engine.call(self._peer(worker), step, self._id, self._selective, addresses)
            )
        if own:
            yield self._me, list(map(Address._make, step(self._id, self._selective, own)))
        for worker, call in zip(grouped, self._calls, strict=True):
            yield worker, list(map(Address._make, call.wait()))

    def _peer(self, worker: bytes) -> Peer:
        if worker not in self._others:
            peer = self._engine.agent.roster.peers.get(worker)
            if peer is None:
                raise OwnerLostError("The backward failed: a worker that has part of the graph is gone")
            self._others[worker] = peer
        return self._others[worker]

    def _run(self) -> Results:
        job = self._job
        manner = (job.keep_graph, job.create_graph, self._selective, job.context.id if job.context else None)
        self._calls.clear()
        for peer in self._others.values():
            # A part takes as long as its computation does, as it would here.
            self._calls.append(call := self._engine.call(peer, _run_part, self._id, *manner, timeout=0))
            call._watch(functools.partial(_report, call, self._part))
        results = self._part.run(job)
        self._part.mailbox.wait_until(lambda: all(call.done() for call in self._calls))
        for call in self._calls:
            call.wait()
        return results

    def _abandon(self, error: BaseException) -> BaseException:
        """Stop all the parts, and return what went wrong first."""
        for peer in self._others.values():
            uninterrupted(peer.lane.send, Envelope(backward_note=BackwardNote(pass_id=self._id)))
        if not isinstance(error, Exception):
            for call in self._calls:
                call.cancel()
            return error
        for call in self._calls:  # so that no gradient is written after this backward has raised
            try:
                call.wait()
            except Exception as failure:
                if isinstance(error, AbandonedError):
                    error = failure
        return error


def _report(call: CUDAFuture[Any], part: Part) -> None:
    part.mailbox.deliver(None if call._failure is None else AbandonedError())


def _explore_part(pass_id: bytes, selective: bool, addresses: _Plain) -> _Plain:
    engine = current_engine()
    part = engine.parts.get(pass_id) or engine.new_part(pass_id, Graph(selective), selective)
    found = part.explore(engine.exports_at(map(Address._make, addresses)))
    for address in found:
        engine.keeper.owner_of(part.graph.sinks[address][0].export._share)
    return [address[:] for address in found]


def _select_in_part(pass_id: bytes, _selective: bool, addresses: _Plain) -> _Plain:
    return [
        address[:] for address in current_engine().parts[pass_id].want(list(map(Address._make, addresses)))
    ]


def _run_part(
    pass_id: bytes, keep_graph: bool, create_graph: bool, selective: bool, context_id: int | None
) -> None:
    engine = current_engine()
    try:
        if part := engine.parts.get(pass_id):
            context = None if context_id is None else engine.contexts.find(context_id)
            with contextlib.suppress(AbandonedError):
                part.run(Job((), (), keep_graph, create_graph, accumulate=not selective, context=context))
    finally:
        engine.parts.pop(pass_id, None)
