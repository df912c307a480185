"""The tasks that have been submitted and not yet sent, and the wait that keeps their memory bounded."""

import time
from typing import Any, Generic, TypeVar

from cudarpc.futures._inspection import wait_settled
from cudarpc.futures._promise import Promise

_Task = TypeVar("_Task")

_BYTES_OF_A_TASK = 2048  # apart from its arguments
_ENOUGH_TASKS = 2048
_BATCH = 128
"""A submitter is woken when there is room for this many small tasks, and not for each one."""
_PATIENCE = 0.05


class TaskBacklog(Generic[_Task]):
    """The unsent tasks, with their sizes. Its user locks every method but `await_room`.

    A submitter waits while they fill `limit` bytes. Long before that, it is held to the pace of tasks that
    are quick, since more of those would only take memory. Tasks that are slow may be waiting for the
    submitter, so they delay it only for a moment, each time that their number has doubled.
    """

    def __init__(self, limit: int) -> None:
        self.sizes: dict[_Task, int] = {}
        self._limit = limit
        self._bytes = 0
        self._enough = _ENOUGH_TASKS
        self._room: Promise[Any] | None = None

    def add(self, task: _Task, size: int) -> None:
        """Adding a task again adds to its size."""
        size += 0 if task in self.sizes else _BYTES_OF_A_TASK
        self.sizes[task] = self.sizes.get(task, 0) + size
        self._bytes += size

    def remove(self, task: _Task) -> bool:
        """False if it is not here."""
        size = self.sizes.pop(task, None)
        if size is None:
            return False
        self._bytes -= size
        if not self.sizes:
            self._enough = _ENOUGH_TASKS
        if self._room is not None and self._has_room_for_a_batch():
            room, self._room = self._room, None
            room.settle_result(None)
        return True

    def is_full(self) -> bool:
        return self._bytes >= self._limit or len(self.sizes) >= self._enough

    def await_room(self, lock: Any, deadline: float | None) -> bool:
        """False if the deadline passes while the limit of bytes is reached."""
        while True:
            with lock:
                if not self.is_full():
                    return True
                room = self._room = self._room or Promise()
                only_pacing = self._bytes < self._limit
            if only_pacing:
                # Twice, since a pause of this process, such as a full collection, can use up one wait.
                if not (wait_settled(room.future, _PATIENCE) or wait_settled(room.future, _PATIENCE)):
                    self._enough = 2 * max(len(self.sizes), _ENOUGH_TASKS)
            elif not wait_settled(room.future, deadline and max(0.0, deadline - time.monotonic())):
                return False

    def _has_room_for_a_batch(self) -> bool:
        spare = min(_BATCH * _BYTES_OF_A_TASK, self._limit // 2)
        return len(self.sizes) <= self._enough - _BATCH and self._bytes <= self._limit - spare
