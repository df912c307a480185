"""A ring: a few equal buffers, through which any number of bytes pass while copies overlap."""

from collections import deque
from collections.abc import Callable

import torch

from cudarpc._base.timed_queue import TimedQueue


class Ring:
    """`count` slots of `slot_bytes` each. Any thread may take a slot or give one back."""

    def __init__(self, count: int, slot_bytes: int, new_slot: Callable[[int], torch.Tensor]) -> None:
        """`new_slot(index)` gives the memory of a slot when it is first used."""
        self.count = count
        self.slot_bytes = slot_bytes
        self.slots: dict[int, torch.Tensor] = {}
        """The memory of the slots that have been used."""
        self._new_slot = new_slot
        self._free = deque(reversed(range(count)))
        self._vacancies: TimedQueue[None] = TimedQueue()  # a semaphore that is safe in a finalizer
        for _ in range(count):
            self._vacancies.put(None)

    @classmethod
    def over(cls, memory: torch.Tensor, count: int) -> "Ring":
        """A ring whose slots are equal parts of `memory`, which is a tensor of bytes."""
        slot_bytes = len(memory) // count
        return cls(count, slot_bytes, memory.split(slot_bytes).__getitem__)

    def memory(self, index: int) -> torch.Tensor:
        if index not in self.slots:
            self.slots[index] = self._new_slot(index)
        return self.slots[index]

    def has_free(self) -> bool:
        return not self._vacancies.empty()

    def in_use(self) -> bool:
        return len(self._free) < self.count

    def take(self, timeout: float = 0) -> int:
        """The index of a free slot. Raises `queue.Empty` if none is free within `timeout` seconds."""
        self._vacancies.get(timeout)
        return self._free.pop()  # the latest, so that light traffic touches few slots

    def give_back(self, index: int) -> None:
        if index in self._free or not 0 <= index < self.count:
            raise ValueError(f"slot {index} was given back, but it is not taken")
        self._free.append(index)
        self._vacancies.put(None)
