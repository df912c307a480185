"""Bounding sets: the devices that a future or a worker may use."""

from collections.abc import Iterable

import torch

DeviceLike = int | str | torch.device
Devices = tuple[torch.device, ...]


def parse_device(device: DeviceLike, what: str) -> torch.device:
    """A `torch.device`; a bare number is an index on this build's accelerator."""
    if isinstance(device, bool) or not isinstance(device, int | str | torch.device):
        raise TypeError(f"{what} takes devices such as 'cuda:0', 0 or torch.device, not {device!r}")
    try:
        if isinstance(device, int):
            accelerator = torch.accelerator.current_accelerator()
            return torch.device(accelerator.type if accelerator else "cuda", device)
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{what} has {device!r}, which is not a device: {error}") from None


def bounding_set(devices: Iterable[DeviceLike], what: str = "devices") -> Devices:
    """Indexed devices of one type, sorted and without repeats."""
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{what} must be a list of devices, such as ['cuda:0'], not {devices!r}")
    parsed = {parse_device(device, what) for device in devices}
    for device in parsed:
        if device.type == "cpu":
            raise ValueError(f"{what} lists accelerators only; the CPU needs no entry")
        if device.index is None:
            raise ValueError(f"{what} needs devices with an index, such as '{device.type}:0', not '{device}'")
    if len({device.type for device in parsed}) > 1:
        raise ValueError(f"{what} must be of one type, not {describe(sorted(parsed, key=str))}")
    return tuple(sorted(parsed, key=lambda device: device.index))


def require_present(devices: Devices, what: str = "devices") -> None:
    """Raise unless this process can use all of `devices`."""
    if not devices:  # asking would start the CUDA driver, which a forked child then cannot use
        return
    # A CUDA build without a driver still names CUDA as its accelerator.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for device in devices:
        count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
        if device.index >= count:
            raise ValueError(f"{what} has {device}, but this process sees {count} {device.type} device(s)")


def describe(devices: Iterable[torch.device]) -> str:
    return "[" + ", ".join(map(str, devices)) + "]"
