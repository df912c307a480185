"""The tensor that the user holds: metadata and a reference to a value, but no memory."""

from collections.abc import Callable
from typing import Any, Self

import torch

from cudarpc.remat._graph import Value
from cudarpc.remat._guards import metadata_only, no_torch_function
from cudarpc.remat._layout import Layout

# The size that a handle's empty storage claims, so that any view or resize passes torch's bounds checks.
_BOUNDLESS = 1 << 60


class Cell:
    """One storage as the user sees it. Its views share the cell, and the last of them drops the value."""

    __slots__ = ("_on_drop", "device", "value")

    def __init__(self, value: Value, device: torch.device, on_drop: Callable[[Value], None]) -> None:
        self.value = value
        self.device = device
        self._on_drop = on_drop

    def __del__(self) -> None:
        self._on_drop(self.value)


class Handle(torch.Tensor):
    # Not slots: `torch.utils.swap_tensors` must be able to exchange a handle with a plain parameter.
    _cell: Cell
    _layout: Layout

    @classmethod
    def _on(cls, cell: Cell, layout: Layout) -> Self:
        handle = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.strides, layout.offset, None, layout.dtype, torch.strided, cell.device,
            storage_size=_BOUNDLESS,
        )  # fmt: skip
        torch._C._set_throw_on_mutable_data_ptr(handle)
        if layout.conjugate or layout.negative:
            layout.with_bits(handle)
        handle._cell, handle._layout = cell, layout
        return handle

    def _repoint(self, cell: Cell, layout: Layout) -> None:
        with no_torch_function(), metadata_only():
            self.as_strided_(layout.shape, layout.strides, layout.offset)
        layout.with_bits(self)
        self._cell, self._layout = cell, layout

    def _user_attributes(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_cell", "_layout")}
