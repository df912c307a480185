"""Callbacks and their pool streams."""

import pytest
import torch

from ..streams import current_streams
from .common import consume, context, new_streams, ones, produce, scenario, values


@scenario
def a_callback_has_a_pool_stream_on_every_bounding_device(futures, sim):
    future, outside = futures.CUDAFuture(devices=[0, 2]), current_streams()
    early = future.then(lambda _: current_streams())
    future.set_result(ones(0))
    late = future.then(lambda _: current_streams())
    for inside in (early.value(), late.value()):
        assert [a != b for a, b in zip(inside, outside, strict=True)] == [True, False, True, False]
    assert early.value()[0] != late.value()[0]


@scenario
def a_callbacks_streams_wait_for_the_value(futures, sim):
    def callback(future):
        calls.append(len(consume(future.value())))

    future, calls = futures.CUDAFuture(devices=[0, 1]), []
    future.add_done_callback(callback)
    future.then(callback)
    produce(future, 0, 1)
    future.add_done_callback(callback)
    future.then(callback)
    assert calls == [2] * 4


@scenario
def a_callback_runs_on_the_saved_device(futures, sim):
    future = futures.CUDAFuture(devices=[0, 1, 2])
    with torch.accelerator.device_index(1):
        future.set_result(ones(0))
    child = future.then(lambda _: torch.accelerator.current_device_index())
    assert child.value() == 1
    assert child.then(lambda _: torch.accelerator.current_device_index()).value() == 1


@scenario
def a_child_completes_on_the_callbacks_streams(futures, sim):
    future = futures.CUDAFuture(devices=[0, 1, 2])
    moved = future.then(lambda parent: [parent.value()[0].to("sim:1")])
    doubled = moved.then(lambda parent: [parent.value()[0].to("sim:2") * 2])
    produce(future, 0)
    assert values(doubled.wait()) == [[2, 2]]


@scenario
def a_child_completes_on_a_stream_that_the_callback_chose(futures, sim):
    def callback(_):
        torch.accelerator.set_stream(torch.Stream("sim:1"))
        return [ones(1)]

    consume(produce(futures.CUDAFuture(devices=[0, 1]), 0).then(callback).wait())


def _check_restored(futures, callback):
    with new_streams(0, 1), torch.accelerator.device_index(3):
        before = context()
        future = futures.CUDAFuture(devices=[0, 1])
        children = [future.then(callback)]
        future.set_result(ones(0))
        assert context() == before
        torch.accelerator.set_device_index(2)
        children.append(future.then(callback))
        assert context() == (2, before[1])
    return children


@scenario
def streams_and_device_are_restored(futures, sim):
    _check_restored(futures, lambda _: torch.accelerator.set_stream(torch.Stream("sim:1")))


@scenario
def streams_and_device_are_restored_after_an_error(futures, sim):
    for child in _check_restored(futures, lambda _: {}["missing"]):
        with pytest.raises(KeyError):
            child.wait()


@scenario
def a_failed_futures_callback_has_pool_streams_too(futures, sim):
    future = futures.CUDAFuture(devices=[1])
    future.cancel()
    before = context()
    tensor, (index, streams) = future.then(lambda _: (ones(1), context())).wait()
    consume([tensor])
    assert index == before[0]
    assert streams[1] != before[1][1]
