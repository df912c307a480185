"""CuPy arrays, which the simulated device lacks."""

import asyncio
import contextlib
import sys

import numpy as np
import torch

import cudarpc
from tests import internals
from tests.devices import rig
from tests.puppets import eventually

from .common import echo, registry

SCENARIOS, scenario = registry()

LARGE = 1 << 18
"""More elements than all the small arrays together have bytes."""


def cupy():
    return sys.modules["cupy"]


@contextlib.contextmanager
def own_stream(device=None):
    with cupy().cuda.Device((device or rig.first).index), cupy().cuda.Stream(non_blocking=True) as stream:
        yield stream


def filled(value, size=8):
    """On the current device: an array that holds -1 until a slow kernel has run."""
    array = cupy().ndarray((size,), np.float32)
    array.fill(-1)
    rig.slow_for_cupy()
    array.fill(value)
    return array


def add(array, amount):
    with cupy().cuda.Device(array.device.id):
        early = array + amount
        rig.slow_for_cupy()
        return early + 0


def check(array, value, device=None):
    assert (type(array), array.device.id) == (cupy().ndarray, (device or rig.first).index)
    assert set(array.get().tolist()) == {value}, array.get()


def release_freed_arrays():
    """Now, and not when the product would next think of it."""
    internals.module("_devices.lifetime").release_retired()


def bytes_in_use():
    return cupy().get_default_memory_pool().used_bytes()


def assert_on_torchs_streams():
    for device in (rig.first, rig.second):
        torchs = torch.cuda.current_stream(device).cuda_stream
        assert cupy().cuda.get_current_stream(device.index).ptr == torchs != 0


@scenario
def an_array_goes_from_a_busy_stream_to_a_callback():
    for device in (rig.first, rig.second):
        with rig.no_host_wait(), own_stream(device):
            future = cudarpc.rpc_async("callee", add, (filled(1), 1)).then(lambda done: add(done.value(), 1))
        with own_stream(device):
            with rig.no_host_wait():
                result = future.wait()
            check(result, 3, device)


@scenario
def an_array_on_the_null_stream_while_torch_is_on_another():
    with rig.side_streams():
        future = cudarpc.rpc_async("callee", add, (filled(1), 1))
        check(future.wait(), 2)


@scenario
def an_array_is_overwritten_or_freed_straight_after_the_call():
    with own_stream():
        array = filled(1)
        futures = [cudarpc.rpc_async("callee", echo, (each,)) for each in (array, filled(1))]
        array.fill(7)
        reuser = filled(7)
        for future in futures:
            check(future.wait(), 1)
        check(reuser, 7)


@scenario
def an_array_as_a_futures_value():
    future = cudarpc.CUDAFuture(devices=[rig.first])
    with own_stream():
        future.set_result({"array": filled(1)})
    with own_stream():
        check(future.wait()["array"], 1)


@scenario
def a_freed_array_outlasts_its_reader_and_no_more():
    future = cudarpc.CUDAFuture(devices=[rig.first])
    with own_stream() as home:
        future.set_result(filled(1, LARGE)[:4])
    with own_stream() as reader:
        rig.slow_for_cupy()
        result = future.wait() + 1
        del future
    with home:
        reuser = filled(7, LARGE)
        check(reuser, 7)
        del reuser
    with reader:
        check(result, 2)
    eventually(lambda: bytes_in_use() < LARGE, "that the memory is released")


@scenario
def a_freed_array_is_held_while_its_reader_is_stalled():
    future = cudarpc.CUDAFuture(devices=[rig.first])
    future.set_result(filled(1, LARGE)[:4])

    def read(done):
        return rig.stall(rig.first), done.value() + 1

    child = future.then(read)
    del future
    with own_stream():
        resume, result = child.wait()  # which looks for memory to release
        release_freed_arrays()
        assert bytes_in_use() > LARGE
        reuser = filled(7)
        resume()
        check(result, 2)
        check(reuser, 7)


@scenario
def an_array_through_torchs_collect_all():
    future = cudarpc.CUDAFuture(devices=[rig.first])
    with own_stream():
        future.set_result(filled(1))
    (plain,) = torch.futures.collect_all([future]).wait()
    with own_stream():
        result = plain.wait() + 1
        del future, plain
        release_freed_arrays()
        check(result, 2)


@scenario
def handlers_and_callbacks_have_cupys_streams_set():
    def handler():
        assert_on_torchs_streams()
        with own_stream():
            pass
        assert_on_torchs_streams()

    async def coroutine():
        await asyncio.sleep(0)
        handler()

    cudarpc.rpc_sync("callee", coroutine)
    future = cudarpc.rpc_async("callee", handler)
    future.wait()
    with cupy().cuda.Device(rig.first.index):
        null, used = cupy().cuda.get_current_stream(), cupy().cuda.Stream(non_blocking=True).use()
        future.then(lambda _: handler()).wait()
        assert cupy().cuda.get_current_stream() is used
        null.use()


@scenario
def an_array_in_a_reference():
    rref = cudarpc.remote("callee", filled, (1,))
    with own_stream():
        check(rref.to_here(), 1)
        check(cudarpc.rpc_sync("callee", lambda: add(rref.local_value(), 1)), 2)


class Holder:
    def __init__(self):
        self.array = filled(0)

    def fill(self, value):
        rig.slow_for_cupy()
        self.array.fill(value)


@scenario
def an_actors_array_on_its_owner():
    actor = cudarpc.actor("caller", Holder)
    actor.remote().fill(5)
    actor.remote().fill(5).local_value()
    with own_stream():
        check(actor.local_value().array, 5)


@scenario
def layouts_of_arrays():
    host = np.arange(24, dtype=np.int16).reshape(4, 6)
    array = cupy().asarray(host)
    views = [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[:0], lambda x: x[::-1, ::-2]]
    sent = [view(array) for view in views]
    received = cudarpc.rpc_sync("callee", echo, ([*sent, array, rig.filled(1)],))
    for view, arrived in zip(views, received, strict=False):
        np.testing.assert_array_equal(arrived.get(), view(host), strict=True)
    assert received[1].flags.f_contiguous
    rig.check(received[-1], 1)
