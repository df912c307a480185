"""The bounding set."""

import pytest
import torch

from .common import consume, context, new_streams, ones, produce, scenario


@scenario
def the_set_is_sorted_and_has_no_repeats(futures, sim):
    future = futures.CUDAFuture(devices=["sim:3", 1, torch.device("sim:3"), "sim:0", 2])
    assert future.devices == sim.DEVICES
    with pytest.raises(ValueError, match="sees 4 sim device"):
        futures.CUDAFuture(devices=[4])


@scenario
def descendants_inherit_the_set(futures, sim):
    parent = futures.CUDAFuture(devices=[0, 2])
    grandchild = parent.then(lambda _: None).then(lambda _: [ones(2)])
    produce(parent, 0)
    assert grandchild.devices == parent.devices
    with new_streams(2):
        consume(grandchild.wait())


@scenario
def an_empty_set_touches_no_stream(futures, sim):
    parent = futures.CUDAFuture()
    child = parent.then(lambda _: context())
    parent.set_result(ones(1))
    assert child.wait() == context()
    assert parent.wait().device == sim.DEVICES[1]
    assert sim.trace() == []


@scenario
def a_value_outside_the_set_fails_the_future(futures, sim):
    future = produce(futures.CUDAFuture(devices=[0, 1]), 2, 1)
    with pytest.raises(ValueError, match=r"\[sim:1, sim:2\].*\[sim:0, sim:1\]"):
        future.wait()


@scenario
def a_callbacks_value_outside_the_set_fails_the_child(futures, sim):
    parent = produce(futures.CUDAFuture(devices=[0]), 0)
    with pytest.raises(ValueError, match=r"\[sim:3\].*\[sim:0\]"):
        parent.then(lambda _: ones(3)).wait()
    consume(parent.wait())
