"""The queue for waits with a timeout."""

import queue
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cudarpc
from cudarpc._base.timed_queue import TimedQueue
from tests.puppets import TIMEOUT


@pytest.mark.parametrize("timeout", [0, 1e-7, 1e-6, 1e-5])
def test_a_wait_ends_even_if_its_time_is_up_before_it_has_begun(timeout):
    """With `queue.SimpleQueue`, this hangs before Python 3.13."""
    items = TimedQueue()
    for number in range(2000):
        items.put(number)
        assert items.get(timeout) == number
        with pytest.raises(queue.Empty):
            items.get(timeout)


def test_no_module_waits_on_a_simple_queue_with_a_timeout():
    sources = {path: path.read_text() for path in Path(cudarpc.__file__).parent.rglob("*.py")}
    users = {path: text for path, text in sources.items() if "SimpleQueue()" in text}
    assert users
    assert [path for path, text in users.items() if re.search(r"\.get\((True, *)?timeout", text)] == []


def test_items_come_in_order():
    items = TimedQueue()
    for item in (1, None, 3):
        items.put(item)
    assert not items.empty()
    assert [items.get(None) for _ in range(3)] == [1, None, 3]
    assert items.empty()


def test_a_burst_wakes_as_many_waiters_as_it_has_items():
    items = TimedQueue()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(200):
            waiters = [pool.submit(items.get, TIMEOUT) for _ in range(4)]
            for number in range(4):
                items.put(number)
            assert sorted(waiter.result() for waiter in waiters) == [0, 1, 2, 3]
