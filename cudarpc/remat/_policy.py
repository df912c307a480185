"""What an eviction policy is asked, and the estimate of cost that both policies share. Pure."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from cudarpc.remat._graph import Value


class Policy(Protocol):
    name: str
    arena_bytes: int
    """The size of the arena in which the policy places values; 0 if it has none."""

    def update(self, value: Value) -> None:
        """Note that the residence, recipe or pin of `value` may have changed."""

    def place(self, value: Value, expensive: bool) -> bool:
        """Find `value` a place, if that takes no eviction."""

    def hand_over(self, old: Value, new: Value) -> None:
        """Give the place of `old` to `new`, which an in-place operation computes from it."""

    def choose_victims(self, nbytes: int, now: int) -> Sequence[Value]:
        """Evictable values whose loss helps to place `nbytes`. Empty if nothing is evictable."""

    def compact(self) -> Sequence[Value]:
        """Close the gaps between values. Returns those that got a new address, lowest first."""


# A value may have thousands of readers, and the score of one must not depend on that.
_READERS_CONSIDERED = 8


class _Group:
    __slots__ = ("cost", "parent", "size")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.size = 1
        self.parent: _Group | None = None


class Neighbourhoods:
    """Connected groups of evicted values, each with the cost of recomputing all of it.

    Evicting a value next to such a group may mean replaying the group too. This is DTR's union-find
    approximation: a value that comes back takes its cost out of its group, but does not split it.
    """

    def __init__(self) -> None:
        self._members: dict[Value, tuple[_Group, float]] = {}

    def update(self, value: Value) -> None:
        if value.resident or value.recipe is None:
            membership = self._members.pop(value, None)
            if membership is not None:
                _root(membership[0]).cost -= membership[1]
        elif value not in self._members:
            group = _Group(value.recipe.cost)
            for other in self._groups_around(value):
                group = _unite(group, other)
            self._members[value] = group, value.recipe.cost

    def cost_of_losing(self, value: Value) -> float:
        assert value.recipe is not None
        cost = value.recipe.cost
        for group in self._groups_around(value):
            cost += group.cost
        return cost

    def _groups_around(self, value: Value) -> list[_Group]:
        assert value.recipe is not None
        neighbours: list[Value | None] = [*value.recipe.inputs]
        for reader in itertools.islice(reversed(value.readers), _READERS_CONSIDERED):
            neighbours += reader.outputs
        groups = []
        for neighbour in neighbours:
            if neighbour in self._members:
                group = _root(self._members[neighbour][0])
                if group not in groups:
                    groups.append(group)
        return groups


def _root(group: _Group) -> _Group:
    while (parent := group.parent) is not None:
        if parent.parent is not None:
            group.parent = parent.parent
        group = parent
    return group


def _unite(first: _Group, second: _Group) -> _Group:
    small, large = (first, second) if first.size <= second.size else (second, first)
    small.parent = large
    large.size += small.size
    large.cost += small.cost
    return large
