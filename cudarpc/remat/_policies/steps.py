"""The default policy: a plan for each training step that has been seen twice, and DTR for all else. Pure.

A step ends with its backward pass. A plan is only advice on whom to evict, so a wrong one can cost time
but never a value or a byte of the budget.
"""

from collections import deque
from collections.abc import Sequence

from cudarpc.remat._graph.pool import Pool
from cudarpc.remat._graph.trace import Drop, Recorder, Run, Trace, interleave
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._policies.dtr import Dtr
from cudarpc.remat._policies.planner import Eviction, plan

MAX_CALLS = 1 << 15
"""A longer step is not recorded, so inference, which has no backward pass, records no more than this."""

DRIFT = 1 / 128
"""Of the budget: steps whose constants differ by more than this need plans of their own."""

TOLERANCE = 1.25
"""A plan that recomputes this many times as much as DTR did is given up."""

_STEPS_REMEMBERED = 8
_VALUES_PER_CALL = 8


class _StepRecord(Recorder):
    """The record of one step. It numbers its own values. Older ones are just so many constant bytes."""

    def __init__(self, constant_bytes: int) -> None:
        super().__init__()
        self.constant_bytes = constant_bytes
        self.older_drops: list[tuple[int, int]] = []  # the calls so far, and the bytes
        self.repeated = False
        self.online_cost = 0.0  # what was recomputed without a plan
        self.evictions: list[Eviction] | None = None  # the plan, once it has been made

    def make_plan(self, budget: int) -> list[Eviction]:
        # One call in front makes the older constants: each that is dropped, and the rest in one piece.
        older = [nbytes for _, nbytes in self.older_drops]
        older.append(max(0, self.constant_bytes - sum(older)))
        first = len(older)
        drops = [(position, number) for number, (position, _) in enumerate(self.older_drops)]
        drops += [(position, first + number) for position, number in self.drops]

        def shifted(numbers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(first + number for number in numbers if number >= 0)

        calls = [run._replace(inputs=shifted(run.inputs), writes=shifted(run.writes)) for run in self.calls]
        trace: Trace = [Run("constants", sizes=tuple(older), replayable=False)]
        trace += interleave(calls, [drop for drop in drops if drop[0] < len(calls)])
        # What outlives the backward pass is read soon: by the user, or to cut its history off the weights.
        made = sum(len(event.sizes) for event in trace if isinstance(event, Run))
        dropped = {event.value for event in trace if isinstance(event, Drop)}
        trace += [Run("read", (number,)) for number in range(made) if number not in dropped]
        found = plan(trace, budget)
        return [Eviction(e.during - 1, e.maker - 1, e.output) for e in found.evictions] if found else []


class Planned:
    """The eviction policy that follows plans. While there is one, or room, DTR is not kept up to date."""

    name = "dtr"
    arena_bytes = 0

    def __init__(self, pool: Pool, budget: int) -> None:
        self._pool = pool
        self._budget = budget
        self._known: deque[_StepRecord] = deque(maxlen=_STEPS_REMEMBERED)
        self._after_backward = True
        self.upcoming: OpCall | None = None
        self._begin(None)

    def _begin(self, step: _StepRecord | None) -> None:
        self._step = step
        self._outputs: list[list[Value | None]] = []  # by call; the pool keeps each list current
        self._cost_before = self._pool.replayer.recomputed_cost
        self._candidates = [each for each in self._alike(step) if each.repeated] if step else []
        self._checked = 0  # the calls in which all candidates are known to agree with this step
        self._followed: _StepRecord | None = None
        self._next = 0  # in the plan that is followed
        self._taken: list[Value] = []
        self._online: Dtr | None = None

    def ran(self, call: OpCall, outputs: Sequence[Value]) -> None:
        if not outputs and (self._step is None or self._step.numbers.keys().isdisjoint(call.writes)):
            return  # such as `item()`: steps may differ in these
        if call.backward is not self._after_backward:
            self._after_backward = call.backward
            if not call.backward and self._may_end():
                self._next_step(outputs)
        if (step := self._step) is None:
            return
        step.ran(call, outputs)
        self._outputs.append(call.outputs)
        if len(step.calls) > MAX_CALLS:
            self._step, self._outputs = None, []

    def dropped(self, value: Value) -> None:
        if (step := self._step) is None:
            return
        if value in step.numbers:
            step.dropped(value)
        elif value.recipe is None and not value.readers:
            step.older_drops.append((len(step.calls), value.nbytes))

    def skip_step(self) -> None:
        self._after_backward = False
        self._begin(None)

    def end_step(self) -> None:
        self._after_backward = True

    def update(self, value: Value) -> None:
        if self._online is not None:
            self._online.update(value)

    def place(self, value: Value, expensive: bool) -> bool:
        return True

    def hand_over(self, old: Value, new: Value) -> None:
        pass

    def compact(self) -> Sequence[Value]:
        return ()

    def choose_victims(self, nbytes: int, now: int) -> Sequence[Value]:
        if (victim := self._planned_victim()) is not None:
            self._pool.residence.planned_evictions += 1
            self._taken.append(victim)
            return (victim,)
        if self._online is None:
            self._online = Dtr()
            for value in (*self._pool.residence.values, *self._pool.history.values, *self._taken):
                self._online.update(value)
        return self._online.choose_victims(nbytes, now)

    def _planned_victim(self) -> Value | None:
        if self._step is None or (evictions := self._plan_for(self._step)) is None:
            return None
        while self._next < len(evictions) and evictions[self._next].during <= len(self._outputs):
            _, maker, index = evictions[self._next]
            self._next += 1
            # The real call has no such output if it failed to leave a recipe.
            for victim in self._outputs[maker][index : index + 1]:
                if victim is not None and victim.evictable:
                    return victim
        return None

    def _plan_for(self, step: _StepRecord) -> list[Eviction] | None:
        """The plan of a known step that began as `step` has, as far as the call that now wants room."""
        if not self._candidates or self.upcoming is None:
            return None
        checked, now = self._checked, len(step.calls)
        self._checked, fresh = now, step.calls[checked:]
        upcoming = self.upcoming.name, step.numbers_of(self.upcoming.inputs)
        self._candidates = [each for each in self._candidates if each.calls[checked:now] == fresh]
        for known in self._candidates:
            if now < len(known.calls) and known.calls[now][:2] == upcoming:
                if known.evictions is None:
                    known.evictions = known.make_plan(self._budget)
                if known is not self._followed:
                    self._followed, self._next = known, sum(each.during < now for each in known.evictions)
                return known.evictions
        return None

    def _may_end(self) -> bool:
        """A new step looks at every value. Where threads mix their passes, that must not be every call."""
        live = len(self._pool.residence.values) + len(self._pool.history.values)
        return self._step is None or len(self._step.calls) * _VALUES_PER_CALL >= live

    def _next_step(self, first_outputs: Sequence[Value]) -> None:
        residence = self._pool.residence
        if self._step is not None and (self._online or self._taken) and not residence.offloading.active:
            self._learn(self._step)
        constants = [v for v in residence.values if (v.recipe is None or v.pinned) and v not in first_outputs]
        self._begin(_StepRecord(sum([value.nbytes for value in constants])))

    def _learn(self, step: _StepRecord) -> None:
        step.numbers.clear()  # the record outlives its values
        cost = self._pool.replayer.recomputed_cost - self._cost_before
        known = next((each for each in self._alike(step) if each.calls == step.calls), None)
        if known is not None:
            self._known.remove(known)
        if known is None or known.evictions is None:
            step.repeated, step.online_cost = known is not None, cost
            known = step
        elif known is self._followed and cost > known.online_cost * TOLERANCE:
            known.evictions = []  # the record lacks something that matters, such as a pin
        self._known.appendleft(known)

    def _alike(self, step: _StepRecord) -> list[_StepRecord]:
        drift = self._budget * DRIFT
        return [each for each in self._known if abs(each.constant_bytes - step.constant_bytes) <= drift]
