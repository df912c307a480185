"""No value is freed while it is held, and every value is freed in the end."""

import itertools

import pytest

from cudarpc._rpc.refs.ledger import Ledger, Note

from .schedules import Network, each_schedule


class World:
    def __init__(self, rng, ledger_class=Ledger):
        self.rng = rng
        self.network = Network(rng)
        self.ledgers = {
            bytes([index]) * 8: ledger_class(bytes([index]) * 8) for index in range(rng.randint(2, 6))
        }
        for ledger, worker in itertools.product(self.ledgers.values(), self.ledgers):
            ledger.meet(worker)
        self.alive_to = {worker: set(self.ledgers) for worker in self.ledgers}
        for ledger in self.ledgers.values():
            ledger.follow(min(self.ledgers))
        self.holds = {worker: [] for worker in self.ledgers}
        self.created, self.freed = {}, set()
        self.numbers = itertools.count()

    def new_id(self, worker):
        return worker + next(self.numbers).to_bytes(8, "little")

    def send(self, sender, receiver, message):
        if receiver == sender:
            self.receive(sender, receiver, message)
        elif receiver in self.ledgers:
            self.network.send(sender, receiver, message)

    def create(self, worker):
        ref, owner = self.new_id(worker), self.rng.choice(list(self.ledgers))
        self.send(worker, owner, ("create", ref))
        self.receive(worker, worker, ("fork", ref, ref, owner))

    def give(self, worker):
        if self.holds[worker]:
            ref, _, owner = self.rng.choice(self.holds[worker])
            fork, to = self.new_id(worker), self.rng.choice(list(self.ledgers))
            self.ledgers[worker].give(ref, fork, owner, to)
            self.send(worker, to, ("fork", ref, fork, owner))

    def drop(self, worker):
        if holds := self.holds[worker]:
            self.ledgers[worker].drop(holds.pop(self.rng.randrange(len(holds)))[1])

    def flush(self, worker):
        ledger = self.ledgers[worker]
        outbox, ledger.outbox[:] = ledger.outbox.copy(), []
        for to, note in outbox:
            self.send(worker, to, ("note", note))

    def die(self, worker):
        if len(self.ledgers) > 1:
            del self.ledgers[worker], self.holds[worker]
            self.network.kill(worker, self.ledgers, ("lost",))

    def deliver(self, _worker=None):
        if message := self.network.deliver():
            self.receive(*message)
        return message

    def receive(self, sender, receiver, message):
        ledger = self.ledgers[receiver]
        match message:
            case "create", ref:
                self.created[ref] = receiver
                ledger.create(ref)
            case "fork", ref, fork, owner:
                ledger.hold(ref, fork, owner)
                self.holds[receiver].append((ref, fork, owner))
            case "note", note:
                ledger.receive(sender, note)
            case _:
                ledger.lose(sender)
                self.alive_to[receiver].remove(sender)
                ledger.follow(min(self.alive_to[receiver]))

    def check(self):
        for ledger in self.ledgers.values():
            self.freed.update(ref for ref in ledger.freed if ref in self.created)
            ledger.freed.clear()
        assert not self.freed & {ref for holds in self.holds.values() for ref, _, _ in holds}, (
            "freed while held"
        )

    def settle(self):
        while any(ledger.outbox for ledger in self.ledgers.values()) or self.network.in_transit():
            for worker in self.ledgers:
                self.flush(worker)
            self.deliver()
            self.check()
        self.check()

    def run(self):
        actions = [self.create, self.give, self.drop, self.flush, self.deliver, self.die]
        weights = [1, 6, 6, 4, 12, self.rng.choice([0, 0.2, 0.6])]
        for action in self.rng.choices(actions, weights, k=120):
            action(self.rng.choice(list(self.ledgers)))
            self.check()
        self.settle()
        for worker, holds in self.holds.items():
            while holds:
                self.drop(worker)
        self.settle()
        assert self.freed >= {ref for ref, owner in self.created.items() if owner in self.ledgers}, "leaked"
        assert all(ledger.is_empty() for ledger in self.ledgers.values()), "bookkeeping leaked"
        return len(self.freed)


def test_counting_under_delay_reordering_and_death():
    assert sum(each_schedule(lambda rng: World(rng).run())) > 0


class ForgetsToAudit(Ledger):
    def lose(self, worker):
        super().lose(worker)
        self._audits.clear()
        self._inquired.clear()
        self._free_unheld()


class IgnoresAdds(Ledger):
    def receive(self, sender, note):
        if note.kind != Note.KIND_ADD:
            super().receive(sender, note)


class KeepsTheDeadsForks(Ledger):
    def lose(self, worker):
        self._forks[b"nobody"].update(self._forks.pop(worker, {}))
        super().lose(worker)


@pytest.mark.parametrize("mistake", [ForgetsToAudit, IgnoresAdds, KeepsTheDeadsForks])
def test_the_simulation_catches_mistakes(mistake):
    with pytest.raises(AssertionError, match=r"freed while held|leaked"):
        each_schedule(lambda rng: World(rng, mistake).run(), 2000)
