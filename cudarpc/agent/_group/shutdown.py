"""Graceful shutdown: waits until nothing is under way, here or (in a fixed group) anywhere."""

import time

from cudarpc._base.errors import RpcTimeoutError
from cudarpc._proto.worker_pb2 import Goodbye
from cudarpc.agent._group.group import GroupRuntime
from cudarpc.agent._group.roster import Roster

_SECONDS_TO_ASK = 1.0
_NAMES_LISTED = 20


class GracefulShutdown:
    """One worker's wait in a graceful shutdown. The coordinator runs the termination detector."""

    def __init__(self, roster: Roster, group: GroupRuntime) -> None:
        self._roster = roster
        self._group = group

    @property
    def ready(self) -> bool:
        """Whether this worker, of a fixed group, has called `shutdown`."""
        return self._group.ready_to_stop

    @property
    def begun(self) -> bool:
        """Whether any worker of a fixed group has called it."""
        return self._roster.directory.stopping

    def wait(self, timeout: float) -> Goodbye.Kind:
        """Serve until it is time to stop, and return how to say so."""
        roster, group = self._roster, self._group
        deadline = time.monotonic() + (timeout or float("inf"))
        fixed = bool(roster.me.world_size)
        if fixed:
            group.get_ready_to_stop()
        while not (roster.finished if fixed else group.activity() is not None):
            if roster.stopping:  # another thread or a signal's handler has stopped the worker
                return Goodbye.KIND_ABRUPT
            if (left := deadline - time.monotonic()) <= 0:
                raise RpcTimeoutError(
                    f"shutdown on {roster.me.name!r} timed out after {timeout:g} s: {self._obstacle()}"
                )
            group.await_change(min(left, 0.2 if fixed else 0.005))
        return Goodbye.KIND_FINISHED if fixed else Goodbye.KIND_LEAVING

    def _obstacle(self) -> str:
        ranks = self._group.latecomers(_SECONDS_TO_ASK) if self.ready else []
        if ranks is None:
            return "the group's coordinator did not answer"
        late = sorted(peer.name for rank in ranks if (peer := self._roster.latest.get(rank)))
        listed = ", ".join(late[:_NAMES_LISTED]) + (", ..." if len(late) > _NAMES_LISTED else "")
        return f"{listed} had not called it" if late else "calls were still under way"
