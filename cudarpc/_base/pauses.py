"""Holds back the timeouts of calls while a handler, anywhere in the cluster, is stopped in the debugger.

Any call may be waiting for that handler, through other calls, an actor's queue or a lock. So all of them
wait, and each has its whole timeout again when the handler goes on.
"""

import math
import time
from collections.abc import Callable

_RECHECK_SECONDS = 0.5

_resumed_at = -math.inf


def pause() -> None:
    global _resumed_at
    _resumed_at = math.inf


def resume() -> None:
    global _resumed_at
    _resumed_at = min(_resumed_at, time.monotonic())


def time_owed(timeout: float) -> float:
    """What is left of `timeout` if it is counted from the end of the latest pause."""
    return max(0.0, min(_resumed_at + timeout - time.monotonic(), timeout))


def extension(timeout: float) -> float:
    """For a `timeout` that has just run out: how long to wait before asking again, or 0 if it stands."""
    return min(time_owed(timeout), _RECHECK_SECONDS)


def wait_through_pauses(wait: Callable[[float | None], bool], timeout: float) -> bool:
    """`wait(seconds)` returns False if they ran out. A `timeout` of 0 is no limit."""
    if wait(timeout or None):
        return True
    while seconds := extension(timeout):
        if wait(seconds):
            return True
    return False
