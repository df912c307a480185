"""Gives a generator its own values of every `threading.local`, on whichever thread it runs.

A thread for each stream would do that too, but cuBLAS and OpenMP keep a workspace and a team for each thread.
"""

import contextvars
from collections.abc import Callable
from typing import Any

from cudarpc._base.device_sets import Devices
from cudarpc._base.reentry import service
from cudarpc._devices.stream_pool import thread_streams
from cudarpc._devices.thread_state import guard_of_current_streams
from cudarpc._native.core import ThreadLocalValues
from cudarpc.futures._blocking import this_thread

_OF_THE_THREAD = (this_thread, service, thread_streams)
"""These describe the thread itself, and so stay with it."""


class OwnThreadLocals:
    """A `with` block that has the values with which the last one ended."""

    def __init__(self) -> None:
        self._values = ThreadLocalValues()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        staying = list(map(vars, _OF_THE_THREAD))
        self._values.swap()
        for local, values in zip(_OF_THE_THREAD, staying, strict=True):
            vars(local).update(values)
            values.clear()


_of_opening_call: contextvars.ContextVar[OwnThreadLocals | None] = contextvars.ContextVar(
    "thread_locals", default=None
)


def call_with_own_locals(devices: Devices, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function of a stream, so that the iterator that it returns can go on with its values."""
    _of_opening_call.set(own := OwnThreadLocals())
    with own, guard_of_current_streams(devices):  # CuPy keeps its current streams in a `threading.local`
        return function(*args, **kwargs)


def take_own_locals() -> OwnThreadLocals:
    """Those of this handler's `call_with_own_locals`, or else new ones."""
    own = _of_opening_call.get() or OwnThreadLocals()
    _of_opening_call.set(None)
    return own
