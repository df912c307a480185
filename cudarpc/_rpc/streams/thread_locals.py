"""Gives a generator its own values of every `threading.local`, on whichever thread it runs.

A thread for each stream would do that too, but cuBLAS and OpenMP keep a workspace and a team for each thread.
"""

from cudarpc._base.reentry import service
from cudarpc._devices.stream_pool import thread_streams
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
