"""Loads a state dict into a torch optimizer so that its state is as if the run had never stopped.

Torch's own `load_state_dict` casts every tensor but `step` to its parameter's dtype, which rounds counters
and master weights, garbles strings, and keeps whatever strides it is given. A fused optimizer walks a
parameter and its state as flat memory, so with other strides each element gets another's moments.
"""

import contextlib
from typing import Any

import torch

from cudarpc._tensors import beside, is_dense, is_remat

_TORCH_OPTIMIZERS = frozenset(each for each in vars(torch.optim).values() if isinstance(each, type))
"""Their tensors have the parameter's dtype, and its strides if they have its shape. Scalars differ."""


def restore_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """As `optimizer.load_state_dict`, which may keep the tensors of `state_dict`."""
    seen: dict[str, Any] = {}

    # As the innermost hooks, these undo only what torch did, and nothing that a subclass does around it.
    def before(_: torch.optim.Optimizer, given: dict[str, Any]) -> None:
        seen.update(given)

    def after(_: torch.optim.Optimizer) -> None:
        for group, saved in zip(optimizer.param_groups, seen["param_groups"], strict=False):
            for parameter, key in zip(group["params"], saved["params"], strict=False):
                if key in seen["state"]:
                    _restore(optimizer, group, parameter, seen["state"][key])

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(optimizer.register_load_state_dict_pre_hook(before))
        hooks.enter_context(optimizer.register_load_state_dict_post_hook(after, prepend=True))
        # Where torch can be told not to cast, it warns unless it is told.
        if preserving := getattr(torch.optim, "preserve_state_dtype_on_load", None):
            hooks.enter_context(preserving())
        optimizer.load_state_dict(state_dict)


def _restore(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: torch.Tensor, given: Any
) -> None:
    is_torchs = type(optimizer) in _TORCH_OPTIMIZERS

    def restored(loaded: Any, given: Any) -> Any:
        if isinstance(given, str):
            return given
        if isinstance(loaded, dict) and isinstance(given, dict):
            for key in (loaded.keys() & given.keys()) - {"step"}:  # torch has rules of its own for that
                loaded[key] = restored(loaded[key], given[key])
            return loaded
        if type(loaded) in (list, tuple) and type(given) is type(loaded) and len(given) == len(loaded):
            return type(loaded)(map(restored, loaded, given))
        if not (isinstance(loaded, torch.Tensor) and isinstance(given, torch.Tensor)):
            return loaded
        if is_torchs and loaded.dim() and parameter.is_floating_point():
            loaded = loaded.to(parameter.dtype)
        elif loaded.dtype == parameter.dtype != given.dtype:
            loaded = given.to(loaded.device)
        if not (is_dense(loaded) and loaded.dim()):
            return loaded
        if (is_torchs or group.get("fused")) and loaded.shape == parameter.shape:
            strides = strides_like(parameter)
            if loaded.stride() != strides:
                loaded = loaded.new_empty_strided(loaded.shape, strides).copy_(loaded)
        return beside(loaded, parameter) if is_remat(parameter) else loaded  # so that the budget covers it

    state = optimizer.state[parameter] = restored(optimizer.state[parameter], given)
    # Torch moves every scalar but `step` to the parameter's device. These two are made the other way round.
    if isinstance(optimizer, torch.optim.NAdam) and not group["capturable"] and "mu_product" in state:
        state["mu_product"] = state["mu_product"].cpu()
    if isinstance(optimizer, torch.optim.ASGD) and "step" in state:
        state["step"] = state["step"].to(parameter.device)


def strides_like(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides that `torch.zeros_like` would give: the tensor's own, unless it has gaps or overlaps."""
    if not is_dense(tensor):
        return torch.empty(tensor.shape, device="meta").stride()
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()
