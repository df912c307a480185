"""Work that a finalizer may not do itself, and the thread that does it."""

import queue
import threading
from collections.abc import Callable

from cudarpc._base.errors import log_exception
from cudarpc._base.leases import Lease, Leases
from cudarpc._base.reentry import service
from cudarpc._base.threads import start_thread

Action = Callable[[], object]


class Deferred:
    """A queue of short actions, done in order. Adding one is safe anywhere, since it takes no lock."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._leases: Leases[Action] = Leases(self._queue.put)
        self._stopping = threading.Event()
        self._thread = start_thread(name, self._run)

    def submit(self, action: Action) -> None:
        self._queue.put(action)

    def token(self, action: Action) -> object:
        """An object whose freeing submits `action`. Unlike `__del__`, Ctrl-C cannot cut that short."""
        return self._leases.token(action)

    def stop(self) -> None:
        self._queue.put(self._stopping.set)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        service.serving = True
        while not self._stopping.is_set():
            self._do(self._queue.get())
            self._after_action()
        self._leases.clear()

    def _after_action(self) -> None:
        pass

    def _do(self, action: Action) -> None:
        try:
            if isinstance(action, Lease):
                action = self._leases.redeem(action)
            action()
        except BaseException:
            log_exception("Deferred work failed")
