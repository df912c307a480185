"""The dispatch of every operator that involves a remat tensor, below autograd, to the path for its kind."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._base._torch import OpOverload
from cudarpc._tensors import is_dense
from cudarpc.remat._operators.compute import compute, update_constant
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import bare_kernels, metadata_only, no_torch_function
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import OperatorInvocation
from cudarpc.remat._operators.snapshots import snapshot
from cudarpc.remat._operators.template import map_operands, operands_in
from cudarpc.remat._operators.traits import Kind, Operator, run_composite
from cudarpc.remat._storage.layout import layout_of

_aten = torch.ops.aten
_DETACH, _ALIAS = _aten.detach.default, _aten.alias.default
_SHAPE_ONLY = Kind.SHAPE_ONLY  # looking a member up is slow
_MAKING = Kind.COMPUTE, Kind.SHAPE_ONLY
_make_subclass = _torch.make_subclass


def dispatch(
    cls: type[Handle],
    overload: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    engine: RematEngine | None = None,
) -> Any:
    """`engine` is for a factory, which has no tensor to tell where it runs."""
    if overload is _DETACH:  # autograd does this to every output that it saves
        with no_torch_function(), metadata_only():
            alias = _make_subclass(cls, args[0])
        alias._cell, alias._layout = args[0]._cell, args[0]._layout
        return alias

    if args and type(args[0]) is cls:
        home = args[0]._cell.engine
        operator = home.operators.by_id.get(id(overload)) or home.operators[overload]
        if operator.is_view:  # a third of all operators
            with no_torch_function(), metadata_only():
                real = tape.lend(args[0]) if overload is _ALIAS and (tape := home.tape) is not None else None
                return _view(cls, operator, args, kwargs) if real is None else real

    arguments, names = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
    invocation = OperatorInvocation(arguments, names)
    handles = invocation.handles
    several_devices = False
    if engine is None:
        engine = handles[0]._cell.engine
        for handle in handles:
            if handle._cell.engine is not engine:
                several_devices, engine = True, _engine_among(invocation, overload)
                break
    operator = engine.operators.by_id.get(id(overload)) or engine.operators[overload]
    if operator.composite:
        return _decompose(operator, args, kwargs)
    if _works_on_many(operator, args) and engine.pool.residence.offloading.active:
        return _one_at_a_time(cls, overload, args, kwargs, engine)

    with no_torch_function():
        if not operator.computes and operator.kind in _WITHOUT_DATA:
            with metadata_only():
                return _WITHOUT_DATA[operator.kind](cls, operator, args, kwargs)
        with bare_kernels():
            if operator.kind is _SHAPE_ONLY and isinstance(args[0], Handle):
                with metadata_only():
                    hollow = _aten.alias.default(args[0])
                invocation.set_arguments((hollow, *invocation.arguments[1:]))
                invocation.plain.pop(0)
            if several_devices:
                _copy_from_other_devices(invocation, engine)
            if operator.keeps_shape and update_constant(cls, engine, operator, invocation):
                return args[0]
            invocation.assess(operator, engine)
            if invocation.replayable and (invocation.plain or invocation.reads_exposed):
                _snapshot_inputs(cls, invocation)
            result = compute(cls, invocation)
            # These count their writes in the kernel, which had other tensors. Autograd counts all the others.
            if invocation.targets and operator.base_name.startswith("_foreach_"):
                torch.autograd.graph.increment_version(invocation.targets)
            return result


def dispatch_plain(
    cls: type[Handle],
    engine: RematEngine,
    overload: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    always: bool = False,
) -> Any:
    """For an operator on plain tensors. Its results are remat tensors if it reads what a tape left behind."""
    operator, tensors = engine.operators[overload], operands_in(args)
    with no_torch_function(), bare_kernels():
        is_wanted = (
            (always or bool(engine.survivors))
            and operator.built_in
            and operator.makes_tensors
            and operator.kind in _MAKING
            and all(is_dense(each) and (each.device == engine.device or not each.dim()) for each in tensors)
            and any(
                each.device == engine.device if always else each.untyped_storage() in engine.survivors
                for each in tensors
            )
        )
        if not is_wanted:
            return overload(*args, **kwargs)
    return dispatch(cls, overload, args, kwargs, engine)


def _decompose(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Under inference mode a composite arrives whole, and would hide views and writes inside it."""
    autocast = _torch.DisableAutocast() if operator.autocasts else contextlib.nullcontext()
    with no_torch_function(), torch.overrides.enable_reentrant_dispatch(), autocast:
        return run_composite(operator.overload, *args, **kwargs)


def _works_on_many(operator: Operator, args: Sequence[Any]) -> bool:
    if not args or type(args[0]) is not list or len(args[0]) < 2:
        return False
    return operator.base_name.startswith(("_foreach_", "_fused_ada", "_fused_sgd", "_amp_foreach_"))


def _one_at_a_time(
    cls: type[Handle],
    overload: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    engine: RematEngine,
) -> Any:
    """An optimizer's kernel wants all the weights at once, and offloaded ones do not all fit."""

    def share(argument: Any, index: int) -> Any:
        has_one_each = isinstance(argument, torch.Tensor) and argument.shape == (len(args[0]),)
        return argument[index : index + 1] if type(argument) is list or has_one_each else argument

    results = []
    for index in range(len(args[0])):
        own_args = [share(each, index) for each in args]
        own_kwargs = {name: share(each, index) for name, each in kwargs.items()}
        if any(isinstance(each, Handle) for each in operands_in([*own_args, *own_kwargs.values()])):
            results.append(dispatch(cls, overload, own_args, own_kwargs, engine))
        else:
            results.append(overload(*own_args, **own_kwargs))
    if type(results[0]) is tuple:
        return tuple([tensor for part in parts for tensor in part] for parts in zip(*results, strict=True))
    return [tensor for part in results for tensor in part] if type(results[0]) is list else None


def _engine_among(invocation: OperatorInvocation, overload: OpOverload) -> RematEngine:
    """The engine of what is written, or else of the first tensor that is not on the CPU."""
    invocation.operator = invocation.handles[0]._cell.engine.operators[overload]
    targets = operands_in([invocation.get(name, None) for name in invocation.operator.writes])
    written = {target._cell.engine for target in targets if isinstance(target, Handle)}
    if len(written) > 1:
        raise NotImplementedError(f"{overload} writes remat tensors on several devices. Call it for each.")
    engines = (handle._cell.engine for handle in invocation.handles)
    return written.pop() if written else next(engine for engine in engines if engine.device_type != "cpu")


def _copy_from_other_devices(invocation: OperatorInvocation, engine: RematEngine) -> None:
    """Recipes never cross devices, so that no thread ever holds two engines."""

    def localize(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Handle) and tensor._cell.engine is not engine:
            return tensor._read(torch.clone)
        return tensor

    invocation.set_arguments(map_operands(localize, invocation.arguments))


def _snapshot_inputs(cls: type[Handle], invocation: OperatorInvocation) -> None:
    """Put copies in place of the inputs that may be written behind the engine's back."""
    copies: dict[int, torch.Tensor] = {}
    for tensor in (*invocation.plain, *invocation.handles):
        if id(tensor) in copies or any(tensor is each for each in invocation.targets):
            continue
        if (copy := snapshot(cls, invocation.engine, tensor)) is None:
            # Indices on the CPU are small, and what they select should not have to stay.
            if invocation.operator.base_name != "index" or not tensor.is_cpu:
                invocation.replayable = False
                return
            copy = tensor.clone()
        copies[id(tensor)] = copy
    invocation.set_arguments(map_operands(lambda each: copies.get(id(each), each), invocation.arguments))


def _view(cls: type[Handle], operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Torch's own kernel works out the view. It needs no data, so an evicted tensor stays evicted."""
    base = args[0]
    result = operator.run(*args, **kwargs)
    if not isinstance(base, Handle):
        return result
    if operator.base_name in _ANY_STRIDES:
        _check_bounds(operator, base, result)
    if type(result) is torch.Tensor:
        return _alias(cls, base, result)
    return map_operands(functools.partial(_alias, cls, base), result)


def _alias(cls: type[Handle], base: Handle, view: torch.Tensor) -> Handle:
    handle: Handle = _make_subclass(cls, view)
    handle._cell, handle._layout = base._cell, layout_of(view)
    return handle


_ANY_STRIDES = frozenset({"as_strided", "_reshape_alias", "slice_inverse"})


def _check_bounds(operator: Operator, base: Handle, view: torch.Tensor) -> None:
    needed, available = layout_of(view).span_bytes, base._cell.value.nbytes
    if needed > available:
        raise RuntimeError(
            f"{operator.name}: the view needs {needed} bytes, out of bounds for storage of size {available}"
        )


def _reshape(cls: type[Handle], operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    handle = args[0]
    if operator.base_name == "as_strided_":
        _check_bounds(operator, handle, _aten.as_strided.default(*args, **kwargs))
    operator.run(*args, **kwargs)
    handle._layout = layout_of(handle)
    return handle


def _set(cls: type[Handle], operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    target, *rest = args
    if isinstance(target, Handle) and not rest:
        rest = [cls._on(*target._cell.engine.take_in(torch.empty(0, dtype=target.dtype)))]
    source = rest[0]
    if not (isinstance(target, Handle) and isinstance(source, Handle)):
        raise NotImplementedError(
            f"{operator.name} would make a remat tensor share memory with a plain tensor or storage. "
            "Use copy_() or remat.to()."
        )
    if (target.dtype, target.device) != (source.dtype, source.device):
        raise RuntimeError(f"{operator.name} needs a source of the same dtype and device")
    target._repoint(source._cell, source._layout)
    return target


def _record_stream(cls: type[Handle], operator: Operator, args: Sequence[Any], kwargs: Any) -> None:
    """Nothing to do: the engine sees every use of the memory, and tells the allocator when it frees it."""


def _refuse(cls: type[Handle], operator: Operator, args: Sequence[Any], kwargs: Any) -> None:
    raise NotImplementedError(
        f"{operator.name} is not supported on remat tensors: it makes an alias that cannot be tracked. "
        "Make the tensor plain first, with remat.to()."
    )


_WITHOUT_DATA: dict[Kind, Callable[[type[Handle], Operator, Sequence[Any], Mapping[str, Any]], Any]] = {
    Kind.VIEW: _view,
    Kind.RESHAPE_IN_PLACE: _reshape,
    Kind.SET: _set,
    Kind.RECORD_STREAM: _record_stream,
    Kind.UNSUPPORTED: _refuse,
}
