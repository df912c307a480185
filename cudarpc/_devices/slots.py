"""The slots that device bytes pass through: their sizes, their pinned memory, and when one is reused."""

import weakref

import torch

from cudarpc._base.leases import Leases
from cudarpc._devices.captures import tolerate
from cudarpc._devices.events import Event
from cudarpc._devices.faults import never_free
from cudarpc._devices.ring import Ring

SMALL_SLOT_BYTES, SMALL_SLOTS = 64 << 10, 64
PINNED_SLOT_BYTES, PINNED_SLOTS = 2 << 20, 8


def free_bytes(device: torch.device) -> int:
    """The memory of `device` that no process has taken. 0 if its back end does not say."""
    tolerate(device)
    ask = getattr(torch.get_device_module(device.type), "mem_get_info", None)
    return int(ask(device)[0]) if ask else 0


def _pinned(size: int) -> torch.Tensor:
    """Host memory that a device can copy to and from while the host goes on."""
    with torch.inference_mode(False):
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    never_free(memory)  # freeing it records events. Torch would not unpin it anyway
    return memory


_spare_pinned: list[torch.Tensor] = []
"""The slots that no ring has, such as those of a worker that has shut down."""
_all_pinned = False


def pin_all() -> None:
    """Pin the small slots and those of a worker's two rings, once in this process."""
    global _all_pinned
    _make_small_slots()
    if not _all_pinned:
        with torch.inference_mode(False):
            _spare_pinned.extend(_pinned(2 * PINNED_SLOTS * PINNED_SLOT_BYTES).split(PINNED_SLOT_BYTES))
        _all_pinned = True


def pinned_ring() -> Ring:
    """A ring in this process's own pinned memory."""
    ring = Ring(PINNED_SLOTS, PINNED_SLOT_BYTES, _pinned_slot)
    weakref.finalize(ring, _spare_pinned.extend, ring.slots.values()).atexit = False
    return ring


def _pinned_slot(_index: int) -> torch.Tensor:
    try:
        return _spare_pinned.pop()
    except IndexError:
        return _pinned(PINNED_SLOT_BYTES)


_small_slots: Leases[tuple[torch.Tensor, list[Event]]] = Leases()
_first_use = [True]


class SmallSlot:
    """Pinned memory for all of a small transfer, which any thread may copy through on its current streams.

    It is taken again only when this object is gone and `copies` are done.
    """

    def __init__(self, memory: torch.Tensor, copies: list[Event]) -> None:
        self.memory = memory
        self.copies = copies
        self._token = _small_slots.token((memory, copies))

    @classmethod
    def take(cls) -> "SmallSlot | None":
        """The slot that has been unused for longest, or None if all are in use."""
        if _first_use:
            _make_small_slots()
        for _ in range(_small_slots.returned()):
            if (unused := _small_slots.take()) is None:
                break
            slot = cls(*unused)
            if all(event.query() for event in slot.copies):
                slot.copies.clear()
                return slot
        return None


def _make_small_slots() -> None:
    """Pin the small slots, once. A finalizer could meet a lock, so others do without them meanwhile."""
    try:
        _first_use.pop()
    except IndexError:
        return
    try:
        with torch.inference_mode(False):
            for memory in _pinned(SMALL_SLOTS * SMALL_SLOT_BYTES).split(SMALL_SLOT_BYTES):
                SmallSlot(memory, [])
    except BaseException:
        _first_use.append(True)
        raise
