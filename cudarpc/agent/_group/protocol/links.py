"""A worker's sessions, and its dials, which have a cap and a backoff."""

from collections.abc import Callable
from typing import NamedTuple

from cudarpc.agent._group.protocol.directory import DirectoryEntry
from cudarpc.agent._group.protocol.environment import DialFailure, Environment

DIALS_AT_ONCE = 128
_TRIES = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class FailedDial(NamedTuple):
    """Why the latest dial of a worker was given up."""

    failure: DialFailure
    reason: str


class Links:
    """Which workers this one is connected to, has lost, is dialling, and has failed to dial."""

    def __init__(self, environment: Environment, on_failure: Callable[[bytes], None]) -> None:
        self.sessions: dict[bytes, DirectoryEntry] = {}
        self.lost: dict[bytes, str] = {}
        """With the reasons. There is never another session with these."""
        self.failed: dict[bytes, FailedDial] = {}
        self._environment = environment
        self._on_failure = on_failure
        self._tries: dict[bytes, int] = {}
        """Of each dial that is queued, running or pausing."""
        # Urgent dials have places of their own, or a call would wait behind the dials of silent workers.
        self._queued: dict[bool, dict[bytes, DirectoryEntry]] = {True: {}, False: {}}
        self._running: dict[bool, dict[bytes, DirectoryEntry]] = {True: {}, False: {}}

    def out_of_reach(self, worker: bytes) -> bool:
        return worker in self.lost or worker in self.failed

    def dial(self, entry: DirectoryEntry, urgent: bool = False) -> None:
        worker = entry.id
        if worker in self.sessions or worker in self.lost:
            return
        overtaken = self._queued[False].pop(worker, None) if urgent else None
        if worker not in self._tries or overtaken:
            self.failed.pop(worker, None)
            self._tries.setdefault(worker, 0)
            self._queued[urgent][worker] = entry

    def on_session(self, entry: DirectoryEntry) -> None:
        self.sessions[entry.id] = entry
        self.failed.pop(entry.id, None)

    def on_loss(self, worker: bytes, reason: str) -> None:
        self.sessions.pop(worker, None)
        self.failed.pop(worker, None)
        self.lost[worker] = reason

    def on_dialled(self, worker: bytes, failure: DialFailure | None, reason: str) -> None:
        urgent = worker in self._running[True]
        entry, tries = self._running[urgent].pop(worker), self._tries.pop(worker) + 1
        if failure is None or worker in self.sessions or worker in self.lost:
            return
        if failure is DialFailure.BUSY and tries < _TRIES:
            self._tries[worker] = tries
            pause = min(_FIRST_PAUSE * 2 ** (tries - 1), _LONGEST_PAUSE)
            self._environment.after(pause, lambda: self._queued[urgent].setdefault(worker, entry))
        elif failure is DialFailure.EXPELLED:
            self._environment.give_up(worker, failure, reason)
        else:
            self.failed[worker] = FailedDial(failure, reason)
            self._on_failure(worker)

    def step(self) -> None:
        for urgent, queued in self._queued.items():
            running = self._running[urgent]
            while queued and len(running) < DIALS_AT_ONCE:
                entry = queued.pop(next(iter(queued)))
                if entry.id in self.sessions or entry.id in self.lost:
                    del self._tries[entry.id]
                else:
                    running[entry.id] = entry
                    self._environment.dial(entry)
