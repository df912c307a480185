"""How many threads torch computes with on the CPU: a worker's share of its host, and one thread's own count.

`torch.set_num_threads` would also set the default of new threads, so this tells OpenMP and MKL directly.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import torch

from cudarpc._base import _torch

_libraries = ctypes.PyDLL(_torch.extension_path)  # a lookup also searches the libraries that it loads
_set_threads = getattr(_libraries, "omp_set_num_threads", None)
_end_threads = getattr(_libraries, "omp_pause_resource_all", int)
_set_mkl_threads = getattr(_libraries, "MKL_Set_Num_Threads_Local", int)
mkl_threads = getattr(_libraries, "MKL_Get_Max_Threads", int)
_SOFT_PAUSE = 1

can_set_for_one_thread = _set_threads is not None
_whole = _share = 0
_lenders: list[object] = []
_has_overlapped = False
"""Whether the latest wait met another. Threads that take turns mostly do, but not every time."""


def share_host(neighbors: int) -> None:
    """Or each of the host's `neighbors` processes would start a thread for every core."""
    global _whole, _share
    if "OMP_NUM_THREADS" not in os.environ:
        _whole = torch.get_num_threads()
        _share = max(1, _whole // neighbors)
        torch.set_num_threads(_share)


@contextlib.contextmanager
def in_this_thread(threads: int, for_mkl: int) -> Iterator[None]:
    own = torch.get_num_threads()
    if _set_threads is not None:
        _set_threads(threads)
    own_for_mkl = _set_mkl_threads(for_mkl)
    try:
        yield
    finally:
        _set_mkl_threads(own_for_mkl)
        if _set_threads is not None:
            _set_threads(own)


@contextlib.contextmanager
def lent() -> Iterator[int]:
    """The threads that a caller can lend while it waits: none, if other threads keep the workers busy too."""
    global _has_overlapped
    is_alone = not _lenders and not _has_overlapped
    _has_overlapped = bool(_lenders)
    _lenders.append(token := object())
    try:
        _stop_spinning()
        # The count decides how sums are split, so for repeatable results it must not depend on timing.
        yield torch.get_num_threads() if is_alone or torch.are_deterministic_algorithms_enabled() else 0
    finally:
        _lenders.remove(token)


@contextlib.contextmanager
def borrowed(threads: int) -> Iterator[None]:
    """Compute with the `threads` of a caller that waits meanwhile, unless the user has set this worker's."""
    threads = min(threads, _whole)
    if not threads > _share == torch.get_num_threads():
        yield
        return
    try:
        with in_this_thread(threads, threads):
            yield
    finally:
        _stop_spinning()


def _stop_spinning() -> None:
    """OpenMP's idle threads would keep their cores for milliseconds, while the next process needs them."""
    _end_threads(_SOFT_PAUSE)
