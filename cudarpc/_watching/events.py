"""One event of a trace, as bytes: small, quick to make, and of no interest to the garbage collector. Pure."""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

MAX_TEXT = 200
"""Characters."""

_HEAD = struct.Struct("<BqQd8s8sH")


class Memory(enum.IntEnum):
    """The kinds that are not a call's `Stage`. The text is the device, a space, and the operator."""

    RESIZED = 100
    """The number is the resident bytes, and the amount is the budget or -1."""
    EVICTED = 101
    """In this and the rest, the number is the bytes."""
    OFFLOADED = 102
    RECOMPUTED = 103
    """In this and the next, the amount is the nanoseconds that it took."""
    LOADED = 104


class Event(NamedTuple):
    """For a call, the number is its id, and the stage's detail is the amount or the text."""

    kind: int
    time: int
    number: int
    amount: float
    here: bytes
    """The incarnation of the worker that recorded a call."""
    there: bytes
    text: str


def pack(kind: int, time: int, number: int, amount: float, here: bytes, there: bytes, text: str) -> bytes:
    if not text:
        return _HEAD.pack(kind, time, number, amount, here, there, 0)
    data = text[:MAX_TEXT].encode(errors="backslashreplace")  # a lone surrogate is no UTF-8
    return _HEAD.pack(kind, time, number, amount, here, there, len(data)) + data


def unpack(data: bytes) -> Iterator[Event]:
    offset = 0
    while offset < len(data):
        kind, time, number, amount, here, there, size = _HEAD.unpack_from(data, offset)
        offset += _HEAD.size + size
        yield Event(kind, time, number, amount, here, there, data[offset - size : offset].decode())
