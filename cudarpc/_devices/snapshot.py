"""The copy of a message's device tensors that is sent, so that later writes to them do not reach it."""

import weakref
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch

from cudarpc._devices import slots
from cudarpc._devices.captures import is_nvidia
from cudarpc._devices.cuda_runtime import queue_copies
from cudarpc._devices.discovery import flat_bytes, span
from cudarpc._devices.slots import SmallSlot
from cudarpc._native.core import FREED_STORAGE

_private: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def mark_private(copy: torch.Tensor) -> torch.Tensor:
    """Note that `copy` was made for a message and nobody will write to it, so it is not copied again."""
    _private[id(copy)] = copy
    return copy


def on_device(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The bytes of dense `tensors` in order, in a few new buffers on their own devices."""
    for run in _runs(tensors):
        yield flat_bytes(run[0]) if len(run) == 1 and is_private(run[0]) else _joined(run)


def in_small_slot(tensors: Sequence[torch.Tensor], size: int) -> SmallSlot | None:
    """Queue a copy of dense `tensors` into one pinned slot. None if they do not fit or no slot is free."""
    if not 0 < size <= slots.SMALL_SLOT_BYTES or all(tensor.is_cpu for tensor in tensors):
        return None
    slot, start = SmallSlot.take(), 0
    if slot is not None:
        # All first: if memory ran out between two copies, the slot would be reused with one still to come.
        sources = [flat_bytes(run[0]) if len(run) == 1 else _joined(run) for run in _runs(tensors)]
        for source in sources:
            span(slot.memory, start, len(source)).copy_(source, non_blocking=True)
            start += len(source)
    return slot


def _runs(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Neighbours on one device, which one kernel can join. A large private copy stands alone."""

    def kind(tensor: torch.Tensor) -> tuple[torch.device, int]:
        alone = tensor.nbytes > slots.SMALL_SLOT_BYTES and is_private(tensor)
        return tensor.device, id(tensor) if alone else 0

    return (list(run) for _, run in groupby((tensor for tensor in tensors if tensor.numel()), kind))


def is_private(tensor: torch.Tensor) -> bool:
    return _private.get(id(tensor)) is tensor


def _joined(run: list[torch.Tensor]) -> torch.Tensor:
    if len(run) == 1 and is_nvidia((lone := run[0]).device):  # each view would give up the GIL twice
        copy = torch.empty(lone.nbytes, dtype=torch.uint8, device=lone.device)
        if lone.untyped_storage().nbytes() < lone.storage_offset() * lone.element_size() + lone.nbytes:
            raise ValueError(FREED_STORAGE)
        queue_copies(lone.device, [(copy.data_ptr(), lone.data_ptr(), lone.nbytes)])
        return copy
    return torch.cat([flat_bytes(tensor) for tensor in run])
