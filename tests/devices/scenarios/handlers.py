"""Handlers that do not return their result from the thread that they started on."""

import asyncio
import concurrent.futures
import threading

import torch

import cudarpc
from cudarpc.functions import async_execution
from tests.devices import rig

from .calls import write_state
from .common import add, registry

SCENARIOS, scenario = registry()


@async_execution
def add_on_third(tensor):
    return cudarpc.rpc_async("third", add, (tensor, 1)).then(lambda done: add(done.value().to(rig.second), 1))


@scenario
def an_async_execution_handler_chains_a_call():
    with rig.no_host_wait():
        result = cudarpc.rpc_sync("callee", add_on_third, (rig.filled(1),))
    rig.check(result, 3, rig.second)


@async_execution
def add_on_a_thread(tensor):
    handed, result = (cudarpc.CUDAFuture(devices=[rig.first]) for _ in range(2))
    handed.set_result(add(tensor, 1))

    def work():
        with rig.side_streams():
            result.set_result(add(handed.wait(), 1))

    threading.Thread(target=work).start()
    return result


@scenario
def a_handler_changes_threads():
    rig.check(cudarpc.rpc_sync("callee", add_on_a_thread, (rig.filled(1),)), 3)


@async_execution
def park(tensor):
    rig.state["parked"] = future, _ = concurrent.futures.Future(), add(tensor, 1)
    cudarpc.rpc_sync("caller", lambda: rig.state["has parked"].set())
    return future


@scenario
def a_future_that_knows_nothing_of_streams():
    def complete():
        future, value = rig.state.pop("parked")
        threading.Thread(target=future.set_result, args=(value,)).start()

    rig.state["has parked"] = threading.Event()
    parked = cudarpc.rpc_async("callee", park, (rig.filled(1),))
    assert rig.state["has parked"].wait(30)
    cudarpc.rpc_sync("callee", complete)
    rig.check(parked.wait(), 2)


@async_execution
def write_state_and_return_nothing(value):
    write_state(value)
    future = cudarpc.CUDAFuture(devices=[rig.first])
    future.set_result(None)
    return future


@scenario
def the_next_call_does_not_overtake_an_async_execution_handler():
    cudarpc.rpc_sync("callee", lambda: rig.state.update(tensor=rig.filled(0)))
    cudarpc.rpc_sync("callee", write_state_and_return_nothing, (3,))
    rig.check(cudarpc.rpc_sync("callee", lambda: rig.state["tensor"] + 0), 3)


async def add_in_steps(tensor):
    own = torch.accelerator.current_stream(rig.first)
    with rig.no_host_wait():
        tensor = add(tensor, 1)
        await asyncio.sleep(0)
        tensor = add(await cudarpc.rpc_async("third", add, (tensor, 1)), 1)
    assert torch.accelerator.current_stream(rig.first) == own
    return tensor


@scenario
def coroutines_keep_their_own_streams():
    futures = [cudarpc.rpc_async("callee", add_in_steps, (rig.filled(number),)) for number in range(4)]
    for number, future in enumerate(futures):
        rig.check(future.wait(), number + 3)


@scenario
def a_coroutine_awaits_a_call():
    async def main():
        with rig.side_streams():
            rig.check(await cudarpc.rpc_async("callee", add, (rig.filled(1), 1)), 2)

    asyncio.run(main())
