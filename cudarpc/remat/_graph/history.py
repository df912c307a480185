"""Decides when history is no longer worth keeping. Pure.

A loss kept in a list has a recipe that reaches back to every weight and batch it came from, and a hidden
state chains all steps together. So memory would grow for ever. The rule that stops it: **a stretch of
history is kept only while it is smaller than the held values that it can bring back**. Otherwise those
values become constants and the stretch is freed, which leaves less pinned than before.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from cudarpc.remat._graph.values import OpCall, Value

# The Python objects of a long stretch count too. A short one is left alone: between the small
# activations of one forward pass it is exactly what the budget relies on.
_RECORD_BYTES = 512
_LONG_STRETCH = 32

_MIN_GROWTH_VALUES = 1024
_MIN_GROWTH_BYTES = 1 << 20
_REVIEWS_PER_BUDGET = 32


@dataclass
class _Stretch:
    """A connected piece of history."""

    length: int = 0
    constant_bytes: int = 0
    dependants: dict[Value, None] = field(default_factory=dict)


class RecipeHistory:
    """The values that only recipes still refer to. A review is due each time they have doubled."""

    def __init__(self) -> None:
        self.values: dict[Value, None] = {}
        self.constant_bytes = 0
        self._low_count = 0
        self._low_bytes = 0
        self._step_is_ending = False

    def add(self, value: Value) -> None:
        self.values[value] = None
        if value.recipe is None:
            self.constant_bytes += value.nbytes

    def remove(self, value: Value) -> None:
        del self.values[value]
        self._low_count = min(self._low_count, len(self.values))
        if value.recipe is None:
            self.constant_bytes -= value.nbytes
            self._low_bytes = min(self._low_bytes, self.constant_bytes)

    def note_backward(self) -> None:
        self._step_is_ending = True

    def review_is_due(self, overwritten: Collection[Value], budget: int | None) -> bool:
        """`overwritten` are constants that are about to be copied into history, as an optimizer does."""
        if len(self.values) > 2 * self._low_count + _MIN_GROWTH_VALUES:
            return True
        growth, tolerated = self.constant_bytes - self._low_bytes, self._low_bytes
        if not overwritten:
            tolerated += _MIN_GROWTH_BYTES
        elif self._step_is_ending:
            return True
        else:
            for value in overwritten:
                growth += value.nbytes
        # Do not wait until the budget is full: by then the dependants are evicted, with no room to return.
        return growth > tolerated or (budget is not None and growth > budget // _REVIEWS_PER_BUDGET)

    def note_review(self, overwritten: Collection[Value]) -> None:
        self._low_count = len(self.values)
        self._low_bytes = self.constant_bytes + sum(value.nbytes for value in overwritten if value.readers)
        self._step_is_ending &= not overwritten

    def worth_cutting(self, overwritten: Collection[Value], *, out_of_room: bool) -> list[list[Value]]:
        """For each stretch that is not worth keeping, the held values that must lose their recipes."""
        cuts = []
        for stretch in _stretches({**self.values, **dict.fromkeys(overwritten)}):
            kept = sum(value.nbytes for value in stretch.dependants)
            freed = stretch.constant_bytes
            if stretch.length >= _LONG_STRETCH * len(stretch.dependants) and not out_of_room:
                freed += stretch.length * _RECORD_BYTES
            if freed > kept or (freed == kept and out_of_room):
                cuts.append(list(stretch.dependants))
        return cuts


def _stretches(history: dict[Value, None]) -> Iterator[_Stretch]:
    seen: set[Value | OpCall] = set()
    for first in history:
        if first in seen:
            continue
        stretch, stack = _Stretch(), [first]
        seen.add(first)
        while stack:
            value = stack.pop()
            stretch.length += 1
            if value.recipe is None:
                stretch.constant_bytes += value.nbytes
            for call in (value.recipe, *value.readers):
                if call is None or call in seen:
                    continue
                seen.add(call)
                if any(each in history for each in call.inputs):
                    stretch.dependants.update((out, None) for out in call.outputs if out and out.held)
                for neighbour in (*call.inputs, *call.outputs):
                    if neighbour in history and neighbour not in seen:
                        seen.add(neighbour)
                        stack.append(neighbour)
        yield stretch
