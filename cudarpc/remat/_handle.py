"""The tensor that the user holds: metadata and a reference to a value, but no memory."""

from typing import TYPE_CHECKING, Any, Self

import torch

from cudarpc.remat._graph import Value
from cudarpc.remat._guards import metadata_only, no_torch_function
from cudarpc.remat._layout import Layout

if TYPE_CHECKING:
    from cudarpc.remat._engine import Engine

# The size that a handle's empty storage claims, so that any view or resize passes torch's bounds checks.
_BOUNDLESS = 1 << 60

_make_wrapper = torch.Tensor._make_wrapper_subclass
_forbid_raw_access = torch._C._set_throw_on_mutable_data_ptr


class Cell:
    """One storage as the user sees it. Its views share the cell, and the last of them drops the value."""

    __slots__ = ("engine", "value")

    def __init__(self, value: Value, engine: "Engine") -> None:
        self.value = value
        self.engine = engine

    def __del__(self) -> None:
        self.engine.drop(self.value)


class Handle(torch.Tensor):
    # Not slots: `torch.utils.swap_tensors` must be able to exchange a handle with a plain parameter.
    _cell: Cell
    _layout: Layout

    @classmethod
    def _on(cls, cell: Cell, layout: Layout) -> Self:
        dtype, shape, strides, offset, conjugate, negative = layout
        handle = _make_wrapper(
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

    def _repoint(self, cell: Cell, layout: Layout) -> None:
        with no_torch_function(), metadata_only():
            self.as_strided_(layout.shape, layout.strides, layout.offset)
        layout.with_bits(self)
        self._cell, self._layout = cell, layout

    def _user_attributes(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_cell", "_layout")}
