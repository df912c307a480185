"""What is remembered of one kind of step between its runs."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cudarpc.remat._policies.schedule import TapeSchedule

Function = Callable[..., Any]
Shapes = list[tuple[object, tuple[int, ...]]]
"""The dtype and shape of each tensor in a result."""

_LONGEST_PAUSE = 256
_DEPARTURES_TOLERATED = 1  # in a row


class Results(enum.Enum):
    """What the results of a function are in a step that has room to spare."""

    NONE = enum.auto()  # it computes nothing from remat tensors or activations
    PLAIN = enum.auto()
    REMAT = enum.auto()


class FunctionCall(NamedTuple):
    """One call of a function of torch's by a module."""

    function: Function
    shapes: Shapes
    results: Results
    lends: bool
    """Whether it may get plain aliases. That of a weight that the step reads twice could reorder a sum."""


class Outline(NamedTuple):
    """A step without its operators."""

    calls: list[FunctionCall]
    exits: list[int]
    """How many of those have run when each call of a module returns."""
    outside: list[tuple[str, list[int]]]
    """The name and sizes of each call outside the modules that makes remat tensors."""
    activation_bytes: int
    peak_bytes: int
    """The most that is plain at once, with the backward pass."""
    gradient_bytes: int
    """The sum of all."""


@dataclass
class Recorded:
    """All that it takes to play the step."""

    schedule: TapeSchedule
    outline: Outline | None
    """If the schedule evicts nothing."""
    functions: set[Function]
    """Those of torch's that the modules called."""
    saves: list[tuple[int | None, bool]]
    """For each tensor that autograd saved: its slot, and whether it was an input of its node."""
    conditions: object
    """All else that decides what the backward pass takes."""


class KnownStep:
    """The more often its tape has been of no use, the more steps pass before the next try."""

    def __init__(self, signature: object, constant_bytes: int) -> None:
        self.signature, self.constant_bytes = signature, constant_bytes
        self.recorded: Recorded | None = None
        self.pause = self._next_pause = self._departures = 0

    def note_success(self) -> None:
        self._next_pause = self._departures = 0

    def note_failure(self, for_long: bool = False) -> None:
        self._departures += 1
        if self.recorded is None or self._departures > _DEPARTURES_TOLERATED:
            self.recorded, self.pause, self._departures = (
                None,
                _LONGEST_PAUSE if for_long else self._next_pause,
                0,
            )
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
