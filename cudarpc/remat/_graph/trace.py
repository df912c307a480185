"""Records what a program asks of a pool, and runs the record again under any policy, without tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._graph.pool import Pool
from cudarpc.remat._graph.values import OpCall, Value


class Run(NamedTuple):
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
    """The user lets go of a value."""

    value: int


Trace = list[Run | Drop]


class Recorder:
    """A pool observer that records calls and drops, with numbers in place of values.

    Given a `pool`, values that are older than the record enter it as constants. Otherwise each stands there
    as a negative number that tells only its size.
    """

    def __init__(self, pool: Pool | None = None) -> None:
        self.calls: list[Run] = []
        self.drops: list[tuple[int, int]] = []  # the calls so far, and the value's number
        self.numbers: dict[Value, int] = {}  # of the values that are still held
        self._count = 0
        self._includes_older = pool is not None
        if pool is not None:
            self.numbers_of([value for value in pool.residence.values if value.held])

    @property
    def trace(self) -> Trace:
        return interleave(self.calls, self.drops)

    def ran(self, call: OpCall, outputs: Sequence[Value]) -> None:
        inputs, writes = self.numbers_of(call.inputs), self.numbers_of(call.writes) if call.writes else ()
        run = (
            call.name, inputs, tuple(call.sizes), writes, call.cost,
            call.replayable, call.expensive, call.backward,
        )  # fmt: skip
        self._add(tuple.__new__(Run, run), outputs)  # the generated constructor takes twice as long

    def dropped(self, value: Value) -> None:
        if value in self.numbers:
            self.drops.append((len(self.calls), self.numbers.pop(value)))

    def numbers_of(self, values: Sequence[Value]) -> tuple[int, ...]:
        numbers = self.numbers
        if self._includes_older:
            for value in values:
                if value not in numbers:
                    self._add(Run("constant", sizes=(value.nbytes,), replayable=False), [value])
        return tuple([numbers.get(value, ~value.nbytes) for value in values])

    def _add(self, run: Run, outputs: Sequence[Value]) -> None:
        self.calls.append(run)
        for value in outputs:
            self.numbers[value] = self._count
            self._count += 1


def interleave(calls: Sequence[Run], drops: Sequence[tuple[int, int]]) -> Trace:
    """A trace of `calls`, with each drop after as many of them as it says."""
    after: dict[int, list[Drop]] = {}
    for position, number in drops:
        after.setdefault(position, []).append(Drop(number))
    trace: Trace = [*after.get(0, ())]
    for position, call in enumerate(calls, 1):
        trace += [call, *after.get(position, ())]
    return trace


class NoBytes:
    """A backend with nothing to do."""

    def replay(self, call: OpCall, outputs: Sequence[Value | None]) -> None: ...

    def overwrite(self, call: OpCall, output: Value) -> None: ...

    def copy(self, source: Value, target: Value) -> None: ...

    def relocate(self, value: Value) -> None: ...

    def release(self, value: Value) -> None: ...

    def use_arena(self, nbytes: int) -> None: ...

    def back_up(self, value: Value, ahead: bool = False) -> object:
        return None if ahead else True

    def await_backing(self, value: Value) -> None: ...

    def load(self, value: Value) -> None: ...

    def read_ahead(self, value: Value) -> bool:
        return False

    def stage(self, value: Value | None) -> None: ...


class Simulation:
    """A pool without tensors. `pool` has the counts, and `values` every value by its number."""

    def __init__(
        self, budget: int | None = None, policy: Policy | None = None, backend: NoBytes | None = None
    ) -> None:
        self.pool = Pool(backend or NoBytes(), "the trace")
        self.pool.set_budget(budget, policy)
        self.values: list[Value] = []

    def run(self, trace: Sequence[Run | Drop]) -> None:
        for event in trace:
            if isinstance(event, Drop):
                self.pool.drop(self.values[event.value])
            else:
                self.call(event)

    def call(self, event: Run) -> OpCall:
        call = OpCall(
            event.name,
            [self.values[number] for number in event.inputs],
            event.sizes,
            [self.values[number] for number in event.writes],
            replayable=event.replayable,
            expensive=event.expensive,
            backward=event.backward,
        )
        call.cost = event.cost
        outputs = self.begin(call)
        self.pool.commit(call, outputs)
        self.values += outputs
        return call

    def begin(self, call: OpCall) -> list[Value]:
        return self.pool.begin(call)
