"""Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021). Pure.

The victim is the value with the lowest cost / (size * staleness), where the cost includes its evicted
neighbourhood. Only a sample of fixed size is scored, so the time does not grow with the number of values.
"""

import math
import random
from collections.abc import Iterable, Sequence

from cudarpc.remat._graph.values import SMALL_BYTES, SMALL_SHARE, Value
from cudarpc.remat._policies.neighbourhoods import Neighbourhoods

SAMPLE_SIZE = 48
_MANY_OUTPUTS = 4  # as a compiled graph has, whose backward needs them all at once


class Dtr:
    """The eviction policy that takes the cheapest, largest and stalest of a sample."""

    name = "dtr"
    arena_bytes = 0
    sample_size = SAMPLE_SIZE

    def __init__(self) -> None:
        self._neighbourhoods = Neighbourhoods()
        self._large = _Bag()
        self._small = _Bag()
        self._random = random.Random(0)
        self._latest: Value | None = None

    def update(self, value: Value) -> None:
        self._neighbourhoods.update(value)
        bag = self._large if value.nbytes > SMALL_BYTES else self._small
        if value.resident and value.recipe is not None and not value.pinned and value.nbytes:
            bag.add(value)
        else:
            bag.discard(value)

    def place(self, value: Value, expensive: bool) -> bool:
        return True  # torch's allocator finds the place

    def hand_over(self, old: Value, new: Value) -> None:
        pass

    def choose_victims(self, nbytes: int, now: int) -> Sequence[Value]:
        if (victim := self._free_sibling()) is not None:
            return (victim,)
        large, small = self._large, self._small
        spares_small = small.nbytes <= SMALL_SHARE * (small.nbytes + large.nbytes)
        for bags in ([large], [small]) if spares_small else ([large, small],):
            victim = self._cheapest([value for bag in bags for value in self._sample(bag)], now)
            # A sample can consist of locked values alone.
            victim = victim or self._cheapest([value for bag in bags for value in bag.items], now)
            if victim is not None:
                self._latest = victim
                return (victim,)
        return ()

    def compact(self) -> Sequence[Value]:
        return ()

    def _sample(self, bag: "_Bag") -> list[Value]:
        if len(bag.items) <= self.sample_size:
            return bag.items
        return self._random.choices(bag.items, k=self.sample_size)

    def _free_sibling(self) -> Value | None:
        """Another output of the latest victim's call. That has to run again anyway, so this costs nothing."""
        latest = self._latest
        if latest is None or latest.resident or not latest.held or latest.recipe is None:
            return None
        outputs = latest.recipe.outputs if len(latest.recipe.outputs) >= _MANY_OUTPUTS else ()
        return next((each for each in outputs if each and each.evictable and not each.readers), None)

    def _cheapest(self, candidates: Iterable[Value], now: int) -> Value | None:
        cheapest, lowest = None, math.inf
        for value in candidates:
            if value.locks:
                continue
            assert value.recipe is not None
            weight = value.nbytes * (now - value.last_used + 1)
            if value.recipe.cost < lowest * weight:  # else no neighbourhood can make it the cheapest
                score = self._neighbourhoods.cost_of_losing(value) / weight
                if score < lowest:
                    cheapest, lowest = value, score
        return cheapest


class _Bag:
    """A set whose members can be drawn at random in constant time."""

    def __init__(self) -> None:
        self.items: list[Value] = []
        self.nbytes = 0
        self._positions: dict[Value, int] = {}

    def add(self, value: Value) -> None:
        if value not in self._positions:
            self._positions[value] = len(self.items)
            self.items.append(value)
            self.nbytes += value.nbytes

    def discard(self, value: Value) -> None:
        position = self._positions.pop(value, None)
        if position is not None:
            self.nbytes -= value.nbytes
            last = self.items.pop()
            if last is not value:
                self.items[position] = last
                self._positions[last] = position
