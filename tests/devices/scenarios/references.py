"""RRefs, their proxies, and actors."""

import torch

import cudarpc
from tests.devices import rig

from .common import add, registry

SCENARIOS, scenario = registry()


class Counter:
    def __init__(self):
        self.total = rig.filled(0)

    def add_in_place(self, amount):
        rig.slow(rig.first)
        self.total += amount

    def replace(self, amount):
        rig.slow(rig.first)
        self.total = self.total + amount

    def add_on_own_streams(self, amount):
        stream = torch.Stream(rig.first)
        stream.wait_stream(torch.accelerator.current_stream(rig.first))
        torch.accelerator.set_stream(stream)
        self.add_in_place(amount)

    def read(self):
        return self.total


@scenario
def to_here():
    with rig.no_host_wait():
        rref = cudarpc.remote("callee", add, (rig.filled(1), 1))
        fetched, chained = rref.to_here(), rref.to_here_async().then(lambda done: add(done.value(), 1)).wait()
    rig.check(fetched, 2)
    rig.check(chained, 3)


@scenario
def a_third_worker_fetches():
    rref = cudarpc.remote("callee", lambda: rig.filled(1, rig.second))
    rig.check(cudarpc.rpc_sync("third", lambda: add(rref.to_here(), 1)), 2, rig.second)


@scenario
def local_value_in_a_later_handler():
    rref = cudarpc.remote("callee", lambda: rig.filled(1))
    rig.check(cudarpc.rpc_sync("callee", lambda: rref.local_value() + 1), 2)


@scenario
def a_reference_to_a_local_tensor():
    for read in (
        lambda rref: rref.local_value(),
        lambda rref: rref.to_here(),
        lambda rref: rref.to_here_async().wait(),
        lambda rref: cudarpc.rpc_sync("callee", lambda: rref.to_here()),
    ):
        with rig.side_streams():
            rref = cudarpc.RRef(rig.filled(1))
        with rig.side_streams():
            with rig.no_host_wait():
                tensor = read(rref)
            rig.check(tensor, 1)


@scenario
def a_value_is_freed_while_its_reader_still_runs():
    rref = cudarpc.remote("callee", lambda: rig.filled(1))
    result = cudarpc.remote("callee", lambda rref: add(rref.local_value(), 1), (rref,))
    del rref
    rig.check(result.to_here(), 2)


@scenario
def proxies():
    with rig.no_host_wait():
        rref = cudarpc.remote("callee", Counter)
        rref.rpc_sync().add_in_place(rig.filled(1))
        rref.rpc_async().replace(rig.filled(2)).wait()
        rref.rpc_sync().replace(rig.filled(3))
        total = rref.remote().read().to_here()
    rig.check(total, 6)


@scenario
def an_actors_calls_follow_each_other_on_the_device():
    with rig.no_host_wait():
        actor = cudarpc.actor("callee", Counter)
        proxy = actor.rpc_async()
        for method in (proxy.add_in_place, proxy.replace, proxy.replace, proxy.add_on_own_streams):
            method(1)
        total = proxy.read().wait()
    rig.check(total, 4)


@scenario
def an_actor_takes_tensors_in_order():
    actor = cudarpc.actor("callee", list)
    with rig.side_streams():
        actor.rpc_async().append(rig.filled(1))
    actor.rpc_async().append(2)
    first, second = actor.rpc_sync().copy()
    rig.check(first, 1)
    assert second == 2


@scenario
def a_copied_function_keeps_what_it_writes_on_a_device():
    total = rig.filled(0)

    def bump():
        rig.slow(rig.first)
        return total.data.add_(1)

    for expected in (1, 2, 3):
        rig.check(cudarpc.rpc_sync("callee", bump), expected)
    rig.slow(rig.first)
    total.data.add_(10)  # which torch's count of writes does not show
    rig.check(cudarpc.rpc_sync("callee", bump), 11)
