"""Turns the log of a step into a schedule: what to free and what to recompute, at each point of it. Pure.

The step is simulated, and what the simulated pool asks of its backend is written down. Playing that back
takes no estimates, recipes or liveness. The results of taped calls are numbered as *slots*. They, and what
is recomputed only on the way, lie in *registers*, of which the first are those of the slots.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cudarpc.remat._graph.errors import budget_error
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._graph.residence import NoRoomError
from cudarpc.remat._graph.trace import Drop, NoBytes, Run, Simulation, Trace
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._policies.log import LoggedCall, Moment, StepLog, choose_taped
from cudarpc.remat._policies.planner import fits, plan


class Replay(NamedTuple):
    """Run the taped call with this number again."""

    call: int
    inputs: list[int]
    outputs: list[int | None]
    """None where an output is not wanted."""
    overwrites: int | None = None
    """In place: the register whose memory becomes that of the output."""


class Copy(NamedTuple):
    """Copy a register that a replay is about to overwrite."""

    source: int
    target: int


Action = int | Replay | Copy
"""A number is a register to free."""


@dataclass
class TapeEvent:
    """A point at which the tape acts, and the memory that the step takes from there to the next."""

    kind: Moment | None
    """None for a taped call."""
    instruction: Any = None
    expected_calls: int = 0
    """How many calls off the tape have made remat tensors before it."""
    actions: list[Action] = field(default_factory=list)
    evictions: int = 0
    replays: int = 0
    replay_bytes: int = 0
    """What to reserve during its actions."""
    reserved_bytes: int = 0
    """What to reserve after them."""
    gradient_bytes: int = 0
    """The part of that for plain gradients."""
    made_bytes: int = 0
    """The sum of all gradients that are made until the next event."""


class TapeSchedule(NamedTuple):
    """How to play a step."""

    events: list[TapeEvent]
    taped: set[LoggedCall]
    slots: dict[int, int]
    """By the numbers of the log."""
    registers: int
    escaping: set[int]
    evicted: set[int]
    unpacks: list[tuple[int, bool]]
    """The saved tensors in the order of their use, each with whether an event begins there."""
    others: list[tuple[str, list[int]]]
    """The outline of each call off the tape that makes remat tensors."""
    recomputed_cost: float


@dataclass
class _Interval:
    """What the rest of the step holds from one event to the next, in the pool and as plain gradients."""

    event: TapeEvent
    pooled: int
    gradients: int
    escaped: int
    most_pooled: int
    released: list[int] = field(default_factory=list)


def make_schedule(log: StepLog, budget: int) -> TapeSchedule | None:
    """None if the step does not fit when only the results of its taped calls can be evicted."""
    taped, escaping = choose_taped(log)
    tracer = _SlotTrace(log, taped, escaping)
    simulate = functools.partial(_Script, tracer=tracer)
    found = taped and plan(tracer.trace, budget, simulate)
    if not found:
        return None
    # A step that leaves its tape cannot evict what the program holds then, nor the copies that recipes read.
    if found.evictions and not fits(tracer.trace, budget - tracer.most_held_bytes, simulate):
        return None
    script = found.simulation
    assert isinstance(script, _Script)
    return TapeSchedule(
        script.events,
        taped,
        tracer.slots,
        script.backend.count,
        {tracer.slots[number] for number in escaping},
        script.backend.evicted,
        tracer.unpacks,
        tracer.others,
        found.recomputed_cost,
    )


class _SlotTrace:
    """Makes a trace of the slots alone, with one call for each event. All else is so many bytes."""

    def __init__(self, log: StepLog, taped: set[LoggedCall], escaping: set[int]) -> None:
        self.trace: Trace = []
        self.slots: dict[int, int] = {}
        self.intervals: list[_Interval] = []
        self.unpacks: list[tuple[int, bool]] = []
        self.others: list[tuple[str, list[int]]] = []
        self._log, self._escaping = log, escaping
        self._pooled, self._constants = set(log.constants), set(log.constants)
        self._gradients: set[int] = set()
        self._staying: set[int] = set()  # in memory to the end, since a recipe or the tape reads them
        self._pooled_bytes, self._gradient_bytes, self._escaped_bytes = log.constant_bytes, 0, 0
        self._held_bytes = self.most_held_bytes = 0  # of the plain activations that the program holds
        self._is_unpacking = False
        for entry in log.entries:
            was_unpacking, self._is_unpacking = self._is_unpacking, False
            if not isinstance(entry, LoggedCall):
                self._mark(entry.kind, entry.number, was_unpacking)
            elif entry in taped:
                self._taped(entry)
            else:
                self._other(entry)

    def _event(self, event: TapeEvent, run: Run) -> None:
        event.expected_calls, event.gradient_bytes = len(self.others), self._gradient_bytes
        pooled = self._pooled_bytes
        self.intervals.append(_Interval(event, pooled, self._gradient_bytes, self._escaped_bytes, pooled))
        self.trace.append(run)

    def _taped(self, call: LoggedCall) -> None:
        older = [number for number in call.inputs if number not in self.slots]
        self._staying.update(older)
        self._count(older)
        inputs, writes = self._slots_of(call.inputs), self._slots_of(call.writes)
        sizes = tuple(self._log.sizes[number] for number in call.outputs)
        self._event(
            TapeEvent(None, call.instruction),
            Run(call.name, inputs, sizes, writes, call.cost, True, call.expensive),
        )
        for number in call.outputs:
            self.slots[number] = len(self.slots)
            self._note_held(number, 1)

    def _other(self, call: LoggedCall) -> None:
        if call.outline is not None:
            self.others.append(call.outline)
        if call.replayable:
            self._staying.update(n for n in call.inputs if n in self._constants or n in self.slots)
        else:
            self._constants.update(call.outputs)
        self._count([n for n in call.inputs if n not in self.slots and n not in self._gradients])
        if not call.backward:
            self._count(call.outputs)
            return
        made, event = sum(self._log.sizes[number] for number in call.outputs), self.intervals[-1].event
        self._gradients.update(call.outputs)
        self._gradient_bytes += made
        event.made_bytes += made
        event.gradient_bytes = max(event.gradient_bytes, self._gradient_bytes)

    def _count(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number not in self._pooled:
                self._pooled.add(number)
                self._pooled_bytes += self._log.sizes[number]
        if self.intervals:
            self.intervals[-1].most_pooled = max(self.intervals[-1].most_pooled, self._pooled_bytes)

    def _mark(self, kind: Moment, number: int, was_unpacking: bool) -> None:
        if kind is Moment.UNPACK:  # a node takes all that it saved before it computes
            self._is_unpacking = True
            self.unpacks.append((number, not was_unpacking))
            if not was_unpacking:
                self._event(TapeEvent(kind), Run("unpack", replayable=False))
            run, value = self.trace[-1], self._log.saved[number]
            if isinstance(run, Run) and value in self.slots:
                self.trace[-1] = run._replace(inputs=(*run.inputs, self.slots[value]))
        elif kind in (Moment.EXIT, Moment.BACKWARD):
            self._event(TapeEvent(kind), Run(kind.name, replayable=False))
        elif number in self._staying:
            pass
        elif kind is Moment.DROP:
            self._drop(number)
        elif number in self.slots:
            self.intervals[-1].released.append(self.slots[number])
            self._note_held(number, -1)

    def _note_held(self, number: int, sign: int) -> None:
        if number in self._escaping:
            self._escaped_bytes += sign * self._log.sizes[number]
        else:
            self._held_bytes += sign * self._log.sizes[number]
            self.most_held_bytes = max(self.most_held_bytes, self._held_bytes)

    def _drop(self, number: int) -> None:
        if number in self.slots:
            self.trace.append(Drop(self.slots[number]))
        elif number in self._gradients:
            self._gradient_bytes -= self._log.sizes[number]
        elif number in self._pooled:
            self._pooled_bytes -= self._log.sizes[number]

    def _slots_of(self, numbers: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.slots[number] for number in numbers if number in self.slots)


class _Scribe(NoBytes):
    """A backend that writes down what it is asked to do. A value's data is the number of its register."""

    def __init__(self, slots: int) -> None:
        self.actions: list[Action] = []
        self.evicted: set[int] = set()
        self.registers: dict[Value, int] = {}
        self.count = slots

    def _register_of(self, value: Value) -> int:
        if value not in self.registers:
            self.registers[value] = self.count
            self.count += 1
        value.data = self.registers[value]
        return self.registers[value]

    def replay(self, call: OpCall, outputs: Sequence[Value | None]) -> None:
        registers = [None if value is None else self._register_of(value) for value in outputs]
        self.actions.append(Replay(call.kernel, [value.data for value in call.inputs], registers))

    def overwrite(self, call: OpCall, output: Value) -> None:
        source = output.data
        inputs = [source if value is call.overwrites else value.data for value in call.inputs]
        self.actions.append(Replay(call.kernel, inputs, [self._register_of(output)], source))

    def copy(self, source: Value, target: Value) -> None:
        target.data = self._register_of(Value(0))  # a slot's own register only ever has its true contents
        self.actions.append(Copy(source.data, target.data))

    def release(self, value: Value) -> None:
        register, value.data = value.data, None
        if register is not None:
            self.actions.append(register)
            if value.held:
                self.evicted.add(register)


class _Script(Simulation):
    """A simulation that fills in the events. What the program holds is a plain tensor, so it is pinned."""

    def __init__(self, budget: int, policy: Policy, tracer: _SlotTrace) -> None:
        self.backend = _Scribe(len(tracer.slots))
        super().__init__(budget, policy, self.backend)
        self.events: list[TapeEvent] = []
        self._intervals = tracer.intervals
        self._taped_calls = 0

    def begin(self, call: OpCall) -> list[Value]:
        pool, residence, position = self.pool, self.pool.residence, len(self.events)
        interval = self._intervals[position]
        for slot in self._intervals[position - 1].released if position else ():
            pool.set_pinned(self.values[slot], False)
        residence.evictions = pool.replayer.recomputations = 0
        self._reserve(interval.pooled + interval.gradients)
        residence.peak_bytes = residence.nbytes
        outputs = pool.begin(call)
        replay_bytes = residence.peak_bytes - interval.pooled - interval.escaped
        self._reserve(interval.most_pooled + interval.event.gradient_bytes)
        for slot, value in enumerate(outputs, len(self.values)):
            value.pinned = True
            value.data = self.backend.registers[value] = slot
        call.kernel = self._taped_calls
        self._taped_calls += interval.event.kind is None
        event = dataclasses.replace(
            interval.event,
            actions=self.backend.actions,
            evictions=residence.evictions,
            replays=pool.replayer.recomputations,
            replay_bytes=replay_bytes,
            reserved_bytes=residence.nbytes - interval.most_pooled - interval.escaped,
        )
        self.events.append(event)
        self.backend.actions = []
        return outputs

    def _reserve(self, nbytes: int) -> None:
        residence = self.pool.residence
        try:
            residence.reserve(nbytes)
        except NoRoomError:
            raise budget_error("No room", needed=nbytes, pinned=0, budget=residence.budget or 0) from None
