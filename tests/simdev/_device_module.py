"""`torch.sim`: what torch expects of a device's module, after the pattern of `torch.cuda`."""

import sys

import torch

from . import _library

_initialized = True  # torch.utils.checkpoint saves generator state only where this is set
default_generators: list[torch.Generator] = []


def register() -> None:
    """Make the simulated device this process's accelerator. There is no way back."""
    _library.register()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    for index in range(device_count()):
        generator = torch.Generator(f"sim:{index}")
        _library.adopt_default_generator(generator._cdata)
        default_generators.append(generator)


def index_of(device) -> int:
    if isinstance(device, int):
        return device
    index = torch.device(device).index
    return current_device() if index is None else index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the device for unused, and skips `accelerator.synchronize`."""


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return _library.device_count()


def current_device() -> int:
    return _library.current_device()


def mem_get_info(device) -> tuple[int, int]:
    total = 4 << 30
    return total - _library.device_bytes(index_of(device)), total


def device(device):
    return torch.accelerator.device_index(index_of(device))


class Stream(torch.Stream):
    """Its handle, as CUDA's, is 0 for a default stream and otherwise unique over all devices."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream_id and self.stream_id * 16 + self.device_index


def default_stream(device) -> Stream:
    return _stream(0, index_of(device))


def ExternalStream(stream_ptr: int, device=None) -> torch.Stream:
    index = current_device() if device is None else index_of(device)
    if stream_ptr == 0:
        return torch.Stream(index)  # torch.cuda's does the same
    assert stream_ptr % 16 == index, "the stream belongs to another device"
    return _stream(stream_ptr // 16, index)


def _stream(stream_id: int, index: int) -> Stream:
    kind = torch.accelerator.current_stream(index).device_type
    return Stream(stream_id=stream_id, device_index=index, device_type=kind)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(device="sim") -> torch.Tensor:
    return default_generators[index_of(device)].get_state()


def set_rng_state(state: torch.Tensor, device="sim") -> None:
    default_generators[index_of(device)].set_state(state)
