"""Keeps pushes in the order of their calls although some run in the background, and limits how many do.

There is a queue for each worker, since only that worker can tell which references lead to one module.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc.futures import CUDAFuture
from cudarpc.futures._blocking import block
from cudarpc.futures._inspection import on_settled
from cudarpc.futures._promise import Promise

_SNAPSHOTS = 2
"""Of one source: one that is being sent, and one that is ready to follow it."""

_lock = threading.RLock()
_last: dict[bytes, CUDAFuture[None]] = {}
"""By a worker's incarnation: when the latest background push is through with its targets."""
_allowances = weakref.WeakValueDictionary[Hashable, threading.Semaphore]()
_running: set[threading.Thread] = set()


class QueuePlace:
    """A push's place in a worker's queue, for one target. Only a background push makes later ones wait."""

    def __init__(self, worker: bytes, earlier: CUDAFuture[None] | None, in_background: bool) -> None:
        self._worker, self._earlier = worker, earlier
        self._ended: Promise[None] = Promise()
        self._ahead = _last.get(worker)
        """It may be another place of the same push."""
        if in_background:
            _last[worker] = self._ended.future

    def turn(self) -> CUDAFuture[None] | None:
        """A future of the caller's own for the end of the earlier pushes, or None if there are none."""
        if self._earlier is None or self._earlier.done():
            return None
        turn: Promise[None] = Promise()
        on_settled(self._earlier, functools.partial(turn.settle_result, None))
        return turn.future

    def end(self) -> None:
        if self._ahead is None:
            self._pass_on()
        else:
            on_settled(self._ahead, self._pass_on)

    def _pass_on(self) -> None:
        with _lock:
            if _last.get(self._worker) is self._ended.future:
                del _last[self._worker]
        self._ended.settle_result(None)


def take_places(workers: list[bytes], in_background: bool) -> list[QueuePlace]:
    """All at once, so that no two pushes wait for each other."""
    with _lock:
        earlier = {worker: _last.get(worker) for worker in workers}
        return [QueuePlace(worker, earlier[worker], in_background) for worker in workers]


def await_room(source: Hashable) -> Callable[[], None]:
    """Block until one more snapshot of `source` may be taken. Call the result when that is freed.

    It needs no timeout, since each wait of the earlier pushes has one.
    """
    with _lock:
        allowance = _allowances.setdefault(source, threading.Semaphore(_SNAPSHOTS))
    if not allowance.acquire(blocking=False):
        block(allowance.acquire, None)
    return allowance.release


def in_background(work: Callable[[], None]) -> CUDAFuture[None]:
    """`shutdown` waits for it."""
    promise: Promise[Any] = Promise()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            promise.set_exception(error)
        else:
            promise.set_result(None)
        finally:
            _running.discard(thread)

    if _is_busy not in (drains := current_worker().agent.drains):
        drains.append(_is_busy)
    _running.add(thread := threading.Thread(target=run, name="cudarpc-push", daemon=True))
    try:
        thread.start()
    except RuntimeError:
        _running.discard(thread)
        raise
    return promise.future


def _is_busy() -> bool:
    return bool(_running)
