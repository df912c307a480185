"""Does in `init_rpc` what the first transfers would otherwise have to.

Pinning memory, and loading a kernel at its first launch, can wait for all that a GPU is running. That may be
an NCCL kernel which waits for another worker, while that worker waits for the transfer.
"""

import contextlib
import functools

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._devices import slots, snapshot
from cudarpc._devices.captures import is_nvidia
from cudarpc._devices.cuda_runtime import keep_faults_from_allocator
from cudarpc._devices.streams import StreamGuard, copy_stream
from cudarpc._devices.unpacking import Pack

_COMMON_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
_setup_stream = functools.cache(copy_stream)  # only one, since the allocator keeps blocks for each


def on_setup_stream(device: torch.device) -> StreamGuard:
    """Makes `device` current, with a stream that does not queue behind the user's kernels."""
    return StreamGuard([_setup_stream(device)], device.index)


def warm_up(devices: Devices) -> None:
    """What fails here is tried again by the first transfer, which reports it."""
    for device in devices:
        with contextlib.suppress(RuntimeError), on_setup_stream(device):
            if is_nvidia(device):
                keep_faults_from_allocator(device)
            slots.pin_all()
            # Torch has several kernels that join tensors, and chooses by their alignment.
            for sizes in ([64, 64], [8, 8], [1, 3]):
                runs = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
                Pack(next(snapshot.on_device(runs)), sizes).tensors()
            for dtype in _COMMON_DTYPES:
                torch.empty(2, 4, dtype=dtype, device=device)[:, ::2].contiguous()
