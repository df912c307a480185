"""The scenarios of tests/devices, across real processes with two simulated devices each."""

import sys

import pytest
import torch

import cudarpc
from tests.devices import rig, scenarios


def sent_by_ipc(puppet):
    return [line for line in puppet.log() if line.endswith("by CUDA IPC")]


@pytest.mark.parametrize("name", scenarios.TORCH)
def test_scenario(stage, name):
    rig.play(rig.start(stage, "sim"), scenarios.TORCH[name])


@pytest.mark.parametrize("name", scenarios.CUPY)
def test_cupy_scenario(stage, name):
    rig.play(rig.start(stage, "sim", rig.WORKERS[:2], cupy=True), scenarios.CUPY[name])


def test_cupy_makes_no_context_on_a_device_outside_the_bounds(stage):
    def run_callback():
        rig.prepare("sim", "caller", cupy=True)
        cupy = sys.modules["cupy"]
        future = cudarpc.CUDAFuture(devices=["sim:1"])
        future.set_result(None)
        assert future.then(lambda _: cupy.cuda.get_current_stream(1).ptr).wait()
        return cupy.contexts - {1}, torch.accelerator.current_device_index()

    assert stage.puppet().run(run_callback) == (set(), 0)


@pytest.mark.parametrize(
    "options", [{"transport": "tcp"}, {"transport": "grpc"}, {"cuda_ipc": True}], ids=["tcp", "grpc", "ipc"]
)
def test_transfers_by_the_other_ways(stage, options):
    group = rig.start(stage, "sim", **options)
    assert len(sent_by_ipc(group[0])) == (4 if "cuda_ipc" in options else 0)
    for scenario in scenarios.TRANSFERS.values():
        rig.play(group, scenario)
