"""Makes the process's resident memory follow a CPU budget, at as few page faults as it can.

glibc keeps what is freed, and seldom fits an aligned block into the hole that one of the same size left.
So the heap grows to what eager would take. Giving the holes back costs a fault for each page that is
used again, so it is done only when the process has outgrown the budget, and freed storages are offered to
the next operator before glibc gets them.
"""

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable

import torch

from cudarpc.remat._graph import SMALL_BYTES

# Fractions of the budget.
_SLACK = 0.2
_CHECK_EVERY = 0.05  # in bytes allocated

_MIN_CHECK_BYTES = 1 << 20


class Heap:
    def __init__(self, budget: int, accounted_bytes: Callable[[], int]) -> None:
        self._budget = budget
        self._accounted_bytes = accounted_bytes
        self._interval = max(budget * _CHECK_EVERY, _MIN_CHECK_BYTES)
        self._unchecked = 0
        self._limit: float | None = None  # for the resident memory of the whole process
        self._trim = None if _told_not_to_trim() else _malloc_trim()
        self._spares: dict[int, list[torch.UntypedStorage]] = {}  # by size
        self._spare_bytes = 0

    def offer(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """`storage` has left the accounts, where it took `nbytes`."""
        if not self._accounted_bytes():
            self.shed()
        elif nbytes > SMALL_BYTES and storage.nbytes() == nbytes and _is_unshared(storage):
            self._spares.setdefault(nbytes, []).append(storage)
            self._spare_bytes += nbytes

    def take(self, nbytes: int) -> torch.UntypedStorage | None:
        if not self._spares.get(nbytes):
            return None
        self._spare_bytes -= nbytes
        return self._spares[nbytes].pop()

    def shed(self) -> None:
        """Free the spares before a kernel allocates: it gets warm pages, and they never add to the peak."""
        if self._spare_bytes:
            self._spares, self._spare_bytes = {}, 0

    def note_allocation(self, nbytes: int) -> None:
        self._unchecked += nbytes
        if self._unchecked < self._interval or self._trim is None:
            return
        self._unchecked = 0
        self.shed()
        slack, resident = self._budget * _SLACK, _resident_bytes()
        if self._limit is None or resident > self._limit:
            self._trim(0)
            resident = _resident_bytes()
            # What a trim leaves is in use. If the rest of the process has grown, so must the limit.
            # The new storage does not count, since it may be about to be freed in favour of an arena.
            self._limit = math.inf if self._limit is None else max(self._limit, resident - nbytes + slack)
        rest_of_process = resident - self._accounted_bytes()
        self._limit = min(self._limit, rest_of_process + self._budget + slack)


def _is_unshared(storage: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # this object, and the tensor first laid on it


def _told_not_to_trim() -> bool:
    """Whoever tunes when glibc gives memory back has chosen between speed and memory already."""
    return "MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")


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
