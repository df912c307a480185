"""The tensor that the user holds: metadata and a reference to a value, but no memory."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch

from cudarpc._base import _torch
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.guards import metadata_only, no_torch_function
from cudarpc.remat._storage.layout import Layout

T = TypeVar("T")

# The size that a handle's empty storage claims, so that any view or resize passes torch's bounds checks.
_BOUNDLESS = 1 << 60

_make_wrapper = _torch.make_wrapper_subclass
_forbid_raw_access = _torch.forbid_raw_access

raw_grad = vars(torch.Tensor.__base__)["grad"]
"""Torch's own descriptor. A remat tensor's may copy, and so lock."""


class PlainActivation(torch.Tensor):
    """What a plain forward pass has made, once its module has returned. It stands in for a remat tensor."""


class Handle(torch.Tensor):
    """A wrapper subclass with no storage: a layout on the value of a cell."""

    # Not slots: `torch.utils.swap_tensors` must be able to exchange a handle with a plain parameter.
    _cell: Cell
    _layout: Layout

    @classmethod
    def _on(cls, cell: Cell, layout: Layout) -> Self:
        dtype, shape, strides, offset, conjugate, negative = layout
        handle: Self = _make_wrapper(
            cls,
            shape,
            strides,
            offset,
            None,
            dtype,
            torch.strided,
            cell.engine.device,
            storage_size=_BOUNDLESS,
        )
        _forbid_raw_access(handle)
        if conjugate or negative:
            layout.with_bits(handle)
        handle._cell, handle._layout = cell, layout
        return handle

    def _read(self, reader: Callable[[torch.Tensor], T]) -> T:
        """Call `reader` on the real tensor behind this one. It must neither keep nor write it."""
        return self._cell.engine.read(self._cell.value, self._layout, reader)

    def _expose(self, holder: object | None = None) -> torch.Tensor:
        """The real tensor behind this one. The caller may write it while `holder` lives, or else for ever."""
        return self._cell.engine.expose(self._cell.value, self._layout, holder)

    def _repoint(self, cell: Cell, layout: Layout) -> None:
        with no_torch_function(), metadata_only():
            self.as_strided_(layout.shape, layout.strides, layout.offset)
        layout.with_bits(self)
        self._cell, self._layout = cell, layout

    def _user_attributes(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_cell", "_layout")}
