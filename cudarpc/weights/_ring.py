"""The source's buckets, in one file of shared memory that every target on its host reads.

A lane's shared memory will not do, because only two workers see it.
"""

import contextlib
import mmap
import os
import secrets
from typing import NamedTuple

import torch

from cudarpc.agent import new_memory_file


class RingAddress(NamedTuple):
    """How another process opens a ring."""

    path: str
    name: str

    def open(self) -> torch.Tensor | None:
        """None if this process cannot see the source's descriptors, as from another container."""
        with contextlib.suppress(OSError):
            if self.name in os.readlink(self.path):  # there, the same process id may be somebody else's
                with open(self.path, "r+b") as file:
                    return _mapped(file.fileno())
        return None


class Ring:
    """Bucket `number` lies in slot `number % slots`. `close` is owed."""

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._slots, self._slot_bytes = slots, slot_bytes
        name = f"cudarpc-weights-{secrets.token_hex(16)}"
        self._fd = new_memory_file(name)
        self.address = RingAddress(f"/proc/{os.getpid()}/fd/{self._fd}", name)
        try:
            os.ftruncate(self._fd, slots * slot_bytes)
            self.memory = _mapped(self._fd)
        except BaseException:
            self.close()
            raise

    def place_of(self, number: int, size: int) -> slice:
        start = number % self._slots * self._slot_bytes
        return slice(start, start + size)

    def close(self) -> None:
        os.close(self._fd)


def _mapped(fd: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8)
