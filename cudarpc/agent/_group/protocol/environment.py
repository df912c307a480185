"""What the group's protocol needs from outside: a real worker supplies it, and so does a simulation."""

import enum
from collections.abc import Callable
from typing import NamedTuple, Protocol

from cudarpc._proto.group_pb2 import (
    Activity,
    Answer,
    DialBack,
    Follow,
    Probe,
    Question,
    Report,
    Standing,
    Update,
    Welcome,
)
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry

Body = Standing | Follow | Report | Question | Activity | Update | Welcome | Answer | Probe | DialBack


class Note(NamedTuple):
    """A `GroupNote` of group.proto, whose body many notes can share."""

    origin: bytes
    target: bytes
    epoch: int
    body: Body


class DialFailure(enum.Enum):
    """How a dial has failed."""

    BUSY = enum.auto()
    """Something answered, so another try may succeed."""
    REFUSED = enum.auto()
    GONE = enum.auto()
    """Its process is known to have ended, as a mere refusal could be a firewall's."""
    SILENT = enum.auto()
    """Nothing answered for `dead_after`."""
    EXPELLED = enum.auto()
    """That worker has lost this one."""


class Timing(NamedTuple):
    """The protocol's waits, in seconds."""

    dead_after: float

    @property
    def patience(self) -> float:
        """How long a live worker may take to answer before others are tried as well."""
        return min(self.dead_after / 10, 1.0)

    @property
    def head_start(self) -> float:
        """How long one end of a session dials alone."""
        return self.patience / 4

    def between_broadcasts(self, workers: int) -> float:
        """Changes that come meanwhile share a broadcast."""
        return min(workers * 0.0002, self.dead_after / 20)


class Environment(Protocol):
    """None of these calls back into the node before it returns."""

    def now(self) -> float: ...

    def after(self, seconds: float, event: Callable[[], object]) -> None: ...

    def send(self, worker: bytes, note: Note) -> None:
        """On the session with `worker`, in order."""

    def dial(self, entry: DirectoryEntry) -> None:
        """`Node.on_dialled` follows, after `Node.on_session` if it succeeds."""

    def publish(self, directory: Directory) -> None:
        """The directory has changed. `Node.on_loss` follows for any session with a worker that has died."""

    def give_up(self, worker: bytes, failure: DialFailure, reason: str) -> None:
        """There will be no session with `worker`. `Node.on_loss` follows."""

    def activity(self) -> int | None:
        """None while this worker is busy, else a count that changes when it has been."""

    def finish(self) -> None:
        """Every worker is ready to stop, and nothing is under way anywhere."""
