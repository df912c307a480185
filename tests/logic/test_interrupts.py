"""The deferring of signal handlers."""

import signal

import pytest

from cudarpc._base.interrupts import interruptible, raised_by_handler, uninterrupted


@pytest.fixture
def heard():
    heard = []
    before = signal.signal(signal.SIGUSR2, lambda *_: heard.append("USR2"))
    yield heard
    signal.signal(signal.SIGUSR2, before)


def test_a_held_handler_that_raises_does_not_drop_the_next(heard):
    def work():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGUSR2)
        heard.append("done")

    with pytest.raises(KeyboardInterrupt) as caught:
        uninterrupted(work)
    assert heard == ["done", "USR2"]
    assert raised_by_handler(caught.value)
    signal.raise_signal(signal.SIGUSR2)
    assert heard == ["done", "USR2", "USR2"]


def test_handlers_run_at_once_in_an_interruptible_part_and_are_held_again_after_it(heard):
    def work():
        signal.raise_signal(signal.SIGUSR2)
        heard.append("held")
        interruptible(heard.append, "free")
        uninterrupted(signal.raise_signal, signal.SIGUSR2)
        heard.append("held again")

    uninterrupted(work)
    assert heard == ["held", "USR2", "free", "held again", "USR2"]


def test_the_user_sees_only_their_own_handlers():
    uninterrupted(int)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.signal(signal.SIGUSR2, print) == signal.SIG_DFL
    assert signal.signal(signal.SIGUSR2, signal.SIG_DFL) is print
