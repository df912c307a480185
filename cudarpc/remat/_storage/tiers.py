"""Where offloaded bytes wait: pinned host memory for an accelerator's, as far as it goes, and then a file."""

import contextlib
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Protocol

import torch

from cudarpc._base.sizes import format_size, parse_size, size_class
from cudarpc._checkpoint import read_at, read_into_cache, write_at
from cudarpc.remat._storage.capacity import free_bytes, host_bytes
from cudarpc.remat._storage.files import Mapping
from cudarpc.remat._storage.layout import Layout
from cudarpc.remat._storage.pinned import PinnedPool

DIRECTORY_VARIABLE = "CUDARPC_OFFLOAD_DIR"
HOST_VARIABLE = "CUDARPC_OFFLOAD_HOST_BYTES"


class Backing(Protocol):
    """A copy of one value. Its room is free again when this object is."""

    layout: Layout

    def read_into(self, target: torch.Tensor) -> None:
        """Fill a tensor of bytes, in the order of the current stream."""


class InHost:
    """A backing in pinned host memory."""

    pieces: list[torch.Tensor]

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def write(self, source: torch.Tensor) -> None:
        for piece, part in self._beside(source):
            piece.copy_(part, non_blocking=True)

    def read_into(self, target: torch.Tensor) -> None:
        for piece, part in self._beside(target):
            part.copy_(piece, non_blocking=True)

    def _beside(self, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return zip(self.pieces, flat.split_with_sizes([*map(len, self.pieces)]), strict=True)


class _SpillFile:
    """A file for backings. It has no name, so it cannot outlive the process, and is closed with the last."""

    def __init__(self) -> None:
        self.directory = os.path.expanduser(os.environ.get(DIRECTORY_VARIABLE) or tempfile.gettempdir())
        with self.explaining("make a file"):
            self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0, dir=self.directory)  # noqa: SIM115
        self.end = 0
        self.vacant: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by size class
        self.pid = os.getpid()
        weakref.finalize(self, self.file.close)

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Offloading cannot {action} in {self.directory}: {error.strerror}. No tensor has been lost. "
                f"Make room there, set {DIRECTORY_VARIABLE} before the first offload, or raise the budget",
            ) from None


class OnDisk:
    """A backing in the spill file."""

    def __init__(self, spill: _SpillFile, source: torch.Tensor, layout: Layout) -> None:
        self.layout = layout
        self._spill = spill
        self._size = size = len(source)
        room = size_class(size)
        self._offset = spill.vacant[room].pop() if spill.vacant[room] else spill.end
        spill.end = max(spill.end, self._offset + room)
        weakref.finalize(self, spill.vacant[room].append, self._offset).atexit = False
        with spill.explaining(f"write {format_size(size)}"):
            write_at(self._descriptor(), self._offset, source)

    def read_into(self, target: torch.Tensor) -> None:
        with self._spill.explaining("read its file"):
            read_at(self._descriptor(), self._offset, target)

    def read_ahead(self) -> None:
        """Have the kernel start reading, into its page cache, which is no part of the process."""
        os.posix_fadvise(self._descriptor(), self._offset, self._size, os.POSIX_FADV_WILLNEED)

    def read_into_cache(self) -> None:
        read_into_cache(self._descriptor(), self._offset, self._size)

    def map(self) -> Mapping:
        with self._spill.explaining("map its file"):
            return Mapping(self._descriptor(), self._offset, self._size, owner=self)

    def _descriptor(self) -> int:
        if self._spill.pid != os.getpid():  # the parent reuses the file's room as it pleases
            raise RuntimeError("An offloaded tensor cannot be used in a forked child")
        return self._spill.file.fileno()


class Tiers:
    """The places for one device's backings. Each write is in the order of the current stream."""

    def __init__(self) -> None:
        self._pinned = PinnedPool(_room_to_pin)
        self._spill: weakref.ref[_SpillFile] | None = None

    def write_to_host(self, source: torch.Tensor, layout: Layout) -> InHost | None:
        """None if the pinned memory is full."""
        backing = InHost(layout)
        if (pieces := self._pinned.take(len(source), backing)) is None:
            return None
        backing.pieces = pieces
        backing.write(source)
        return backing

    def write_to_disk(self, source: torch.Tensor, layout: Layout) -> OnDisk:
        spill = None if self._spill is None else self._spill()
        if spill is None:
            spill = _SpillFile()
            self._spill = weakref.ref(spill)
        return OnDisk(spill, source, layout)


def _room_to_pin(pinned: int) -> int:
    """For one device. The GPUs share a quarter of the host's memory.

    Other processes, and GPUs that are hidden from this one, show only in what is free. So a quarter stays so.
    """
    if given := os.environ.get(HOST_VARIABLE):
        return parse_size(given, HOST_VARIABLE) - pinned
    quarter = host_bytes() // 4
    share = quarter // max(2, torch.accelerator.device_count())
    return min(share - pinned, free_bytes(torch.device("cpu")) - quarter)
