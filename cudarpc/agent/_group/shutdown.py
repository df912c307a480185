"""Graceful shutdown: waits until nothing is under way, here or (in a fixed group) anywhere."""

import threading
import time
from collections.abc import Callable, Sequence

from cudarpc._base.errors import RpcTimeoutError
from cudarpc._proto.worker_pb2 import Activity, Envelope, Goodbye, Probe, ReadyToStop
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._group.termination import TerminationDetector

_LONGEST_PAUSE = 0.05


class _Overtaken(Exception):
    """The worker has been stopped meanwhile."""


class GracefulShutdown:
    """One worker's part in a graceful shutdown. The lowest live rank runs the termination detector."""

    def __init__(self, roster: Roster, activity: Callable[[], int | None]) -> None:
        """`activity()` is None while this worker is busy, else a count that changes when it has been.

        It is first called when every live worker is ready to stop.
        """
        self._roster = roster
        self._activity = activity
        self._detector = TerminationDetector()
        self._changed = threading.Condition()
        self.ready = False
        """Whether this worker, of a fixed group, has called `shutdown`."""
        self.ready_peers: set[bytes] = set()
        """The incarnations that have called `shutdown`."""
        self.receivers = {
            "ready_to_stop": self._on_ready,
            "probe": self._on_probe,
            "activity": self._on_activity,
        }
        roster.on_join.append(self._on_join)
        roster.on_loss.append(self._on_loss)

    def wait(self, timeout: float) -> Goodbye.Kind:
        """Serve until it is time to stop, and return how to say so."""
        try:
            return self._wait(timeout)
        except _Overtaken:
            return Goodbye.KIND_ABRUPT

    def _wait(self, timeout: float) -> Goodbye.Kind:
        self._deadline = time.monotonic() + (timeout or float("inf"))
        self._timeout = timeout
        if not self._roster.me.world_size:
            while self._activity() is None:
                self._pause(0.005)
            return Goodbye.KIND_LEAVING
        self.ready = True
        self._roster.broadcast(Envelope(ready_to_stop=ReadyToStop()))
        pause = 0.001
        while not self._roster.finished:
            with self._changed:
                if not self._roster.finished and not self._our_turn_to_ask():
                    self._pause(1)
                    continue
            self._ask_everyone()
            if self._roster.stopping:
                raise _Overtaken
            if self._detector.finished() and self._our_turn_to_ask():
                break
            if not self._detector.all_idle():
                self._pause(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        return Goodbye.KIND_FINISHED

    def _our_turn_to_ask(self) -> bool:
        return all(
            peer.incarnation in self.ready_peers and peer.info.id > self._roster.me.rank
            for peer in self._roster.others()
        )

    def _ask_everyone(self) -> None:
        with self._changed:
            peers = list(self._roster.peers.values())
            number = self._detector.start_round([peer.incarnation for peer in peers])
        for peer in peers:
            peer.lane.send(Envelope(probe=Probe(round=number)))
        with self._changed:
            while not self._detector.answered() and not self._roster.finished:
                self._pause(1)

    def _pause(self, seconds: float) -> None:
        if self._roster.stopping:
            raise _Overtaken
        left = self._deadline - time.monotonic()
        if left <= 0:
            late = sorted(
                peer.name for peer in self._roster.others() if peer.incarnation not in self.ready_peers
            )
            waiting = (
                f"{', '.join(late)} had not called it"
                if late and self.ready
                else "calls were still under way"
            )
            raise RpcTimeoutError(
                f"shutdown on {self._roster.me.name!r} timed out after {self._timeout:g} s: {waiting}"
            )
        with self._changed:
            self._changed.wait(min(seconds, left, 0.2))

    def _on_join(self, peer: Peer) -> None:
        if self.ready:
            peer.lane.send(Envelope(ready_to_stop=ReadyToStop()))

    def _on_loss(self, peer: Peer) -> None:
        with self._changed:
            # Across a partial partition, it may not have seen a worker that still needs this one.
            self._roster.finished |= peer.finished_with_group() and all(
                other.incarnation in self.ready_peers for other in self._roster.others()
            )
            self._detector.lose(peer.incarnation)
            self._changed.notify()

    def _on_ready(self, peer: Peer, _envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        with self._changed:
            self.ready_peers.add(peer.incarnation)
            self._changed.notify()

    def _on_probe(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        count = self._activity()
        peer.lane.send(
            Envelope(activity=Activity(round=envelope.probe.round, busy=count is None, count=count))
        )

    def _on_activity(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        activity = envelope.activity
        with self._changed:
            self._detector.answer(peer.incarnation, activity.round, None if activity.busy else activity.count)
            self._changed.notify()
