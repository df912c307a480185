"""The deferring of signal handlers."""

import _thread
import functools
import gc
import operator
import signal

import pytest

from cudarpc._base.interrupts import interruptible, raised_by_handler, uninterrupted
from cudarpc._wire.copying import originals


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


@pytest.mark.parametrize("phase", ["start", "stop"])
def test_our_collector_callbacks_do_not_swallow_a_ctrl_c(phase):
    originals.original_of([], True, None)
    ours = [
        each for each in gc.callbacks if "cudarpc" in getattr(getattr(each, "func", each), "__module__", "")
    ]
    assert ours
    for callback in ours:
        # With no Python code between the steps, only the callback could see the signal before the last.
        done, call = [], functools.partial(callback, phase, {"generation": 2})
        steps = [_thread.interrupt_main, call, functools.partial(done.append, True)]
        with pytest.raises(KeyboardInterrupt):
            list(map(operator.call, steps))
        assert done


def test_a_full_collection_frees_what_only_the_record_of_a_sent_function_holds():
    kept, dropped = [], []
    records = [originals.original_of(each, True, None) for each in (kept, dropped)]
    key = id(dropped)
    del dropped
    gc.collect()
    assert originals.is_held(kept)
    assert originals._originals.get(key) is not records[1]
