"""Device tensors on the NIXL lane, which reads them from the sender's device memory."""

import ctypes
import functools
import mmap
import os
import struct

import pytest
import torch

import cudarpc
from tests import emulator, internals, puppets
from tests.devices import rig
from tests.devices.scenarios import TRANSFERS, pushes
from tests.devices.scenarios.common import add
from tests.puppets import Stage, eventually, together

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

MAP_FIXED = 0x10


def prepare():
    """UCX's CUDA module does not run on the emulator. There, device memory is host memory to UCX."""
    if emulator.active():
        os.environ.update(UCX_TLS="tcp", UCX_MODULES="^cuda,gda,gdp")
        internals.module("agent._transport.nixl.endpoint").SEGMENTS["cuda"] = 0
        runtime = internals.module("_devices.cuda_runtime")
        runtime.export_memory = functools.partial(export_for_the_host, runtime.export_memory)


def export_for_the_host(export, device, size):
    """The emulator keeps the host from device addresses. Map the memory there, as a network card sees it."""
    memory, handle = export(device, size)
    _owner, file = struct.unpack_from("ii", handle)
    address, access = ctypes.c_void_p(memory.data_ptr()), mmap.PROT_READ | mmap.PROT_WRITE
    ctypes.CDLL(None).mmap(
        address, ctypes.c_size_t(size), access, mmap.MAP_SHARED | MAP_FIXED, file, ctypes.c_long()
    )
    return memory, handle


def outcomes():
    return [line for line in puppets.log_records if "NIXL" in line]


def echo_on_each_device():
    for name in rig.WORKERS:
        if name != cudarpc.get_worker_info().name:
            for device in (rig.first, rig.second):
                rig.check(cudarpc.rpc_sync(name, add, (rig.filled(1, device, 5000), 1)), 2, device)


@pytest.fixture(scope="module")
def group():
    if internals.module("agent._transport.nixl.library").find() is None:
        pytest.skip("NIXL is not installed")
    stage = Stage()
    try:
        group = [stage.puppet() for _ in rig.WORKERS]
        together(group, prepare)
        stage.puppet = iter(group).__next__
        rig.start(stage, "cuda", settings={"gpus": 4}, transport="nixl", init_timeout=100)
        together(group, echo_on_each_device)  # the first large tensor sets a ring up
        rings = 2 * group[0].run(lambda: len({rig.first, rig.second}))
        eventually(lambda: all(len(each) == rings for each in together(group, outcomes)))
        yield group
    finally:
        stage.close()


def test_device_memory_is_read_directly(group):
    assert all(line.endswith("by NIXL") for each in together(group, outcomes) for line in each)

    def copies_of_an_echo():
        tensor = torch.arange(5000.0, device=rig.first)
        with emulator.counting() as counts:
            received = cudarpc.rpc_sync("callee", torch.neg, (tensor,))
        assert received.neg().equal(tensor)
        return counts

    if emulator.active():
        counts = group[0].run(copies_of_an_echo)
        assert counts.copies == counts["copy device>device"] > 0


@pytest.mark.parametrize("scenario", [*TRANSFERS.values(), *pushes.SCENARIOS], ids=lambda each: each.__name__)
def test_scenario(group, scenario):
    rig.play(group, scenario)
