"""Moves one parameter to or from a remat device. It stays the same object, so optimizers and ties hold."""

from typing import Any, NoReturn

import torch

from cudarpc._base import _torch
from cudarpc.remat._frontend.tensor import leaf_like
from cudarpc.remat._operators.guards import not_traced
from cudarpc.remat._operators.handle import Handle

_DATA: Any = vars(torch.Tensor.__base__)["data"]


def move_parameter(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """Turn `parameter` into a leaf on `data`, which is a new tensor. Its gradient is left behind."""
    other = leaf_like(parameter, data)
    hooks = {name: held for name in _torch.TENSOR_HOOKS if (held := getattr(parameter, name))}
    _torch.swap_tensor_contents(parameter, other)
    parameter.__class__, other.__class__ = type(other), type(parameter)
    parameter.__dict__, other.__dict__ = vars(other), vars(parameter)
    for name, held in hooks.items():
        setattr(parameter, name, held)
    other.grad = None
    if other.requires_grad:  # it is now the leaf of any graph that was recorded before
        other.register_hook(_refuse_backward)


def _refuse_backward(gradient: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "A parameter has moved to or from a remat device since this graph was recorded, and would not get "
        "its gradient. Run the forward pass again."
    )


@not_traced
def _set_data(parameter: torch.nn.Parameter, source: torch.Tensor) -> None:
    if type(parameter) is not torch.nn.Parameter or not isinstance(source, Handle):
        super(torch.nn.Parameter, type(parameter)).data.__set__(parameter, source)  # type: ignore[attr-defined]
        return
    grad = parameter.grad
    source._cell.engine.forget_recipe(source._cell)
    move_parameter(parameter, source.data)
    if grad is not None and (grad.shape, grad.dtype, grad.device) == (
        source.shape,
        source.dtype,
        source.device,
    ):
        parameter.grad = grad


def let_parameters_take_remat_data() -> None:
    """Make `parameter.data = remat_tensor` move a plain parameter, as data on any other device does."""
    torch.nn.Parameter.data = property(_DATA.__get__, _set_data)  # type: ignore[assignment]
