"""The record of one training step, and what it would be if the step ran on plain tensors. Pure."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from cudarpc.remat._graph.trace import Drop, Recorder, Run, Trace, interleave
from cudarpc.remat._graph.values import COPY_IN, Reservation, Value
from cudarpc.remat._policies.planner import Eviction

Shapes = list[tuple[object, tuple[int, ...]]]
"""The dtype and shape of each tensor in a result."""


class Function(NamedTuple):
    """A function of torch's that a module ran, the shapes of its result, and the range of its calls."""

    function: object
    shapes: Shapes
    start: int
    end: int


class PlainForward(NamedTuple):
    """The plan of a forward pass on plain tensors."""

    functions: list[tuple[object, Shapes]]
    exits: list[int]
    """How many of those have run at the end of each outermost call of a module."""
    escaping: dict[int, object]
    """By position, those whose results are seen outside the modules, and so must be remat tensors."""
    activation_bytes: int
    peak_bytes: int
    """The most that is plain at once, with the backward pass."""


class StepRecord(Recorder):
    """The record of one step. It numbers its own values. Older ones are just so many constant bytes."""

    def __init__(self, constant_bytes: int) -> None:
        super().__init__()
        self.constant_bytes = constant_bytes
        self.older_drops: list[tuple[int, int]] = []  # the calls so far, and the bytes
        self.repeated = False
        self.online_cost = 0.0  # what was recomputed without a plan
        self.evictions: list[Eviction] | None = None  # the plan, once it has been made
        self.fits = True  # False once it is known to have no plan
        self.is_plain = False  # whether its backward pass is
        self.forward: PlainForward | None = None  # if its forward pass is too
        self.conditions: object = None  # all else that decides what its backward pass takes
        self.signature: object = None  # of its first call of a module
        self.scopes: list[tuple[int, int, int]] = []  # each one's range of calls, and the functions so far
        self.functions: list[Function] = []
        self.returned: set[int] = set()
        self.unseen: list[int] = []  # the bytes that each call on plain tensors alone makes


def trace_of(step: StepRecord) -> Trace:
    """One call in front makes the older constants: each that is dropped, and the rest in one piece."""
    older = [nbytes for _, nbytes in step.older_drops]
    older.append(max(0, step.constant_bytes - sum(older)))
    first = len(older)

    def shifted(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(first + number for number in numbers if number >= 0)

    drops = [(position, number) for number, (position, _) in enumerate(step.older_drops)]
    drops += [(position, first + number) for position, number in step.drops]
    calls = [run._replace(inputs=shifted(run.inputs), writes=shifted(run.writes)) for run in step.calls]
    trace: Trace = [Run("constants", sizes=tuple(older), replayable=False)]
    trace += interleave(calls, [drop for drop in drops if drop[0] < len(calls)])
    # What outlives the backward pass is read soon: by the user, or to cut its history off the weights.
    made = sum(len(event.sizes) for event in trace if isinstance(event, Run))
    dropped = {event.value for event in trace if isinstance(event, Drop)}
    return trace + [Run("read", (number,)) for number in range(made) if number not in dropped]


def plain_form(
    step: StepRecord, start: int, gradients: Collection[Value], forward: bool
) -> StepRecord | None:
    """`step` as the pool would see it if its backward pass, which begins at `start`, made plain tensors.

    With `forward`, so do its modules. A call on plain tensors alone never reaches the pool, so the last one
    that did reserves its room. None if a plain tensor, but for `gradients`, would outlive the step.
    """
    if not all(run.backward for run in step.calls[start:]):
        return None
    form = StepRecord(step.constant_bytes)
    form.is_plain = form.repeated = True
    form.conditions, form.signature = step.conditions, step.signature
    inside = {at for first, end, _ in step.scopes for at in range(first, end)} if forward else set()
    escaping = _escaping(step, start, inside)
    functions = {
        n: each for n, each in enumerate(step.functions) if escaping & {*range(each.start, each.end)}
    }
    for each in functions.values():
        inside -= {at for at in range(each.start, each.end) if step.calls[at].name != COPY_IN}
    if escaping & inside:
        return None

    plain: dict[int, int] = {}  # the bytes, by number
    renumbered: dict[int, int] = {}  # the others
    positions = []  # by position in `step`, that in `form`
    dropped = defaultdict(list)
    for position, number in step.drops:
        dropped[position].append(number)

    def seen(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(renumbered.get(number, number) for number in numbers if number not in plain)

    live = peak = activation_bytes = 0
    for position, run in enumerate(step.calls):
        positions.append(len(form.calls))
        live -= sum(plain.get(number, 0) for number in dropped[position])
        inputs, writes = seen(run.inputs), seen(run.writes)
        may_be_plain, is_seen = position >= start or position in inside, bool(inputs or writes)
        is_plain = may_be_plain and (run.simple or not is_seen)
        made = sum(run.sizes) if is_plain else 0
        for number, nbytes in enumerate(run.sizes, len(plain) + len(renumbered)):
            if is_plain:
                plain[number] = nbytes
            else:
                renumbered[number] = len(renumbered)
        if position < start and not (forward and position >= step.scopes[0][0]):
            form.calls.append(run)
        elif run.sizes and (is_seen or not is_plain):
            room = Reservation(live, live + made, made if is_plain else None, made)
            sizes = () if is_plain else run.sizes
            form.calls.append(run._replace(inputs=inputs, sizes=sizes, writes=writes, reservation=room))
        elif form.calls and (last := form.calls[-1].reservation) and form.calls[-1].backward == run.backward:
            room = last._replace(peak=max(last.peak, live + made), allocated=last.allocated + made)
            form.calls[-1] = form.calls[-1]._replace(reservation=room)
            form.unseen.append(made)
        elif position >= start:
            return None
        live += made
        peak = max(peak, live)
        activation_bytes = peak if position < start else activation_bytes
    if any(number in plain and value not in gradients for value, number in step.numbers.items()):
        return None
    positions.append(len(form.calls))
    form.drops.extend((positions[at], renumbered[n]) for at, n in step.drops if n in renumbered)
    form.older_drops = [(positions[at], nbytes) for at, nbytes in step.older_drops]
    if forward:
        exits, by_position = (
            [count for *_, count in step.scopes],
            {n: f.function for n, f in functions.items()},
        )
        form.forward = PlainForward(
            [f[:2] for f in step.functions], exits, by_position, activation_bytes, peak
        )
    return form


def _escaping(step: StepRecord, start: int, inside: set[int]) -> set[int]:
    """The calls `inside` modules whose results are returned, read outside, or outlive the step."""
    numbers = step.returned | {*step.numbers.values()}
    for position, run in enumerate(step.calls[:start]):
        if position not in inside:
            numbers.update(run.inputs, run.writes)
    makers = (position for position, run in enumerate(step.calls) for _ in run.sizes)
    return {position for number, position in enumerate(makers) if number in numbers and position in inside}
