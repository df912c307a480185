"""Recognises the training steps that repeat, and has a plain pass follow the record of an earlier one. Pure.

A step ends with its backward pass. The second of a kind is watched, and later ones run on plain tensors.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence

from cudarpc.remat._graph.pool import Pool
from cudarpc.remat._graph.values import OpCall, Reservation, Value
from cudarpc.remat._policies.records import PlainForward, StepRecord, plain_form

MAX_CALLS = 1 << 15
"""A longer step is not recorded, so inference, which has no backward pass, records no more than this."""

_FAULTED = 640 * 1024
"""Under a full CPU budget, torch's own allocations fault their pages in. For results of this many bytes on
average, that costs as much as to bring their calls to remat, which has warm pages."""

_RECORDS_REMEMBERED = 24  # a step has up to three
_VALUES_PER_CALL = 8
_DRIFT = 1 / 128  # of the budget: steps whose constants differ by more than this need plans of their own
_LONGEST_PAUSE = 256  # in backward passes, after those that could not be plain
_FORWARD_TRIES = 3  # in a row
_HEADROOM = 2  # plain activations cannot be evicted, so a step that leaves its plan needs as much room again


class Steps:
    """The follower of one pool's steps."""

    def __init__(self, pool: Pool, budget: int | None, on_cpu: bool = False) -> None:
        self._pool = pool
        self._on_cpu = on_cpu
        self._budget = math.inf if budget is None else budget
        self._known: deque[StepRecord] = deque(maxlen=_RECORDS_REMEMBERED)
        self._after_backward = True
        self._pause = self._next_pause = 0
        self._had_room = False  # in the last step
        self.forward_tries = _FORWARD_TRIES
        self.upcoming: OpCall | None = None
        self._begin(None)

    def _begin(self, step: StepRecord | None) -> None:
        self._step = step
        self._outputs: list[list[Value | None]] = []  # by call; the pool keeps each list current
        self._cost_before = self._pool.replayer.recomputed_cost
        self._watched: int | None = None  # the calls before a backward pass that is watched
        self._plain: StepRecord | None = None  # the known step that a plain pass is following
        self._forms: list[StepRecord] = []  # what a watched step would be on plain tensors

    def ran(self, call: OpCall, outputs: Sequence[Value]) -> None:
        step = self._step
        is_planned = call.reservation is not None and call.reservation.made is not None
        if not (outputs or is_planned) and (
            step is None or self._plain is not None or step.numbers.keys().isdisjoint(call.writes)
        ):
            return  # such as `item()`: steps may differ in these
        if call.backward is not self._after_backward:
            self._turn(call.backward, outputs)
        if (step := self._step) is None:
            return
        step.ran(call, outputs)
        self._outputs.append(call.outputs)
        if self._plain is not None:
            expected = self._plain.calls[len(step.calls) - 1 : len(step.calls)]
            if expected and expected[0][:3] == step.calls[-1][:3]:  # the name, the inputs and the sizes
                step.calls[-1] = expected[0]
            else:
                self.leave_plan()
        if len(step.calls) > MAX_CALLS:
            self.leave_plan()
            self._step, self._outputs = None, []

    def dropped(self, value: Value) -> None:
        if (step := self._step) is None:
            return
        if value in step.numbers:
            step.dropped(value)
        elif value.recipe is None and not value.readers:
            step.older_drops.append((len(step.calls), value.nbytes))

    def watch_forward(self) -> StepRecord | None:
        """The step in which a module is about to run, unless its activations have no hope of being plain."""
        if self._after_backward:
            self._turn(False, ())
        step = self._step
        is_hopeful = self._had_room and self.forward_tries > 0
        return step if step and is_hopeful and len(step.functions) + len(step.scopes) < MAX_CALLS else None

    def begin_forward(self, signature: object) -> PlainForward | None:
        """The plan for the step whose first call of a module has `signature`, if it can be plain."""
        assert self._step is not None
        step, room = self._step, self._budget - self._pool.residence.nbytes
        step.signature = signature
        for known in self._alike(step) if self._pause <= 0 else ():
            fits = known.forward is not None and _HEADROOM * known.forward.peak_bytes <= room
            if fits and known.signature == signature and known.calls[: len(step.calls)] == step.calls:
                self._plain, step.is_plain = known, True
                return known.forward
        return None

    def follows(self, plan: PlainForward) -> bool:
        return self._plain is not None and self._plain.forward is plan

    def repeats(self) -> bool:
        """Whether the backward pass that is about to begin follows the calls of a known step."""
        if self._plain is not None:
            return True
        if self._after_backward or self._step is None or self._step.is_plain or not self._continuations():
            return False
        self._pause -= 1
        return self._pause < 0

    def begin_backward(self, conditions: object) -> bool:
        """Whether a pass that repeats can be plain. If not, it is watched, so that the next one can."""
        assert self._step is not None
        step, following = self._step, self._plain
        step.conditions = conditions
        alike = [each for each in self._continuations() if each.is_plain and each.conditions == conditions]
        if step.signature is not None:  # its forward pass has been noted, and theirs may not have been
            alike = [each for each in alike if each.signature is not None]
        if following is not None:
            if following not in alike:
                self.leave_plan()
        elif (known := next((each for each in alike if each.forward is None), None)) is None:
            self._watched = len(step.calls)
        elif known.fits:
            self._plain, step.is_plain = known, True
        return self._plain is not None

    def reservation_for(self, call: OpCall) -> Reservation | None:
        """That of `call`, if it is the next in the plan of a plain pass."""
        if self._plain is None or self._step is None or len(self._step.calls) >= len(self._plain.calls):
            return None
        expected = self._plain.calls[len(self._step.calls)]
        is_next = expected.name == call.name and expected.inputs == self._step.numbers_of(call.inputs)
        return expected.reservation if is_next else None

    def end_backward(self, gradients: Collection[Value]) -> None:
        """`gradients` are those of the weights, the only results of a pass that may outlive a plain one."""
        step, start = self._step, self._watched
        if self._plain is not None:
            self._next_pause = 0
            if self._plain.forward is not None and self.forward_tries:
                self.forward_tries = _FORWARD_TRIES
        elif step is not None and start is not None:
            kinds = (False, True) if step.scopes and self.forward_tries else (False,)
            self._forms = [form for kind in kinds if (form := plain_form(step, start, gradients, kind))]
            if self._on_cpu and self._pool.replayer.recomputed_cost > self._cost_before:
                self._forms = [
                    each for each in self._forms if sum(each.unseen) <= _FAULTED * len(each.unseen)
                ]
            if not self._forms:
                self.leave_plan()
        self._watched = self._plain = None

    def leave_plan(self) -> None:
        """Give up on a pass that is watched or plain. The more often that happens, the later the next try."""
        if (left := self._plain) is not None:
            self.forward_tries = max(0, self.forward_tries - (left.forward is not None))
            for each in [*self._known]:  # both forms of the step, so that it is watched again
                if each.is_plain and (each.signature, each.conditions) == (left.signature, left.conditions):
                    self._known.remove(each)
        elif self._watched is None:
            return
        self._watched = self._plain = None
        self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)

    def _turn(self, backward: bool, first_outputs: Sequence[Value]) -> None:
        """A new step looks at every value. Where threads mix their passes, that must not be every call."""
        self._after_backward = backward
        if backward:
            return
        self.leave_plan()
        step, residence = self._step, self._pool.residence
        live = len(residence.values) + len(self._pool.history.values)
        if step is not None and not step.is_plain and len(step.calls) * _VALUES_PER_CALL < live:
            return
        if step is not None and not residence.offloading.active:
            self._learn(step, self._pool.replayer.recomputed_cost - self._cost_before)
        constants = [v for v in residence.values if (v.recipe is None or v.pinned) and v not in first_outputs]
        self._begin(StepRecord(sum([value.nbytes for value in constants])))

    def _learn(self, step: StepRecord, cost: float) -> StepRecord | None:
        """Remember `step`, which recomputed `cost`. Returns the record that stands for it."""
        step.numbers.clear()  # the record outlives its values
        self._had_room = not cost
        same = (each for each in self._alike(step) if each.calls == step.calls)
        known = next((each for each in same if not each.is_plain or each.conditions == step.conditions), None)
        if known is not None:
            self._known.remove(known)
        elif step.is_plain:  # it left its plan
            return None
        for form in self._forms:
            form.online_cost = max(cost, known.online_cost if known else 0)
        if known is None or (known.evictions is None and not known.is_plain):
            step.repeated, step.online_cost = known is not None, cost
            known = step
        self._known.extendleft([known, *self._forms])
        return known

    def _continuations(self) -> list[StepRecord]:
        """The known steps that had a backward pass at this point."""
        assert self._step is not None
        calls, now = self._step.calls, len(self._step.calls)
        longer = (each for each in self._alike(self._step) if now < len(each.calls))
        return [each for each in longer if each.calls[now].backward and each.calls[:now] == calls]

    def _alike(self, step: StepRecord) -> list[StepRecord]:
        """The known steps with about as many constants. Those with a plain pass come first."""
        drift = self._budget * _DRIFT
        alike = [each for each in self._known if abs(each.constant_bytes - step.constant_bytes) <= drift]
        return sorted(alike, key=lambda each: not each.is_plain)
