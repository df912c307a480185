"""Rings of slots that device bytes pass through. The slot protocol is here, and no device call."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

PINNED_SLOT_BYTES = 2 << 20
PINNED_SLOTS = 8
OUTBOX_SLOT_BYTES = 16 << 20
OUTBOX_SLOTS = 4


class Ring(ABC):
    """One thread takes slots, and any may give them back."""

    def __init__(self, count: int, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self._free = deque(reversed(range(count)))
        self._taken: set[int] = set()

    def has_free(self) -> bool:
        return bool(self._free)

    def in_use(self) -> bool:
        return bool(self._taken)

    def take(self) -> int:
        index = self._free.pop()  # the latest, so that light traffic touches few slots
        self._taken.add(index)
        return index

    def give_back(self, index: int) -> None:
        if index not in self._taken:
            raise ValueError(f"slot {index} was given back, but it is not taken")
        self._taken.remove(index)
        self._free.append(index)

    @abstractmethod
    def memory(self, index: int) -> torch.Tensor: ...


class PinnedRing(Ring):
    """Host memory that a device can copy to and from while the host goes on. It is pinned on first use."""

    def __init__(self) -> None:
        super().__init__(PINNED_SLOTS, PINNED_SLOT_BYTES)
        self._slots: dict[int, torch.Tensor] = {}

    def memory(self, index: int) -> torch.Tensor:
        if index not in self._slots:
            self._slots[index] = torch.empty(
                self.slot_bytes, dtype=torch.uint8, device="cpu", pin_memory=True
            )
        return self._slots[index]


class Outbox(Ring):
    """Device memory of a sender that one receiver has mapped.

    The sender fills a slot, sees the copy finish, and lends it. The receiver copies it out, sees that
    copy finish, and gives it back. No stream ever waits for another process, so a death hangs none.
    """

    def __init__(self, outbox_id: int, memory: torch.Tensor) -> None:
        super().__init__(OUTBOX_SLOTS, len(memory) // OUTBOX_SLOTS)
        self.id = outbox_id
        self._slots: tuple[torch.Tensor, ...] = memory.split(self.slot_bytes)

    def memory(self, index: int) -> torch.Tensor:
        return self._slots[index]


class Lent(NamedTuple):
    """As the sender tells it: the next `size` bytes are in this slot."""

    outbox_id: int
    slot: int
    size: int


class Borrowed(NamedTuple):
    """As the receiver sees it. `give_back` is owed, whatever becomes of the transfer."""

    data: torch.Tensor
    give_back: Callable[[], None]
