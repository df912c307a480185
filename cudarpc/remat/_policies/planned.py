"""The policy for training: a plan for each step that has been seen twice, and DTR for all else. Pure.

A plan's victims are only advice, so a wrong one can cost time but never a value or a byte of the budget.
"""

from collections.abc import Sequence

from cudarpc.remat._graph.values import Value
from cudarpc.remat._policies.dtr import Dtr
from cudarpc.remat._policies.planner import Eviction, plan
from cudarpc.remat._policies.records import StepRecord, trace_of
from cudarpc.remat._policies.steps import Steps

_TOLERANCE = 1.25  # a plan that recomputes this many times as much as DTR did is given up


class Planned(Steps):
    """The eviction policy that follows plans. While there is one, or room, DTR is not kept up to date."""

    name = "dtr"
    arena_bytes = 0

    def _begin(self, step: StepRecord | None) -> None:
        super()._begin(step)
        known = self._alike(step) if step else []
        self._candidates = [each for each in known if each.repeated and each.forward is None]
        self._checked = 0  # the calls in which all candidates are known to agree with this step
        self._followed: StepRecord | None = None
        self._next = 0  # in the plan that is followed
        self._taken: list[Value] = []
        self._online: Dtr | None = None

    def _learn(self, step: StepRecord, cost: float) -> StepRecord | None:
        known = super()._learn(step, cost)
        if known is not None and known is self._followed and cost > known.online_cost * _TOLERANCE:
            known.evictions = []  # the record lacks something that matters, such as a pin
        return known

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

    def _plan_for(self, step: StepRecord) -> list[Eviction] | None:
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
                    found = plan(trace_of(known), int(self._budget))
                    evictions = found.evictions if found else []  # the trace has one call in front
                    known.evictions = [Eviction(e.during - 1, e.maker - 1, e.output) for e in evictions]
                    known.fits = found is not None
                if not known.fits:
                    continue
                if known is not self._followed:
                    self._followed, self._next = known, sum(each.during < now for each in known.evictions)
                return known.evictions
        return None
