"""What a DistributedOptimizer has in place of its parameters and their state.

`GradScaler` has no hook for an optimizer to unscale its own gradients. It reads `.grad` of each parameter and
gives them all to one operator, so that operator is taken over here. Any other use is refused.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

import torch

from cudarpc._base import _torch

Unscale = Callable[[float], bool]
"""Multiplies every gradient, and returns whether all are finite."""

_READ_BY_GRAD_SCALER = (torch.Tensor.dtype, torch.Tensor.device, torch.Tensor.is_sparse)


class _ScalerProxy(torch.Tensor):
    """A tensor that answers only what `GradScaler` asks."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is _torch.unscale_gradients:
            (gradient, *_), found_inf, factor = args
            if not gradient.unscale(factor.item()):
                found_inf.fill_(1)
            return None
        if any(getattr(func, "__self__", None) is each for each in _READ_BY_GRAD_SCALER):
            return func(torch.empty(0, dtype=torch.float32, device="cpu"))
        raise RuntimeError(
            "The parameters in a DistributedOptimizer's param_groups, and their gradients, are on other "
            "workers. To clip the gradients, use its clip_grad_norm_"
        )

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor on another worker>"


class _Gradient(_ScalerProxy):
    """The stand-in for all of an optimizer's gradients."""

    unscale: Unscale


class _Parameter(_ScalerProxy):
    """The stand-in for one parameter."""

    gradient: _Gradient

    @property
    def grad(self) -> torch.Tensor:  # type: ignore[override]
        return self.gradient


class StateElsewhere(MutableMapping[Any, Any]):
    """The optimizer's `state`. An empty dict would let a program believe that it had read or reset it."""

    def refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "A DistributedOptimizer's state is on its workers. Use state_dict() and load_state_dict()"
        )

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = refuse


def stand_ins(count: int, unscale: Unscale) -> list[torch.Tensor]:
    gradient = torch.empty(0).as_subclass(_Gradient)
    gradient.unscale = unscale
    parameters = [torch.empty(0).as_subclass(_Parameter) for _ in range(count)]
    for parameter in parameters:
        parameter.gradient = gradient
    return list(parameters)
