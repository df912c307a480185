"""Releases: the news that a reference, a graph or an autograd context is no longer needed.

A training step has several, and none is urgent. Sent on their own they would wake more threads than the
step's calls do. So while releases keep coming, whoever sends the next message to a peer takes that peer's
along. They still arrive before any later call could need the memory. After a quiet spell, one goes at once.
"""

import functools
import queue
import threading
from collections import deque
from collections.abc import Sequence

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._runtime.deferred import Deferred

_FLUSH_SECONDS = 0.02
"""The longest that a release waits for a message to be piggybacked on."""
_MOST_PIGGYBACKED = 64


class Releases(Deferred):
    """Actions and control messages that wait a little for the next message. Any thread may do the actions."""

    def __init__(self) -> None:
        self.flush_scheduled = False
        """Whether the thread is pausing before its next flush. Meanwhile, senders take releases along."""
        self._sending = threading.Lock()  # held until releases are in the lane, which keeps them in order
        self._unsent: dict[Peer, deque[Envelope]] = {}  # a peer's stays until it has gone
        self._traffic = False
        super().__init__("cudarpc-releases")

    def post(self, peer: Peer, envelope: Envelope) -> None:
        """Send a control message soon. Those to one peer stay in order."""
        self._unsent.setdefault(peer, deque()).append(envelope)
        self._traffic = True
        if not self.flush_scheduled:
            self._wake()

    def catch_up(self) -> None:
        """Do the actions that are waiting."""
        if not self._queue.empty():
            self._do_waiting()
            if not self.flush_scheduled:  # one of them may have been meant to wake the thread
                self._wake()

    def _do_waiting(self) -> None:
        while not self._queue.empty():
            self._traffic = True
            try:
                self._do(self._queue.get_nowait())
            except queue.Empty:
                return

    def send_piggybacked(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer], more: bool) -> None:
        """As `Lane.send`, but the message also carries the releases that are waiting for `peer`."""
        self.catch_up()
        if not ((waiting := self._unsent.get(peer)) and self._sending.acquire(False)):
            peer.lane.send(envelope, parts, more)
            return
        try:
            envelope.piggybacked.extend(_take(waiting))
            peer.lane.send(envelope, parts, more)
        finally:
            self._sending.release()

    def stop(self) -> None:
        self._stopping.set()
        super().stop()

    def _wake(self) -> None:
        self.submit(lambda: None)

    def _after_action(self) -> None:
        self._traffic = True
        while self._traffic and not self._stopping.is_set():
            self._do_waiting()
            self._traffic = False
            self._send_alone()
            self.flush_scheduled = True
            self._stopping.wait(_FLUSH_SECONDS)
            self.flush_scheduled = False

    def _send_alone(self) -> None:
        if not self._sending.acquire(False):
            self._traffic = True  # to try again
            return
        try:
            for peer, waiting in list(self._unsent.items()):
                if peer.departure is not None:
                    del self._unsent[peer]
                while taken := _take(waiting):
                    taken[-1].piggybacked.extend(taken[:-1])
                    self._do(functools.partial(peer.lane.send, taken[-1]))
        finally:
            self._sending.release()


def _take(waiting: deque[Envelope]) -> list[Envelope]:
    return [waiting.popleft() for _ in range(min(len(waiting), _MOST_PIGGYBACKED))]
