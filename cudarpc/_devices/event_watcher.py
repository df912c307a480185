"""Hears of finished events without polling: a thread sleeps in CUDA for each one that is awaited.

A host function (`cudaLaunchHostFunc`) would need no thread. But it would hold up the user's stream until it
had the GIL, and CUDA never calls it once the device has failed.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

import torch

from cudarpc._base.reentry import service
from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._devices.events import Event

_EXIT_SECONDS = 5

_in_cuda: set[threading.Thread] = set()


class EventWatcher:
    """Threads that call `wake` when an event has finished or failed. One thread drives it."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._watched: set[Event] = set()
        self._requests: SimpleQueue[Event | None] = SimpleQueue()
        self._threads = 0

    def watch(self, event: Event) -> bool:
        """False if the system refuses a thread for it. Asking again before the news has come does nothing."""
        if event not in self._watched:
            if len(self._watched) >= self._threads:
                try:
                    start_thread("cudarpc-event", self._run)
                except ThreadRefusedError:
                    return False
                self._threads += 1
            self._watched.add(event)
            self._requests.put(event)
        return True

    def stop(self) -> None:
        for _ in range(self._threads):
            self._requests.put(None)

    def _run(self) -> None:
        service.serving = True
        while (event := self._requests.get()) is not None:
            _in_cuda.add(threading.current_thread())
            with contextlib.suppress(RuntimeError):  # a query of the event will raise it again
                torch.accelerator.set_device_index(event.stream.device_index)  # or CUDA would start on GPU 0
                event.synchronize()
            _in_cuda.remove(threading.current_thread())
            self._watched.remove(event)
            del event
            self._wake()


@atexit.register
def _let_watchers_return() -> None:
    """A thread that comes back from torch while the interpreter is finalizing would abort the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while _in_cuda and time.monotonic() < deadline:
        time.sleep(0.01)


os.register_at_fork(after_in_child=_in_cuda.clear)
