"""Whom a worker follows, by which path, and with which neighbours in reserve."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cudarpc._proto.group_pb2 import Standing
from cudarpc.agent._group.protocol.directory import Directory, DirectoryEntry, pack, unpack
from cudarpc.agent._group.protocol.environment import Environment, Note, Timing
from cudarpc.agent._group.protocol.links import Links

_NEIGHBOURS_TRIED = 3
_NEIGHBOURS_TRIED_IN_NEED = 16
"""By a worker that has no session with its coordinator."""
_SEARCH_GROWTH = 4


class CoordinatorRoute(NamedTuple):
    """A way to a coordinator. The least is the best."""

    coordinator: DirectoryEntry
    relayed: bool
    hop: bytes
    """The coordinator itself, or the neighbour that passes notes on."""
    term: int


class Election:
    """One worker's neighbours, and the route that it chooses from what they say."""

    def __init__(self, me: DirectoryEntry, links: Links, environment: Environment, timing: Timing) -> None:
        self.route: CoordinatorRoute | None = None
        self.neighbours: dict[bytes, Standing | None] = {}
        """With the latest that each has said."""
        self.neighbour_changes: dict[bytes, bool] = {}
        """Those gained and lost, until the node has reported them."""
        self._me = me
        self._links = links
        self._environment = environment
        self._timing = timing
        self._offers: dict[bytes, CoordinatorRoute] = {}
        self._relayed: set[bytes] = set()
        """Neighbours that have no session with their coordinator, and so are no path."""
        self._lower: dict[bytes, DirectoryEntry] = {}
        """Workers of a lower rank with which there is a session."""
        self._to_greet: dict[bytes, None] = {}
        self._standing = Standing()
        self._must_choose = True
        self._terms = 0
        self._search: _Search | None = None
        self._courted: set[bytes] = set()
        """Workers that are being dialled to become neighbours."""
        self._refusals = 0

    def coordinating(self) -> bool:
        return self.route is not None and self.route.coordinator is self._me

    def has_reserve(self) -> bool:
        """Whether it has all the paths that it is going to get."""
        return not self._courted and not self._to_greet

    def on_session(self, entry: DirectoryEntry, listed: bool) -> None:
        route = self.route
        if entry < self._me:
            self._lower[entry.id] = entry
            self._must_choose |= self.coordinating()
        has_leader = route is not None and not self.coordinating() and route.coordinator < entry
        if not (listed and has_leader) or entry.id in self._courted:
            self._greet(entry.id)

    def on_loss(self, worker: bytes) -> None:
        self._lower.pop(worker, None)
        self._offers.pop(worker, None)
        self._to_greet.pop(worker, None)
        self._relayed.discard(worker)
        self._courted.discard(worker)
        if worker in self.neighbours:
            del self.neighbours[worker]
            self.neighbour_changes[worker] = False
            self._refusals = 0
        self._must_choose |= self.route is not None and worker == self.route.hop

    def on_failed_dial(self, worker: bytes) -> None:
        if worker in self._courted:
            self._courted.remove(worker)
            self._refusals += 1

    def on_standing(self, sender: bytes, standing: Standing, directory: Directory) -> None:
        self._greet(sender)
        self.neighbours[sender] = standing
        self._courted.discard(sender)
        self._offers.pop(sender, None)
        self._relayed.discard(sender)
        route = self.route
        self._must_choose |= route is not None and sender == route.hop
        for coordinator in unpack(standing.coordinator):
            if not standing.direct:  # as most are for a moment when the coordinator changes
                self._environment.after(self._timing.head_start, lambda: self._doubt(sender, standing))
            if coordinator.rank >= self._me.rank:
                continue
            if standing.direct:
                offer = CoordinatorRoute(coordinator, coordinator.id != sender, sender, standing.term)
                self._offers[sender] = offer
                self._must_choose |= route is None or offer[:2] < route[:2]
            if route is None or coordinator <= route.coordinator:
                self._approach(coordinator, directory)

    def step(self, directory: Directory) -> None:
        if self._must_choose:
            self._must_choose = False
            self._choose()
        if self.route is None:
            self._look_for_lower(directory)
        if not self.coordinating() and (self.route is not None or self._relayed):
            self._find_neighbours(directory)
        for worker in self._to_greet:
            self._send(worker)
        self._to_greet = {}

    def _greet(self, worker: bytes) -> None:
        if worker not in self.neighbours:
            self.neighbours[worker] = self._to_greet[worker] = None
            self.neighbour_changes[worker] = True

    def _doubt(self, neighbour: bytes, standing: Standing) -> None:
        if self.neighbours.get(neighbour) is standing:
            self._relayed.add(neighbour)

    def _approach(self, coordinator: DirectoryEntry, directory: Directory) -> None:
        if coordinator.id in self._links.sessions:
            self._greet(coordinator.id)
        elif not self._links.out_of_reach(coordinator.id) and coordinator.id not in directory.departed:
            self._links.dial(coordinator, urgent=True)

    def _choose(self) -> None:
        if self._offers:
            self._take(min(self._offers.values()))
        elif self._lower or not self.coordinating():
            self._take(None)

    def _take(self, route: CoordinatorRoute | None) -> None:
        if route == self.route:
            return
        if route is None:
            self._links.failed.clear()  # what decides a death must be recent
        self.route, self._search, self._refusals = route, None, 0
        standing = Standing()
        if route is not None:
            standing = Standing(
                coordinator=pack([route.coordinator]), term=route.term, direct=not route.relayed
            )
        if standing != self._standing:
            self._standing = standing
            self._to_greet = dict.fromkeys(self.neighbours)

    def _send(self, worker: bytes) -> None:
        self._environment.send(worker, Note(self._me.id, worker, 0, self._standing))

    def _look_for_lower(self, directory: Directory) -> None:
        if self._lower:  # that worker looks further, and will say what it finds
            self._search = None
            self._greet(min(self._lower.values()).id)
            return
        if self._search is None:
            self._search = _Search(self._me, directory, self._links, self._environment, self._timing)
        if self._search.exhausted():
            self._terms += 1
            for worker in self._links.sessions:
                self._greet(worker)
            self._take(CoordinatorRoute(self._me, False, self._me.id, self._terms))

    def _find_neighbours(self, directory: Directory) -> None:
        """Keep two paths. A session with the coordinator is one, since it is a neighbour too."""
        route = self.route
        direct = route is not None and not route.relayed
        if self._refusals >= (_NEIGHBOURS_TRIED if direct else _NEIGHBOURS_TRIED_IN_NEED):
            return
        dialled = sum(worker not in self.neighbours for worker in self._courted)
        missing = 2 - (len(self.neighbours) - len(self._relayed)) - dialled
        # Links fail between hosts, so the best neighbour is on neither this one nor the coordinator's.
        hosts = {self._me.member.host_id, route.coordinator.member.host_id} if route else set()

        def on_third_host(worker: bytes) -> bool:
            entry = directory.members.get(worker)
            return entry is not None and worker not in self._relayed and entry.member.host_id not in hosts

        if len(hosts) == 2 and not any(map(on_third_host, itertools.chain(self._courted, self.neighbours))):
            nearby = itertools.islice(self._successors(directory), _NEIGHBOURS_TRIED_IN_NEED)
            for worker in itertools.islice(filter(on_third_host, nearby), 1):
                self._court(directory.members[worker])
                missing -= 1
        for worker in itertools.islice(self._successors(directory), max(missing, 0)):
            self._court(directory.members[worker])

    def _successors(self, directory: Directory) -> Iterator[bytes]:
        """The workers that could become neighbours, from this one's place in the ring."""
        ring = directory.ring
        start = bisect.bisect(ring, self._me.id)
        for offset in range(len(ring)):
            worker = ring[(start + offset) % len(ring)]
            taken = worker == self._me.id or worker in self.neighbours or worker in self._courted
            if not taken and not self._links.out_of_reach(worker):
                yield worker

    def _court(self, entry: DirectoryEntry) -> None:
        self._courted.add(entry.id)
        if entry.id in self._links.sessions:
            self._greet(entry.id)
        else:
            self._links.dial(entry)


class _Search:
    """Dials the lower ranks, ever more of them at once. The first session ends it."""

    def __init__(
        self, me: DirectoryEntry, directory: Directory, links: Links, environment: Environment, timing: Timing
    ) -> None:
        ranks = directory.by_rank
        lower = (ranks[index] for index in _spread(bisect.bisect_left(ranks, (me.rank,))))
        self._untried = (entry for entry in lower if not links.out_of_reach(entry.id))
        self._links = links
        self._environment = environment
        self._timing = timing
        self._wave: list[DirectoryEntry] = []
        self._width = 1

    def exhausted(self) -> bool:
        """Start the next wave if this one has failed or is slow. True if there is none."""
        while self._wave and self._links.out_of_reach(self._wave[-1].id):
            self._wave.pop()
        if self._wave:
            return False
        self._wave = list(itertools.islice(self._untried, self._width))
        self._width *= _SEARCH_GROWTH
        for entry in self._wave:
            self._links.dial(entry)
        if self._wave:
            self._environment.after(self._timing.patience, self._wave.clear)
        return not self._wave


def _spread(count: int) -> Iterator[int]:
    """Each index below `count`: first the lowest two, which are likeliest to coordinate, and then samples.

    Ranks fail by the host or the rack, so samples at growing distances from both ends soon find a live one.
    """
    distances = [1 << power for power in range(count.bit_length())]
    samples = [0, 1, *(index for each in distances for index in (count - each, each))]
    first = dict.fromkeys(index for index in samples if index < count)
    yield from first
    yield from (index for index in range(count) if index not in first)
