"""What a task queue knows of its tasks, and of the places where they run."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.rref import RRef
from cudarpc.agent import Peer, RequestSnapshot
from cudarpc.futures._future import CUDAFuture


@dataclasses.dataclass(eq=False)
class Runner:
    """A place where tasks run: one incarnation of a worker, or an actor on it."""

    peer: Peer
    actor: RRef[Any] | None = None
    shares: dict[str, int] = dataclasses.field(default_factory=dict)
    """The actor's `shares_of_methods`."""

    def envelope(self) -> Envelope:
        return Envelope() if self.actor is None else Envelope(target=self.actor._fork.ref_id)


class QueuedTask(ABC):
    """A call from its submission to the end of its last attempt. Its text opens error messages."""

    function: Any
    """Or the name of a method."""
    snapshot: RequestSnapshot | None = None
    sending_thread: int | None = None
    ending_thread: int | None = None

    @abstractmethod
    def begin_attempt(self) -> float | None:
        """The timeout of the attempt that is about to be sent, or None if the task has been cancelled."""

    def on_queued(self) -> None:  # noqa: B027
        """It has gone back into the queue, to be retried."""

    def on_sent(self, attempt: CUDAFuture[Any]) -> None:  # noqa: B027
        """The future of its latest attempt."""

    @abstractmethod
    def has_callbacks(self) -> bool:
        """Whether `end` would run the user's code."""

    @abstractmethod
    def end(self, value: object, error: BaseException | None) -> None:
        """Hand over the outcome, which is safe on the current streams."""
