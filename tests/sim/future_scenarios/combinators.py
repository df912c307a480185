"""Our combinators and torch's."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from .common import consume, new_streams, produce, scenario, values


def _on_two_devices(futures):
    return [produce(futures.CUDAFuture(devices=[index]), index) for index in (0, 1)]


@scenario
def wait_all_orders_every_result(futures, sim):
    both = _on_two_devices(futures)
    for timeout in (None, 60):
        with new_streams(0, 1):
            consume(tensor for [tensor] in futures.wait_all(both, timeout))


@scenario
def a_collection_is_bounded_by_all_its_members(futures, sim):
    def add(collected):
        [first], [second] = (future.wait() for future in collected.value())
        return [first.to("sim:1") + second]

    total = futures.collect_all(_on_two_devices(futures)).then(add)
    assert total.devices == sim.DEVICES[:2]
    with new_streams(1):
        assert values(total.wait()) == [[2, 2]]


@scenario
def torchs_wait_all_orders_every_result(futures, sim):
    both = _on_two_devices(futures)
    both.append(both[0].then(lambda future: consume(future.value())))
    with new_streams(0, 1):
        consume(tensor for [tensor] in torch.futures.wait_all(both))
    assert sim.host_waits() == 0


@scenario
def torchs_collection_is_safe_on_the_waiting_streams(futures, sim):
    with new_streams(0, 1):
        for future in torch.futures.collect_all(_on_two_devices(futures)).wait():
            consume(future.value())


@scenario
def torchs_collection_is_safe_in_its_callback(futures, sim):
    future = futures.CUDAFuture(devices=[1])
    child = torch.futures.collect_all([future]).then(lambda one: len(consume(one.value()[0].wait())))
    with ThreadPoolExecutor(1) as other:
        other.submit(produce, future, 1).result()
    assert child.wait() == 1


@scenario
def torchs_collection_can_be_read_on_other_streams(futures, sim):
    members = torch.futures.collect_all(_on_two_devices(futures)).wait()
    with new_streams(0, 1):
        assert [values(future.wait()) for future in members] == [[[1, 1]]] * 2


@scenario
def torchs_collection_can_be_freed_after_use_on_other_streams(futures, sim):
    members = torch.futures.collect_all(_on_two_devices(futures)).wait()
    with new_streams(0, 1):
        for future in members:
            consume(future.wait())
    alive = weakref.ref(future.wait()[0])
    del members, future
    assert alive() is None
