"""Connecting on first use: if a dial is slow or fails, as it does to a worker behind NAT, both ends dial."""

from collections.abc import Callable
from dataclasses import dataclass

from cudarpc._proto.group_pb2 import DialBack
from cudarpc.agent._group.protocol.directory import DirectoryEntry
from cudarpc.agent._group.protocol.environment import DialFailure, Environment, Timing
from cudarpc.agent._group.protocol.links import FailedDial, Links

_GIVEN_UP = "it has given up"


@dataclass
class _Wanted:
    """A session that one of its ends needs."""

    entry: DirectoryEntry
    our_failure: FailedDial | None = None
    """Kept here, since a search for a coordinator makes `Links` forget it."""
    their_failure: str = ""
    path_broke: bool = False
    """Whether the path to the coordinator has changed meanwhile, so that no answer may ever come."""


class DialBacks:
    """The sessions that are wanted. One is given up when the dials of both ends have failed."""

    def __init__(
        self, links: Links, environment: Environment, timing: Timing, tell: Callable[[bytes, DialBack], None]
    ) -> None:
        """`tell` sends a note through the coordinator, if there is one."""
        self._links = links
        self._environment = environment
        self._timing = timing
        self._tell = tell
        self._wanted: dict[bytes, _Wanted] = {}

    def want(self, entry: DirectoryEntry, has_path: bool) -> None:
        worker = entry.id
        if (
            worker not in self._wanted
            and worker not in self._links.sessions
            and worker not in self._links.lost
        ):
            self._wanted[worker] = _Wanted(entry, path_broke=not has_path)
            self._links.dial(entry, urgent=True)
            self._environment.after(self._timing.head_start, lambda: self._keep_asking(worker))

    def forget(self, worker: bytes) -> None:
        """It is connected, or lost."""
        self._wanted.pop(worker, None)

    def on_path_broken(self) -> None:
        for worker, wanted in list(self._wanted.items()):
            wanted.path_broke = True
            self._decide(worker)

    def on_failed_dial(self, worker: bytes) -> None:
        if wanted := self._wanted.get(worker):
            wanted.our_failure = self._links.failed[worker]
            self._ask(worker)
            self._decide(worker)

    def on_note(self, worker: bytes, entry: DirectoryEntry | None, note: DialBack) -> None:
        """`entry` is None if the directory does not list `worker`."""
        if worker in self._links.lost:
            self._tell_once_more(worker, note)
            return
        if entry is not None:
            self.want(entry, has_path=True)
        if note.failure and worker in self._wanted:
            self._wanted[worker].their_failure = note.failure
            self._decide(worker)

    def _tell_once_more(self, worker: bytes, note: DialBack) -> None:
        """It may have missed the last note. Two workers that have both given up must not echo for ever."""
        if note.failure != _GIVEN_UP:
            self._tell(worker, DialBack(failure=_GIVEN_UP))

    def _keep_asking(self, worker: bytes) -> None:
        if worker in self._wanted:
            self._ask(worker)
            self._environment.after(self._timing.patience, lambda: self._keep_asking(worker))

    def _ask(self, worker: bytes) -> None:
        failed = self._wanted[worker].our_failure
        self._tell(worker, DialBack(failure=failed.reason if failed else ""))

    def _decide(self, worker: bytes) -> None:
        wanted = self._wanted[worker]
        if (failed := wanted.our_failure) is None:
            return
        if failed.failure is DialFailure.GONE:  # the coordinator's word could be held up by its GIL
            self._environment.give_up(worker, DialFailure.GONE, failed.reason)
        elif wanted.their_failure:
            reason = f"neither takes a connection from the other ({failed.reason}; {wanted.their_failure})"
            self._environment.give_up(worker, DialFailure.REFUSED, reason)
        elif failed.failure is DialFailure.SILENT and wanted.path_broke:
            self._environment.give_up(worker, DialFailure.SILENT, failed.reason)
        else:
            return
        self._tell(worker, DialBack(failure=_GIVEN_UP))
        del self._wanted[worker]
