"""Runs the step of torch's Adam, AdamW and SGD on plain tensors, where their temporaries fit.

A hook hands the step a twin of the optimizer, whose weights, gradients and state are plain aliases of the
real ones. The optimizer itself is not touched, so nothing has to be undone if the step raises.
"""

from collections import defaultdict
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.values import OpCall
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import no_torch_function, not_traced
from cudarpc.remat._operators.handle import Handle, raw_grad
from cudarpc.remat._tapes.survivors import take_room

_KNOWN = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD
"""Once these have their state, they change nothing but the contents of its tensors and of the weights."""

_TEMPORARIES = 3  # of each weight that is being updated: the negated gradient, the decayed one and a divisor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def before_step(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    if torch.compiler.is_compiling() or type(optimizer) not in _KNOWN:
        return None
    has_closure = any(each is not None for each in (*args[1:], *kwargs.values()))
    twin = None if has_closure else _twin_of(optimizer)
    return None if twin is None else ((twin, *args[1:]), kwargs)


@not_traced
def _twin_of(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer | None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    # Another kind of tensor, such as a split model's, may keep its gradient where torch does not.
    if not weights or not all(isinstance(weight, Handle) for weight in weights):
        return None
    if _torch.step_pre_hooks(optimizer)[-1] is not before_step:
        return None
    if _torch.optimizer_hooks(optimizer, "step_post"):  # they would find the twin among the arguments
        return None
    if _torch.dispatch_mode_count() or _torch.function_mode_count() or torch.is_inference_mode_enabled():
        return None
    engine = weights[0]._cell.engine
    with engine.exclusive():
        if engine.tape is not None or not engine.allows_plain_tensors():
            return None
        updated = [
            [each for each in group["params"] if raw_grad.__get__(each) is not None]
            for group in optimizer.param_groups
        ]
        written = _written(optimizer, updated)
        gradients = [raw_grad.__get__(weight) for each in updated for weight in each]
        if written is None or not all(_is_on(each, engine) for each in (*written, *gradients)):
            return None
        temporaries = max(
            _temporary_bytes(*pair, engine) for pair in zip(optimizer.param_groups, updated, strict=True)
        )
        if not engine.pool.residence.has_room(temporaries):
            return None
        # Nesterov's momentum writes the gradients too. Recipes that read any of these get their own copies.
        values = [*{each._cell.value: None for each in (*written, *gradients)}]
        call = OpCall("an optimizer's step", [], writes=values)
        engine.pool.commit(call, engine.begin(call))
        if not engine.pool.residence.has_room(temporaries):
            return None
        twin = _twin(optimizer, updated, engine)
        vars(twin)["remat_room"] = take_room(engine, temporaries)
    with no_torch_function():
        torch.autograd.graph.increment_version(written)
    return twin


def _written(optimizer: torch.optim.Optimizer, updated: list[list[torch.Tensor]]) -> list[Any] | None:
    """The weights and their state on the device. None if the step would make state, or is one operator."""
    written: list[Any] = []
    for group, weights in zip(optimizer.param_groups, updated, strict=True):
        if (
            group["fused"]
            or group["differentiable"]
            or any(isinstance(each, Handle) for each in group.values())
        ):
            return None
        # The program may keep entries of its own in a group or a state.
        needed = "exp_avg" if _is_adam(optimizer) else "momentum_buffer" if group["momentum"] != 0 else None
        for weight in weights:
            state = optimizer.state.get(weight, {})
            if (needed and needed not in state) or not all(
                isinstance(each, torch.Tensor) for each in state.values()
            ):
                return None
            written += [weight, *(each for each in state.values() if isinstance(each, Handle) or each.dim())]
    return written


def _is_adam(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is not torch.optim.SGD


def _is_on(tensor: torch.Tensor, engine: RematEngine) -> bool:
    return isinstance(tensor, Handle) and tensor._cell.engine is engine


def _temporary_bytes(group: dict[str, Any], weights: list[Any], engine: RematEngine) -> int:
    sizes: list[int] = [weight._layout.element_bytes for weight in weights]
    if not sizes:
        return 0
    together = engine.device_type != "cpu" if group["foreach"] is None else group["foreach"]
    if not together:
        return (_TEMPORARIES + 1) * max(sizes)  # one is left from the weight before
    decays = group["weight_decay"] != 0 and not group.get("decoupled_weight_decay")
    return (bool(group["maximize"]) + bool(decays) + ("betas" in group)) * sum(sizes)


def _twin(
    optimizer: torch.optim.Optimizer, updated: list[list[torch.Tensor]], engine: RematEngine
) -> torch.optim.Optimizer:
    def alias(tensor: torch.Tensor) -> torch.Tensor:
        """Its value stays where it is, and no recipe relies on it, for as long as this lives."""
        if not isinstance(tensor, Handle):
            return tensor
        engine.external.add(tensor._cell.value)
        return engine.memory.view(tensor._cell.value, tensor._layout).detach()

    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=[])
    for group, weights in zip(optimizer.param_groups, updated, strict=True):
        twin.param_groups.append({**group, "params": [alias(weight) for weight in weights]})
        for weight, plain in zip(weights, twin.param_groups[-1]["params"], strict=True):
            plain.grad_dtype = None  # the weight may allow a gradient of another dtype
            plain.grad = alias(raw_grad.__get__(weight))
            twin.state[plain] = {name: alias(each) for name, each in optimizer.state.get(weight, {}).items()}
    return twin
