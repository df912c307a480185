"""Makes the process's resident memory follow a CPU budget.

glibc keeps what is freed, and evicted tensors leave holes that later ones do not fit. Giving pages back
costs a fault when they are used again, so it is done only when the process has outgrown the budget.
"""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable

_SLACK = 0.2  # of the budget
_CHECK_EVERY = 0.05  # of the budget, in bytes allocated
_MIN_CHECK_BYTES = 1 << 20


class HeapTrimmer:
    def __init__(self, budget: int, accounted_bytes: Callable[[], int]) -> None:
        self._budget = budget
        self._accounted_bytes = accounted_bytes
        self._slack = budget * _SLACK
        self._interval = max(budget * _CHECK_EVERY, _MIN_CHECK_BYTES)
        self._unchecked = 0
        self._limit: float | None = None  # for the resident memory of the whole process

    def note_allocation(self, nbytes: int) -> None:
        self._unchecked += nbytes
        if self._unchecked < self._interval or (trim := _malloc_trim()) is None:
            return
        self._unchecked = 0
        resident = _resident_bytes()
        if self._limit is None or resident > self._limit:
            trim(0)
            resident = _resident_bytes()
            # What a trim leaves is in use. If the rest of the process has grown, so must the limit.
            self._limit = math.inf if self._limit is None else max(self._limit, resident + self._slack)
        self._limit = min(self._limit, resident - self._accounted_bytes() + self._budget + self._slack)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    """None without glibc or /proc. Other allocators give memory back by their own rules."""
    try:
        _resident_bytes()
        trim = ctypes.CDLL(None).malloc_trim
    except (OSError, AttributeError):
        return None
    trim.argtypes = [ctypes.c_size_t]
    return trim


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        _, resident, file_backed, *_ = statm.read().split()
    return (int(resident) - int(file_backed)) * mmap.PAGESIZE
