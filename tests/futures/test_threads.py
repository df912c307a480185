"""Threads that race on one future."""

import sys
import threading

import pytest
import torch

from cudarpc import CallCancelledError, CUDAFuture
from cudarpc.futures import as_completed, collect_all, wait_all

ROUNDS = 200


@pytest.fixture
def race(threads):
    """Runs calls at once, switching threads as often as Python can, and returns their results."""

    def run(*calls):
        start = threading.Barrier(len(calls))
        running = [threads.submit(lambda call=call: (start.wait(), call())[1]) for call in calls]
        return [each.result() for each in running]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(interval)


def fresh(count=ROUNDS):
    return [CUDAFuture() for _ in range(count)]


def complete(futures):
    return lambda: [future.set_result(1) for future in futures]


def test_exactly_one_completer_wins(race):
    def completer(name):
        def attempt(future):
            try:
                future.set_result(name)
            except RuntimeError:
                return None
            return name

        return lambda: [attempt(future) for future in futures]

    futures, calls = fresh(10 * ROUNDS), []
    for future in futures:
        future.add_done_callback(calls.append)
    attempts = race(completer("a"), completer("b"), completer("c"))
    winners = [[name for name in names if name] for names in zip(*attempts, strict=True)]
    assert winners == [[future.value()] for future in futures]
    assert sorted(calls, key=id) == sorted(futures, key=id)


def test_cancel_says_truly_whether_it_won(race):
    futures = fresh(10 * ROUNDS)
    cancelled, _ = race(lambda: [future.cancel() for future in futures], complete(futures))
    for future, won in zip(futures, cancelled, strict=True):
        assert future.cancelled() == won
        if won:
            with pytest.raises(CallCancelledError):
                future.value()
        else:
            assert future.value() == 1


def test_a_callback_added_during_completion_runs_once(race):
    def add_callbacks(future, calls):
        return lambda: [future.then(calls.append) for _ in range(10)]

    for future in fresh():
        calls = []
        *batches, _ = race(add_callbacks(future, calls), add_callbacks(future, calls), complete([future]))
        assert len(calls) == 20
        assert all(child.done() for batch in batches for child in batch)


def test_no_waiter_misses_a_completion(race):
    def waiters(futures):
        return (
            lambda: [future.wait(60) for future in futures],
            lambda: wait_all(futures),
            lambda: torch.futures.wait_all(futures),
            lambda: [future.value() for future in collect_all(futures).wait(60)],
            lambda: [future.value() for future in as_completed(futures, 60)],
        )

    for _ in range(ROUNDS):
        futures = fresh(4)
        *results, _, _ = race(*waiters(futures), complete(futures[:2]), complete(futures[2:]))
        assert results == [[1, 1, 1, 1]] * 5


def test_timeouts_that_race_with_completion(race):
    def poll(future):
        while True:
            try:
                return future.wait(0)
            except TimeoutError:
                pass

    for future in fresh():
        assert race(lambda future=future: poll(future), complete([future]))[0] == 1
