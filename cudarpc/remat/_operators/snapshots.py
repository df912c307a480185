"""Private copies of the inputs that a recipe cannot rely on, because anyone may write them unseen."""

import functools

import torch

from cudarpc._tensors import is_dense
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._storage.layout import layout_of

_MOST_WASTE = 4  # times the bytes of the elements


def is_exposed(handle: Handle) -> bool:
    return handle._cell.value.exposed > 0


def snapshot(
    cls: type[Handle], engine: RematEngine, tensor: torch.Tensor, *, exact_strides: bool = False
) -> torch.Tensor | None:
    """`tensor` itself if the engine sees all writes to it, or else a copy. None if it can keep none.

    The copy has the same strides, since they can decide the order of a sum, unless that is wasteful.
    """
    if isinstance(tensor, Handle):
        if not is_exposed(tensor):
            return tensor
        real = tensor._read(lambda real: real if is_exposed(tensor) else None)  # that may have ended by now
        if real is None:
            return tensor
    elif not is_dense(tensor):
        return None
    elif not tensor.dim():
        return tensor.clone()
    elif tensor.device != engine.device:
        return None
    else:
        real = tensor
    layout = layout_of(real)._replace(offset=0)
    if not exact_strides and layout.span_bytes > _MOST_WASTE * layout.element_bytes:
        return cls._on(*engine.take_in(real))
    span = real.as_strided((layout.span_bytes // real.element_size(),), (1,))
    span = layout._replace(conjugate=False, negative=False).with_bits(span)
    return cls._on(_copy_of(engine, span), layout)


def _copy_of(engine: RematEngine, span: torch.Tensor) -> Cell:
    """A step that has left its tape may read a plain activation many times. One copy serves them all."""
    if (copies := engine.survivors.get(span.untyped_storage())) is None:
        return engine.take_in(span)[0]
    layout = layout_of(span)
    is_current = functools.partial(_has_same_bytes, span)
    if (cell := copies.get(layout)) is None or not engine.read(
        cell.value, layout._replace(offset=0), is_current
    ):
        cell = copies[layout] = engine.take_in(span)[0]
    return cell


def _has_same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
