"""An error that cudarpc keeps, wherever that is, keeps no frame alive, and so none of their tensors."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch

import cudarpc
from cudarpc import rpc_async, rpc_sync
from tests.puppets import eventually

pytestmark = pytest.mark.usefixtures("_notebook_workers")

WORKERS = ["main", "a", "b"]
_locals = weakref.WeakSet()


class Local:
    """Stands for a tensor in a frame."""

    def __init__(self):
        _locals.add(self)


def fail(*_arguments):
    _local = Local()
    raise MemoryError


def read(action):
    _local = Local()
    with pytest.raises(MemoryError):
        action()


class Failing:
    fail = fail

    def items(self):
        yield 1
        fail()

    @cudarpc.functions.batched(max_size=1, max_wait=0)
    def batch(self, x):
        fail()


class FailsToStart:
    __init__ = fail


class FailsBackward(torch.autograd.Function):
    forward = staticmethod(lambda _context, x: x.clone())
    backward = staticmethod(fail)


def read_on_owner(reference):
    for way in (reference.local_value, reference.to_here, lambda: reference.to_here_async().wait()):
        read(way)


def a_call():
    future = rpc_async("a", fail)
    read(future.wait)
    return future


def a_callback():
    future = rpc_async("a", int).then(fail).then(cudarpc.CUDAFuture.value)
    read(lambda: cudarpc.futures.wait_all([future]))
    return future


def a_reference():
    reference = cudarpc.remote("a", fail)
    rpc_sync("a", read_on_owner, (reference,))
    read(reference.to_here)
    read(reference.rpc_sync().anything)
    return reference


def an_actors_method():
    actor = cudarpc.actor("a", Failing)
    result = actor.remote().fail()
    read(result.to_here)
    return actor, result


def a_stream():
    stream = cudarpc.actor("a", Failing).rpc_stream().items()
    read(lambda: list(stream))
    return stream


def a_batch():
    actor = cudarpc.actor("a", Failing)
    read(lambda: actor.rpc_sync().batch(1))
    return actor


def a_pool():
    read(lambda: cudarpc.ActorPool(["a"], FailsToStart))
    pool = cudarpc.ActorPool(["a"], Failing, retries=1)
    future = pool.any().fail()
    read(future.wait)
    return pool, future


def a_backward():
    x = torch.ones(1, requires_grad=True)
    short = rpc_sync("a", FailsBackward.apply, (x,))
    long = rpc_sync("b", rpc_sync, ("a", FailsBackward.apply, (x,)))
    read(short.backward)
    read(long.backward)
    return short, long


def count_locals():
    return len(_locals)


def owned():
    return sum(cudarpc.stats(name).references_owned for name in WORKERS)


@contextlib.contextmanager
def only_reference_counts():
    for name in WORKERS:
        rpc_sync(name, gc.disable)
    try:
        yield
    finally:
        for name in WORKERS:
            rpc_sync(name, gc.enable)


@pytest.mark.parametrize(
    "failure", [a_call, a_callback, a_reference, an_actors_method, a_stream, a_batch, a_pool, a_backward]
)
def test_what_has_failed_holds_no_locals(failure):
    with only_reference_counts():
        _held = failure()
        eventually(lambda: not any(rpc_sync(name, count_locals) for name in WORKERS), "the locals' end")


def test_a_failed_reference_that_its_owner_has_read_is_freed():
    with only_reference_counts():
        before = owned()
        a_reference()
        eventually(lambda: owned() <= before)


def test_a_reference_whose_maker_exited_can_be_fetched_on_its_owner():
    def fetch(reference):
        with pytest.raises(SystemExit):
            reference.to_here_async().wait(5)

    rpc_sync("a", fetch, (cudarpc.remote("a", sys.exit, (3,)),))
