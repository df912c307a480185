"""CUDA IPC for the simulated device, in place of `cudarpc._devices.cuda_ipc`.

The shared memory is host memory that both processes take for pinned. So a slot that is lent before its
copy has finished holds poison, and one that is given back too early changes under the receiver's copy.
"""

import mmap
import os

import torch

from cudarpc.agent._transport.shared_memory import new_memory_file

from . import _library

_mapped = []  # registered as pinned for good, so never unmapped


def install() -> None:
    from cudarpc._devices import cuda_ipc

    cuda_ipc.share, cuda_ipc.open_shared = share, open_shared


def share(device, size):
    descriptor = new_memory_file(f"outbox of {device}")
    os.ftruncate(descriptor, size)
    return _map(descriptor), f"/proc/{os.getpid()}/fd/{descriptor}".encode()


def open_shared(handle):
    with open(handle, "r+b") as file:
        return _map(file.fileno())


def _map(descriptor):
    _mapped.append(mmap.mmap(descriptor, 0))
    memory = torch.frombuffer(_mapped[-1], dtype=torch.uint8)
    _library.register_as_pinned(memory.data_ptr(), memory.nbytes)
    return memory
