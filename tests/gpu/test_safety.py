"""Globals and faults, whose handling leans on torch's allocators and on how CUDA reports an error."""

import contextlib

import pytest
import torch

import cudarpc
from tests.devices import rig

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


def read_the_global():
    return rig.state["weight"] + 1


def read_and_free_the_global():
    rig.slow(rig.first)
    result = rig.state.pop("weight") + 1
    with torch.cuda.stream(torch.cuda.default_stream(rig.first)):
        [torch.zeros(8, device=rig.first) for _ in range(100)].clear()
    return result


@pytest.mark.parametrize("handler", [read_the_global, read_and_free_the_global])
def test_a_global_from_the_default_stream(play, handler):
    def scenario():
        for value in range(4):  # two streams may share a hardware queue
            rig.state["weight"] = rig.filled(value)
            rig.check(cudarpc.rpc_sync("caller", handler), value + 1)

    play(scenario)


def fail_then_free_and_allocate():
    pinned = [torch.ones(1000).pin_memory() for _ in range(50)]
    tensors, side = [each.to(rig.first, non_blocking=True) for each in pinned], torch.cuda.Stream(rig.first)
    for index in range(len(tensors)):
        tensors[index].record_stream(side)
    with contextlib.suppress(RuntimeError):
        tensors[0][torch.tensor([1000], device=rig.first)].item()
    del pinned, tensors
    return torch.ones(4, device=rig.first).tolist()


def test_a_worker_survives_a_device_side_assert(stage):
    def scenario():
        with pytest.raises((cudarpc.RpcError, torch.AcceleratorError), match="device-side assert"):
            cudarpc.rpc_sync("callee", fail_then_free_and_allocate)
        assert cudarpc.rpc_sync("callee", len, ("ab",)) == 2

    rig.start(stage, "cuda", rig.WORKERS[:2], init_timeout=100)[0].run(scenario)
