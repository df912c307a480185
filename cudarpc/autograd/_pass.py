"""One backward across workers, led by the worker that starts it.

1. Explore: the leader follows the links from its roots, asking each owner where they lead, so that every
   worker learns which of its exports will get a gradient. One that nobody reaches is never waited for.
2. Select, if only some `inputs` are wanted: the same in the other direction, from those inputs.
3. Run: all run their parts at once, and send gradients straight to each other.

A result's ticket may say where it leads. If the backward reaches nothing else on that worker, as is usual,
there is nothing to ask, and its part is one call, which takes the result's gradients and returns others.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from cudarpc._base.errors import OwnerLostError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._proto.worker_pb2 import BackwardNote, Envelope
from cudarpc._tensors import plain
from cudarpc.agent import Peer, running_call
from cudarpc.autograd._attaching import PART_LOST
from cudarpc.autograd._engine import DistributedEngine, current_engine
from cudarpc.autograd._exchange import Exchange, Gradients
from cudarpc.autograd._graph import Graph
from cudarpc.autograd._links import Address, node_of
from cudarpc.autograd._mailbox import AbandonedError, Mailbox
from cudarpc.autograd._part import BackwardOptions, Job, Part, Results, run_locally
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import exception_of, has_failed, on_settled, wait_settled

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
    return _Pass(current_engine(), job, Part(graph)).lead()


class _Pass(Mailbox):
    """The leader's side of one backward."""

    def __init__(self, engine: DistributedEngine, job: Job, part: Part) -> None:
        super().__init__(engine.agent, part, engine.new_pass_id())
        self._engine = engine
        self._job = job
        self._selective = part.graph.selective
        self._asked: dict[bytes, Peer] = {}
        self._holders: dict[Address, bytes] = {}  # of the links that others have
        self._unasked: dict[bytes, list[Address]] = {}  # on each worker whose part is one call
        self._calls: dict[bytes, CUDAFuture[Any]] = {}

    def lead(self) -> Results:
        try:
            self._engine.parts[self.pass_id] = self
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
            self._engine.parts.pop(self.pass_id, None)
            self._calls.clear()

    def _explore(self) -> None:
        engine, pending = self._engine, list(self.part.graph.sinks)
        engine.require_owners(self.part, pending)
        questions: list[Address] = []
        while pending:
            if (address := pending.pop()).worker == engine.me:
                pending += engine.explore(self.part, [address])
            elif (dependencies := self._known_dependencies(address)) is not None:
                self._unasked.setdefault(address.worker, []).append(address)
                pending += dependencies
            else:
                self._peer(address.worker)
                questions += address, *self._unasked.pop(address.worker, ())
            if questions and not pending:
                for holder, found in self._ask(_explore_part, [(each.worker, each) for each in questions]):
                    self._holders.update(dict.fromkeys(found, holder))
                    pending += found
                questions.clear()

    def _known_dependencies(self, address: Address) -> list[Address] | None:
        """Where a tensor leads, if its ticket says so and no other export of its worker has been reached."""
        sink, earlier = self.part.graph.sinks.get(address), self._unasked.get(address.worker)
        if self._selective or sink is None or address.worker in self._asked:
            return None
        if (listed := sink[0].ticket.dependencies) is None or (earlier and earlier[0].time != address.time):
            return None
        places = range(0, len(listed), 3)
        return [Address(self._engine.me, *listed[i + 1 : i + 3]) for i in places if listed[i] == address.slot]

    def _select(self) -> None:
        wanted = self.part.want([], self._job.inputs)
        asking = [(peer, self._leaves_on(peer)) for peer in self._asked.values()]
        for call in [
            self._engine.call(peer, _select_leaves, self.pass_id, own) for peer, own in asking if own
        ]:
            wanted += map(Address._make, call.wait())
        while wanted:
            asked = [(self._holders.get(address, self._engine.me), address) for address in wanted]
            wanted = [address for _, addresses in self._ask(_select_in_part, asked) for address in addresses]

    def _leaves_on(self, peer: Peer) -> dict[int, Any]:
        return {index: each for index, each in self._job.leaves.items() if each.owner_name() == peer.name}

    def _ask(
        self, step: Callable[..., _Plain], questions: Iterable[tuple[bytes, Address]]
    ) -> Iterator[tuple[bytes, list[Address]]]:
        """Have each worker take `step` with its addresses. Yields who answered, and with which."""
        grouped: defaultdict[bytes, _Plain] = defaultdict(list)
        for worker, address in questions:
            grouped[worker].append(address[:])
        own, common = grouped.pop(self._engine.me, None), (self.pass_id, self._selective)
        self._calls.clear()
        for worker, addresses in grouped.items():
            self._calls[worker] = self._engine.call(self._peer(worker), step, *common, addresses)
        if own:
            yield self._engine.me, list(map(Address._make, step(*common, own)))
        for worker, call in self._calls.items():
            yield worker, list(map(Address._make, call.wait()))

    def _peer(self, worker: bytes) -> Peer:
        if worker not in self._asked:
            roster = self._engine.agent.roster
            # One that is gone will do, since the call then fails with its name.
            known = (peer for peer in list(roster.latest.values()) if peer.incarnation == worker)
            peer = roster.peers.get(worker) or next(known, None)
            if peer is None:
                raise OwnerLostError(PART_LOST)
            self._asked[worker] = peer
        return self._asked[worker]

    def _run(self) -> Results:
        calls = self._calls
        calls.clear()
        for worker, peer in self._asked.items():
            # A part takes as long as its computation does, as it would here.
            arguments = self.pass_id, self._job.options(), self._job.accumulate
            calls[worker] = self._engine.call(peer, _run_part, *arguments, timeout=0)
            on_settled(calls[worker], functools.partial(_report, calls[worker], self))
        results = self.part.run(self._job, self)
        for worker in self._unasked:
            calls[worker].wait()
        if self._asked:
            self.wait_until(lambda: all(call.done() for call in calls.values()))
            if any(map(has_failed, calls.values())):
                raise AbandonedError
            for worker in self._asked:
                self._job.leaf_gradients.update(calls[worker].wait())
        return results

    def _send(self, owner: Peer, time: int, gradients: Gradients) -> None:
        if owner.incarnation in self._unasked:
            arguments = time, gradients, self._job.options()
            self._calls[owner.incarnation] = self._engine.call(owner, _run_whole_part, *arguments, timeout=0)
        else:
            super()._send(owner, time, gradients)

    def _receive(self, time: int) -> Gradients:
        if (holder := self.part.senders[time].incarnation) in self._unasked:
            return self._calls[holder].wait()[time]  # type: ignore[no-any-return]
        return super()._receive(time)

    def _abandon(self, wait: bool) -> list[BaseException]:
        """Stop all the parts, and return their errors. After a `wait`, no worker adds a gradient."""
        self._tell_to_stop()
        for call in self._calls.values():
            if wait:
                wait_settled(call, None)
            else:
                call.cancel()
        self._tell_to_stop()  # a worker that had not yet begun to explore has only now made its part
        return [error for error in map(exception_of, self._calls.values()) if error is not None]

    def _tell_to_stop(self) -> None:
        for peer in self._asked.values():
            uninterrupted(peer.lane.send, Envelope(backward_note=BackwardNote(pass_id=self.pass_id)))


def _raise_first(errors: list[BaseException]) -> NoReturn:
    """No variable may hold the error, or its traceback would make a cycle that kept the graphs alive."""
    cause = errors[0].__cause__
    raise errors.pop(0) from cause


def _report(call: CUDAFuture[Any], mailbox: Mailbox) -> None:
    mailbox.deliver(AbandonedError() if has_failed(call) else None)


def _explore_part(pass_id: bytes, selective: bool, addresses: _Plain) -> _Plain:
    engine = current_engine()
    if (mailbox := engine.parts.get(pass_id)) is None:
        mailbox = engine.parts[pass_id] = Mailbox(engine.agent, Part(Graph(selective)), pass_id)
    if (call := running_call.get()) is not None and call.cancelled:
        engine.parts.pop(pass_id, None)  # the leader's note to stop may have come already
    return [address[:] for address in engine.explore(mailbox.part, map(Address._make, addresses))]


def _select_in_part(pass_id: bytes, _selective: bool, addresses: _Plain) -> _Plain:
    part = current_engine().parts[pass_id].part
    return [address[:] for address in part.want(list(map(Address._make, addresses)))]


def _select_leaves(pass_id: bytes, leaves: dict[int, Any]) -> _Plain:
    part = current_engine().parts[pass_id].part
    part.leaves = {index: each.local_value() for index, each in leaves.items()}
    return [address[:] for address in part.want([], list(part.leaves.values()))]


def _run_part(pass_id: bytes, options: BackwardOptions, accumulate: bool) -> dict[int, Any]:
    """Returns the gradients of the leaves that the leader has asked for, unless they were accumulated."""
    engine = current_engine()
    try:
        if mailbox := engine.parts.get(pass_id):
            with contextlib.suppress(AbandonedError):
                job, leaves = engine.job_for(options), mailbox.part.leaves
                if leaves:
                    job.inputs, job.accumulate = list(leaves.values()), accumulate
                found = zip(leaves, mailbox.part.run(job, mailbox), strict=False)
                return {index: plain(each, "cpu") for index, each in found if each is not None}
        return {}
    finally:
        engine.parts.pop(pass_id, None)


def _run_whole_part(time: int, gradients: Gradients, options: BackwardOptions) -> dict[int, Gradients]:
    engine, part = current_engine(), Part(Graph(selective=False))
    export, exchange = engine.attacher.export_at(time), Exchange(engine.agent, part.sends)
    for slot in gradients:
        part.explore(Address(engine.me, time, slot), export)
    exchange.arrived[time] = gradients
    part.run(engine.job_for(options), exchange)
    return exchange.unsent()
