"""Coop (Zhang et al., NeurIPS 2023): eviction that knows where values lie. Pure.

Values live in one arena, so scattered victims are of no use. One sliding window finds the run of
neighbours that is large enough at the lowest sum of cost / staleness. To make cheap runs likely, outputs
of expensive operations fill the arena from its start and the others from its end, and an in-place
operation keeps its block. Small values live apart, where they cannot break up a run.
"""

import math
from collections import deque
from collections.abc import Sequence

from cudarpc.remat._graph.values import SMALL_BYTES, Value
from cudarpc.remat._policies.arena import Arena, block_size
from cudarpc.remat._policies.dtr import Dtr


class Coop(Dtr):
    """The eviction policy that frees the cheapest contiguous run of an arena."""

    name = "coop"

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.arena = Arena(budget)
        self.arena_bytes = self.arena.capacity

    def update(self, value: Value) -> None:
        super().update(value)
        if value.address is not None and (value.exposed or not value.resident):
            self.arena.free(value)

    def place(self, value: Value, expensive: bool) -> bool:
        lives_apart = value.nbytes <= SMALL_BYTES or bool(value.exposed or value.mapping)
        return lives_apart or self.arena.allocate(value, from_start=expensive)

    def hand_over(self, old: Value, new: Value) -> None:
        self.arena.hand_over(old, new)

    def choose_victims(self, nbytes: int, now: int) -> Sequence[Value]:
        if nbytes > SMALL_BYTES and not self.arena.fits(nbytes):
            window = self._cheapest_window(block_size(nbytes), now)
            if window:
                return window
        # Either small values have used up the budget, or pinned ones break every run. Any bytes help.
        return super().choose_victims(nbytes, now)

    def compact(self) -> Sequence[Value]:
        return self.arena.compact()

    def _cheapest_window(self, size: int, now: int) -> list[Value]:
        cheapest: list[Value] = []
        lowest = math.inf
        window: deque[tuple[int, float, Value | None]] = deque()
        span, total = 0, 0.0
        for length, value in self.arena.pieces():
            if value is not None and not value.evictable:
                window.clear()
                span, total = 0, 0.0
                continue
            score = 0.0 if value is None else self._score(value, now)
            window.append((length, score, value))
            span += length
            total += score
            while span - window[0][0] >= size:
                length, score, _ = window.popleft()
                span -= length
                total -= score
            if span >= size and total < lowest:
                cheapest, lowest = [each for _, _, each in window if each is not None], total
        return cheapest

    def _score(self, value: Value, now: int) -> float:
        return self._neighbourhoods.cost_of_losing(value) / (now - value.last_used + 1)
