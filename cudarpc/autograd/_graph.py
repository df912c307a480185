"""The nodes on this worker that one backward reaches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from cudarpc._base import _torch
from cudarpc.autograd._links import LEAF_NODE, RECEIVE_NODE, Address, Link, Node, link_of

_ABOVE_SENDS = 1 << 62


class Graph:
    """The part of an autograd graph that is on this worker, as far as it has been explored."""

    def __init__(self, selective: bool) -> None:
        """A `selective` backward computes only what leads to the `inputs` that it was given."""
        self.selective = selective
        self.sinks: dict[Address, tuple[Link, Node]] = {}
        """The nodes whose gradients go on to other workers."""
        self.leaves: dict[Node, None] = {}
        """The others at which the graph ends."""
        self.is_settled = True
        """False if a later walk could find more: this one has met its limit, or a link that may yet open."""
        self._nodes: set[Node] = {None}
        self._parents: defaultdict[Node, list[Node]] | None = defaultdict(list) if selective else None
        self._leading: set[Node] = set()

    def explore(self, starts: Iterable[Node], most_nodes: float = math.inf) -> list[Address]:
        """Add all that `starts` lead to, and return the sinks that are new."""
        found = []
        nodes, parents = self._nodes, self._parents
        stack = [node for node in dict.fromkeys(starts) if node not in nodes]
        nodes.update(stack)
        for node in stack:  # which grows
            if (edges := node.next_functions) and type(node) is not RECEIVE_NODE:
                for child, _ in edges:
                    if child not in nodes:
                        nodes.add(child)
                        stack.append(child)
                    if parents is not None:
                        parents[child].append(node)
                if len(stack) > most_nodes:
                    self.is_settled = False
                    break
            elif edges or type(node) is LEAF_NODE:
                if (link := link_of(node)) is None:
                    self.leaves[node] = None
                elif link.is_open:
                    self.sinks[link.address] = link, node
                    found.append(link.address)
                else:  # only a leaf's link can be closed
                    self.leaves[node], self.is_settled = None, False
        return found

    def add(self, other: "Graph") -> list[Address]:
        """As `explore`, for starts that have been explored in `other`."""
        found = [address for address in other.sinks if address not in self.sinks]
        self._nodes |= other._nodes
        self.sinks |= other.sinks
        self.leaves |= other.leaves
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

    def put_sends_last(self, sends: Mapping[Node, Address]) -> None:
        """Of the nodes that are ready, torch runs the one with the highest number.

        A `Send` waits for its gradient, so it must run only when nothing else can, and the latest first.
        Then no two workers wait for each other: the latest export of all depends on none that is waiting.
        """
        for node in self._nodes:
            if node in sends:
                _torch.sequence_number_setter(node)(sends[node].time)
            elif node is not None and (number := _torch.sequence_number_getter(node)()) < _ABOVE_SENDS:
                _torch.sequence_number_setter(node)(number + _ABOVE_SENDS)
