"""The settings of one thread that change the values of a kernel on the CPU. A replay runs under the first's.

The number of threads decides where a sum is split, and which elements miss the vector instructions.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from cudarpc._base import cores

ThreadState = tuple[int, int, bool]
"""OpenMP's threads, MKL's threads, and whether subnormal numbers are flushed to zero."""

_mkl_threads = cores.mkl_threads
_threads = torch.get_num_threads
_LEAST_NORMAL = sys.float_info.min


def thread_state() -> ThreadState:
    return _threads(), _mkl_threads(), _LEAST_NORMAL / 2 == 0  # torch has no getter for the last


@contextlib.contextmanager
def restored(first: ThreadState) -> Iterator[None]:
    """Put this thread in the state `first` during the block. No other thread notices."""
    threads, mkl_threads, flushes = first
    own_threads, _, own_flushes = thread_state()
    if flushes != own_flushes and threads > 1:  # each of OpenMP's threads keeps the flag that it started with
        raise RuntimeError(
            f"A tensor cannot be recomputed: it was made by {threads} threads after "
            f"torch.set_flush_denormal({flushes}), and this thread has the other setting. Make them agree."
        )
    if threads != own_threads and not cores.can_set_for_one_thread:
        raise RuntimeError(
            f"A tensor cannot be recomputed: it was made by {threads} threads, and there are now "
            f"{own_threads}. Restore that with torch.set_num_threads()."
        )
    torch.set_flush_denormal(flushes)
    try:
        with cores.in_this_thread(threads, mkl_threads):
            yield
    finally:
        torch.set_flush_denormal(own_flushes)
