"""The fast path for inference on offloaded weights: small activations are plain tensors.

Generating a token takes thousands of operators on a few kilobytes each. Remat's work for one costs more than
the operator, and buys nothing: no recipe is kept, and evicting so little does not help. So inside a module's
call, where mixing is allowed anyway, the functions that read weights run whole on the real tensors if their
result is small. What follows from it is plain torch. A result that is large again, such as a growing KV
cache, comes back under the budget.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.forward_ad import unpack_dual

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._frontend.mixing import mixing_is_allowed
from cudarpc.remat._frontend.tensor import RematTensor, call_function, copy_in, property_of
from cudarpc.remat._graph.values import SMALL_BYTES, OpCall
from cudarpc.remat._operators.engine import RematEngine, engine_for
from cudarpc.remat._operators.guards import bare_kernels
from cudarpc.remat._operators.template import operands_in

WHOLE_FUNCTIONS = frozenset({
    F.linear, F.embedding, F.layer_norm, F.rms_norm, F.scaled_dot_product_attention,
    torch.addmm, torch.matmul, torch.Tensor.matmul, torch.Tensor.add, torch.Tensor.mul,
})  # fmt: skip
"""Each makes one new tensor, whose size follows from the shapes of its arguments."""

_SIGNATURES_REMEMBERED = 1024
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})

_small_results: set[Hashable] = set()


def call_whole(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run one of `WHOLE_FUNCTIONS` without taking it apart into operators. Grad mode must be off."""
    arguments = [*args, *kwargs.values()]
    places = [place for place, item in enumerate(arguments) if type(item) is RematTensor]
    handles = [arguments[place] for place in places]
    if not handles or "out" in kwargs or kwargs.get("max_norm") is not None:  # those two write
        return call_function(func, args, kwargs)
    engine = handles[0]._cell.engine
    if not _applies(engine, handles) or any(each._cell.engine is not engine for each in handles):
        return call_function(func, args, kwargs)
    signature = func, *[item.shape for item in arguments if type(item) in _PLAIN or type(item) is RematTensor]
    if signature not in _small_results:  # room may have to be made for it
        result = call_function(func, args, kwargs)
        if result.numel() * result.element_size() <= SMALL_BYTES:
            if len(_small_results) >= _SIGNATURES_REMEMBERED:
                _small_results.clear()
            _small_results.add(signature)
        return result

    call = OpCall(func.__name__, [each._cell.value for each in handles])
    engine.acquire()
    try:
        with bare_kernels():
            outputs = engine.begin(call)
        try:
            for place, value, handle in zip(places, call.inputs, handles, strict=True):
                arguments[place] = engine.memory.view(value, handle._layout)
            named = dict(zip(kwargs, arguments[len(args) :], strict=True))
            return engine.pool.residence.retrying(lambda: func(*arguments[: len(args)], **named))
        finally:
            engine.pool.commit(call, outputs)
    finally:
        engine.release()


def adopt_if_large(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: torch.Tensor,
    device: torch.device | None,
) -> torch.Tensor:
    """The plain `result` of a call on plain tensors, with grad mode off, or a remat copy if it is large."""
    if result.numel() * result.element_size() <= SMALL_BYTES or device is None or result.device != device:
        return result
    tensors = operands_in([*args, *kwargs.values()])
    if not tensors or func is torch.Tensor.pin_memory or property_of(func) is not None:
        return result
    if not all(
        type(each) in _PLAIN and each.device == device and is_dense(each) for each in (result, *tensors)
    ):
        return result
    if not _applies(engine_for(device), [result]) or result.requires_grad:
        return result
    storage = result.untyped_storage()
    is_new = storage.resizable() and all(storage is not each.untyped_storage() for each in tensors)
    return copy_in(result, device) if is_new else result


def _applies(engine: RematEngine, tensors: Sequence[torch.Tensor]) -> bool:
    """Not if a mode, a transform or a tangent would have to see the tensors that the caller gave."""
    if engine.keeps_recipes() or not mixing_is_allowed(engine):
        return False
    if _torch.dispatch_mode_count() or _torch.function_mode_count() or _torch.transforms_are_active():
        return False
    return all(unpack_dual(tensor).tangent is None for tensor in tensors)
