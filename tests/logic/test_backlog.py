"""A submitter is held to the pace of quick tasks, whatever pauses its own process makes."""

import threading

import pytest

from cudarpc._rpc.tasks import backlog


def full_backlog():
    tasks = backlog.TaskBacklog(limit=1 << 30)
    while not tasks.is_full():
        tasks.add(len(tasks.sizes), 0)
    return tasks


def room_in(tasks):
    before = len(tasks.sizes)
    while not tasks.is_full():
        tasks.add(object(), 0)
    return len(tasks.sizes) - before


@pytest.mark.parametrize("sent", [200, 1000])
def test_a_pause_that_outlasts_one_wait_does_not_let_the_backlog_grow(monkeypatch, sent):
    tasks, waits = full_backlog(), []

    def wait_settled(future, _timeout):
        waits.append(future)
        if len(waits) > 1:  # the first ends during the pause, in which no thread could send a task
            for task in range(sent):
                tasks.remove(task)
        return future.done()

    monkeypatch.setattr(backlog, "wait_settled", wait_settled)
    assert tasks.await_room(threading.Lock(), None)
    assert room_in(tasks) == sent


def test_tasks_that_do_not_move_let_it_double():
    tasks = full_backlog()
    waiting = len(tasks.sizes)
    assert tasks.await_room(threading.Lock(), None)
    assert room_in(tasks) == waiting
