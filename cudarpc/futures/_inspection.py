"""Ways for the rest of cudarpc to look at a `CUDAFuture` without running user code or touching a stream."""

from collections.abc import Callable
from typing import Any

from cudarpc.futures._future import CUDAFuture


def on_settled(future: CUDAFuture[Any], watcher: Callable[[], object]) -> None:
    """Call `watcher()` on completion, before any callback. It must neither block nor raise."""
    future._watch(watcher)


def wait_settled(future: CUDAFuture[Any], timeout: float | None) -> bool:
    """Block until it is complete. False after `timeout` seconds."""
    return future._done or future._await_completion(timeout)


def has_failed(future: CUDAFuture[Any]) -> bool:
    return future._failure is not None


def exception_of(future: CUDAFuture[Any]) -> BaseException | None:
    """A copy of its exception, which then counts as seen."""
    return None if future._failure is None else future._failure.observe()
