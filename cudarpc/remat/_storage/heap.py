"""Makes the process's resident memory follow a CPU budget, at as few page faults as it can.

glibc keeps what is freed, and seldom fits an aligned block into the hole that one of the same size left.
So its heap grows to what eager would take, and giving the holes back costs a fault for each page that is
used again. Kernels that can write into given memory therefore get `Pages`, whose holes merge and are used
again at once. For the others, the heap is trimmed, but only when the process has outgrown the budget.
"""

import ctypes
import functools
import math
import mmap
import os
import resource
from collections.abc import Callable

import torch

from cudarpc.remat._storage.layout import Layout
from cudarpc.remat._storage.pages import Pages

# Fractions of the budget.
_SLACK = 0.25
_CHECK_EVERY = 0.05  # in bytes allocated

_HEADROOM = 0.25  # of the slack: what a trim should free at least

_MOST_SKIPPED = 4  # checks
_MIN_CHECK_BYTES = 1 << 20
_MIN_PAGED_BYTES = 1 << 16
_SLACK_FOR_PLAIN_TENSORS = 32 << 20  # with less, a step trims a dozen times, and takes a tenth longer


class Heap:
    """The host memory behind one CPU budget, and the check that trims the process to it."""

    def __init__(self, budget: int, accounted_bytes: Callable[[], int]) -> None:
        self._budget, self._slack = budget, budget * _SLACK
        self._accounted_bytes = accounted_bytes
        self._interval = max(budget * _CHECK_EVERY, _MIN_CHECK_BYTES)
        self._unchecked = 0
        self._limit: float | None = None  # for the resident memory of the whole process
        self._futile_trims = self._skipped = 0  # in a row
        self._safe_faults = 0.0  # up to this count, the process is within the limit
        self._trim = None if _told_not_to_trim() else _malloc_trim()
        self._pages = _pages_for(budget)

    def take(self, nbytes: int, layout: Layout) -> torch.Tensor | None:
        """Memory for a kernel to write into, or None if it had better allocate its own."""
        if nbytes < _MIN_PAGED_BYTES or self._pages is None:
            return None
        tensor = self._pages.take(nbytes, layout)
        self.note_allocation(nbytes, written=False)
        return tensor

    def note_allocation(self, nbytes: int, written: bool = True) -> None:
        """`nbytes` have entered the accounts."""
        self._unchecked += nbytes
        if self._unchecked < self._interval or self._trim is None:
            return
        self._unchecked = 0
        if self._cannot_have_outgrown():
            return
        slack, resident = self._slack, _resident_bytes()
        if self._limit is None:
            self._limit, resident = math.inf, self._shrink(0)
        elif resident > self._limit:
            enough = self._limit - slack * _HEADROOM
            resident = self._shrink(enough)
            self._futile_trims = self._futile_trims + 1 if resident > enough else 0
            if self._futile_trims > 1:
                # Once may be a kernel's temporaries. If the rest of the process has grown, so must the limit.
                # The new storage does not count, since it may be about to be freed in favour of an arena.
                self._limit = max(self._limit, resident - (nbytes if written else 0) + slack)
                self._futile_trims = 0
        rest_of_process = resident - self._accounted_bytes() + (0 if written else nbytes)
        self._limit = min(self._limit, rest_of_process + self._budget + slack)
        self._safe_faults, self._skipped = _page_faults() + (self._limit - resident) // mmap.PAGESIZE, 0

    def _cannot_have_outgrown(self) -> bool:
        """Faults are far quicker to count than resident pages. One may bring a huge page, though."""
        self._skipped += 1
        return self._skipped <= _MOST_SKIPPED and _page_faults() <= self._safe_faults

    def expect_plain_tensors(self) -> None:
        """From now on most gradients come from glibc, whose heap needs some room to settle in."""
        if (more := _SLACK_FOR_PLAIN_TENSORS - self._slack) > 0:
            self._slack += more
            self._limit = None if self._limit is None else self._limit + more

    def note_empty(self) -> None:
        if self._pages is not None:
            self._pages.give_back_all()

    def close(self) -> None:
        if self._pages is not None:
            self._pages.close()

    def _shrink(self, enough: float) -> int:
        """Give back glibc's holes, and as few warm pages as it takes. Returns the bytes still resident."""
        assert self._trim is not None
        self._trim(0)
        if self._pages is not None:
            for hole in self._pages.holes():
                if _resident_bytes() <= enough:
                    break
                self._pages.give_back(*hole)
        return _resident_bytes()


def _pages_for(budget: int) -> Pages | None:
    try:
        return Pages(min(2 * budget, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE))
    except OSError:  # the address space is limited, or overcommitting is off
        return None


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


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        _, resident, file_backed, *_ = statm.read().split()
    return (int(resident) - int(file_backed)) * mmap.PAGESIZE
