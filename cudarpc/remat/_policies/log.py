"""The log of one training step, and which of its calls can run on plain tensors in the next. Pure."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_ROUNDS = 8


@dataclass(eq=False)
class LoggedCall:
    """One call. Values are numbered in the order in which the log first met them."""

    name: str
    inputs: tuple[int, ...]
    writes: tuple[int, ...]
    outputs: tuple[int, ...]
    cost: float
    replayable: bool
    expensive: bool
    backward: bool
    outline: tuple[str, list[int]] | None
    """Its name and the sizes that were expected, by which it is checked if it is not on the tape."""
    touched: tuple[int, ...] = ()
    """Every value among its arguments, even if it is not read."""
    instruction: Any = None
    """How to run it on plain tensors, if that can be done."""


class Moment(enum.Enum):
    """What else happens in a step."""

    RELEASE = enum.auto()  # the program has let go of a value, which autograd may still have saved
    DROP = enum.auto()  # so has autograd
    EXIT = enum.auto()  # a module's call has returned
    BACKWARD = enum.auto()
    UNPACK = enum.auto()  # of the saved tensor with this number


class Mark(NamedTuple):
    """An entry that is no call."""

    kind: Moment
    number: int = -1


@dataclass
class StepLog:
    """All that the plan of a step is made from."""

    constant_bytes: int
    """What could not be evicted when the step began."""
    entries: list[LoggedCall | Mark] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    constants: set[int] = field(default_factory=set)
    """The older values that are part of `constant_bytes`."""
    saved: list[int | None] = field(default_factory=list)
    """The value behind each tensor that autograd saved, unless it was plain."""

    @property
    def calls(self) -> list[LoggedCall]:
        return [entry for entry in self.entries if isinstance(entry, LoggedCall)]


def choose_taped(log: StepLog) -> tuple[set[LoggedCall], set[int]]:
    """The calls that go on the tape, and those of their results that *escape*, and so must be remat tensors.

    A result escapes if the program keeps it past its module's call, or gives it to a call that is not on the
    tape. Writes to it are then the pool's business, so it may have none.
    """
    calls, kept = log.calls, _kept_past_their_modules(log)
    taped = {call for call in calls if call.instruction is not None}
    last_writes = {number: position for position, call in enumerate(calls) for number in call.writes}
    for _ in range(_MOST_ROUNDS):
        made = {number for call in taped for number in call.outputs}
        escaping = kept & made
        for call in calls:
            if call not in taped and not call.backward and (call.outputs or call.writes or call.touched):
                escaping.update(made.intersection((*call.inputs, *call.writes, *call.touched)))
            elif call.backward:
                escaping.update(made.intersection(call.writes))
        written = escaping & last_writes.keys()
        unfit = {
            call
            for position, call in enumerate(calls)
            if call in taped and not _fits(call, position, made, written, last_writes)
        }
        if not unfit:
            return taped, escaping
        taped -= unfit
    return set(), set()


def _fits(
    call: LoggedCall, position: int, made: set[int], written: set[int], last_writes: dict[int, int]
) -> bool:
    if not written.isdisjoint((*call.outputs, *call.writes)):
        return False
    # It works in place on a result of the tape's, or is a batch norm, whose statistics are not.
    if any((number in made) == bool(call.outputs) for number in call.writes):
        return False
    return all(number in made or last_writes.get(number, -1) < position for number in call.inputs)


def _kept_past_their_modules(log: StepLog) -> set[int]:
    held: set[int] = set()
    kept: set[int] = set()
    for entry in log.entries:
        if isinstance(entry, LoggedCall):
            held.update(entry.outputs if entry.instruction is not None else ())
        elif entry.kind is Moment.RELEASE:
            held.discard(entry.number)
        elif entry.kind is Moment.EXIT:
            kept |= held
            held.clear()
    return kept
