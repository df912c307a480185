"""One worker's part in the group: it follows a coordinator, passes notes on, and at times coordinates."""

import itertools
from collections import deque
from collections.abc import Callable

from cudarpc._proto.group_pb2 import (
    Activity,
    Answer,
    Departure,
    DialBack,
    Follow,
    Probe,
    Question,
    Report,
    Standing,
    Update,
    Welcome,
)
from cudarpc._proto.worker_pb2 import Goodbye
from cudarpc.agent._group.protocol.coordinator import Coordinator
from cudarpc.agent._group.protocol.dial_back import DialBacks
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry, pack
from cudarpc.agent._group.protocol.election import CoordinatorRoute, Election
from cudarpc.agent._group.protocol.environment import Body, DialFailure, Environment, Note, Timing
from cudarpc.agent._group.protocol.links import Links

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
"""Between a busy worker's looks at whether it has become idle."""


class Node:
    """The events of the group's protocol. Call `step` after one or several of them."""

    def __init__(
        self, me: DirectoryEntry, directory: Directory, environment: Environment, dead_after: float
    ) -> None:
        """`directory` is empty."""
        self.me = me
        self.directory = directory
        self.route: CoordinatorRoute | None = None
        self.welcomed = False
        self._environment = environment
        self._timing = timing = Timing(dead_after)
        self._links = Links(environment, self._on_failed_dial)
        self._election = Election(me, self._links, environment, timing)
        self._dial_backs = DialBacks(self._links, environment, timing, self._send_dial_back)
        self._coordinator: Coordinator | None = None
        self._to_self: deque[Note] = deque()
        self._epoch = 0
        self._joining = self._ready = self._awaiting_reserve = False
        self._synced = False
        self._round = 0
        self._reported: tuple[object, ...] = ()
        self._offered: list[DirectoryEntry] = []
        self._goodbyes: dict[bytes, Departure] = {}
        """Those that this worker has heard, and the directory does not have yet."""
        self._unreported_goodbyes: list[Departure] = []
        self._names: set[str] = set()
        self._name_changes: dict[str, bool] = {}
        self._numbers = itertools.count(1)
        self._questions: dict[int, tuple[Question, Callable[[Answer], object]]] = {}
        self._unasked: list[int] = []

    # What this worker does.

    def ask_for_welcome(self) -> None:
        self._joining = True

    def connect(self, entry: DirectoryEntry) -> None:
        self._dial_backs.want(entry, has_path=self.route is not None)

    def ask(self, question: Question, answered: Callable[[Answer], object]) -> None:
        """Whichever worker coordinates by then answers, once."""
        question.number = next(self._numbers)
        self._questions[question.number] = question, answered
        self._unasked.append(question.number)

    def release(self, name: str) -> None:
        self._names.discard(name)
        self._name_changes[name] = False

    def get_ready_to_stop(self) -> None:
        self._ready = True

    # What happens to it.

    def on_session(self, entry: DirectoryEntry) -> None:
        self._links.on_session(entry)
        self._dial_backs.forget(entry.id)
        self._election.on_session(entry, listed=entry.id in self.directory.members)
        if self._coordinator is not None:
            self._coordinator.on_link_change(entry.id)

    def on_loss(self, worker: bytes, reason: str, goodbye: Goodbye | None = None) -> None:
        self._links.on_loss(worker, reason)
        self._dial_backs.forget(worker)
        self._election.on_loss(worker)
        if goodbye is not None and worker not in self.directory.departed:
            self._goodbyes[worker] = Departure(worker=worker, reason=reason, goodbye=goodbye)
            self._unreported_goodbyes.append(self._goodbyes[worker])
        if self._coordinator is not None:
            self._coordinator.on_link_change(worker)

    def on_dialled(self, worker: bytes, failure: DialFailure | None, reason: str = "") -> None:
        self._links.on_dialled(worker, failure, reason)

    def on_note(self, hop: bytes, note: Note) -> None:
        body = note.body
        if hop in self.directory.departed:  # its session is about to be closed
            return
        if note.target != self.me.id:
            self._pass_on(hop, note)
        elif isinstance(body, Standing):
            self._election.on_standing(hop, body, self.directory)
        elif isinstance(body, DialBack):
            self._dial_backs.on_note(note.origin, self.directory.members.get(note.origin), body)
        elif isinstance(body, Follow | Report | Question | Activity):
            if self._coordinator is not None:
                self._coordinator.receive(hop, note)
        elif note.epoch != self._epoch:
            return
        elif isinstance(body, Update):
            self._on_update(body)
        elif isinstance(body, Welcome):
            self.welcomed, self._joining = True, False
        elif isinstance(body, Answer):
            self._on_answer(body)
        else:
            self._answer_when_idle(body, self._epoch, _FIRST_PAUSE)

    def step(self) -> None:
        while True:
            self._election.step(self.directory)
            if self._election.route != self.route:
                self._follow(self._election.route)
            if self.route is not None:
                self._report()
            if not self._to_self and self._coordinator is not None:
                self._coordinator.step()
            if not self._to_self:
                break
            while self._to_self:
                self.on_note(self.me.id, self._to_self.popleft())
        self._links.step()

    def _on_failed_dial(self, worker: bytes) -> None:
        self._election.on_failed_dial(worker)
        self._dial_backs.on_failed_dial(worker)
        if self._coordinator is not None:
            self._coordinator.on_link_change(worker)

    def _send(self, hop: bytes | None, note: Note) -> None:
        if hop == self.me.id:
            self._to_self.append(note)
        elif hop in self._links.sessions:
            self._environment.send(hop, note)

    def _tell_coordinator(self, body: Body) -> None:
        if route := self.route:
            self._send(route.hop, Note(self.me.id, route.coordinator.id, self._epoch, body))

    def _send_dial_back(self, worker: bytes, body: DialBack) -> None:
        self._pass_on(self.me.id, Note(self.me.id, worker, 0, body))

    def _pass_on(self, hop: bytes, note: Note) -> None:
        """Up to the coordinator and down from it, so no note goes round in circles."""
        route, coordinator = self.route, self._coordinator
        if note.target in self._links.sessions:
            self._send(note.target, note)
        elif route is None or not isinstance(note.body, DialBack):
            return
        elif coordinator is None:
            if hop == self.me.id or (not route.relayed and hop != route.hop):
                self._send(route.hop, note)
        elif coordinator.lists(note.target):
            self._send(coordinator.hop_to(note.target), note)
        else:
            self._send(hop, Note(note.target, note.origin, 0, DialBack(failure="it is not in this group")))

    def _follow(self, route: CoordinatorRoute | None) -> None:
        if self._coordinator is not None:
            self._coordinator.stop()
        self.route, self._coordinator = route, None
        self._epoch += 1
        self._synced, self._round, self._reported, self._offered = False, 0, (), []
        self._dial_backs.on_path_broken()
        if route is None:
            return
        if self._election.coordinating():
            self._coordinator = Coordinator(
                self.me, self.directory, self._links, self._environment, self._timing, self._send
            )
        self._election.neighbour_changes = dict.fromkeys(self._election.neighbours, True)
        self._name_changes = dict.fromkeys(self._names, True)
        self._unreported_goodbyes = list(self._goodbyes.values())
        self._unasked = list(self._questions)
        formed = bool(self.directory.members)
        veteran = self.welcomed or len(self.directory.members) > 1
        self._tell_coordinator(Follow(sender=pack([self.me]), veteran=veteran, formed=formed))

    def _report(self) -> None:
        election = self._election
        # A newcomer holds up its welcome until it has a second path.
        self._awaiting_reserve &= not election.has_reserve()
        state = (self._synced, self._joining, self._ready, 0 if self._awaiting_reserve else self._round)
        neighbours = {} if self._coordinator else election.neighbour_changes
        names = self._name_changes
        if state != self._reported or neighbours or names or self._unreported_goodbyes:
            self._tell_coordinator(
                Report(
                    synced=self._synced,
                    joining=self._joining,
                    ready_to_stop=self._ready,
                    round=state[-1],
                    neighbours_gained=[worker for worker, gained in neighbours.items() if gained],
                    neighbours_lost=[worker for worker, gained in neighbours.items() if not gained],
                    offered=pack(self._offered) if self._offered else None,
                    departures=self._unreported_goodbyes,
                    names_held=[name for name, held in names.items() if held],
                    names_released=[name for name, held in names.items() if not held],
                )
            )
            self._reported, self._offered, self._unreported_goodbyes, self._name_changes = state, [], [], {}
        election.neighbour_changes = {}
        for number in self._unasked:
            self._tell_coordinator(self._questions[number][0])
        self._unasked = []

    def _on_update(self, update: Update) -> None:
        self.directory = directory = self.directory.updated(update)
        self._round = update.round
        if update.whole:
            self._synced, self._offered = True, directory.missing_from(update)
            if not self.welcomed:
                self._awaiting_reserve = True
                self._environment.after(self._timing.patience, self._stop_awaiting_reserve)
        self._goodbyes = {key: each for key, each in self._goodbyes.items() if key in directory.members}
        self._environment.publish(directory)

    def _stop_awaiting_reserve(self) -> None:
        self._awaiting_reserve = False

    def _on_answer(self, answer: Answer) -> None:
        question, answered = self._questions.pop(answer.number)
        if question.claim and self.me.id in answer.workers:
            self._names.add(question.claim)
        answered(answer)

    def _answer_when_idle(self, probe: Probe, epoch: int, pause: float) -> None:
        if epoch != self._epoch:
            return
        if (count := self._environment.activity()) is not None:
            self._tell_coordinator(Activity(round=probe.round, count=count))
        else:
            longer = min(2 * pause, _LONGEST_PAUSE)
            self._environment.after(pause, lambda: self._answer_when_idle(probe, epoch, longer))
