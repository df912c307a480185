"""The settings of one thread that change the values of a kernel on the CPU. A replay runs under the first's.

The number of threads decides where a sum is split, and which elements miss the vector instructions.
`torch.set_num_threads` would also set the default of new threads, so a replay tells OpenMP and MKL directly.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

import torch

from cudarpc._base import _torch

ThreadState = tuple[int, int, bool]
"""OpenMP's threads, MKL's threads, and whether subnormal numbers are flushed to zero."""

_libraries = ctypes.PyDLL(_torch.extension_path)  # a lookup also searches the libraries that it loads
_set_threads = getattr(_libraries, "omp_set_num_threads", None)
_set_mkl_threads = getattr(_libraries, "MKL_Set_Num_Threads_Local", int)
_mkl_threads = getattr(_libraries, "MKL_Get_Max_Threads", int)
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
    if _set_threads is None:
        if threads != own_threads:
            raise RuntimeError(
                f"A tensor cannot be recomputed: it was made by {threads} threads, and there are now "
                f"{own_threads}. Restore that with torch.set_num_threads()."
            )
    else:
        _set_threads(threads)
    own_mkl_threads = _set_mkl_threads(mkl_threads)
    torch.set_flush_denormal(flushes)
    try:
        yield
    finally:
        torch.set_flush_denormal(own_flushes)
        _set_mkl_threads(own_mkl_threads)
        if _set_threads is not None:
            _set_threads(own_threads)
