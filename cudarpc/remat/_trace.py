"""Records what a program asks of a pool, and runs the record again under any policy, without tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudarpc.remat._graph import Call, Value
from cudarpc.remat._policy import Policy
from cudarpc.remat._pool import Pool


@dataclass(frozen=True)
class Run:
    """One call. Values are numbered in the order in which they are made."""

    name: str
    inputs: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    cost: float = 1.0
    replayable: bool = True
    expensive: bool = False
    backward: bool = False


@dataclass(frozen=True)
class Drop:
    value: int


Trace = list[Run | Drop]


class Recorder:
    """An observer of `pool`. Whatever is in memory at the start enters the trace as a constant."""

    def __init__(self, pool: Pool) -> None:
        self.trace: Trace = []
        self._numbers: dict[Value, int] = {}
        self._count = 0
        for value in pool.residence.values:
            if value.held:
                self._number(value)

    def ran(self, call: Call, outputs: Sequence[Value]) -> None:
        inputs, writes = (tuple(map(self._number, values)) for values in (call.inputs, call.writes))
        sizes = tuple(value.nbytes for value in outputs)
        self.trace.append(
            Run(call.name, inputs, sizes, writes, call.cost, call.replayable, call.expensive, call.backward)
        )
        for value in outputs:
            self._add(value)

    def dropped(self, value: Value) -> None:
        if value in self._numbers:
            self.trace.append(Drop(self._numbers.pop(value)))

    def _number(self, value: Value) -> int:
        if value not in self._numbers:
            self.trace.append(Run("constant", sizes=(value.nbytes,), replayable=False))
            self._add(value)
        return self._numbers[value]

    def _add(self, value: Value) -> None:
        self._numbers[value] = self._count
        self._count += 1


class _NoBytes:
    """A backend with nothing to do."""

    def replay(self, call: Call, outputs: Sequence[Value | None]) -> None: ...

    def overwrite(self, call: Call, output: Value) -> None: ...

    def copy(self, source: Value, target: Value) -> None: ...

    def relocate(self, value: Value) -> None: ...

    def release(self, value: Value) -> None: ...

    def use_arena(self, nbytes: int) -> None: ...

    def back_up(self, value: Value) -> object:
        return True

    def load(self, value: Value) -> None: ...

    def read_ahead(self, value: Value) -> bool:
        return False

    def stage(self, value: Value | None) -> None: ...


class Simulation:
    """A pool without tensors. `pool` has the counts, and `values` every value by its number."""

    def __init__(self, budget: int | None = None, policy: Policy | None = None) -> None:
        self.pool = Pool(_NoBytes(), "the trace")
        self.pool.set_budget(budget, policy)
        self.values: list[Value] = []

    def run(self, trace: Sequence[Run | Drop]) -> None:
        for event in trace:
            if isinstance(event, Drop):
                self.pool.drop(self.values[event.value])
            else:
                self.call(event)

    def call(self, event: Run) -> Call:
        call = Call(
            event.name,
            [self.values[number] for number in event.inputs],
            event.sizes,
            [self.values[number] for number in event.writes],
            replayable=event.replayable,
            expensive=event.expensive,
            backward=event.backward,
        )
        call.cost = event.cost
        outputs = self.pool.begin(call)
        self.pool.commit(call, outputs)
        self.values += outputs
        return call
