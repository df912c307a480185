"""The CUDA calls that map one process's device memory into another. slots.py has the protocol."""

import pickle

import torch


def share(device: torch.device, size: int) -> tuple[torch.Tensor, bytes]:
    """New memory on `device`, and a handle with which one other process on this host may open it."""
    if device.type != "cuda":
        raise RuntimeError(f"{device} is not a CUDA device")
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    _index, *description = memory.untyped_storage()._share_cuda_()
    return memory, pickle.dumps((_uuid(device.index), description))


def open_shared(handle: bytes) -> torch.Tensor:
    uuid, description = pickle.loads(handle)
    # CUDA_VISIBLE_DEVICES may number the devices differently here, or hide this one.
    index = next((index for index in range(torch.cuda.device_count()) if _uuid(index) == uuid), None)
    if index is None:
        raise RuntimeError(f"the GPU {uuid} is not visible to the receiver")
    storage = torch.UntypedStorage._new_shared_cuda(index, *description)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
