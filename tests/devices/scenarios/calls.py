"""Arguments, results and callbacks."""

import pytest
import torch

import cudarpc
from tests import internals
from tests.devices import rig

from .common import add, echo, registry

SCENARIOS, scenario = registry()

LONG = 40 * rig.SLOT_BYTES // 4 + 3
"""Elements enough to go round a ring several times."""


@scenario
def a_call_from_a_busy_stream_returns_at_once():
    with rig.no_host_wait(), rig.stalled(rig.first):
        future = cudarpc.rpc_async("callee", add, (rig.filled(1), 1))
        chained = future.then(lambda done: done.value() * 10)
    with rig.no_host_wait():
        result = chained.wait()
    rig.check(result, 20)
    assert future.devices == chained.devices == tuple(dict.fromkeys([rig.first, rig.second]))


@scenario
def a_chained_future_on_another_device():
    with rig.no_host_wait():
        future = cudarpc.rpc_async("callee", add, (rig.filled(1), 1))
        moved = future.then(lambda done: add(done.value().to(rig.second), 1))
        result = moved.then(lambda done: add(done.value(), 1)).wait()
    rig.check(result, 4, rig.second)


def move_to_second(tensor):
    assert tensor.device == rig.first
    assert torch.accelerator.current_device_index() == rig.first.index
    return add(tensor.to(rig.second), 1)


@scenario
def output_on_a_device_that_the_input_did_not_use():
    with rig.no_host_wait():
        moved = cudarpc.rpc_sync("callee", move_to_second, (rig.filled(1),))
        made = cudarpc.rpc_sync("callee", lambda: rig.filled(5, rig.second))
    rig.check(moved, 2, rig.second)
    rig.check(made, 5, rig.second)


@scenario
def an_argument_is_overwritten_straight_after_the_call():
    tensor = rig.filled(1, size=LONG)
    with rig.no_host_wait():
        future = cudarpc.rpc_async("callee", echo, (tensor,))
        tensor.fill_(7)
    rig.check(future.wait(), 1)


@scenario
def an_argument_is_freed_mid_transfer():
    with rig.no_host_wait():
        future = cudarpc.rpc_async("callee", echo, (rig.filled(1, size=LONG),))
        reusers = [torch.full((LONG,), 7.0, device=rig.first) for _ in range(4)]
    rig.check(future.wait(), 1)
    rig.check(reusers[0], 7)


@scenario
def an_argument_from_another_stream_is_freed_at_once():
    tensor = rig.filled(1)
    home = torch.accelerator.current_stream(rig.first)
    with rig.side_streams():
        torch.accelerator.current_stream(rig.first).wait_stream(home)
        with rig.stalled(rig.first):
            future = cudarpc.rpc_async("callee", echo, (tensor,))
            del tensor
    reuser = torch.full((8,), 7.0, device=rig.first)
    rig.check(future.wait(), 1)
    rig.check(reuser, 7)


@scenario
def a_users_own_streams():
    with rig.no_host_wait():
        with rig.side_streams():
            future = cudarpc.rpc_async("callee", echo, ([rig.filled(1), rig.filled(2, rig.second)],))
        with rig.side_streams():
            own = torch.accelerator.current_stream(rig.first)
            rig.slow()
            sums = [tensor + 1 for tensor in future.wait()]
            assert torch.accelerator.current_stream(rig.first) == own
            del future  # its tensors are freed while these streams still read them
            future = cudarpc.rpc_async("callee", echo, (sums,))
    sums = future.wait()
    rig.check(sums[0], 2)
    rig.check(sums[1], 3, rig.second)


@scenario
def a_hundred_calls_at_once():
    devices = [(rig.first, rig.second)[number % 2] for number in range(100)]
    with rig.no_host_wait():
        rig.slow()
        futures = [
            cudarpc.rpc_async(
                ("callee", "third", "caller")[number % 3],
                torch.add,
                (torch.full((number * 30 + 1,), float(number), device=device), 1),
            ).then(lambda done: done.value() * 2)
            for number, device in enumerate(devices)
        ]
        results = cudarpc.futures.wait_all(futures)
    for number, result in enumerate(results):
        rig.check(result, 2 * number + 2, devices[number])


@scenario
def the_switchs_wait_all_orders_the_callers_streams():
    wait_all = internals.module("_torch_rpc.waiting").wait_all
    futures = [cudarpc.rpc_async("callee", rig.filled, (value,)) for value in (1, 2)]
    futures[1] = futures[1].then(lambda done: done.value() + rig.filled(1))
    with rig.side_streams():
        with rig.no_host_wait():
            results = wait_all(futures)
        rig.check(results[0], 1)
        rig.check(results[1], 3)


@scenario
def a_nested_call():
    def relay(tensor):
        with rig.no_host_wait():
            return add(cudarpc.rpc_sync("third", add, (add(tensor, 1), 1)), 1)

    rig.check(cudarpc.rpc_sync("callee", relay, (rig.filled(1),)), 4)


@scenario
def a_busy_stream_delays_no_other_call():
    cudarpc.rpc_sync("callee", echo, (rig.filled(0),))
    resume = rig.stall(rig.first)
    held = [cudarpc.rpc_async("callee", echo, (torch.ones(LONG, device=rig.first),)) for _ in range(10)]
    with rig.side_streams():
        rig.check(cudarpc.rpc_sync("callee", echo, (torch.full((8,), 2.0, device=rig.first),), timeout=5), 2)
    assert not any(future.done() for future in held)
    resume()
    for future in held:
        rig.check(future.wait(), 1)


def write_state(value):
    rig.slow()
    rig.state["tensor"].fill_(value)


@scenario
def the_next_call_does_not_overtake_a_handlers_writes():
    cudarpc.rpc_sync("callee", lambda: rig.state.update(tensor=rig.filled(0)))
    cudarpc.rpc_sync("callee", write_state, (3,))
    rig.check(cudarpc.rpc_sync("callee", lambda: rig.state["tensor"] + 0), 3)


@scenario
def an_exception_carries_a_tensor():
    def fail(tensor):
        error = KeyError()
        error.tensor = add(tensor, 1)  # printing an argument would wait for it, and hide a race
        raise error

    for fetch in (
        cudarpc.rpc_async("callee", fail, (rig.filled(1),)).wait,
        cudarpc.rpc_async("callee", echo, (rig.filled(1),)).then(lambda done: fail(done.value())).wait,
        cudarpc.remote("callee", fail, (rig.filled(1),)).to_here,
    ):
        with rig.side_streams():
            with pytest.raises(KeyError) as raised:
                fetch()
            rig.check(raised.value.tensor, 2)
