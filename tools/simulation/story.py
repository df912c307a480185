"""The life of a simulated group, fault by fault, with what must hold after each."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cudarpc._proto.group_pb2 import Question
from cudarpc.agent._group.protocol.node import Node
from tools.simulation.world import DEAD_AFTER, Worker, World

_WORKERS_OF_A_HOST = 8
_LONG = 100 * DEAD_AFTER


class Cost(NamedTuple):
    """Of one event, until the group had settled."""

    notes: float
    dials: float
    """Both for each worker."""
    seconds: float


class Story:
    """A fixed group. Each public method is an event, asserts the invariants, and returns its cost."""

    def __init__(self, size: int, seed: int, node_type: type[Node] = Node) -> None:
        self.world = World(seed, node_type)
        self.rng = self.world.rng
        self.size = size
        self.names: dict[str, Worker] = {}

    def live(self) -> list[Worker]:
        return sorted(self.world.running(), key=lambda worker: worker.rank)

    def start(self, rank: int, behind_nat: bool = False) -> Worker:
        worker = Worker(self.world, rank, self.size, f"host{rank // _WORKERS_OF_A_HOST}", behind_nat)
        worker.do(worker.node.ask_for_welcome)
        return worker

    def join(self, hidden: Iterable[int] = ()) -> Cost:
        """The ranks in `hidden` are behind NAT. Rank 0 meets everybody, as the store arranges."""

        def begin() -> None:
            behind_nat = set(hidden)
            first, *others = (self.start(rank, rank in behind_nat) for rank in range(self.size))
            for other in others:
                one, two = (first, other) if first.behind_nat else (other, first)
                one.after(self.rng.random(), functools.partial(one.open_session, two, lambda *_: None))

        return self._settle(begin)

    def kill(self, victims: list[Worker]) -> Cost:
        cost = self._settle(lambda: [victim.stop() for victim in victims])
        self.names = {name: holder for name, holder in self.names.items() if holder.running}
        return cost

    def freeze(self, victims: list[Worker]) -> Cost:
        cost = self._settle(lambda: self.world.freeze(victims))
        self.names = {name: holder for name, holder in self.names.items() if holder.running}
        return cost

    def cut(self, one: Worker, other: Worker) -> Cost:
        """Everybody else keeps both, since the directories are checked."""
        self.world.cut(one, other)
        return self._settle(lambda: self.world.run(2 * DEAD_AFTER))

    def partition(self, side: list[Worker]) -> Cost:
        return self._settle(lambda: self.world.partition(side))

    def restart(self, rank: int) -> Cost:
        """It finds the coordinator in the store, and is welcomed only when everybody knows it."""
        others = [worker for worker in self.live() if not worker.side]

        def begin() -> None:
            worker = self.start(rank)
            worker.do(lambda: worker.open_session(others[0], lambda *_: None))
            self.world.run(_LONG, lambda: worker.node.welcomed)
            assert all(other.knows(worker) for other in others), "welcomed before all knew it"

        return self._settle(begin)

    def call(self, calls: int, further: int = 0) -> Cost:
        def begin() -> None:
            self._start_calls(calls, further)
            self.world.run(_LONG, lambda: not self.world.calls_under_way)
            assert not self.world.calls_under_way, "a call never ended"

        return self._settle(begin)

    def claim(self, name: str, claimants: list[Worker]) -> int:
        """Exactly one of them gets the name, unless it is held. Returns how many notes that took."""
        before = self.world.traffic["notes"]
        answers = self._ask(claimants, lambda: Question(claim=name))
        assert len(set(answers)) == 1 and len(answers[0]) == 1, f"the name {name} has holders {answers}"
        holder = self.world.workers[answers[0][0]]
        assert holder.running, "a name outlived its holder"
        if name in self.names and self.names[name].side != holder.side:  # both sides may give it out
            del self.names[name]
        assert self.names.setdefault(name, holder) is holder, "a held name was given out again"
        return self.world.traffic["notes"] - before

    def find_names(self) -> int:
        """Each held name is found by a worker on its side. Returns how many notes that took."""
        before, live = self.world.traffic["notes"], self.live()
        for name, holder in self.names.items():
            asker = self.rng.choice([worker for worker in live if worker.side == holder.side])
            assert self._ask([asker], functools.partial(Question, find=name)) == [(holder.id,)], (
                "a name was lost"
            )
        return self.world.traffic["notes"] - before

    def shut_down(self, calls: int = 0, victims: Iterable[Worker] = ()) -> Cost:
        """Calls that lead to calls are under way, and `victims` die, while all get ready to stop."""
        world, live = self.world, self.live()
        before, start = world.traffic.copy(), world.now
        for worker in live:
            worker.after(self.rng.random(), worker.node.get_ready_to_stop)
        world.run(0.9)
        self._start_calls(calls, further=20)
        for victim in victims:
            victim.after(self.rng.random() / 2, victim.stop)
        world.run(_LONG, lambda: not world.running())
        assert not world.running(), "a worker never finished"
        return self._cost(world.traffic - before, world.now - start, len(live))

    def sessions(self) -> float:
        """For each worker."""
        live = self.live()
        return sum(len(worker.sessions) for worker in live) / 2 / len(live)

    def _start_calls(self, calls: int, further: int) -> None:
        live = [worker for worker in self.live() if not worker.node._ready or worker.activity() is None]
        everybody = self.live()
        for _ in range(calls if live else 0):
            caller = self.rng.choice(live)
            caller.do(functools.partial(caller.call, self.rng.choice(everybody), further))

    def _ask(self, askers: list[Worker], question: Callable[[], Question]) -> list[tuple[bytes, ...]]:
        answers: list[tuple[bytes, ...]] = []
        for asker in askers:
            asker.do(
                functools.partial(asker.node.ask, question(), lambda got: answers.append(tuple(got.workers)))
            )
        self.world.run(_LONG, lambda: len(answers) == len(askers))
        assert len(answers) == len(askers), "a question was never answered"
        return answers

    def _settle(self, event: Callable[[], object]) -> Cost:
        world = self.world
        before, start = world.traffic.copy(), world.now
        event()
        sides = collections.defaultdict(list)
        for worker in self.live():
            sides[worker.side].append(worker)
        members = {side: {worker.id for worker in workers} for side, workers in sides.items()}

        def agree() -> bool:
            return all(_agree(workers, members[side]) for side, workers in sides.items())

        world.run(_LONG, agree)
        seconds = world.now - start
        world.run(3 * DEAD_AFTER)
        assert agree(), "the workers of a side do not all list exactly that side, under its lowest rank"
        return self._cost(world.traffic - before, seconds, len(self.live()))

    def _cost(self, traffic: collections.Counter[str], seconds: float, workers: int) -> Cost:
        return Cost(traffic["notes"] / workers, traffic["dials"] / workers, seconds)


def _agree(side: list[Worker], members: set[bytes]) -> bool:
    checked = set()
    for worker in side:
        node = worker.node
        if not (node.welcomed and node.route and node.route.coordinator.id == side[0].id):
            return False
        if node.directory not in checked and node.directory.members.keys() != members:
            return False
        checked.add(node.directory)
    return True
