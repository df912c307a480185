"""How the coordinator tells a worker's death from the failure of its own link to that worker."""

from collections import defaultdict

from cudarpc._proto.group_pb2 import Departure, Report
from cudarpc.agent._group.protocol.directory import DirectoryEntry
from cudarpc.agent._group.protocol.environment import Environment, Timing
from cudarpc.agent._group.protocol.links import Links


class Verdicts:
    """A worker is dead if it is out of the coordinator's reach, and no follower in reach neighbours it."""

    def __init__(self, me: DirectoryEntry, links: Links, environment: Environment, timing: Timing) -> None:
        self._me = me
        self._links = links
        self._environment = environment
        self._timing = timing
        self._watched: dict[bytes, DirectoryEntry] = {}
        self._neighbours_of: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._reported_by: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._to_check: dict[bytes, None] = {}
        self._to_dial: list[DirectoryEntry] = []
        self._goodbyes: dict[bytes, Departure] = {}
        self._dead: dict[bytes, str] = {}
        self._awaiting_reports = 0.0
        """Until when followers that have not reported may still turn out to neighbour one of `_dead`."""
        self._awaiting_orphans = 0.0
        self._stopped = False
        self._last_tick = environment.now()
        self._tick()

    def stop(self) -> None:
        self._stopped = True

    def watch(self, entry: DirectoryEntry) -> None:
        if entry.id == self._me.id:
            return
        self._watched[entry.id] = entry
        if entry.id not in self._links.sessions:
            self._to_check[entry.id] = None
            if not self._to_dial:  # most will dial the coordinator first
                self._environment.after(self._timing.head_start, self._dial)
                self._awaiting_reports = self._environment.now() + self._timing.patience
            self._to_dial.append(entry)

    def on_link_change(self, worker: bytes) -> None:
        self._to_check[worker] = None
        self._to_check.update(dict.fromkeys(self._neighbours_of.get(worker, ())))

    def on_report(self, follower: bytes, report: Report) -> None:
        for departure in report.departures:
            if departure.worker in self._watched:
                self._goodbyes[departure.worker] = departure
        for worker in report.neighbours_gained:
            self._neighbours_of[follower].add(worker)
            self._reported_by[worker].add(follower)
            self._to_check[worker] = None
        for worker in report.neighbours_lost:
            self._neighbours_of[follower].discard(worker)
            self._withdraw(follower, worker)

    def forget_neighbours_of(self, follower: bytes) -> None:
        for worker in self._neighbours_of.pop(follower, ()):
            self._withdraw(follower, worker)

    def take(self, awaited: int) -> list[Departure]:
        """The workers that have departed since the last call. `awaited` have yet to report."""
        now = self._notice_stall()
        for worker in self._to_check:
            if worker in self._watched and self._seems_dead(worker):
                failed = self._links.failed.get(worker)
                self._dead[worker] = failed.reason if failed else self._links.lost[worker]
            else:
                self._dead.pop(worker, None)
        self._to_check = {}
        departures, self._goodbyes = self._goodbyes, {}
        if now >= self._awaiting_orphans and (now >= self._awaiting_reports or awaited <= len(self._dead)):
            for worker, reason in self._dead.items():
                departures.setdefault(worker, Departure(worker=worker, reason=reason))
        for worker in departures:
            del self._watched[worker]
            self._dead.pop(worker, None)
        return list(departures.values())

    def _seems_dead(self, worker: bytes) -> bool:
        sessions = self._links.sessions
        return self._links.out_of_reach(worker) and not any(
            follower in sessions for follower in self._reported_by.get(worker, ())
        )

    def _withdraw(self, follower: bytes, worker: bytes) -> None:
        self._reported_by[worker].discard(follower)
        if not self._reported_by[worker]:
            del self._reported_by[worker]
        self._to_check[worker] = None

    def _dial(self) -> None:
        entries, self._to_dial = self._to_dial, []
        for entry in entries:
            if not self._stopped and entry.id in self._watched and not self._links.out_of_reach(entry.id):
                self._links.dial(entry)

    def _tick(self) -> None:
        if not self._stopped:
            self._notice_stall()
            self._environment.after(self._timing.patience / 2, self._tick)

    def _notice_stall(self) -> float:
        """After a freeze of about `dead_after` only some have lost the coordinator. Let them find a path."""
        now = self._environment.now()
        if now - self._last_tick > 0.9 * self._timing.dead_after:
            self._awaiting_orphans = now + self._timing.dead_after / 2
        self._last_tick = now
        return now
