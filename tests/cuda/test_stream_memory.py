"""Allocators keep memory for each stream that has been used, and cuBLAS for each thread on each stream."""

import threading

import pytest
import torch

import cudarpc
from tests import emulator, internals
from tests.cuda.workers import MIB, workers
from tests.puppets import together


@pytest.fixture(scope="module")
def pair():
    with workers() as group:
        together(group, held_after_emptying)
        yield group


def torch_temporary(*_):
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")[:8].fill_(1)


def cupy_temporary(*_):
    import cupy

    cupy.empty(100 * MIB, cupy.uint8)


async def async_temporary():
    torch_temporary()


class Model:
    forward = staticmethod(torch_temporary)


def completed():
    future = cudarpc.CUDAFuture(devices=["cuda:0"])
    future.set_result(torch.ones(1, device="cuda"))
    return future


def on_a_new_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


IN_A_ROW = {
    "handlers": lambda: cudarpc.rpc_sync("callee", torch_temporary),
    "CuPy in handlers": lambda: cudarpc.rpc_sync("callee", cupy_temporary),
    "async handlers": lambda: cudarpc.rpc_sync("callee", async_temporary),
    "callbacks of calls": lambda: cudarpc.rpc_async("callee", int).then(torch_temporary).wait(),
    "callbacks of futures": lambda: completed().then(torch_temporary).wait(),
    "callbacks on new threads": lambda: on_a_new_thread(lambda: completed().then(torch_temporary).wait()),
    "remote": lambda: cudarpc.remote("callee", torch_temporary).to_here(),
    "proxies of new references": lambda: cudarpc.remote("callee", Model).rpc_sync().forward(),
}


def held_after_emptying():
    import cupy

    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    return emulator.device_bytes(0)


@pytest.mark.parametrize("kind", IN_A_ROW)
def test_forty_in_a_row_reuse_their_temporaries(pair, kind):
    def forty():
        for _ in range(40):
            IN_A_ROW[kind]()

    before = sum(puppet.run(held_after_emptying) for puppet in pair)
    pair[0].run(forty)
    grown = sum(puppet.run(emulator.device_bytes, 0) for puppet in pair) - before
    assert 100 <= grown // MIB <= 302


def linear():
    matrix = torch.ones(8, 8, device="cuda")
    return torch.nn.functional.linear(matrix, matrix)


def linear_and_whether_its_thread_may_end():
    return linear(), threading.get_ident(), internals.agent().executor._may_retire()


def test_cublas_workspaces_stay_at_about_one_a_thread():
    def bursts():
        answers = []
        for _ in range(12):
            calls = [cudarpc.rpc_async("callee", linear_and_whether_its_thread_may_end) for _ in range(50)]
            answers += cudarpc.futures.wait_all(calls)
        return {thread for _, thread, may_end in answers if not may_end}

    with workers(settings={"sm": 90}) as (caller, callee):
        staying = caller.run(bursts)
        allocated = callee.run(torch.cuda.memory_allocated) // MIB
    assert 32 <= allocated < 700
    assert staying  # or a later burst would pair their cuBLAS handles with other streams


def test_a_pinned_tensor_that_is_freed_while_it_is_sent_keeps_its_bytes(emulated):
    def free_and_reuse():
        tensor = torch.empty(MIB, dtype=torch.uint8, pin_memory=True).fill_(1)
        encoded = internals.encode(tensor, internals.Recipient({}))
        tensor.untyped_storage().resize_(0)
        torch.empty(MIB, dtype=torch.uint8, pin_memory=True).fill_(2)
        return set(encoded.buffers[0])

    assert emulated(free_and_reuse) == {1}
