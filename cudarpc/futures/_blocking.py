"""How a thread waits. Every wait in cudarpc goes through here, so a handler can give its slot back."""

import math
import numbers
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from cudarpc._base.interrupts import interruptible
from cudarpc._base.reentry import require_free_to_wait

# A signal that the kernel hands to another thread does not end the main thread's wait.
_SIGNAL_CHECK_INTERVAL = 0.2
_A_DAY = 86400.0
_never_free = threading.Lock()
_never_free.acquire()


class HeldSlot(Protocol):
    """A pool thread's hold on one of the executor's slots."""

    calls: set[object]

    def before_wait(self) -> None:
        """As `give_back`, but it raises if the worker cannot spare this thread."""

    def give_back(self) -> None: ...

    def take_again(self) -> None: ...


class _ThreadsSlot(threading.local):
    """The slot of this thread, if it belongs to the pool."""

    slot: HeldSlot | None = None


this_thread = _ThreadsSlot()


def block(acquire: Callable[[bool, float], bool], timeout: float | None) -> bool:
    """Call a lock's `acquire` until it succeeds (True) or `timeout` seconds have passed (False)."""
    require_free_to_wait()
    slot = this_thread.slot
    if slot is not None:
        slot.before_wait()
    try:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        longest = _SIGNAL_CHECK_INTERVAL if threading.get_ident() == threading.main_thread().ident else _A_DAY
        step = longest if timeout is None else min(timeout, longest)
        while not interruptible(acquire, True, step):
            step = min(deadline - time.monotonic(), longest)
            if step <= 0:
                return False
        return True
    finally:
        if slot is not None:
            slot.take_again()


def sleep_through(pauses: Iterable[float]) -> None:
    for seconds in pauses:
        block(_never_free.acquire, seconds)


def check_timeout(timeout: float | None) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, not {timeout!r}")
