"""Re-entry: the user's code running in the middle of ours, as a finalizer does when the collector starts.

Such code may use cudarpc. If its thread holds one of our locks, or is one that a worker cannot do without,
what it sends is handed to another thread, and a wait raises at once, since it would wait for itself.
"""

import gc
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

from cudarpc._base.errors import RpcError
from cudarpc._base.interrupts import handler_is_running

_HEADROOM = 150
"""More containers than a call has alive at once."""

_locks: set[weakref.ref[Any]] = set()

# An exception's constructor stores its arguments, here the collector's phase. A callback written in Python
# would swallow a Ctrl-C that came while it ran.
_collector = Exception("stop")
gc.callbacks.append(_collector.__init__)  # type: ignore[misc]


class _Thread(threading.local):
    """What one thread is in the middle of."""

    serving = False
    """Whether this thread is doing the worker's own chores, such as reading sockets or keeping time."""


service = _Thread()


_CANNOT_WAIT = (
    "This cannot wait: it runs in a finalizer (__del__) or a signal handler that has interrupted "
    "cudarpc's own work on this thread. A call that it has made still goes ahead. "
    "Use rpc_async there, and do not wait for the result"
)


def tracked_lock() -> Any:
    """A lock that calls need, so that a thread which holds it must neither make one nor wait for one."""
    lock = threading.RLock()  # only this kind knows its owner
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


held_here: Callable[[Any], bool] = operator.methodcaller("_is_owned")  # as `threading.Condition` asks


def reentered() -> bool:
    """Whether this thread is in the middle of work that a call needs."""
    if service.serving:
        return True
    return (_collector.args[0] == "start" or handler_is_running()) and _holds_a_lock()


def require_free_to_wait() -> None:
    if service.serving or _holds_a_lock():
        raise RpcError(_CANNOT_WAIT)


def is_refusal_to_wait(error: BaseException) -> bool:
    return type(error) is RpcError and error.args == (_CANNOT_WAIT,)


def collect_early() -> None:
    """Start now a collection that is about to start anyway, so that its finalizers are free to wait."""
    room = gc.get_threshold()[0] - gc.get_count()[0]
    if 0 <= room < _HEADROOM and gc.isenabled():
        # Unlike `gc.collect`, this leaves the choice of generation to Python. Sets have no free list.
        [set() for _ in range(room + 1)]


def _holds_a_lock() -> bool:
    return any(map(held_here, filter(None, map(operator.call, _locks.copy()))))
