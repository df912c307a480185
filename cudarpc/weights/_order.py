"""Keeps the pushes to one target in the order of their calls, although some run in the background."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import on_settled
from cudarpc.futures._promise import Promise

_lock = threading.RLock()
_last: dict[bytes, CUDAFuture[None]] = {}
"""By the id of a target's reference: when the latest background push is through with it."""
_running: set[threading.Thread] = set()


class QueuePlace:
    """A push's place in the queue of one target. Only a background push makes later ones wait."""

    def __init__(self, target: bytes, in_background: bool) -> None:
        self._target = target
        self._ended: Promise[None] = Promise()
        self._earlier = _last.get(target)
        if in_background:
            _last[target] = self._ended.future

    def turn(self) -> CUDAFuture[None] | None:
        """A future of the caller's own for the end of the earlier pushes, or None if there are none."""
        if self._earlier is None or self._earlier.done():
            return None
        turn: Promise[None] = Promise()
        on_settled(self._earlier, functools.partial(turn.settle_result, None))
        return turn.future

    def end(self) -> None:
        if self._earlier is None:
            self._pass_on()
        else:
            on_settled(self._earlier, self._pass_on)

    def _pass_on(self) -> None:
        with _lock:
            if _last.get(self._target) is self._ended.future:
                del _last[self._target]
        self._ended.settle_result(None)


def take_places(targets: list[bytes], in_background: bool) -> list[QueuePlace]:
    """All at once, so that no two pushes wait for each other."""
    with _lock:
        return [QueuePlace(target, in_background) for target in targets]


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
