"""Lets a weight's checkpoint serve as the place that it is offloaded to."""

import torch

from cudarpc._checkpoint import StoredTensor
from cudarpc.remat._storage.layout import Layout


class InCheckpoint:
    """The backing of a weight that has not changed since it was loaded. `layout` is contiguous."""

    def __init__(self, stored: StoredTensor, layout: Layout) -> None:
        self.layout = layout
        self._stored = stored

    def read_into(self, target: torch.Tensor) -> None:
        """`target` is a vector of bytes."""
        if self._stored.dtype is self.layout.dtype:
            self._stored.read_bytes_into(target)
        else:
            self._stored.copy_to(target.view(self.layout.dtype))

    def read_ahead(self) -> None:
        self._stored.read_ahead()

    def read_into_cache(self) -> None:
        self._stored.read_into_cache()
