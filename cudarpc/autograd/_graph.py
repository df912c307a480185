"""The nodes on this worker that one backward reaches."""

from collections import defaultdict
from collections.abc import Iterable

from cudarpc._base import _torch
from cudarpc.autograd._links import END_NODES, Address, Dependencies, Link, Node, link_of

_ABOVE_SENDS = 1 << 62
_SMALL_GRAPH = 200  # nodes. Beside the backward of a larger one, a round trip hardly counts


class Graph:
    """The part of an autograd graph that is on this worker, as far as it has been explored."""

    def __init__(self, selective: bool) -> None:
        """A `selective` backward computes only what leads to the `inputs` that it was given."""
        self.selective = selective
        self.sinks: dict[Address, tuple[Link, Node]] = {}
        """The nodes whose gradients go on to other workers."""
        self.leaves: list[Node] = []
        """The others at which the graph ends."""
        self._nodes: set[Node] = set()
        self._parents: defaultdict[Node, list[Node]] | None = defaultdict(list) if selective else None
        self._leading: set[Node] = set()

    def explore(self, starts: Iterable[Node]) -> list[Address]:
        """Add all that `starts` lead to, and return the sinks that are new."""
        found = []
        nodes, parents = self._nodes, self._parents
        stack = list(starts)
        while stack:
            node = stack.pop()
            if node is None or node in nodes:
                continue
            nodes.add(node)
            if type(node) in END_NODES:
                link = link_of(node)
                if link is None or not link.is_open:
                    self.leaves.append(node)
                else:
                    self.sinks[link.address] = link, node
                    found.append(link.address)
                continue
            for child, _ in node.next_functions:
                stack.append(child)
                if parents is not None:
                    parents[child].append(node)
        return found

    def leading_to(self, ends: Iterable[Node]) -> list[Node]:
        """The nodes from which any of `ends` is reached, but for those returned before."""
        assert self._parents is not None
        found = []
        stack = [end for end in ends if end is not None]
        while stack:
            node = stack.pop()
            if node not in self._leading:
                self._leading.add(node)
                found.append(node)
                stack += self._parents.get(node, ())
        return found

    def put_sends_last(self, sends: Iterable[Node]) -> None:
        """Of the nodes that are ready, torch runs the one with the highest number.

        A `Send` waits for its gradient, so it must run only when nothing else can, and the latest first.
        Then no two workers wait for each other: the latest export of all depends on none that is waiting.
        """
        for node in self._nodes.difference(sends):
            number = _torch.sequence_number_getter(node)()
            if number < _ABOVE_SENDS:
                _torch.sequence_number_setter(node)(number + _ABOVE_SENDS)


def dependencies_of(start: Node, receiver: bytes) -> Dependencies:
    """The tensors of `receiver` on which `start` depends, if its graph is small and leads nowhere else."""
    dependencies, seen, stack = [], set(), [start]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if len(seen) > _SMALL_GRAPH:
            return None
        if type(node) not in END_NODES:
            for child, _ in node.next_functions:
                stack.append(child)
        elif link := link_of(node):
            if link.address.worker != receiver or not link.is_open:
                return None
            dependencies.append(link.address[1:])
    return dependencies
