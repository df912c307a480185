"""Work that a finalizer may not do itself, and the thread that does it."""

import queue
import threading
import weakref
from collections.abc import Callable

import numpy as np

from cudarpc._base.errors import log_exception
from cudarpc._base.reentry import service

Action = Callable[[], object]


class _Watch(weakref.ref[object]):
    """A weak reference to a token, which stands for the token's action in the queue."""

    __slots__ = ("action",)
    action: Action


class Deferred:
    """A queue of short actions, done in order. Adding one is safe anywhere, since it takes no lock."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._watches: dict[int, _Watch] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, action: Action) -> None:
        self._queue.put(action)

    def token(self, action: Action) -> object:
        """An object whose freeing submits `action`. This is better than `__del__` in two ways.

        No Python code runs when it is freed, so Ctrl-C cannot come in between. And the collector does not
        track an array, so it is freed only after the finalizers of a cycle that holds it, which may use it.
        """
        token = np.empty(0)
        watch = _Watch(token, self._queue.put)
        watch.action = action
        self._watches[id(watch)] = watch
        return token

    def stop(self) -> None:
        self._queue.put(self._stopping.set)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        service.serving = True
        while not self._stopping.is_set():
            self._do(self._queue.get())
            self._after_action()
        self._watches.clear()

    def _after_action(self) -> None:
        pass

    def _do(self, action: Action) -> None:
        try:
            if isinstance(action, _Watch):
                action = self._watches.pop(id(action)).action
            action()
        except BaseException:
            log_exception("Deferred work failed")
