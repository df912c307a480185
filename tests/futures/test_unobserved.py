"""A failure is logged exactly when nobody has looked at it."""

import asyncio
import contextlib
import gc

import pytest
import torch

from cudarpc import CUDAFuture
from cudarpc.futures import as_completed, collect_all, wait_all


@pytest.fixture
def reports(caplog):
    """Collects garbage, and returns what was logged about this module's errors."""

    def collect():
        gc.collect()
        return [record.getMessage() for record in caplog.records if "Unseen" in record.getMessage()]

    gc.freeze()  # a collection then skips torch's objects and other tests' garbage
    yield collect
    gc.unfreeze()


class Unseen(Exception):
    pass


def failed():
    future = CUDAFuture()
    future.set_exception(Unseen("the cause"))
    return future


async def awaiting(future):
    await future


LOOKING = {
    "wait": CUDAFuture.wait,
    "value": CUDAFuture.value,
    "await": lambda future: asyncio.run(awaiting(future)),
    "a child's wait": lambda future: future.then(CUDAFuture.value).wait(),
    "wait_all": lambda future: wait_all([failed(), future]),
    "collect_all": lambda future: collect_all([failed(), future]).wait(),
    "torch's wait_all": lambda future: torch.futures.wait_all([future]),
    "torch's collect_all": lambda future: torch.futures.collect_all([future]).wait(),
}

NOT_LOOKING = {
    "nothing": lambda future: None,
    "done": CUDAFuture.done,
    "repr": repr,
    "cancel": CUDAFuture.cancel,
    "a callback that ignores it": lambda future: future.then(lambda _: 0).wait(),
    "a child that nobody looks at": lambda future: future.then(CUDAFuture.value).then(CUDAFuture.value),
    "as_completed": lambda future: list(as_completed([future])),
    "collect_all": lambda future: collect_all([future]),
    "torch's collect_all": lambda future: torch.futures.collect_all([future]),
}


@pytest.mark.parametrize("look", LOOKING)
def test_a_failure_that_was_seen_is_not_logged(reports, look):
    with pytest.raises(Unseen):
        LOOKING[look](failed())
    assert reports() == []


@pytest.mark.parametrize("use", NOT_LOOKING)
def test_a_failure_that_nobody_saw_is_logged_once_when_it_is_freed(reports, use):
    future = failed()
    kept = NOT_LOOKING[use](future)
    assert reports() == []
    del future, kept
    [report] = reports()
    assert "nobody looked" in report
    assert "Unseen: the cause" in report


def not_wrapping(_error):
    return Unseen()


def wrapping_in_args(error):
    return Unseen("while working", error)


def wrapping_in_an_attribute(error):
    wrapper = Unseen()
    wrapper.original = error
    return wrapper


def wrapping_in_a_group(error):
    return ExceptionGroup("Unseen", [error])


@pytest.mark.parametrize(
    "wrap", [not_wrapping, wrapping_in_args, wrapping_in_an_attribute, wrapping_in_a_group]
)
def test_a_callbacks_failure_is_logged_with_its_traceback_and_cause(reports, wrap):
    def the_culprit(_future):
        try:
            raise KeyError("the first cause")
        except KeyError as error:
            raise wrap(error) from error

    parent = CUDAFuture()
    parent.then(the_culprit)
    parent.set_result(0)
    [report] = reports()
    assert "in the_culprit" in report
    assert "KeyError: 'the first cause'" in report


def test_cancellation_and_refused_errors_are_not_logged(reports, caplog):
    cancelled, complete = CUDAFuture(), CUDAFuture()
    cancelled.cancel()
    complete.set_result(0)
    cancelled.set_exception(Unseen())
    with contextlib.suppress(RuntimeError):
        complete.set_exception(Unseen())
    del cancelled, complete
    assert reports() == []
    assert "cancelled" not in caplog.text
