"""The cost of evicting a value next to others that are evicted already. DTR and Coop share it."""

import itertools

from cudarpc.remat._graph.values import Value

# A value may have thousands of readers, and the score of one must not depend on that.
_READERS_CONSIDERED = 8


class _Component:
    """A node of the union-find forest."""

    __slots__ = ("cost", "parent", "size")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.size = 1
        self.parent: _Component | None = None


class Neighbourhoods:
    """Connected groups of evicted values, each with the cost of recomputing all of it.

    Evicting a value next to such a group may mean replaying the group too. This is DTR's union-find
    approximation: a value that comes back takes its cost out of its group, but does not split it.
    """

    def __init__(self) -> None:
        self._members: dict[Value, tuple[_Component, float]] = {}

    def update(self, value: Value) -> None:
        if value.resident or value.recipe is None:
            membership = self._members.pop(value, None)
            if membership is not None:
                _root(membership[0]).cost -= membership[1]
        elif value not in self._members:
            group = _Component(value.recipe.cost)
            for other in self._groups_around(value):
                group = _unite(group, other)
            self._members[value] = group, value.recipe.cost

    def cost_of_losing(self, value: Value) -> float:
        assert value.recipe is not None
        cost = value.recipe.cost
        for group in self._groups_around(value):
            cost += group.cost
        return cost

    def _groups_around(self, value: Value) -> list[_Component]:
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


def _root(group: _Component) -> _Component:
    while (parent := group.parent) is not None:
        if parent.parent is not None:
            group.parent = parent.parent
        group = parent
    return group


def _unite(first: _Component, second: _Component) -> _Component:
    small, large = (first, second) if first.size <= second.size else (second, first)
    small.parent = large
    large.size += small.size
    large.cost += small.cost
    return large
