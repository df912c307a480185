"""The scheduler's rules, against a plain record of what it has done, under seeded schedules."""

import collections
import itertools

from cudarpc._rpc.tasks.scheduler import WHOLE, Scheduler
from tests.logic.schedules import each_schedule


class World:
    def __init__(self, rng):
        self.random = rng
        self.scheduler = Scheduler()
        self.ids = itertools.count(1)
        self.capacities, self.running, self.pins, self.retries = {}, {}, {}, {}
        self.waiting, self.abandoned, self.withdrawn = [], set(), set()
        self.shares = {}
        self.starts, self.unreceived = collections.Counter(), collections.Counter()

    def load(self, runner):
        return sum(self.shares[task] for task, on in self.running.items() if on == runner)

    def free(self):
        return [runner for runner, capacity in self.capacities.items() if self.load(runner) < capacity]

    def pick(self, among):
        return self.random.choice(list(among)) if among else None

    def join(self):
        if len(self.capacities) < 4:
            runner = f"runner {next(self.ids)}"
            self.capacities[runner] = self.random.randint(1, 3)
            self.scheduler.add_runner(runner, self.capacities[runner])

    def lose(self):
        if runner := self.pick(self.capacities):
            del self.capacities[runner]
            self.scheduler.remove_runner(runner)
            self.running = {
                task: on for task, on in self.running.items() if on != runner or task not in self.abandoned
            }

    def submit(self):
        task, pin = next(self.ids), self.pick(self.capacities) if self.random.random() < 0.2 else None
        self.pins[task], self.retries[task] = pin, 0 if pin else self.random.randint(0, 2)
        self.waiting.append(task)
        if self.random.random() < 0.5 and (runner := self.scheduler.free_runner(pin)):
            self.scheduler.bind(task, runner, self.retries[task])
            self.started(task, runner)
        else:
            self.scheduler.submit(task, self.retries[task], pin)

    def withdraw(self):
        if task := self.pick(self.waiting):
            self.waiting.remove(task)
            self.withdrawn.add(task)
            self.scheduler.withdraw(task)

    def abandon(self):
        if task := self.pick([task for task, on in self.running.items() if on in self.capacities]):
            self.abandoned.add(task)
            self.scheduler.abandon(task)

    def end(self):
        if task := self.pick(self.running):
            if self.running.pop(task) in self.capacities:
                self.scheduler.finish(task)
                return
            may_have_started = bool(self.pins[task]) or self.random.random() < 0.7
            self.unreceived[task] += not may_have_started
            is_retried = self.scheduler.retry(task, may_have_started)
            assert is_retried == (self.starts[task] - self.unreceived[task] <= self.retries[task])
            if is_retried:
                self.waiting.insert(0, task)

    def bind(self):
        while runner := self.scheduler.next_runner():
            self.started(self.scheduler.bind_next(runner), runner)
        unpinned = [task for task in self.waiting if not self.pins[task]]
        assert not (unpinned and self.free()), "a runner idles while a task waits"
        if not any(self.pins[task] for task in self.waiting):
            stuck = not self.free() and self.abandoned.issuperset(self.running)
            assert self.scheduler.is_stalled() == bool(unpinned and stuck)

    def started(self, task, runner):
        earlier, pin = self.waiting[: self.waiting.index(task)], self.pins[task]
        if pin:
            assert runner == pin
            assert runner in self.free() or runner not in self.capacities
            # Only a task that was running when this one's turn came may be passed.
            assert all(self.pins[each] not in (None, pin) or self.starts[each] for each in earlier)
        else:
            assert runner in self.free()
            assert self.load(runner) == min(map(self.load, self.free()))
            assert all(self.pins[each] not in (None, runner) for each in earlier)
        self.waiting.remove(task)
        self.running[task] = runner
        self.starts[task] += 1
        self.shares[task] = self.random.choice([1, 1, 1, 0.5, 0.25])
        if self.shares[task] < 1:
            self.scheduler.shrink(task, int(self.shares[task] * WHOLE))


def test_the_rules_hold_and_every_task_runs():
    def simulate(rng):
        world = World(rng)
        weights = {"join": 2, "lose": 1, "submit": 8, "withdraw": 1, "abandon": 1, "end": 6, "bind": 6}
        for step in world.random.choices(list(weights), list(weights.values()), k=120):
            getattr(world, step)()
        world.join()
        while world.waiting or world.running:
            world.bind()
            assert world.running
            world.end()
        assert all(world.starts[task] or task in world.withdrawn for task in world.pins)
        assert not any(
            vars(world.scheduler)[name] for name in ("_queue", "_pinned", "_bound", "_shares", "_abandoned")
        )

    each_schedule(simulate)


def test_idle_runners_take_turns_from_the_first_position():
    scheduler, chosen = Scheduler(), []
    for position, runner in reversed(list(enumerate("abc"))):
        scheduler.add_runner(runner, 1, position)
    for task in range(6):
        chosen.append(scheduler.free_runner())
        scheduler.bind(task, chosen[-1])
        scheduler.finish(task)
    assert chosen == list("abcabc")
