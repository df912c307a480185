"""One event of a trace, as bytes: small, quick to make, and of no interest to the garbage collector. Pure."""

import enum
import struct
from collections.abc import Iterator

MAX_TEXT = 200
"""Characters."""

CLIENT = bytes(8)
"""Stands for the incarnation of any gRPC client."""

_HEAD = struct.Struct("<BqQd8s8sH")


class MemoryEvent(enum.IntEnum):
    """The kinds that are not a call's `CallEvent`. The text is the device, a space, and the operator."""

    RESIZED = 100
    """The number is the resident bytes, and the amount is the budget or -1."""
    EVICTED = 101
    """In this and the rest, the number is the bytes."""
    OFFLOADED = 102
    RECOMPUTED = 103
    """In this and the next, the amount is the nanoseconds that it took."""
    LOADED = 104


WORK = 110
"""The kind of a stream's turn or a batch. The number is its items, and the amount its nanoseconds."""


def pack(kind: int, time: int, number: int, amount: float, here: bytes, there: bytes, text: str) -> bytes:
    """For a call, `number` is its id, `amount` or `text` is the stage's detail, and `here` and `there` are
    the incarnations of the worker that records it and of the other.
    """
    if not text:
        return _HEAD.pack(kind, time, number, amount, here, there, 0)
    data = text[:MAX_TEXT].encode(errors="backslashreplace")  # a lone surrogate is no UTF-8
    return _HEAD.pack(kind, time, number, amount, here, there, len(data)) + data


def unpack(data: bytes) -> Iterator[tuple[int, int, int, float, bytes, bytes, str]]:
    offset = 0
    while offset < len(data):
        kind, time, number, amount, here, there, size = _HEAD.unpack_from(data, offset)
        offset += _HEAD.size + size
        yield kind, time, number, amount, here, there, data[offset - size : offset].decode() if size else ""
