"""Shared memory in which the members on one host compare their calls, at a small part of Gloo's cost."""

import threading
from collections import Counter
from typing import NamedTuple

import torch

from cudarpc._native.core import break_barrier, pass_barrier

NOTE_BYTES = 192
_BARRIER_BYTES = 64


class Route(NamedTuple):
    """A direction between two ranks. Its operations run in order, and wait for none on another route."""

    source: int
    target: int


EVERYONE = Route(-1, -1)


def board_bytes(members: int) -> int:
    return members * members * _region_bytes(2) + _region_bytes(members)


def _region_bytes(members: int) -> int:
    """A route's barrier, and two rows of notes, so that a member may write its next while others read."""
    return _BARRIER_BYTES + 2 * members * NOTE_BYTES


class Board:
    """One member's view of `memory`, which is zero at first and has a region for each route."""

    def __init__(self, memory: torch.Tensor, rank: int, size: int) -> None:
        self._bytes, self._address = memory.numpy().data, memory.data_ptr()
        self._rank, self._size = rank, size
        self._rounds: Counter[Route] = Counter()

    def all_gather(self, note: bytes, route: Route) -> bytes:
        """The notes of all on `route`, in its order and joined. Each has `NOTE_BYTES`."""
        place, members = (self._rank, self._size) if route == EVERYONE else (route.index(self._rank), 2)
        self._rounds[route] = number = self._rounds[route] + 1
        region = self._region(route)
        row = region + _BARRIER_BYTES + number % 2 * members * NOTE_BYTES
        self._bytes[row + place * NOTE_BYTES : row + (place + 1) * NOTE_BYTES] = note
        if not pass_barrier(self._address + region, number * members):
            raise threading.BrokenBarrierError("a member has left")
        return self._bytes[row : row + members * NOTE_BYTES].tobytes()

    def leave(self, rank: int) -> None:
        """Fail the unfinished and later rounds of every route that has `rank`, for all members."""
        break_barrier(self._address + self._region(EVERYONE))
        for other in range(self._size):
            for route in (Route(rank, other), Route(other, rank)):
                break_barrier(self._address + self._region(route))

    def _region(self, route: Route) -> int:
        index = self._size**2 if route == EVERYONE else route.source * self._size + route.target
        return index * _region_bytes(2)
