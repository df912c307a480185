"""Shared rings for the simulated device, in place of `cudarpc._devices.cuda_runtime`.

Exported memory is host memory that both processes take for pinned. So a slot that is lent before its
copy has finished holds poison, and one that is given back too early changes under the receiver's copy.
"""

import mmap
import os

import torch

from tests.internals import cuda_runtime, new_memory_file

from . import _library

_pinned = []  # for good, so never unmapped


def install() -> None:
    cuda_runtime.export_memory, cuda_runtime.import_memory = export_memory, import_memory
    cuda_runtime.pin, cuda_runtime.pump_calls = pin, _library.pump_calls.copy
    cuda_runtime.error_of = lambda what, code: RuntimeError(f"{what} failed with the simulated error {code}")


def export_memory(device, size):
    descriptor = new_memory_file(f"ring of {device}")
    os.ftruncate(descriptor, size)
    return pin(device, mmap.mmap(descriptor, 0)), f"/proc/{os.getpid()}/fd/{descriptor}".encode()


def import_memory(device, handle, size):
    with open(handle, "r+b") as file:
        return pin(device, mmap.mmap(file.fileno(), size))


def pin(_device, block):
    _pinned.append(block)
    memory = torch.frombuffer(block, dtype=torch.uint8)
    _library.register_as_pinned(memory.data_ptr(), memory.nbytes)
    return memory
