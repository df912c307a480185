"""Starts a call on another thread, and returns once that thread is really waiting."""

import threading

from tests.internals import this_thread


class _Doorbell:
    """Stands where a handler's slot does, which every wait gives back just before it sleeps."""

    def __init__(self):
        self.rung = threading.Event()

    def before_wait(self):
        self.rung.set()

    def take_again(self):
        pass


def start_waiting(threads, call):
    doorbell = _Doorbell()

    def run():
        this_thread.slot = doorbell
        try:
            return call()
        finally:
            this_thread.slot = None

    outcome = threads.submit(run)
    assert doorbell.rung.wait(60), "the call never waited"
    return outcome
