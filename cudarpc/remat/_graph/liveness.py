"""Liveness analysis of recipes: the memory that it takes to recompute values in the program's own order.

In that order each call runs once, and a value is held only from the call that makes it to the last that
reads it. What this takes does not depend on what has been evicted, so a budget that has room for it is
enough under any policy. The walk goes from the last call to the first. Pure.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cudarpc.remat._graph.values import OpCall, Value

IsFixed = Callable[[Value], bool]
"""Whether a value is in memory whatever happens. Those are left out of every count here."""

_MOST_REMEMBERED = 64  # values in a live set


class Step(NamedTuple):
    """One call of an in-order replay."""

    call: OpCall
    nbytes: int
    """In memory while it runs."""
    live: set[Value]
    """What is held just before it. The walk goes on to change this set."""


def walk_back(targets: Iterable[Value], is_fixed: IsFixed, *, from_scratch: bool = True) -> Iterator[Step]:
    """The calls that make `targets`, last first. Unless `from_scratch`, resident values are reused."""
    live: set[Value] = set()
    to_make: list[tuple[int, Value]] = []  # a heap, with the latest on top
    live_bytes = 0

    def hold(values: Iterable[Value]) -> int:
        """Returns the bytes of the offloadable constants, which are loaded only for the moment."""
        nonlocal live_bytes
        loaded = 0
        for value in set(values) - live:
            if is_fixed(value):
                continue
            if value.recipe is None:
                loaded += value.nbytes
                continue
            live.add(value)
            live_bytes += value.nbytes
            if from_scratch or not value.resident:
                heapq.heappush(to_make, (-value.birth, value))
        return loaded

    hold(targets)
    while to_make:
        value = heapq.heappop(to_make)[1]
        if value not in live:  # it was made together with another
            continue
        call = value.recipe
        assert call is not None
        for output in call.outputs:
            if output in live and (from_scratch or not output.resident):
                live.remove(output)
                live_bytes -= output.nbytes
        made = sum(call.sizes) + (call.overwrites.nbytes if call.overwrites in live else 0)
        loaded = hold(call.inputs)
        yield Step(call, live_bytes + loaded + made, live)


def bytes_of(values: Iterable[Value], is_fixed: IsFixed) -> int:
    return sum(value.nbytes for value in set(values) if not is_fixed(value))


class PeakCache:
    """A cache of replays' peaks. Walks of one graph soon meet at one live set, so all take linear time.

    A recipe that is cut meanwhile only leaves an answer on the safe side.
    """

    def __init__(self, is_fixed: IsFixed) -> None:
        self._is_fixed = is_fixed
        self._known: dict[frozenset[int], int] = {}  # by births, which name contents and keep nothing alive

    def peak(self, targets: Iterable[Value]) -> int:
        """The most bytes at once that it takes to have all of `targets`, with none of them resident."""
        path: list[tuple[int, frozenset[int] | None]] = []
        peak = 0
        for _, nbytes, live in walk_back(targets, self._is_fixed):
            key = frozenset([value.birth for value in live]) if len(live) <= _MOST_REMEMBERED else None
            path.append((nbytes, key))
            if key in self._known:
                peak = self._known[key]
                break
        for nbytes, key in reversed(path):
            if key is not None:
                self._known[key] = peak
            peak = max(peak, nbytes)
        return max(peak, bytes_of(targets, self._is_fixed))
