"""Reads offloaded weights from disk while their module waits for its turn, as a stage of a split model does.

They go to the page cache and not into the budget. The budget is full of weights that the same turn needs, so
each that came in early would push out one that must then be read during the turn.
"""

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

import torch

from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._storage.capacity import free_bytes
from cudarpc.remat._storage.checkpoint_backing import InCheckpoint
from cudarpc.remat._storage.tiers import OnDisk


class IdleReader:
    """For the weights of one module, in the order of their use."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self._weights = [each for each in weights if isinstance(each, Handle)]
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Returns at once. It only saves time, so nothing that it fails to do is an error."""
        if self._thread is not None and self._thread.is_alive():
            return
        values = (each._cell.value for each in self._weights)
        away = [(value.backing, value.nbytes) for value in values if not value.resident]
        if in_files := [each for each in away if isinstance(each[0], InCheckpoint | OnDisk)]:
            with contextlib.suppress(ThreadRefusedError):
                self._thread = start_thread("cudarpc-read-ahead", _read, in_files)


def _read(backings: list[tuple[Any, int]]) -> None:
    with contextlib.suppress(OSError):  # the read that needs the weight will say what is wrong
        room = free_bytes(torch.device("cpu")) // 2  # more would push the first ones out of the cache again
        for backing, nbytes in backings:
            if (room := room - nbytes) < 0:
                return
            backing.read_into_cache()
