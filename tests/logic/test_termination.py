"""Shutdown is never declared while anything is under way, and is declared once nothing is."""

import pytest

from cudarpc.agent._group.protocol.termination import TerminationDetector

from .schedules import Network, each_schedule

ASKER = b"0"


class World:
    def __init__(self, rng, detector):
        self.rng, self.detector, self.network = rng, detector, Network(rng)
        self.live = [str(index).encode() for index in range(rng.randint(2, 5))]
        self.known_to_asker = set(self.live)
        self.outstanding = {worker: [] for worker in self.live}  # whom it awaits
        self.serving = {worker: [] for worker in self.live}  # whom it owes
        self.counts = dict.fromkeys(self.live, 0)
        self.calls_left = rng.randint(1, 25)
        self.call(rng.choice(self.live))

    def call(self, worker):
        if self.calls_left:
            self.calls_left -= 1
            self.counts[worker] += 1
            self.outstanding[worker].append(to := self.rng.choice(self.live))
            self.network.send(worker, to, ("call",))

    def work(self):
        worker = self.rng.choice(self.live)
        if self.serving[worker]:
            for _ in range(self.rng.choice([0, 1, 1, 2])):
                self.call(worker)
            if (caller := self.serving[worker].pop()) in self.live:
                self.network.send(worker, caller, ("answer",))

    def die(self):
        if len(self.live) > 1:
            self.network.kill(self.live.pop(), self.live, ("lost",))

    def deliver(self):
        sender, worker, message = self.network.deliver() or (None, None, None)
        match message:
            case ("call",):
                self.counts[worker] += 1
                self.serving[worker].append(sender)
            case ("answer",):
                self.outstanding[worker].remove(sender)
            case ("lost",):
                self.outstanding[worker] = [each for each in self.outstanding[worker] if each != sender]
                if worker == ASKER:
                    self.known_to_asker.discard(sender)
                    self.detector.lose(sender)
            case "probe", number:
                busy = self.outstanding[worker] or self.serving[worker]
                self.network.send(worker, ASKER, ("activity", number, None if busy else self.counts[worker]))
            case "activity", number, count:
                self.detector.answer(sender, number, count)

    def run(self):
        weights = [3, 8, self.rng.choice([0, 0.05])]
        for _ in range(100_000):
            if self.detector.answered():
                if self.detector.round and self.detector.finished():
                    # What a dead worker asked for at the last moment is owed to nobody.
                    assert not any(each in self.live for w in self.live for each in self.outstanding[w]), (
                        "early"
                    )
                    return self.detector.round
                number = self.detector.start_round(self.known_to_asker)
                for worker in sorted(self.known_to_asker.intersection(self.live)):
                    self.network.send(ASKER, worker, ("probe", number))
            self.rng.choices([self.work, self.deliver, self.die], weights)[0]()
        raise AssertionError("never finished")


def test_termination_under_delay_reordering_and_death():
    assert min(each_schedule(lambda rng: World(rng, TerminationDetector()).run())) >= 2


class TrustsOneRound(TerminationDetector):
    def finished(self):
        return self.all_idle()


def test_the_simulation_catches_a_mistake():
    with pytest.raises(AssertionError, match="early"):
        each_schedule(lambda rng: World(rng, TrustsOneRound()).run(), 5000)
