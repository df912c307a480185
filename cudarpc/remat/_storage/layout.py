"""How a tensor lies in its storage, apart from the storage itself."""

import math
from typing import NamedTuple

import torch

from cudarpc._base import _torch


class Layout(NamedTuple):
    """A tensor's dtype, shape, strides and offset, and its conjugate and negative bits."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conjugate: bool = False
    negative: bool = False

    @property
    def element_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """The smallest storage that holds this layout."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        return self.with_bits(tensor) if self.conjugate or self.negative else tensor

    def on_meta(self) -> torch.Tensor:
        return self.on(torch.UntypedStorage(self.span_bytes, device="meta"))

    def with_bits(self, tensor: torch.Tensor) -> torch.Tensor:
        _torch.set_conjugate(tensor, self.conjugate)
        _torch.set_negative(tensor, self.negative)
        return tensor


def layout_of(t: torch.Tensor) -> Layout:
    # Twice as fast as the generated constructor, and this runs for every output.
    return tuple.__new__(Layout, (t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()))


def raw_bytes(nbytes: int) -> Layout:
    return Layout(torch.uint8, (nbytes,), (1,))


def copy_storage(storage: torch.UntypedStorage, device: torch.device | None = None) -> torch.UntypedStorage:
    return raw_bytes(storage.nbytes()).on(storage).to(device, copy=True).untyped_storage()
