"""The executor: slots, hand-offs between its threads, sockets and stopping."""

import functools
import queue
import select
import socket
import threading

import pytest

from cudarpc import CUDAFuture
from cudarpc.agent._runtime.executor import HandlerPool
from tests.puppets import TIMEOUT, eventually

SLOTS = 3


@pytest.fixture
def starving():
    return threading.Event()


@pytest.fixture
def executor(starving):
    executor = HandlerPool(SLOTS, starving.set)
    yield executor
    executor.stop()


@pytest.fixture
def ran():
    return queue.SimpleQueue()


def take(ran, count):
    return [ran.get(timeout=TIMEOUT) for _ in range(count)]


def test_handlers_wait_until_it_is_opened_and_replies_do_not(executor, ran):
    executor.submit(executor.handlers, lambda: ran.put("handler"))
    executor.submit(executor.replies, lambda: ran.put("reply"))
    assert take(ran, 1) == ["reply"]
    assert ran.empty()
    executor.open()
    assert take(ran, 1) == ["handler"]


def test_no_wakeup_is_lost_and_no_job_runs_twice(executor, ran):
    def submit(first):
        for number in range(first, first + 1500):
            jobs = (executor.handlers, executor.replies, executor.callbacks)[number % 3]
            executor.submit(jobs, functools.partial(ran.put, number))
            if number % 7 == 0:  # lets the pool fall idle, which is when a wake-up can be lost
                done = threading.Event()
                executor.submit(jobs, done.set)
                done.wait()

    executor.open()
    for first in (0, 1500, 3000):
        threading.Thread(target=submit, args=(first,), daemon=True).start()
    assert sorted(take(ran, 4500)) == list(range(4500))
    eventually(lambda: not executor.busy())
    assert ran.empty()


def test_jobs_that_block_fill_the_slots_and_no_more(executor, ran, starving):
    gate = threading.Semaphore(0)
    executor.open()
    for number in range(SLOTS + 1):
        executor.submit(executor.handlers, lambda number=number: (ran.put(number), gate.acquire()))
    assert sorted(take(ran, SLOTS)) == list(range(SLOTS))
    assert starving.wait(TIMEOUT)
    executor.relieve_starvation()
    executor.submit(executor.replies, lambda: ran.put("reply"))
    assert take(ran, 1) == ["reply"]
    gate.release(SLOTS + 1)
    assert take(ran, 1) == [SLOTS]


def test_a_job_that_waits_for_a_future_gives_its_slot_back(executor, ran):
    future = CUDAFuture()
    executor.open()
    for _ in range(5 * SLOTS):
        executor.submit(executor.handlers, lambda: ran.put(future.wait()))
    executor.submit(executor.handlers, lambda: future.set_result("through"))
    assert take(ran, 5 * SLOTS) == ["through"] * 5 * SLOTS
    eventually(lambda: executor.handlers.free_slots == SLOTS)


def test_a_job_that_raises_costs_no_slot(executor, ran, caplog):
    executor.open()
    for _ in range(2 * SLOTS):
        executor.submit(executor.handlers, functools.partial(next, iter(())))
    eventually(lambda: caplog.text.count("A callback raised") == 2 * SLOTS)
    eventually(lambda: executor.handlers.free_slots == SLOTS)


def test_a_socket_is_still_read_while_the_job_that_came_from_it_blocks(executor, ran):
    gate = threading.Event()
    ours, theirs = socket.socketpair()

    def readable():
        data = ours.recv(1)
        executor.submit(executor.handlers, lambda: (ran.put(data), gate.wait()))
        executor.arm(ours.fileno(), select.EPOLLIN)

    with ours, theirs:
        executor.open()
        executor.watch(ours.fileno(), readable)
        executor.arm(ours.fileno(), select.EPOLLIN)
        for byte in (b"a", b"b", b"c"):
            theirs.send(byte)
            assert take(ran, 1) == [byte]
        gate.set()
        eventually(lambda: not executor.busy())
        executor.unwatch(ours.fileno())


def test_stopping_drops_queued_handlers_and_ends_every_thread(ran):
    before = set(threading.enumerate())
    executor = HandlerPool(SLOTS, lambda: None)
    executor.submit(executor.handlers, lambda: ran.put("handler"))
    executor.submit(executor.replies, lambda: ran.put("reply"))
    executor.stop()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert take(ran, 1) == ["reply"]
    assert ran.empty()
