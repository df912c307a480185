"""Makes the process's resident memory follow a CPU budget.

glibc keeps what is freed, and evicted tensors leave holes that later ones do not fit. Giving pages back
costs a fault when they are used again, so it is done only when the process has outgrown the budget.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable

_TOLERATED = 1.2  # times the budget
_CHECK_EVERY = 0.05  # of the budget, in bytes allocated
_MIN_CHECK_BYTES = 1 << 20


class HeapTrimmer:
    def __init__(self, budget: int, accounted_bytes: Callable[[], int]) -> None:
        self._allowance = budget * _TOLERATED
        self._interval = max(budget * _CHECK_EVERY, _MIN_CHECK_BYTES)
        self._accounted_bytes = accounted_bytes
        self._unchecked = 0
        self._rest_of_process: int | None = None

    def note_allocation(self, nbytes: int) -> None:
        self._unchecked += nbytes
        if self._unchecked < self._interval or (trim := _malloc_trim()) is None:
            return
        self._unchecked = 0
        resident = _resident_bytes()
        if self._rest_of_process is None or resident - self._rest_of_process > self._allowance:
            trim(0)
            self._rest_of_process = _resident_bytes() - self._accounted_bytes()
        else:
            self._rest_of_process = min(self._rest_of_process, resident - self._accounted_bytes())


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
