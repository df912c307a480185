"""Decides which runner gets which task. It has no I/O, threads or clock.

A *runner* is whatever runs tasks, a few at a time: a pool's actor, or an executor's worker. The rules:

1. A task is bound to a runner only when that runner has room, so it can start at once.
2. Tasks are bound in the order of their submission, each to the least busy runner, and of those to the one
   that was chosen longest ago.
3. A task may be *pinned* to one runner. It is bound after all earlier tasks that may go there, and holds
   back no task that can go elsewhere.
4. A task keeps its place on the runner until that has ended it, even if it has been *abandoned*.
5. A lost runner's task goes to the front of the queue, and is charged a retry if it may have started.
6. A task takes a `WHOLE` place, unless it is *shrunk* to a share of one. Any part of a place is room.
"""

import itertools
from collections import OrderedDict
from typing import Generic, TypeVar

_Task = TypeVar("_Task")
_Runner = TypeVar("_Runner")

WHOLE = 1 << 20


class _Load:
    """How busy one runner is."""

    __slots__ = ("capacity", "chosen", "position", "taken")

    def __init__(self, capacity: int, position: int) -> None:
        self.capacity, self.position, self.taken, self.chosen = capacity * WHOLE, position, 0, 0


class Scheduler(Generic[_Task, _Runner]):
    """The queue of tasks, and what each runner is doing."""

    def __init__(self) -> None:
        self._queue: OrderedDict[_Task, tuple[int, _Runner | None]] = OrderedDict()
        """Each task's retries, and the runner to which it is pinned."""
        self._pinned: dict[_Runner, OrderedDict[_Task, None]] = {}
        """Pinned tasks that have passed the front of the queue."""
        self._bound: dict[_Task, tuple[int, _Runner]] = {}
        self._shares: dict[_Task, int] = {}
        self._abandoned: set[_Task] = set()
        self._loads: dict[_Runner, _Load] = {}
        self._free: dict[_Runner, _Load] = {}
        self._choices = itertools.count(1)

    def runners(self) -> list[_Runner]:
        return list(self._loads)

    def add_runner(self, runner: _Runner, capacity: int, position: int = 0) -> None:
        """Of the runners that have never been chosen, that with the lowest `position` comes first."""
        self._loads[runner] = self._free[runner] = _Load(capacity, position)

    def remove_runner(self, runner: _Runner) -> None:
        """Each of its tasks is still owed `finish` or `retry`, unless it has been abandoned."""
        self._loads.pop(runner, None)
        self._free.pop(runner, None)
        for task in [task for task in self._abandoned if self._bound[task][1] == runner]:
            self.finish(task)

    def submit(self, task: _Task, retries: int = 0, pin: _Runner | None = None) -> None:
        self._queue[task] = retries, pin

    def withdraw(self, task: _Task) -> None:
        """Forget a task that is not bound."""
        if self._queue.pop(task, None) is None:
            for runner in [runner for runner, tasks in self._pinned.items() if task in tasks]:
                self._unpin(runner, task)

    def free_runner(self, pin: _Runner | None = None) -> _Runner | None:
        """The runner to which a new task could be bound at once, ahead of no other."""
        if self._queue or self._pinned or not (self._free if pin is None else pin in self._free):
            return None
        return self._least_busy() if pin is None else pin

    def bind(self, task: _Task, runner: _Runner, retries: int = 0) -> None:
        """Bind a new task to the `free_runner`."""
        if load := self._free.get(runner):
            load.taken += WHOLE
            load.chosen = next(self._choices)
            if load.taken >= load.capacity:
                del self._free[runner]
        self._bound[task] = retries, runner

    def next_runner(self) -> _Runner | None:
        """The runner that is due a queued task. A removed one is due its pinned tasks, so that they fail."""
        queue = self._queue
        while queue and (pin := next(iter(queue.values()))[1]) is not None:
            self._pinned.setdefault(pin, OrderedDict())[queue.popitem(last=False)[0]] = None
        for runner in self._pinned:
            if runner in self._free or runner not in self._loads:
                return runner
        return self._least_busy() if queue and self._free else None

    def bind_next(self, runner: _Runner) -> _Task:
        """Bind to the `next_runner` the task that it is due."""
        if runner in self._pinned:
            task, retries = next(iter(self._pinned[runner])), 0
            self._unpin(runner, task)
        else:
            task, (retries, _) = self._queue.popitem(last=False)
        self.bind(task, runner, retries)
        return task

    def shrink(self, task: _Task, share: int) -> None:
        """A task that has just been bound takes only `share` of a place."""
        self._shares[task] = share
        self._give_back(self._bound[task][1], WHOLE - share)

    def finish(self, task: _Task) -> None:
        """Its runner has ended it. Saying so again does nothing."""
        self._abandoned.discard(task)
        if task not in self._bound:
            return
        _, runner = self._bound.pop(task)
        self._give_back(runner, self._shares.pop(task, WHOLE))

    def abandon(self, task: _Task) -> None:
        """Nobody wants its result any more, but its runner has yet to end it."""
        if task in self._bound:
            self._abandoned.add(task)
            if self._bound[task][1] not in self._loads:
                self.finish(task)

    def retry(self, task: _Task, may_have_started: bool) -> bool:
        """Its runner was lost. Queue it again, unless that would take a retry and it has none left."""
        retries, _ = self._bound[task]
        retries -= may_have_started
        self.finish(task)
        if retries >= 0:
            self._queue[task] = retries, None
            self._queue.move_to_end(task, last=False)
        return retries >= 0

    def is_stalled(self) -> bool:
        """Whether tasks wait, and every runner, if there is any, is full of abandoned ones."""
        return not self._free and len(self._bound) == len(self._abandoned) and bool(self._queue)

    def _give_back(self, runner: _Runner, share: int) -> None:
        if load := self._loads.get(runner):
            load.taken -= share
            if load.taken < load.capacity:
                self._free[runner] = load

    def _least_busy(self) -> _Runner:
        free = self._free
        if len(free) == 1:
            return next(iter(free))
        return min(free, key=lambda runner: (free[runner].taken, free[runner].chosen, free[runner].position))

    def _unpin(self, runner: _Runner, task: _Task) -> None:
        del self._pinned[runner][task]
        if not self._pinned[runner]:
            del self._pinned[runner]
