"""The coordinator's part: it lists workers, declares deaths, keeps actors' names and ends the group."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from cudarpc._proto.group_pb2 import (
    Activity,
    Answer,
    Departure,
    Follow,
    Probe,
    Question,
    Report,
    Update,
    Welcome,
)
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry, pack, unpack
from cudarpc.agent._group.protocol.environment import Body, Environment, Note, Timing
from cudarpc.agent._group.protocol.links import Links
from cudarpc.agent._group.protocol.termination import TerminationDetector
from cudarpc.agent._group.protocol.verdicts import Verdicts


@dataclass
class _Reports:
    """What a worker has reported in its present epoch."""

    entry: DirectoryEntry
    hop: bytes
    epoch: int
    names: set[str] = field(default_factory=set)


class Coordinator:
    """One term of a worker as coordinator. It follows itself, as any other worker does."""

    def __init__(
        self,
        me: DirectoryEntry,
        directory: Directory,
        links: Links,
        environment: Environment,
        timing: Timing,
        send: Callable[[bytes, Note], None],
    ) -> None:
        self._me = me
        self._links = links
        self._environment = environment
        self._timing = timing
        self._send = send
        self._verdicts = Verdicts(me, links, environment, timing)
        self._followers: dict[bytes, _Reports] = {}
        # The directory, and the changes that have yet to be published:
        self._published = directory
        self._whole: Update | None = None
        self._members = dict(directory.members)
        self._holders: dict[str | int, bytes] = {}
        """Of each worker's name and rank."""
        self._joined: dict[bytes, DirectoryEntry] = {}
        self._departed: dict[bytes, Departure] = {}
        self._formed = not me.member.world_size
        self._may_broadcast = True
        self._clashing: dict[bytes, DirectoryEntry] = {}
        """Followers whose name or rank is still that of a listed worker."""
        self._unserved: dict[bytes, None] = {}
        """Followers that have not been sent the whole directory."""
        self._unsynced = set(directory.members)
        """Workers that may know of members or names that the coordinator does not."""
        # Welcoming:
        self._joining: dict[bytes, None] = {}
        self._welcoming: dict[bytes, None] = {}
        self._round = 0
        self._behind: set[bytes] = set()
        # Actors' names:
        self._names: defaultdict[str, set[bytes]] = defaultdict(set)
        self._questions: list[Note] = []
        # Shutdown:
        self._ready: set[bytes] = set()
        self._detector = TerminationDetector()
        for entry in directory.members.values():
            self._holders[entry.rank] = self._holders[entry.member.name] = entry.id
            self._verdicts.watch(entry)

    def stop(self) -> None:
        self._verdicts.stop()

    def lists(self, worker: bytes) -> bool:
        return worker in self._members or worker in self._departed or worker in self._published.departed

    def hop_to(self, worker: bytes) -> bytes | None:
        follower = self._followers.get(worker)
        return follower.hop if follower else None

    def on_link_change(self, worker: bytes) -> None:
        """A session with `worker` has begun or ended, or a dial of it has failed."""
        self._verdicts.on_link_change(worker)
        if worker in self._links.lost and worker in self._clashing:
            del self._clashing[worker]
            self._forget(worker)

    def receive(self, hop: bytes, note: Note) -> None:
        worker, body, follower = note.origin, note.body, self._followers.get(note.origin)
        if isinstance(body, Follow):
            if follower is None or follower.epoch < note.epoch:
                self._on_follow(_Reports(next(unpack(body.sender)), hop, note.epoch), body)
        elif follower is None or follower.epoch != note.epoch:
            return
        elif isinstance(body, Report):
            self._on_report(follower, body)
        elif isinstance(body, Activity):
            self._detector.answer(worker, body.round, body.count)
        elif isinstance(body, Question) and body.latecomers:
            self._tell(worker, Answer(number=body.number, ranks=self._latecomers()))
        elif isinstance(body, Question):
            self._questions.append(note)

    def step(self) -> None:
        for departure in self._verdicts.take(awaited=len(self._unsynced)):
            self._remove(departure)
        self._formed |= len(self._members) >= self._me.member.world_size
        if not self._formed:  # one broadcast for all, not one for each
            return
        self._welcome()
        self._publish()
        self._serve_whole_directory()
        self._answer_questions()
        self._detect_termination()

    def _tell(self, worker: bytes, body: Body) -> None:
        if follower := self._followers.get(worker):
            self._send(follower.hop, Note(self._me.id, worker, follower.epoch, body))

    def _on_follow(self, follower: _Reports, follow: Follow) -> None:
        worker = follower.entry.id
        if worker in self._departed or worker in self._published.departed:
            return
        self._forget(worker)
        self._followers[worker], self._unserved[worker] = follower, None
        self._formed |= follow.formed
        if not self._add(follower.entry):
            self._clashing[worker] = follower.entry
        elif follow.veteran:
            self._unsynced.add(worker)

    def _on_report(self, follower: _Reports, report: Report) -> None:
        worker = follower.entry.id
        for entry in unpack(report.offered):
            if not self.lists(entry.id) and entry.id not in self._clashing:
                if self._add(entry):
                    self._unsynced.add(entry.id)
                else:
                    self._departed[entry.id] = Departure(
                        worker=entry.id, reason="another has its name or rank"
                    )
        self._verdicts.on_report(worker, report)
        for name in report.names_released:
            self._release(follower, name)
        for name in report.names_held:
            self._grant(follower, name)
        if report.synced:
            self._unsynced.discard(worker)
        if report.round == self._round:
            self._behind.discard(worker)
        if report.joining and worker not in self._welcoming:
            self._joining[worker] = None
        elif not report.joining:
            self._joining.pop(worker, None)
        if report.ready_to_stop and worker in self._members:
            self._ready.add(worker)

    def _add(self, entry: DirectoryEntry) -> bool:
        if entry.id not in self._members:
            if entry.rank in self._holders or entry.member.name in self._holders:
                return False
            self._members[entry.id] = self._joined[entry.id] = entry
            self._holders[entry.rank] = self._holders[entry.member.name] = entry.id
            self._verdicts.watch(entry)
        return True

    def _remove(self, departure: Departure) -> None:
        worker = departure.worker
        entry = self._members.pop(worker)
        for key in (entry.rank, entry.member.name):
            if self._holders.get(key) == worker:
                del self._holders[key]
        self._joined.pop(worker, None)
        self._departed[worker] = departure
        self._forget(worker)
        for workers in (self._unsynced, self._behind, self._ready):
            workers.discard(worker)
        self._clashing = {key: each for key, each in self._clashing.items() if not self._add(each)}

    def _forget(self, worker: bytes) -> None:
        """What it reported in its last epoch."""
        if follower := self._followers.get(worker):
            for name in list(follower.names):
                self._release(follower, name)
            del self._followers[worker]
        for workers in (self._unserved, self._joining, self._welcoming):
            workers.pop(worker, None)
        self._verdicts.forget_neighbours_of(worker)
        self._detector.lose(worker)

    def _welcome(self) -> None:
        if self._welcoming and not self._behind:
            for worker in self._welcoming:
                self._tell(worker, Welcome())
            self._welcoming = {}

    def _newcomers(self) -> dict[bytes, None]:
        """Those for whom a round can start."""
        if self._welcoming or self._unsynced:
            return {}
        newcomers = {worker: None for worker in self._joining if worker in self._members}
        # A coordinator that has just started has yet to hear from the group that it has dialled.
        if self._me.id in newcomers and not self._links.sessions.keys() <= self._followers.keys():
            del newcomers[self._me.id]
        return newcomers

    def _publish(self) -> None:
        if not self._may_broadcast:
            return
        newcomers, stopping = self._newcomers(), bool(self._ready)
        if not (newcomers or self._joined or self._departed or stopping > self._published.stopping):
            return
        if newcomers:
            self._round += 1
            self._welcoming, self._behind = newcomers, set(self._members)
            self._joining = {worker: None for worker in self._joining if worker not in newcomers}
        update = Update(
            joined=pack(self._joined.values()),
            departures=self._departed.values(),
            stopping=stopping,
            round=self._round,
        )
        self._published, self._whole = self._published.updated(update), None
        self._joined, self._departed = {}, {}
        for worker in self._followers:
            if worker not in self._unserved:
                self._tell(worker, update)
        self._may_broadcast = False
        self._environment.after(self._timing.between_broadcasts(len(self._members)), self._allow_broadcast)

    def _allow_broadcast(self) -> None:
        self._may_broadcast = True

    def _serve_whole_directory(self) -> None:
        for worker in [each for each in self._unserved if each in self._published.members]:
            if self._whole is None:
                self._whole = self._published.as_update(self._round)
            del self._unserved[worker]
            self._tell(worker, self._whole)

    def _answer_questions(self) -> None:
        if self._unsynced:
            return
        questions, self._questions = self._questions, []
        for worker, _, epoch, question in questions:
            assert isinstance(question, Question)
            follower = self._followers.get(worker)
            if follower is not None and follower.epoch == epoch:
                if question.claim and question.claim not in self._names:
                    self._grant(follower, question.claim)
                holders = self._names.get(question.claim or question.find, ())
                self._tell(worker, Answer(number=question.number, workers=sorted(holders)))

    def _grant(self, follower: _Reports, name: str) -> None:
        follower.names.add(name)
        self._names[name].add(follower.entry.id)

    def _release(self, follower: _Reports, name: str) -> None:
        follower.names.discard(name)
        self._names[name].discard(follower.entry.id)
        if not self._names[name]:
            del self._names[name]

    def _latecomers(self) -> list[int]:
        if not self._formed:
            return [rank for rank in range(self._me.member.world_size) if rank not in self._holders]
        return sorted(entry.rank for worker, entry in self._members.items() if worker not in self._ready)

    def _detect_termination(self) -> None:
        detector = self._detector
        if len(self._ready) < len(self._members) or self._unsynced or not detector.answered():
            return
        if detector.finished() and detector.asked == self._members.keys():
            self._environment.finish()
            return
        probe = Probe(round=detector.start_round(self._members))
        for worker in self._members:
            self._tell(worker, probe)
