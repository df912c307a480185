"""Tells users' callbacks of workers that join and go: in order, one at a time, and in the pool."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from cudarpc._base.errors import RpcError, RpcTimeoutError
from cudarpc.agent._group.membership import WorkerInfo
from cudarpc.agent._group.peer import Peer
from cudarpc.agent._group.roster import Roster
from cudarpc.agent._runtime.executor import HandlerPool
from cudarpc.futures._blocking import block

ChangeCallback = Callable[[WorkerInfo, bool], object]

_log = logging.getLogger("cudarpc")


class Changes:
    """The subscriptions to changes in the group, and the threads that wait for one."""

    def __init__(self, roster: Roster, executor: HandlerPool) -> None:
        self._roster = roster
        self._executor = executor
        self._callbacks: dict[object, ChangeCallback] = {}
        self._untold: deque[tuple[WorkerInfo, bool]] = deque()
        self._lock = threading.Lock()
        self._listeners: set[Callable[[Peer, bool], object]] = set()
        roster.on_join.append(lambda peer: self._note(peer, True))
        roster.on_loss.append(lambda peer: self._note(peer, False))

    def subscribe(self, callback: ChangeCallback) -> Callable[[], None]:
        key = object()
        self._callbacks[key] = callback

        def unsubscribe() -> None:
            self._callbacks.pop(key, None)

        return unsubscribe

    def listen(self, listener: Callable[[Peer, bool], object]) -> Callable[[], None]:
        """As `subscribe`, for our own code. It hears of every change at once, and must not block."""
        self._listeners.add(listener)
        return lambda: self._listeners.discard(listener)

    def wait_for(self, names: list[str], timeout: float) -> None:
        """Until all are alive at once. `timeout` is 0 for no limit."""
        roster, deadline = self._roster, time.monotonic() + timeout
        changed = threading.Semaphore(0)
        stop_listening = self.listen(lambda _peer, _alive: changed.release())
        try:
            while missing := sorted(set(names).difference(peer.name for peer in roster.peers.values())):
                listed = ", ".join(map(repr, missing))
                if roster.stopping:
                    raise RpcError(f"Worker {roster.me.name!r} has shut down while it waited for {listed}")
                if not block(changed.acquire, max(0.0, deadline - time.monotonic()) if timeout else None):
                    raise RpcTimeoutError(
                        f"Worker {roster.me.name!r} waited {timeout:g} s for {listed} to join"
                    )
        finally:
            stop_listening()

    def _note(self, peer: Peer, alive: bool) -> None:
        for listener in self._listeners.copy():
            listener(peer, alive)
        if self._callbacks and not self._roster.stopping and not peer.finished_with_group():
            with self._lock:
                self._untold.append((peer.info, alive))
                if len(self._untold) == 1:
                    self._executor.submit(self._executor.callbacks, self._tell)

    def _tell(self) -> None:
        while True:
            for callback in list(self._callbacks.values()):
                try:
                    callback(*self._untold[0])
                except BaseException:
                    _log.exception("A callback given to on_worker_change raised")
            with self._lock:
                self._untold.popleft()
                if not self._untold:
                    return
