"""What every lane promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer

Deliver = Callable[[Envelope, Sequence[Buffer]], None]


class Lane(ABC):
    """Carries messages both ways between two workers: whole, once and in order, until it closes.

    A message comes after every one whose `send` had returned when its own began.
    """

    name: str
    shares_memory = False
    """Whether it has `lend_block` and `open_block`."""

    @abstractmethod
    def start(self, deliver: Deliver, closed: Callable[[str], None]) -> None:
        """Call `deliver` for each message, one at a time, and at the end `closed(reason)`, once.

        Neither may block. The parts are writable, and their memory is theirs for as long as they live.
        If either worker has no memory for them, the envelope comes with `LostParts`, and the lane goes on.
        """

    @abstractmethod
    def send(self, envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None:
        """Send from any thread. When this returns, the parts have been sent or copied.

        It never waits long for a slow peer. On a closed lane it does nothing. `more` says that another
        message is likely to follow at once, so that this one may wait while the thread stays busy.
        """

    @abstractmethod
    def close(self, reason: str) -> None:
        """Stop sending, deliver what has arrived, and end. The first reason sticks."""

    def read_here(self, arrived: Callable[[], object], expecting: bool, again: bool = False) -> None:  # noqa: B027
        """Deliver on this thread for a moment, until `arrived()`, which saves waking another.

        `expecting` says that a message is due, so that it is worth a short sleep. With `again` this thread
        will soon be back, so no other is woken meanwhile. Then the caller owes a `watch`.
        """

    def watch(self) -> None:  # noqa: B027
        """Have a thread woken again for whatever arrives."""

    def lend_block(self, size: int) -> tuple[int, memoryview]:
        """The offset and the memory of a block that stays in place while the peer has it open."""
        raise ConnectionError(f"the {self.name} lane shares no memory")

    def open_block(self, offset: int, size: int) -> memoryview:
        """The block that the peer has lent. Call it while delivering the message that tells of it."""
        raise ConnectionError(f"the {self.name} lane shares no memory")

    def backlogged(self) -> bool:
        """Whether anything is still waiting to be sent."""
        return False

    def descriptors(self) -> list[int]:
        """The sockets that a forked child must let go of."""
        return []

    def trim(self) -> None:  # noqa: B027
        """Give back memory that has not been used for a while."""
