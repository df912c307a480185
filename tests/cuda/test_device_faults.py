"""Contexts, forks, full memory and failed kernels, which only torch's real CUDA build shows."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
import time

import pytest
import torch

import cudarpc
from tests import emulator, puppets
from tests.cuda.workers import MIB, echo, echo_checked, workers
from tests.puppets import together

ASSERT = "device-side assert"


async def double_later(tensor):
    return tensor * 2


@cudarpc.functions.async_execution
def passed_back(tensor):
    return cudarpc.rpc_async("caller", echo, (tensor,)).then(lambda done: done.value() + 1)


def use_every_kind_of_call(device):
    import cupy

    torch.cuda.set_device(device)
    small = torch.ones(4, device=device)
    for _ in range(2):  # the second time, there is a shared ring
        for elements in (4, MIB // 4, 2 * MIB):
            echo_checked(elements, device)
    with emulator.Gate(torch.cuda.current_stream()):
        late = cudarpc.rpc_async("callee", echo, (small,))
        puppets.eventually(lambda: emulator.counts()["cudaEventSynchronize"])
    late.then(lambda done: torch.ones(4, device="cuda") + done.value()).wait()
    cudarpc.rpc_async("callee", int).then(lambda _: torch.ones(4, device="cuda")).wait()
    for function in (double_later, passed_back):
        assert cudarpc.rpc_sync("callee", function, (small,)).tolist() == [2] * 4
    assert cudarpc.rpc_sync("callee", echo, (cupy.asarray(small),)).device.id == small.device.index
    layer = cudarpc.remote("callee", lambda: torch.nn.Linear(4, 1, device="cuda"))
    layer.rpc_sync().forward(small.requires_grad_()).sum().backward()
    assert small.grad.device == small.device
    del layer
    with pytest.raises(cudarpc.RpcTimeoutError), emulator.Gate(torch.cuda.current_stream()):
        cudarpc.rpc_sync("callee", echo, (small,), timeout=0.01)


@pytest.mark.parametrize("cuda_ipc", [False, True], ids=["staging", "ipc"])
def test_no_context_is_made_on_an_undeclared_device(cuda_ipc):
    own = {"caller": {"devices": ["cuda:1"]}, "callee": {"devices": ["cuda:2"]}}
    with workers(settings={"gpus": 3}, own_options=own, cuda_ipc=cuda_ipc) as pair:
        pair[0].run(use_every_kind_of_call, "cuda:1")
        together(pair, cudarpc.shutdown)
        together(pair, gc.collect)
        assert [list(each) for each in together(pair, emulator.contexts)] == [[1], [2]]
        assert not any(each["event query with no context"] for each in together(pair, emulator.counts))


def allocate():
    torch.empty(4, device="cuda")


def leave_an_event_to_poll():
    emulator.Gate(side := torch.cuda.Stream())
    torch.empty(4, device="cuda").record_stream(side)


def bad_index(tensor):
    leave_an_event_to_poll()
    return tensor[torch.tensor([len(tensor)], device=tensor.device)]


def bad_index_and_wait(tensor):
    return bad_index(tensor).item()


def bad_index_and_nothing(tensor):
    bad_index(tensor)


async def bad_index_later(tensor):
    return bad_index(tensor)


def bad_index_and_carry_on(tensor):
    with contextlib.suppress(RuntimeError):
        bad_index(tensor).item()
    with contextlib.suppress(RuntimeError):
        allocate()
    allocate()


@pytest.mark.parametrize(
    "handler", [bad_index, bad_index_and_wait, bad_index_and_nothing, bad_index_later, bad_index_and_carry_on]
)
def test_a_device_side_assert_fails_calls_by_name_and_spares_the_worker(handler):
    def scenario():
        small, large = torch.ones(4, device="cuda"), torch.ones(2 * MIB, device="cuda")
        kept = cudarpc.remote("callee", echo, (large,))
        kept.to_here()
        for function, tensor in [(handler, large), (echo, small), (echo, large), (bad_index, small)]:
            with pytest.raises((cudarpc.RpcError, torch.AcceleratorError), match=ASSERT) as caught:
                cudarpc.rpc_sync("callee", function, (tensor,), timeout=20)
            assert "pickled" not in str(caught.value)
        for call in [kept.to_here, *[lambda: cudarpc.rpc_sync("callee", allocate)] * 3]:
            with pytest.raises((cudarpc.RpcError, torch.AcceleratorError), match=ASSERT):
                call()
        del kept
        assert cudarpc.rpc_sync("callee", echo, (torch.ones(2),)).tolist() == [1, 1]
        assert torch._C._cuda_cudaCachingAllocator_is_enabled()  # another worker's fault is not ours

    with workers() as pair:
        pair[0].run(scenario)
        together(pair, cudarpc.shutdown, timeout=20)
        together(pair, gc.collect)


def allocate_on_two_threads():
    """The first has its error but not yet the GIL, so no Python code has heard of the fault."""

    def attempt():
        with contextlib.suppress(RuntimeError):
            allocate()

    leave_an_event_to_poll()
    emulator.fail()
    sys.setswitchinterval(10)
    (first := threading.Thread(target=attempt)).start()
    end = time.thread_time() + 0.1
    while time.thread_time() < end:
        pass
    with contextlib.suppress(RuntimeError):
        torch.UntypedStorage(8, device="cuda")
    first.join()
    sys.setswitchinterval(0.005)
    return torch.ones(4, device="cuda").tolist()


def free_what_another_stream_used():
    """As autograd and NCCL do. The allocator then needs new events, inside a destructor."""
    tensors, side = [torch.empty(4, device="cuda") for _ in range(100)], torch.cuda.Stream()
    for index in range(len(tensors)):
        tensors[index].record_stream(side)
    emulator.fail()
    tensors.clear()
    return torch.ones(4, device="cuda").tolist()


def free_pinned_memory():
    batches = [torch.empty(1000).pin_memory() for _ in range(100)]
    [each.to("cuda", non_blocking=True) for each in batches].clear()
    emulator.fail()
    emulator.refuse("cudaStreamIsCapturing", emulator.DEVICE_ASSERT, 10_000)  # as any call may
    batches.clear()
    (event := torch.cuda.Event()).record()
    return event.query()


@pytest.mark.parametrize(
    "handler", [allocate_on_two_threads, free_what_another_stream_used, free_pinned_memory]
)
def test_a_handler_that_uses_the_allocator_as_the_device_fails_gets_the_error(handler):
    def scenario():
        with pytest.raises((cudarpc.RpcError, torch.AcceleratorError), match=ASSERT):
            cudarpc.rpc_sync("callee", handler, timeout=20)
        assert cudarpc.rpc_sync("callee", lambda: eval("1"), timeout=20) == 1  # it may reach any tensor

    with workers() as pair:
        pair[0].run(scenario)


def test_a_caller_whose_device_fails_hears_of_it_and_can_free_its_results():
    def scenario():
        tensors = [torch.ones(elements, device="cuda") for elements in (4, 2 * MIB)]
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            results = cudarpc.rpc_sync("callee", echo, (tensors,))
            gate = emulator.Gate(torch.cuda.current_stream())
            pending = [cudarpc.rpc_async("callee", echo, (each,), timeout=20) for each in tensors]
        emulator.fail()
        calls = [each.wait for each in pending]
        calls += [lambda each=each: cudarpc.rpc_sync("callee", echo, (each,)) for each in tensors]
        calls += [
            lambda n=n: cudarpc.rpc_sync("callee", lambda: torch.ones(n, device="cuda")) for n in (4, MIB)
        ]
        for call in calls:
            with pytest.raises(cudarpc.RpcError, match=ASSERT):
                call()
        del results, tensors, gate
        assert cudarpc.rpc_sync("callee", echo, (1,)) == 1

    with workers() as pair:
        pair[0].run(scenario)
        together(pair, cudarpc.shutdown, timeout=20)
        together(pair, gc.collect)


def in_a_forked_child(function):
    if not (child := os.fork()):
        os._exit(function())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_may_free_what_calls_returned(capfd):
    def scenario():
        import cupy

        sent = [torch.ones(elements, device="cuda") for elements in (4, MIB // 4, 2 * MIB)]
        held = [cudarpc.rpc_async("callee", echo, (each,)) for each in (*sent, cupy.asarray(sent[0]))]
        with torch.cuda.stream(torch.cuda.Stream()):
            held += [[each.wait() for each in held], cudarpc.RRef(sent)]

        def free_all():
            held.clear()
            sent.clear()
            gc.collect()
            return 0

        assert in_a_forked_child(free_all) == 0
        assert held[2].wait().sum().item() == 2 * MIB
        echo_checked(2 * MIB)

    with workers() as pair:
        pair[0].run(scenario)
    assert "rror" not in capfd.readouterr().err


def test_a_worker_with_no_devices_leaves_cuda_untouched():
    def scenario():
        layer = cudarpc.remote("callee", torch.nn.Linear, (2, 1))
        cudarpc.rpc_async("callee", double_later, (torch.ones(2),)).then(lambda done: done.value()).wait()
        with torch.no_grad():
            layer.rpc_sync().forward(torch.ones(2))
        cudarpc.CUDAFuture(devices=[]).set_result(cudarpc.stats())

    def child_can_use_cuda():
        assert not emulator.started()
        return in_a_forked_child(lambda: ctypes.CDLL(None).cudaDeviceSynchronize()) == 0

    with workers(devices=[]) as pair:
        pair[0].run(scenario)
        assert together(pair, child_can_use_cuda) == [True, True]


def test_running_out_of_memory_is_said_so_on_either_side():
    def too_large():
        return torch.ones(40 * MIB, dtype=torch.uint8, device="cuda")

    def scenario():
        import cupy

        tensor = too_large()
        for sent in (tensor, tensor.view(-1, 8)[:, 1:], cupy.asarray(tensor)):
            with pytest.raises(torch.OutOfMemoryError, match="could not be sent") as caught:
                cudarpc.rpc_async("callee", len, (sent,))
            assert isinstance(caught.value, cudarpc.RpcError)
        with pytest.raises(torch.OutOfMemoryError, match=r"result of too_large.* could not be sent"):
            cudarpc.rpc_sync("callee", too_large)
        # A handler's thread lets go of its result just after it has answered.
        puppets.eventually(lambda: cudarpc.rpc_sync("callee", torch.cuda.memory_allocated) < tensor.nbytes)
        cudarpc.rpc_sync("callee", torch.cuda.empty_cache)
        with pytest.raises(torch.OutOfMemoryError, match="did not reach worker 'caller'"):
            cudarpc.rpc_sync("callee", lambda: torch.ones(26 * MIB, dtype=torch.uint8, device="cuda"))
        echo_checked(1024)

    with workers(settings={"memory_mib": 64}) as pair:
        pair[0].run(scenario)
