"""One backward across workers, led by the worker that starts it.

1. Explore: the leader follows the links from its roots, asking each owner where they lead, so that every
   worker learns which of its exports will get a gradient. One that nobody reaches is never waited for.
2. Select, if only some `inputs` are wanted: the same in the other direction, from those inputs.
3. Run: all run their parts at once, and send gradients straight to each other.

`_direct` has a shorter way for simple graphs.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from cudarpc._base.errors import OwnerLostError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._proto.worker_pb2 import BackwardNote, Envelope
from cudarpc.agent import Peer, running_call
from cudarpc.autograd._attaching import PART_LOST
from cudarpc.autograd._direct import Calls, end_calls, plan
from cudarpc.autograd._engine import DistributedEngine, current_engine
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import Address, node_of
from cudarpc.autograd._mailbox import AbandonedError, Mailbox
from cudarpc.autograd._part import BackwardOptions, Job, Part, Results, run_locally
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import has_failed, on_settled

_Plain = list[tuple[bytes, int, int]]
"""Addresses as they travel."""


def explore(roots: Iterable[Any], selective: bool) -> Graph:
    graph = Graph(selective)
    graph.explore(map(node_of, roots))
    return graph


def run_backward(job: Job, graph: Graph | None = None) -> Results:
    graph = graph or explore(job.roots, selective=bool(job.inputs))
    if not graph.sinks:
        return run_locally(job, graph)
    engine, part = current_engine(), Part(graph)
    _require_owners(engine, part, graph.sinks)
    if not graph.selective and (holders := plan(engine, part)) is not None:
        return Calls(engine, job, holders).lead(part)
    return _Pass(engine, job, part).lead()


class _Pass:
    """The leader's side of one backward that takes the long way."""

    def __init__(self, engine: DistributedEngine, job: Job, part: Part) -> None:
        self._engine = engine
        self._job = job
        self._selective = part.graph.selective
        self._id = engine.references.new_id()
        self._me = engine.agent.roster.me.incarnation
        self._part, self._mailbox = engine.enrol(self._id, part)
        self._others: dict[bytes, Peer] = {}
        self._holders: dict[Address, bytes] = {}
        self._calls: list[CUDAFuture[Any]] = []

    def lead(self) -> Results:
        try:
            self._explore()
            if self._selective:
                self._select()
            return self._run()
        except AbandonedError:
            _raise_first(self._abandon(wait=True))
        except BaseException as error:
            self._abandon(wait=isinstance(error, Exception))
            raise
        finally:
            self._engine.parts.pop(self._id, None)
            self._calls.clear()

    def _explore(self) -> None:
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
            roster = self._engine.agent.roster
            # One that is gone will do, since the call then fails with its name.
            known = (peer for peer in list(roster.latest.values()) if peer.incarnation == worker)
            peer = roster.peers.get(worker) or next(known, None)
            if peer is None:
                raise OwnerLostError(PART_LOST)
            self._others[worker] = peer
        return self._others[worker]

    def _run(self) -> Results:
        options = self._job.options()
        self._calls.clear()
        for peer in self._others.values():
            # A part takes as long as its computation does, as it would here.
            self._calls.append(self._engine.call(peer, _run_part, self._id, options, timeout=0))
            on_settled(self._calls[-1], functools.partial(_report, self._calls[-1], self._mailbox))
        results = self._part.run(self._job, self._mailbox)
        self._mailbox.wait_until(lambda: all(call.done() for call in self._calls))
        if any(map(has_failed, self._calls)):
            raise AbandonedError
        return results

    def _abandon(self, wait: bool) -> list[BaseException]:
        """Stop all the parts, and return their errors."""
        self._tell_to_stop()
        errors = end_calls(self._calls, wait)
        self._tell_to_stop()  # a worker that had not yet begun to explore has only now made its part
        return errors

    def _tell_to_stop(self) -> None:
        for peer in self._others.values():
            uninterrupted(peer.lane.send, Envelope(backward_note=BackwardNote(pass_id=self._id)))


def _raise_first(errors: list[BaseException]) -> NoReturn:
    """No variable may hold the error, or its traceback would make a cycle that kept the graphs alive."""
    cause = errors[0].__cause__
    raise errors.pop(0) from cause


def _report(call: CUDAFuture[Any], mailbox: Mailbox) -> None:
    mailbox.deliver(AbandonedError() if has_failed(call) else None)


def _require_owners(engine: DistributedEngine, part: Part, sinks: Iterable[Address]) -> None:
    """Raise, with its name, if a worker has been restarted since the forward pass."""
    for address in sinks:
        engine.references.owner_of(part.graph.sinks[address][0].export._fork)


def _explore_part(pass_id: bytes, selective: bool, addresses: _Plain) -> _Plain:
    engine = current_engine()
    me = engine.agent.roster.me.incarnation
    part, _ = engine.parts.get(pass_id) or engine.enrol(pass_id, Part(Graph(selective)))
    if (call := running_call.get()) is not None and call.cancelled and not pass_id.startswith(me):
        engine.parts.pop(pass_id, None)  # the leader's note to stop may have come already
    found = part.explore(engine.attacher.exports_at(map(Address._make, addresses)))
    _require_owners(engine, part, found)
    return [address[:] for address in found]


def _select_in_part(pass_id: bytes, _selective: bool, addresses: _Plain) -> _Plain:
    part, _ = current_engine().parts[pass_id]
    return [address[:] for address in part.want(list(map(Address._make, addresses)))]


def _run_part(pass_id: bytes, options: BackwardOptions) -> None:
    engine = current_engine()
    try:
        if entry := engine.parts.get(pass_id):
            part, mailbox = entry
            with contextlib.suppress(AbandonedError):
                part.run(engine.job_for(options), mailbox)
    finally:
        engine.parts.pop(pass_id, None)
