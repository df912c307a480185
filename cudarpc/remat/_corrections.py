"""The few functions of torch's that go wrong on any tensor without memory, before the dispatcher is asked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudarpc.remat._handle import Handle

Function = Callable[..., Any]


def _with_plain_indices(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """It reads every argument but the first straight from memory."""

    def plain(item: Any) -> Any:
        return item._cell.engine.read(item, torch.clone) if isinstance(item, Handle) else item

    named = {name: item if name == "input" else plain(item) for name, item in kwargs.items()}
    return function(*args[:1], *map(plain, args[1:]), **named)


def _then_copy_to_out(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a subclass it returns without ever writing `out`."""
    result = function(*args, **{**kwargs, "out": None})
    out = kwargs.get("out")
    return result if out is None else out.resize_(result.shape).copy_(result)


CORRECTIONS: dict[Function, Callable[[Function, Sequence[Any], Mapping[str, Any]], Any]] = {
    torch.tensor_split: _with_plain_indices,
    torch.Tensor.tensor_split: _with_plain_indices,
    torch.linalg.matrix_rank: _then_copy_to_out,
}
