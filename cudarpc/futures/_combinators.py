"""Waiting for several futures, which may be ours, torch's or `concurrent.futures`'."""

import concurrent.futures
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from cudarpc._base import _torch
from cudarpc._base.device_sets import bounding_set
from cudarpc._base.errors import RpcTimeoutError
from cudarpc.futures._blocking import block, check_timeout
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of

FUTURE_TYPES = (_torch.Future, concurrent.futures.Future)
_FEW = 4
F = TypeVar("F", bound="torch.futures.Future[Any] | concurrent.futures.Future[Any]")


def result_of(future: Any) -> Any:
    """The result of any kind of future, made safe on the current streams."""
    return future.result() if isinstance(future, concurrent.futures.Future) else future.wait()


def _checked(futures: Iterable[F]) -> list[F]:
    if isinstance(futures, FUTURE_TYPES):
        raise TypeError("Expected a list of futures, not one future")
    listed = list(futures)
    for kind in set(map(type, listed)):
        if not issubclass(kind, FUTURE_TYPES):
            raise TypeError(f"Expected futures, but the list has a {kind.__name__}")
    return listed


def collect_all(futures: Iterable[F]) -> CUDAFuture[list[F]]:
    """A future for the list of `futures`, complete when all are. It fails if any of them failed.

    It is bounded by all of their devices. Call `wait()` on each future in the list to use its result.
    """
    return collect_into(CUDAFuture(), _checked(futures))


def collect_into(collected: CUDAFuture[list[F]], listed: list[F]) -> CUDAFuture[list[F]]:
    """Make the new future `collected` what `collect_all(listed)` returns."""
    devices = {device for future in listed if isinstance(future, CUDAFuture) for device in future.devices}
    collected._devices = bounding_set(devices)
    arrivals = itertools.count(1)

    def arrive(_future: object) -> None:
        if next(arrivals) < len(listed):
            return
        errors = [error for error in map(_error_of, listed) if error is not None]
        if errors:
            collected._try_set_exception(errors[0])
        else:
            collected._try_set_result(listed)

    for future in listed:
        future.add_done_callback(arrive)
    if not listed:
        collected.set_result([])
    return collected


def _error_of(future: Any) -> BaseException | None:
    """The error of a complete future, which then counts as seen. It may be a `SystemExit` or the like."""
    if isinstance(future, CUDAFuture):
        return exception_of(future)
    try:
        if isinstance(future, concurrent.futures.Future):
            return future.exception()
        future.value()
    except Exception as error:
        return error
    return None


def wait_all(futures: Iterable[F], timeout: float | None = None) -> list[Any]:
    """Wait for all of `futures` and return their results in order, safe on the current streams.

    If any failed, the first such future's error is raised once all are complete.
    """
    listed = _checked(futures)
    check_timeout(timeout)
    if timeout is None and {CUDAFuture}.issuperset(map(type, listed)):
        few: list[Any] = listed if len(listed) <= _FEW else []
        for own in few:
            if not own._done and own._call is not None:
                own._call.collect()  # as `wait` does, which saves waking two threads
        # The last is usually the last to complete, so this sleeps once and not once for each.
        for future in reversed(listed):
            if not future._done:
                future._await_completion(None)
    else:
        for _ in as_completed(listed, timeout):
            pass
    try:
        return [result_of(future) for future in listed]
    except BaseException:
        for future in listed:
            _error_of(future)  # one error speaks for all, so the others are not logged
        raise


def as_completed(futures: Iterable[F], timeout: float | None = None) -> Iterator[F]:
    """Yield each of `futures` as it completes. `timeout` covers them all, and counts from this call."""
    listed = _checked(futures)
    check_timeout(timeout)
    deadline = None if timeout is None else time.monotonic() + timeout
    completed: queue.SimpleQueue[int] = queue.SimpleQueue()
    available = threading.Semaphore(0)
    watchers: dict[int, tuple[CUDAFuture[Any], Callable[[], None]]] = {}

    def watch(index: int, future: F) -> None:
        def arrive(_future: object = None) -> None:
            completed.put(index)
            available.release()

        if isinstance(future, CUDAFuture):
            future._watch(arrive)
            watchers[index] = future, arrive
        else:
            future.add_done_callback(arrive)

    def drain() -> Iterator[F]:
        try:
            while waiting:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                if not (available.acquire(False) or block(available.acquire, left)):
                    raise RpcTimeoutError(
                        f"{len(waiting)} of {total} futures were not complete after {timeout:g} s"
                    )
                index = completed.get()
                watchers.pop(index, None)
                yield waiting.pop(index)
        finally:  # or polling a slow future would pile watchers on it
            for watched, watcher in watchers.values():
                watched._unwatch(watcher)

    waiting, total = dict(enumerate(listed)), len(listed)
    for index, future in enumerate(listed):
        watch(index, future)
    return drain()
