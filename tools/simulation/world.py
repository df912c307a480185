"""The simulated network and clock, and a worker that is only its `Node` and some calls."""

import collections
import functools
import heapq
import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any

from cudarpc._proto.group_pb2 import Update
from cudarpc._proto.worker_pb2 import Goodbye, Member
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry
from cudarpc.agent._group.protocol.environment import DialFailure, Note
from cudarpc.agent._group.protocol.node import Node

DEAD_AFTER = 10.0
_PING_PERIOD = DEAD_AFTER / 8
_LAST_MESSAGES_SECONDS = 0.2


def shared_directory() -> Directory:
    """An empty directory whose versions are computed once, since 10,000 copies of one would not fit."""
    results: dict[tuple[object, ...], tuple[Update, object]] = {}
    versions: dict[tuple[object, ...], Directory] = {}

    class Shared(Directory):
        def updated(self, update: Update) -> Any:
            if (key := (self, id(update))) not in results:
                new = super().updated(update)
                content = (frozenset(new.members), frozenset(new.departed), new.stopping)
                results[key] = update, versions.setdefault(content, new)
            return results[key][1]

        def missing_from(self, whole: Update) -> Any:
            if (key := (self, id(whole), "missing")) not in results:
                results[key] = whole, super().missing_from(whole)
            return results[key][1]

    return Shared()


class World:
    """Events in the order of their times. Messages take a random time, and keep their order on a session."""

    def __init__(self, seed: int, node_type: type[Node] = Node) -> None:
        self.rng = random.Random(seed)
        self.now = 0.0
        self.workers: dict[bytes, Worker] = {}
        self.node_type = node_type
        self.empty = shared_directory()
        self.traffic: collections.Counter[str] = collections.Counter()
        self.calls_under_way = 0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()
        self._cut: set[frozenset[bytes]] = set()

    def at(self, time: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def run(self, seconds: float, until: Callable[[], object] | None = None) -> float:
        """Returns how long it ran. `until` is looked at every twentieth of a second."""
        start, end = self.now, self.now + seconds
        while self.now < end and not (until and until()):
            pause = min(self.now + 0.05, end)
            while self._events and self._events[0][0] <= pause:
                self.now, _, event = heapq.heappop(self._events)
                event()
            self.now = pause
        return self.now - start

    def latency(self) -> float:
        return self.rng.choice((0.0002, 0.001, 0.02)) * self.rng.random()

    def running(self) -> list["Worker"]:
        return [worker for worker in self.workers.values() if worker.running]

    def connects(self, one: "Worker", other: "Worker") -> bool:
        return one.side == other.side and not (self._cut and frozenset((one.id, other.id)) in self._cut)

    def cut(self, one: "Worker", other: "Worker") -> None:
        self._cut.add(frozenset((one.id, other.id)))
        self._time_out([one, other])

    def partition(self, workers: Iterable["Worker"]) -> None:
        side = next(self._numbers) + 1
        for worker in workers:
            worker.side = side
        self._time_out(self.running())

    def freeze(self, workers: list["Worker"]) -> None:
        for worker in workers:
            worker.running = False
        self.partition(workers)

    def _time_out(self, workers: list["Worker"]) -> None:
        for worker in workers:
            for other in worker.sessions.values():
                if not self.connects(worker, other):
                    silence = DEAD_AFTER + _PING_PERIOD * self.rng.random()
                    worker.after(silence, functools.partial(worker.end_session, other.id, "silent"))


class Worker:
    """The `Environment` of one node. It does what the roster and the sessions of a real worker do."""

    def __init__(self, world: World, rank: int, world_size: int, host: str, behind_nat: bool = False) -> None:
        self.id = world.rng.randbytes(8)
        member = Member(name=f"w{rank}", rank=rank, incarnation=self.id, world_size=world_size, host_id=host)
        self.entry = DirectoryEntry.of(member, b"")
        self.world, self.rank, self.behind_nat = world, rank, behind_nat
        self.running, self.finished, self.side = True, False, 0
        self.sessions: dict[bytes, Worker] = {}
        self.lost: set[bytes] = set()
        self.unreachable: set[bytes] = set()
        self.node = world.node_type(self.entry, world.empty, self, DEAD_AFTER)
        self._needed: set[bytes] = set()
        self._arrival: dict[bytes, float] = {}
        self._calls: dict[bytes, list[int]] = collections.defaultdict(list)
        """By callee, how many further calls each unanswered one leads to."""
        self._started = 0
        world.workers[self.id] = self
        self.node.step()

    def do(self, event: Callable[[], object]) -> None:
        if self.running:
            event()
        if self.running:
            self.node.step()

    def knows(self, other: "Worker") -> bool:
        listed = other.id in self.node.directory.members or other.id in self.sessions
        return listed and other.id not in self.lost

    def stop(self, goodbye: Goodbye | None = None) -> None:
        """The process ends."""
        for other in self.sessions.values():
            self._transmit(other, functools.partial(other.end_session, self.id, "closed", goodbye))
        self.running, self.sessions = False, {}
        self.world.calls_under_way -= sum(map(len, self._calls.values()))
        self._calls.clear()

    def end_session(self, worker: bytes, reason: str, goodbye: Goodbye | None = None) -> None:
        if other := self.sessions.pop(worker, None):
            self._transmit(other, functools.partial(other.end_session, self.id, "closed"))
            if goodbye is not None and goodbye.kind == Goodbye.KIND_FINISHED:
                self.finish()
            self._lose(worker, reason, goodbye)

    def _lose(self, worker: bytes, reason: str, goodbye: Goodbye | None = None) -> None:
        if worker not in self.lost:
            self.lost.add(worker)
            self.world.calls_under_way -= len(self._calls.pop(worker, ()))
            self.after(0, lambda: self.node.on_loss(worker, reason, goodbye))

    def _transmit(self, to: "Worker", event: Callable[[], object]) -> None:
        world = self.world
        self._arrival[to.id] = arrival = max(world.now + world.latency(), self._arrival.get(to.id, 0))
        world.at(arrival, lambda: world.connects(self, to) and to.do(event))

    # Calls, which keep the caller busy until they are answered.

    def call(self, callee: "Worker", further: int = 0) -> None:
        if not self.knows(callee) or callee is self:
            return
        self._started += 1
        self.world.calls_under_way += 1
        self._calls[callee.id].append(further)
        if callee.id in self.sessions:
            self._send_call(callee, further)
        else:
            self._needed.add(callee.id)
            self.node.connect(callee.entry)

    def _send_call(self, callee: "Worker", further: int) -> None:
        def serve() -> None:
            callee._started += 1
            if further:
                callee.call(
                    self.world.workers[self.world.rng.choice(callee.node.directory.ring)], further - 1
                )
            callee._transmit(self, answered)

        def answered() -> None:
            if callee.id in self._calls:
                self.world.calls_under_way -= 1
                self._calls[callee.id].pop()

        self._transmit(callee, serve)

    # The environment.

    def now(self) -> float:
        return self.world.now

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        self.world.at(self.world.now + seconds, lambda: self.do(event))

    def send(self, worker: bytes, note: Note) -> None:
        if to := self.sessions.get(worker):
            self.world.traffic["notes"] += 1
            self._transmit(to, lambda: self.id in to.sessions and to.node.on_note(self.id, note))

    def dial(self, entry: DirectoryEntry) -> None:
        self._needed.add(entry.id)
        self.open_session(self.world.workers[entry.id], functools.partial(self.node.on_dialled, entry.id))

    def open_session(self, other: "Worker", done: Callable[[DialFailure | None, str], object]) -> None:
        world = self.world
        world.traffic["dials"] += 1

        def arrive() -> None:
            if other.behind_nat or not world.connects(self, other):
                self.after(DEAD_AFTER, lambda: done(DialFailure.SILENT, "silent"))
            elif not other.running:
                done(DialFailure.REFUSED, "refused")
            elif other._has_lost(self) or self._has_lost(other):
                done(DialFailure.EXPELLED, "expelled")
            elif other.id in self.sessions or self.id in other.sessions:
                done(DialFailure.BUSY, "already connecting")
            else:
                self._begin_session(other)
                other.do(lambda: other._begin_session(self))
                done(None, "")

        self.after(3 * world.latency(), arrive)

    def _has_lost(self, other: "Worker") -> bool:
        return other.id in self.lost or other.id in self.node.directory.departed

    def _begin_session(self, other: "Worker") -> None:
        self.sessions[other.id] = other
        self.node.on_session(other.entry)
        if other.id in self._needed:
            self._needed.remove(other.id)
            for further in self._calls.get(other.id, ()):
                self._send_call(other, further)

    def publish(self, directory: Directory) -> None:
        for worker in sorted((self._needed | self.sessions.keys()) & directory.departed.keys()):
            if worker in self.sessions:
                self.after(_LAST_MESSAGES_SECONDS, functools.partial(self.end_session, worker, "dead"))
            else:
                self._needed.remove(worker)
                self._lose(worker, "dead")

    def give_up(self, worker: bytes, failure: DialFailure, reason: str) -> None:
        if worker not in self.sessions:
            if failure is DialFailure.REFUSED:
                self.unreachable.add(worker)
            self._lose(worker, reason)

    def activity(self) -> int | None:
        return None if any(self._calls.values()) else self._started

    def finish(self) -> None:
        if not self.finished:
            side = (worker for worker in self.world.running() if worker.side == self.side)
            busy = self.world.calls_under_way and any(worker.activity() is None for worker in side)
            assert not busy, "the group finished while a call was under way"
            self.finished = True
            self.stop(Goodbye(kind=Goodbye.KIND_FINISHED))
