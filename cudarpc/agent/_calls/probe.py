"""The points in a call's life at which a tracer may listen."""

import enum
from collections.abc import Callable
from typing import Any

from cudarpc.agent._group.peer import Peer


class CallEvent(enum.IntEnum):
    """In order. A call that fails, times out or is cancelled skips events. Some come with a detail."""

    CALLED = enum.auto()
    """The detail is the function's or method's name, or None for the fetch of an RRef."""
    REQUEST_PACKED = enum.auto()
    """The detail is the size in bytes. Next comes the wait for credit."""
    REQUEST_ADMITTED = enum.auto()
    REQUEST_SENT = enum.auto()

    REQUEST_ARRIVED = enum.auto()
    """A gRPC client records nothing itself, so for its call the detail is the function's name."""
    REQUEST_DEQUEUED = enum.auto()
    """For a gRPC client's call, the detail is the size in bytes."""
    HANDLER_STARTED = enum.auto()
    """The detail is the function's name."""
    HANDLER_ENDED = enum.auto()
    """The detail is the exception, if any. A coroutine or a returned future ends on any thread."""
    ANSWER_PACKED = enum.auto()
    """The detail is the size in bytes."""
    ANSWER_SENT = enum.auto()
    """A gRPC client's call always ends here. If it has failed, the detail says why."""

    ANSWER_ARRIVED = enum.auto()
    ANSWER_DEQUEUED = enum.auto()
    COMPLETED = enum.auto()
    """The detail is the exception, if any."""


Probe = Callable[[CallEvent, Peer, int, Any], None]
"""Called with the other worker, the call's id and the detail, on the thread that reached the event.

It must neither block nor raise. Set it as `probe` on the agent's `caller` and `callee`.
"""
