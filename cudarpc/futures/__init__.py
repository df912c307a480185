"""Futures that are safe to use with device streams, and ways to wait for several."""

from cudarpc.futures._combinators import as_completed, collect_all, wait_all
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._torch_waits import wrap_torchs_waits

__all__ = ["CUDAFuture", "as_completed", "collect_all", "wait_all"]

wrap_torchs_waits()
