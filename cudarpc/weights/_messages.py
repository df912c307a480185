"""What a source and its targets tell each other."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from cudarpc._tensors import Box
from cudarpc.weights._deltas import Holding
from cudarpc.weights._shards import Senders
from cudarpc.weights._state import StateEntry

Key = tuple[str, bytes]
"""An update's name on its worker: the ids of the push and of the reference."""
Version = int | Literal["next"] | None
"""What a push makes its target's version. With "next", each target counts on from its last one."""


class Mode(NamedTuple):
    """That on which the senders of a push must agree."""

    version: Version
    delta: bool = False
    adapters: str | None = None
    loader: str | None = None
    encodings: Mapping[str, str] = {}


class Offer(NamedTuple):
    """What a sender is about to send."""

    senders: Senders
    mode: Mode
    entries: list[StateEntry]
    boxes: Sequence[tuple[int, Box]] = ()
    """For a loader, the shards that it sends, each with its entry."""


class Needs(NamedTuple):
    """What a target makes of an offer."""

    wanted: frozenset[int]
    """The entries that this worker takes."""
    holdings: dict[int, list[Holding]]
    """For a delta, how it holds them."""
    tied: list[list[int]]
    """Groups of entries that are one weight here."""
    parts: list[tuple[str, Key]]
    """The updates, on their workers, that take the other entries of a split model."""
    room: int
    """How large a bucket on a device may be, for all the senders together."""


class Acceptance(NamedTuple):
    """A target's answer to an offer."""

    reads_ring: bool
    needs: Needs


class Relay(NamedTuple):
    """Another target, which has a bucket."""

    worker: str
    key: Key
    timeout: float
