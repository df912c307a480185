"""`remat.profile`: what some steps need, and what a budget would cost them, without trying each budget."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cudarpc._base.sizes import format_size, parse_size
from cudarpc.remat._frontend.arguments import Device, engine_of
from cudarpc.remat._graph.demand import Demand
from cudarpc.remat._graph.errors import BudgetError
from cudarpc.remat._graph.trace import Recorder, Run, Simulation, Trace
from cudarpc.remat._graph.values import Value
from cudarpc.remat._policies.steps import Planned

_MARGIN = 1.01  # history is cut at other moments under another budget
_BACKWARD_COST = 2  # in forward passes: its operators leave no recipes, and so have no costs of their own
_MOST_SHOWN = 10.0  # the table gives up on a budget that recomputes more than this
_ROWS = (0.75, 0.5, 0.25, 0.1, 0.0)  # of the way from the minimum to the peak


@dataclass(frozen=True)
class _ProfiledBlock:
    """The trace of a profile's block, and its figures."""

    trace: Trace
    anchored: frozenset[int] | None
    """With offloading, the numbers of the values that stay all the same."""
    peak_bytes: int
    minimum_bytes: int


class Profile:
    """What `profile` found. It can be read once the block has ended."""

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._finished: _ProfiledBlock | None = None

    @property
    def peak_bytes(self) -> int:
        """What the steps need with no eviction."""
        return self._record.peak_bytes

    @property
    def minimum_bytes(self) -> int:
        """A budget at which the steps, and more like them, are sure to run."""
        return self._record.minimum_bytes

    def recompute_at(self, budget: int | float | str) -> float:
        """The extra compute under `budget`, as a share of the steps' own. It is `inf` if they do not fit."""
        return self._simulate(parse_size(budget, "The remat budget"), math.inf)

    def __repr__(self) -> str:
        if self._finished is None:
            return f"A profile of {self._device_name}, whose block has not ended"
        least, peak = self.minimum_bytes, self.peak_bytes
        budgets = (
            [peak, *(least + int((peak - least) * share) for share in _ROWS)] if least < peak else [least]
        )
        lines = [f"{self._device_name:<14}{'budget':>12}{'recomputed':>13}"]
        for budget in dict.fromkeys(budgets):
            share = self._simulate(budget, _MOST_SHOWN)
            label = "minimum" if budget == least else "peak" if budget == peak else ""
            cost = f"{share:.0%}" if share <= _MOST_SHOWN else f"over {_MOST_SHOWN:.0%}"
            lines.append(f"{label:<14}{format_size(budget):>12}{cost:>13}")
        return "\n".join(lines)

    @property
    def _record(self) -> _ProfiledBlock:
        if self._finished is None:
            raise RuntimeError("A profile can be read only after its `with` block has ended without an error")
        return self._finished

    def _simulate(self, budget: int, enough: float) -> float:
        record, simulation = self._record, Simulation()
        pool = simulation.pool
        pool.set_budget(budget, Planned(pool, budget))
        if record.anchored is not None:
            pool.residence.offloading.add_weight(Value(0))  # turns it on
        own = _own_cost(record.trace)
        try:
            for event in record.trace:
                first = len(simulation.values)
                simulation.run([event])
                for number, value in enumerate(simulation.values[first:], first):
                    value.anchored = number in (record.anchored or ())
                if pool.replayer.recomputed_cost > enough * own:
                    break
        except BudgetError:
            return math.inf
        return pool.replayer.recomputed_cost / own


@contextmanager
def profile(device: Device = "cpu") -> Iterator[Profile]:
    """Record what every thread does on the remat `device` during the block, under any budget or none."""
    engine = engine_of(device)
    found = Profile(engine.name)
    engine.leave_tape()
    with engine.exclusive() as pool:
        if pool.observer is not None:
            raise RuntimeError(f"{engine.name} is being profiled already")
        pool.observer = recorder = Recorder(pool)
        pool.demand = demand = Demand(pool.residence)
        older = len(recorder.calls)
    try:
        yield found
    finally:
        with engine.exclusive():
            pool.observer = pool.demand = None
            needed, left_over = demand.finish()
            staying = (number for value, number in recorder.numbers.items() if value.anchored or value.pinned)
            anchored = frozenset(staying) if pool.residence.offloading.active else None
    if len(recorder.calls) == older:
        raise RuntimeError(
            f"Nothing ran on {engine.name} in the block. Move the model there with remat.manage(), "
            "or name its device, as in remat.profile('cuda')"
        )
    (simulation := Simulation()).run(recorder.trace)
    peak = simulation.pool.residence.peak_bytes
    minimum = math.ceil(needed * _MARGIN)
    if anchored is None:  # with room for everything, nothing is recomputed
        minimum = min(minimum, peak + left_over)
    found._finished = _ProfiledBlock(recorder.trace, anchored, peak, minimum)


def _own_cost(trace: Trace) -> float:
    calls = [event for event in trace if isinstance(event, Run)]
    forward = sum(call.cost for call in calls if call.replayable)
    return max(1.0, forward * (1 + _BACKWARD_COST * any(call.backward for call in calls)))
