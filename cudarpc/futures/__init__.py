"""Futures that are safe to use with device streams, and ways to wait for several."""

from cudarpc.futures._combinators import as_completed, collect_all, wait_all
from cudarpc.futures._foreign_waits import wrap_foreign_waits
from cudarpc.futures._future import CUDAFuture

__all__ = ["CUDAFuture", "as_completed", "collect_all", "wait_all"]

wrap_foreign_waits()
