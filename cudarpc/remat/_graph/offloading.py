"""Decides which constants leave memory, and which to fetch ahead. Pure.

A constant has no recipe, so to leave memory it needs a *backing*: a copy somewhere slower. It keeps that
copy until it is written, so an unchanged weight is dropped at no cost. Offloading is on while a weight that
asked for it lives, or anything is offloaded. It then applies to every constant that is not anchored, so to
gradients and optimizer state too. A policy's victim then gets a backing as well, if the two copies cost
less than its recipe. It keeps the recipe, and has the backing only until it is back.

Training goes up the weights and down again, which suits evicting the least recently used. Inference goes
round and round, and that rule would evict each weight just before its turn. So there the weight that was
loaded last makes way for the next, and as many as fit stay for good.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter

from cudarpc.remat._graph.values import SMALL_BYTES, SMALL_SHARE, Value

STALE_AFTER = 8
"""Calls since its last use. A fresher constant is about to be used again, so recomputable values go first."""

_LOOK_AHEAD = 4
_LONGEST_CHAIN = 16  # of the calls that count in the cost of recomputing
_ROUND_TRIP_COST = 200_000.0  # whatever the size: that of launching two kernels
_last_use = attrgetter("last_used")


class _LruSet:
    """A set of values that counts their bytes and finds the least recently used."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes: dict[Value, int] = {}
        self._by_age: list[tuple[int, Value]] = []  # each with its last use when sorted, the oldest last

    def set_member(self, value: Value, member: bool) -> None:
        self.nbytes -= self._sizes.pop(value, 0)
        if member:
            self._sizes[value] = value.nbytes
            self.nbytes += value.nbytes

    def oldest(self, eligible: Callable[[Value], bool]) -> Value | None:
        """One sort serves until all in it have left or been used."""
        while self._by_age:
            last_used, value = self._by_age[-1]
            if value.last_used == last_used and eligible(value):
                return value
            self._by_age.pop()
        in_order = sorted(filter(eligible, self._sizes), key=_last_use)
        self._by_age = [(value.last_used, value) for value in reversed(in_order)]
        return in_order[0] if in_order else None

    def next_few(self) -> Iterator[Value]:
        return (value for _, value in self._by_age[: -_LOOK_AHEAD - 1 : -1])


class Offloading:
    """The accounts of offloading on one device, and the order in which constants leave."""

    def __init__(self) -> None:
        self.weights: dict[Value, int] = {}
        """Those that asked for it, numbered in the order of their modules."""
        self.byte_cost = math.inf
        """Of copying one byte out and in again, in the units of a call's cost."""
        self.copies_overlap = False
        """Whether the copies run beside the calls. A victim is then worth none that makes the host wait."""
        self.offloaded_bytes = 0
        self.writes = 0
        self.reads = 0
        self._by_number: dict[int, Value] = {}
        self._numbers = itertools.count()
        self._last_loaded = -1
        self.scanning = False
        """Whether the current call is part of inference."""
        self._scanned: dict[Value, None] = {}  # the weights that inference has loaded, the latest last
        self._period = 0  # the calls between two uses of that one
        self._last_uses: dict[Value, int] = {}  # of each weight, when it last left
        self.tracking = False
        """Whether `update` must be told of every change. That starts when a constant first has to leave."""
        self._large, self._small, self._recomputable = _LruSet(), _LruSet(), _LruSet()

    @property
    def active(self) -> bool:
        return bool(self.weights or self.offloaded_bytes)

    def add_weight(self, value: Value) -> None:
        value.anchored = False
        if value not in self.weights:
            self.weights[value] = number = next(self._numbers)
            self._by_number[number] = value

    def remove_weight(self, value: Value) -> None:
        if value in self.weights:
            del self._by_number[self.weights.pop(value)]
            self._scanned.pop(value, None)
            self._last_uses.pop(value, None)
            if not self.weights:
                self.tracking = False
                self._large, self._small, self._recomputable = _LruSet(), _LruSet(), _LruSet()

    def update(self, value: Value) -> None:
        """Note that the residence, recipe or pin of `value` may have changed."""
        movable = value.resident and not (value.pinned or value.anchored)
        constants = self._large if value.nbytes > SMALL_BYTES else self._small
        constants.set_member(value, movable and value.recipe is None)
        self._recomputable.set_member(value, movable and value.recipe is not None)

    def is_spared(self, value: Value) -> bool:
        """Whether the constant `value` leaves only as a last resort, because that would hardly help."""
        if value.nbytes > SMALL_BYTES:
            return False
        small = self._small.nbytes
        return small <= SMALL_SHARE * (small + self._large.nbytes + self._recomputable.nbytes)

    def applies_to(self, value: Value) -> bool:
        return (
            self.active and value.recipe is None and value.nbytes > 0 and not (value.pinned or value.anchored)
        )

    def can_offload(self, value: Value) -> bool:
        return self.applies_to(value) and not (value.exposed and value.mapping is None)

    def may_leave(self, value: Value) -> bool:
        return value.resident and not value.locks and self.can_offload(value)

    def beats_recomputing(self, victim: Value) -> bool:
        """Whether to offload a `victim` that has a recipe. Its evicted inputs would be recomputed too."""
        if (
            not (self.weights and victim.held and victim.recipe)
            or victim.exposed
            or victim.nbytes <= SMALL_BYTES
        ):
            return False
        # A recipe brings back all of its outputs at once.
        to_beat = _ROUND_TRIP_COST + self.byte_cost * max(victim.nbytes, sum(victim.recipe.sizes))
        cost, calls = 0.0, [victim.recipe]
        for call in itertools.islice(calls, _LONGEST_CHAIN):
            cost += call.cost
            for value in call.inputs:
                if (
                    not value.resident
                    and value.backing is None
                    and value.recipe
                    and value.recipe not in calls
                ):
                    calls.append(value.recipe)
        return cost > to_beat

    def note_load(self, value: Value, now: int) -> None:
        self.offloaded_bytes -= value.nbytes
        self.reads += 1
        if not self.scanning:
            self._scanned.clear()
        elif value in self.weights and not self.is_spared(value):
            self._scanned[value] = None
            self._period = now - self._last_uses.get(value, 0)

    def note_offload(self, value: Value) -> None:
        self.offloaded_bytes += value.nbytes
        self._scanned.pop(value, None)
        if value in self.weights:
            self._last_uses[value] = value.last_used

    def choose(self, resident: Collection[Value], now: int) -> Value | None:
        """The constant that should leave next."""
        if not self.tracking:
            self.tracking = True
            for value in resident:
                self.update(value)
        oldest = self._oldest()
        # One that has missed a whole round is no part of the loop.
        if self.scanning and oldest is not None and now - oldest.last_used <= 2 * self._period:
            for value in reversed(self._scanned):
                if value.backing is not None and self.may_leave(value):
                    return value
        return oldest

    def next_to_write(self) -> Value | None:
        """The first of the next few to leave that has no backing."""
        soon = self._large.next_few()
        return next((value for value in soon if value.backing is None and self.may_leave(value)), None)

    def _oldest(self) -> Value | None:
        large, small = self._large.oldest(self.may_leave), self._small.oldest(self.may_leave)
        if large is None or small is None:
            return large or small
        return large if self.is_spared(small) or large.last_used <= small.last_used else small

    def next_after(self, loaded: Value) -> Value | None:
        """The offloaded weight that is likely to be next: forward goes up the numbers, backward down."""
        number = self.weights.get(loaded)
        if number is None:
            return None
        step = 1 if number > self._last_loaded else -1
        self._last_loaded = number
        nearby = (self._by_number.get(number + step * distance) for distance in range(1, _LOOK_AHEAD + 1))
        return next((value for value in nearby if value is not None and not value.resident), None)
