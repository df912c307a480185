"""Stops a save or a load before each of its calls to the file system."""

import contextlib
import fcntl
import io
import os
import random
import threading
from unittest import mock

from tests.puppets import TIMEOUT

_WRITES = [(os, "pwrite"), (os, "replace"), (os, "unlink"), (fcntl, "flock")]
_ALL = [*_WRITES, (os, "listdir"), (os, "open"), (io, "open")]


@contextlib.contextmanager
def before_each_step(action, calls=_ALL):
    """The steps that `action` itself takes do not count."""
    inside = threading.local()

    def stepping(function):
        def step(*args, **kwargs):
            if not getattr(inside, "action", False):
                inside.action = True
                try:
                    action()
                finally:
                    inside.action = False
            return function(*args, **kwargs)

        return step

    with contextlib.ExitStack() as patches:
        for module, name in calls:
            patches.enter_context(mock.patch.object(module, name, stepping(getattr(module, name))))
        patches.enter_context(mock.patch.object(os, "fsync", lambda descriptor: None))
        yield


def killed_at(number, function):
    """Run `function` in a child, which dies before that write. Returns whether it did."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    steps = iter(range(number))
    try:
        with before_each_step(lambda: next(steps, None) is None and os._exit(9), _WRITES):
            function()
        os._exit(0)
    finally:
        os._exit(1)


def interleaved(seed, *functions):
    """Run each on a thread, one at a time, and switch between them at random steps. Returns their results."""
    dice, outcomes = random.Random(seed), {}
    turns = {}
    chance = dice.choice([0.05, 0.2, 0.6])

    def switch():
        if threading.current_thread() in turns and dice.random() < chance:
            dice.choice(list(turns.values())).release()
            turns[threading.current_thread()].acquire()

    def run(function):
        turns[threading.current_thread()].acquire()
        try:
            outcomes[function] = function()
        except Exception as error:
            outcomes[function] = error
        del turns[threading.current_thread()]
        if turns:
            dice.choice(list(turns.values())).release()

    threads = [threading.Thread(target=run, args=(function,), daemon=True) for function in functions]
    turns |= {thread: threading.Semaphore(0) for thread in threads}
    with before_each_step(switch):
        for thread in threads:
            thread.start()
        dice.choice(list(turns.values())).release()
        for thread in threads:
            thread.join(TIMEOUT)
    return [outcomes[function] for function in functions]
