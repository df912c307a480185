"""The tensor that a block returns before it has run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from cudarpc._base import _torch
from cudarpc.huggingface._program import ValueSlot


class Maker(Protocol):
    """What will give a pending tensor its values."""

    device: torch.device

    def run(self) -> Any: ...


class Pending(torch.Tensor):
    """The result of a block that has yet to run. Not even its shape is known."""

    batch: Maker
    slot: ValueSlot

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.device:
            return args[0].batch.device
        settle(args, kwargs)
        return func(*args, **kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("__class__", "__dict__"):  # by which it becomes real, and loses any other attribute
            settle(self)
        object.__setattr__(self, name, value)

    def as_subclass(self, cls: Any) -> Any:
        settle(self)  # torch does not ask `__torch_function__`
        return self.as_subclass(cls)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"This model cannot be split: it gives a block's result to {func} behind torch's back"
        )


def settle(*values: Any) -> None:
    """Make the pending tensors among `values` real."""
    for each in _torch.pytree.tree_leaves(values):
        if type(each) is Pending:
            each.batch.run()
            if type(each) is Pending:
                raise RuntimeError(
                    "This tensor has no values, because the forward that was to make it failed"
                )


def become(pending: Pending, values: torch.Tensor) -> torch.Tensor:
    with _torch.DisableTorchFunction():  # a mode might keep a weak reference, as remat's does
        real = values.clone()
    try:
        torch.utils.swap_tensors(pending, real)
    except RuntimeError as error:
        raise RuntimeError(
            "A block's result was given to an autograd.Function, or weakly referenced, before the block had "
            "run on its worker. Use `result.clone()` there, which runs it"
        ) from error
    return pending
