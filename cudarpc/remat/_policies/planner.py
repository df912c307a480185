"""Plans the evictions of a step whose every call is known. Pure.

The step is simulated under a few policies that can see its future, and the victims of the one that
recomputes least are the plan.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cudarpc.remat._graph.errors import BudgetError
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._graph.trace import Drop, Run, Simulation, Trace
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._policies.dtr import Dtr

# How much it counts that a victim stays away for long. Which is best depends on the model and the budget.
_EXPONENTS = (0.5, 1.0, 0.15)
_SHORT_TRACE = 4096  # calls: these can afford to score more values than DTR does
_LARGE_SAMPLE = 160
_NEIGHBOURS_CONSIDERED = 64


class Eviction(NamedTuple):
    """One step of a plan: in the call numbered `during`, the `output` of the call `maker` leaves."""

    during: int
    maker: int
    output: int


class Plan(NamedTuple):
    """The evictions of one step, and what they make it recompute."""

    evictions: list[Eviction]
    recomputed_cost: float
    simulation: Simulation | None = None


def plan(
    trace: Trace, budget: int, simulate: Callable[[int, Policy], Simulation] = Simulation
) -> Plan | None:
    """None if the trace does not fit in `budget`. Its calls are numbered from 0, leaving out the drops."""
    best = None
    for policy in (*(_Foresight(trace, exponent) for exponent in _EXPONENTS), _Rehearsal(trace)):
        best = (
            policy.rehearse(simulate(budget, policy), math.inf if best is None else best.recomputed_cost)
            or best
        )
        if best is not None and not best.evictions:
            break
    return best


def fits(trace: Trace, budget: int, simulate: Callable[[int, Policy], Simulation]) -> bool:
    """Whether DTR gets through the trace."""
    policy = _Rehearsal(trace)
    return budget > 0 and policy.rehearse(simulate(budget, policy), math.inf) is not None


class _Rehearsal(Dtr):
    """Plain DTR, noting its victims. So a plan is never worse than having none."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._now = 0  # the number of the current call
        self._numbers: dict[Value, int] = {}
        self._makers: dict[OpCall, int] = {}
        self._evictions: list[Eviction] = []

    def rehearse(self, simulation: Simulation, cost_to_beat: float) -> Plan | None:
        for event in self._trace:
            if isinstance(event, Drop):
                simulation.run([event])
                continue
            first = len(simulation.values)
            try:
                self._makers[simulation.call(event)] = self._now
            except BudgetError:
                return None
            if simulation.pool.replayer.recomputed_cost >= cost_to_beat:
                return None
            self._numbers.update((value, n) for n, value in enumerate(simulation.values[first:], first))
            self._now += 1
        return Plan(self._evictions, simulation.pool.replayer.recomputed_cost, simulation)

    def choose_victims(self, nbytes: int, now: int) -> Sequence[Value]:
        victims = super().choose_victims(nbytes, now)
        for victim in victims:
            assert victim.recipe is not None
            index = victim.recipe.outputs.index(victim)
            self._evictions.append(Eviction(self._now, self._makers[victim.recipe], index))
        return victims


class _Foresight(_Rehearsal):
    """DTR with facts for its two guesses: when a value is next needed, and what it will cost then."""

    def __init__(self, trace: Trace, exponent: float) -> None:
        super().__init__(trace)
        self._exponent = exponent
        self._reads: dict[int, list[int]] = {}  # by value: the calls that use it
        self._ends: dict[int, int] = {}  # by value: the first call after it is dropped
        self._length = 0
        for event in trace:
            if isinstance(event, Run):
                for number in (*event.inputs, *event.writes):
                    self._reads.setdefault(number, []).append(self._length)
                self._length += 1
            else:
                self._ends[event.value] = self._length
        if self._length <= _SHORT_TRACE:
            self.sample_size = _LARGE_SAMPLE

    def _cheapest(self, candidates: Iterable[Value], now: int) -> Value | None:
        cheapest, lowest = None, math.inf
        for value in candidates:
            assert value.recipe is not None
            if value.locks:
                continue
            needed = self._next_need(value)
            if needed is None:
                return value
            weight = value.nbytes * (needed - self._now + 0.1) ** self._exponent
            score = self._cost_at(needed, value.recipe, lowest * weight) / weight
            if score < lowest:
                cheapest, lowest = value, score
        return cheapest

    def _next_need(self, value: Value) -> int | None:
        """The next call that reads `value`, or something evicted that is made from it."""
        soonest, found = self._length, [value]
        for each in found:
            if each.held:
                reads = self._reads.get(self._numbers[each], ())
                if reads and reads[-1] >= self._now:
                    soonest = min(soonest, reads[bisect.bisect_left(reads, self._now)])
            for reader in each.readers:
                found += [out for out in reader.outputs if out and not out.resident and out not in found]
                if len(found) > _NEIGHBOURS_CONSIDERED:
                    return soonest
        return soonest if soonest < self._length else None

    def _cost_at(self, needed: int, recipe: OpCall, enough: float) -> float:
        """Of `recipe` and of its inputs that are evicted now or dropped by then. Stops at `enough`."""
        cost, calls = 0.0, [recipe]
        for call in calls:
            cost += call.cost
            if cost >= enough or len(calls) > _NEIGHBOURS_CONSIDERED:
                break
            for value in call.inputs:
                if value.recipe is not None and value.recipe not in calls:
                    dropped = value.held and self._ends.get(self._numbers[value], self._length) <= needed
                    if dropped or not value.resident:
                        calls.append(value.recipe)
        return cost
