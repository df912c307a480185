"""Workarounds for the few functions of torch's that go wrong on a remat tensor before dispatch reaches it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._tensors import check_data_assignments
from cudarpc.remat._operators.guards import no_torch_function
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.traits import run_composite

Function = Callable[..., Any]
Workaround = Callable[[Function, Sequence[Any], Mapping[str, Any]], Any]


def _with_plain(position: int, name: str) -> Workaround:
    """For a function that reads one of its arguments straight from memory."""

    def plain(item: Any) -> Any:
        return item._read(torch.clone) if isinstance(item, Handle) else item

    def call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args = [plain(item) if index == position else item for index, item in enumerate(args)]
        return function(*args, **{key: plain(item) if key == name else item for key, item in kwargs.items()})

    return call


def _then_copy_to_out(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a subclass it returns without ever writing `out`."""
    result = function(*args, **{**kwargs, "out": None})
    out = kwargs.get("out")
    return result if out is None else out.resize_(result.shape).copy_(result)


WORKAROUNDS: dict[Function, Workaround] = {
    torch.tensor_split: _with_plain(1, "tensor_indices_or_sections"),
    torch.Tensor.tensor_split: _with_plain(1, "tensor_indices_or_sections"),
    torch.linalg.matrix_rank: _then_copy_to_out,
}


def _can_share_data(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Makes `plain.data = remat_tensor` an error where `plain` is no parameter. It would have no memory."""
    return isinstance(target, Handle) or not isinstance(source, Handle)


def _flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """DDP joins up to 250 MiB of weights to send them. Offloaded ones need not fit the budget together."""
    if not any(
        isinstance(each, Handle) and each._cell.engine.pool.residence.offloading.active for each in tensors
    ):
        return run_composite(torch.ops.aten.flatten_dense_tensors.default, tensors)  # type: ignore[no-any-return]
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    with no_torch_function():
        flat = torch.empty(sum(each.numel() for each in tensors), dtype=dtype, device=tensors[0].device)
        start = 0
        for each in tensors:
            flat[start : start + each.numel()].view(each.shape).copy_(each)
            start += each.numel()
    return flat


def override_kernels() -> torch.library.Library:
    """These are reached only by calls with a tensor subclass, and the result must be kept."""
    check_data_assignments(_can_share_data)
    library = torch.library.Library("aten", "IMPL")
    library.impl("flatten_dense_tensors", _flatten, "PythonTLSSnapshot")
    return library
