"""Seeded schedules for the pure protocols. Messages are reordered across links, never within one."""

import os
import random
from collections import defaultdict, deque

SCHEDULES = int(os.environ.get("CUDARPC_SCHEDULES", 400))


def each_schedule(simulate, schedules=SCHEDULES):
    """Run `simulate(rng)` for every seed, and return the results."""
    results = []
    for seed in range(schedules):
        try:
            results.append(simulate(random.Random(seed)))
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
    return results


class Network:
    def __init__(self, rng):
        self._rng = rng
        self._links = defaultdict(deque)
        self._speeds = defaultdict(lambda: rng.choice([0.02, 1, 1, 10]))

    def send(self, sender, receiver, message):
        self._links[sender, receiver].append(message)

    def in_transit(self):
        return [(*link, message) for link, queue in self._links.items() for message in queue]

    def deliver(self):
        """(sender, receiver, message), or None if nothing is in transit."""
        busy = [link for link, queue in self._links.items() if queue]
        if not busy:
            return None
        (link,) = self._rng.choices(busy, [self._speeds[link] for link in busy])
        return *link, self._links[link].popleft()

    def kill(self, victim, survivors, notice):
        """Its unsent messages are lost. Each survivor gets `notice` after those that were sent."""
        for (sender, receiver), queue in self._links.items():
            keep = (
                0
                if receiver == victim
                else self._rng.randint(0, len(queue))
                if sender == victim
                else len(queue)
            )
            while len(queue) > keep:
                queue.pop()
        for survivor in survivors:
            self.send(victim, survivor, notice)
