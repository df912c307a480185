"""The base of the two threads that copy device bytes, one for each direction.

Such a thread keeps several copies in flight, so copying overlaps sending. It never waits for one event,
and its streams carry nothing but copies of bytes that are ready. So a busy stream holds no slot and delays
no other message, and nothing can deadlock over slots.

With nothing to do it polls briefly, since a small copy ends sooner than a thread wakes. Then it sleeps
until new work comes or one of its events is done.
"""

import contextlib
import select
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

import torch

from cudarpc._base.reentry import service, tracked_lock
from cudarpc._base.threads import start_thread
from cudarpc._devices.event_watcher import EventWatcher
from cudarpc._devices.events import Event
from cudarpc._devices.streams import copy_stream

_Item = TypeVar("_Item")

_POLLS = 32
_POLL_SECONDS = 0.001
"""Between polls, if the system refuses the thread that would wait for an event."""


class CopyThread(ABC, Generic[_Item]):
    """A queue of work, and the thread that serves it, which starts on first use."""

    def __init__(self) -> None:
        self._arrivals: deque[_Item] = deque()
        self._streams: dict[torch.device, torch.Stream] = {}
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # unlike `threading.Event`, safe in a finalizer
        self._lock = tracked_lock()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._working = False

    def busy(self) -> bool:
        return bool(self._arrivals) or self._working

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self.wake()
        if self._thread is not None:
            self._thread.join(5)

    def _enqueue(self, item: _Item) -> None:
        """Raises `ThreadRefusedError`, with nothing queued. The next item tries again."""
        with self._lock:
            if self._stopped:
                return
            if self._thread is None:
                self._thread = start_thread("cudarpc-staging", self._run)
            self._arrivals.append(item)
        self.wake()

    def _run(self) -> None:
        service.serving = True
        watcher = EventWatcher(self.wake)
        let_others_run = select.poll().poll  # unlike `sleep(0)`, it has no timer slack
        polls = 0
        while not self._stopped:
            self._working = True
            if self._step():
                polls = 0
            elif not self._has_work():
                self._working = False
                self._wakeups.get()
            elif (polls := polls + 1) < _POLLS:
                let_others_run(0)
            elif all(map(watcher.watch, self._awaited())):
                self._wakeups.get()
            else:
                time.sleep(_POLL_SECONDS)
        watcher.stop()
        for stream in self._streams.values():
            with contextlib.suppress(RuntimeError):  # the device has failed
                stream.synchronize()  # copies in flight still use the slots and the snapshots
        self._arrivals.clear()
        self._forget_work()

    def _use_stream(self, device: torch.device) -> torch.Stream:
        """This thread's stream on `device`, which stays current."""
        if device not in self._streams:
            self._streams[device] = copy_stream(device)
            torch.accelerator.set_stream(self._streams[device])
        return self._streams[device]

    @abstractmethod
    def _step(self) -> bool:
        """Do what can be done without waiting, and say whether that was anything."""

    @abstractmethod
    def _has_work(self) -> bool: ...

    @abstractmethod
    def _awaited(self) -> Iterable[Event]:
        """The events that the last step found unfinished."""

    @abstractmethod
    def _forget_work(self) -> None: ...
