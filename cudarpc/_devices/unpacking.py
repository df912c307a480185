"""Turns the bytes of a transfer into tensors, on the streams of the thread that opens its message.

Small tensors are allocated only then, on the very stream that will use them. So they need no event when
they are freed, and one kernel fills them all. Each still has a storage of its own, like any other tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._devices.discovery import span
from cudarpc._devices.events import Event
from cudarpc._devices.faults import as_transfer_error
from cudarpc._devices.lifetime import keep_for
from cudarpc._devices.slots import SmallSlot

DevicesAndSizes = Sequence[tuple[torch.device, int]]
"""The device and the size in bytes of each tensor."""

_PACKED_BELOW = 256 << 10


class Pack(NamedTuple):
    """A buffer for the bytes of one tensor, or of several small ones end to end."""

    buffer: torch.Tensor
    sizes: list[int]

    def tensors(self) -> list[torch.Tensor]:
        if len(self.sizes) == 1:
            return [self.buffer]
        tensors = [self.buffer.new_empty(size) for size in self.sizes]
        _torch.foreach_copy(tensors, self.buffer.split_with_sizes(self.sizes))
        return tensors


def allocate(layout: DevicesAndSizes) -> list[Pack]:
    """Buffers for all the bytes of `layout`, in order, on the current streams."""
    packs = []
    for (device, small), run in groupby(layout, lambda each: (each[0], each[1] < _PACKED_BELOW)):
        all_sizes = [size for _, size in run]
        for sizes in [all_sizes] if small and device.type != "cpu" else [[size] for size in all_sizes]:
            packs.append(Pack(torch.empty(sum(sizes), dtype=torch.uint8, device=device), sizes))
    return packs


class Received(ABC):
    """The bytes of a transfer, all of which have reached the worker `worker`."""

    def __init__(self, worker: str) -> None:
        self._worker = worker

    def unpack(self) -> list[torch.Tensor]:
        """A tensor of bytes for each of the transfer's tensors, safe on the current streams."""
        with as_transfer_error(not_reached(self._worker)):
            return [tensor for pack in self._packs() for tensor in pack.tensors()]

    @abstractmethod
    def _packs(self) -> list[Pack]: ...


class OnDevices(Received):
    """A transfer that is being copied into `packs` on other streams, until `copies` are done."""

    def __init__(self, worker: str, packs: list[Pack], copies: list[Event]) -> None:
        super().__init__(worker)
        self._filled = packs
        self._copies = copies

    def _packs(self) -> list[Pack]:
        for event in self._copies:
            event.hold_back(torch.accelerator.current_stream(event.stream.device_index))
        for buffer, _ in self._filled:
            if not buffer.is_cpu:
                keep_for(buffer, torch.accelerator.current_stream(buffer.get_device()))
        return self._filled


class OnHost(Received):
    """A small transfer, which is still in the chunk that it came in."""

    def __init__(self, worker: str, layout: DevicesAndSizes, chunk: bytes | bytearray | memoryview) -> None:
        super().__init__(worker)
        self._layout = layout
        self._chunk = chunk

    def _packs(self) -> list[Pack]:
        packs = allocate(self._layout)
        if not self._chunk:
            return packs
        devices = {buffer.device for buffer, _ in packs if not buffer.is_cpu}
        slot = SmallSlot.take() if devices else None
        if slot is None:  # CUDA sets pageable bytes aside before it returns, but may make the host wait
            source = torch.frombuffer(self._chunk, dtype=torch.uint8)
        else:
            source = slot.memory
            source.numpy()[: len(self._chunk)] = np.frombuffer(self._chunk, np.uint8)
        start = 0
        for buffer, _ in packs:
            buffer.copy_(span(source, start, len(buffer)), non_blocking=True)
            start += len(buffer)
        if slot is not None:
            slot.copies += [Event(torch.accelerator.current_stream(device.index)) for device in devices]
        return packs


def not_reached(worker: str) -> str:
    """How the error of a failed transfer begins."""
    return f"its device tensors did not reach worker {worker!r}: "
