"""The plain activations that the program holds when its step leaves its tape.

They cannot turn into remat tensors. They count in the budget, and what is computed from them is remat again.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MethodWrapperType
from typing import Any, SupportsIndex

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._frontend.tensor import OWN_TYPES, RematTensor, call_function, leaf_like, reduce_as
from cudarpc.remat._frontend.workarounds import WORKAROUNDS
from cudarpc.remat._operators.dispatch import dispatch_plain
from cudarpc.remat._operators.engine import RematEngine, engine_for
from cudarpc.remat._operators.guards import no_torch_function, not_traced
from cudarpc.remat._operators.handle import Handle, PlainActivation
from cudarpc.remat._tapes.survivors import is_survivor, note_survivor

SET_DATA = vars(torch.Tensor.__base__)["data"].__set__
BACKWARD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}

_NAMING_THE_CLASS = {torch.Tensor.__repr__, torch.Tensor.__format__, torch.Tensor.__deepcopy__}


class EscapedActivation(PlainActivation):
    """A plain activation outside its module."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not all(kind is cls or kind in OWN_TYPES for kind in types):
            return NotImplemented
        with _torch.DisableTorchFunctionSubclass():
            return _call_on_escaped(func, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        with no_torch_function():
            return reduce_as(leaf_like(self, self.detach()), protocol)


def _call_on_escaped(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if func in _NAMING_THE_CLASS:
        with no_torch_function():
            return func(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs)
    tensors = _torch.pytree.tree_leaves((args, kwargs))
    device = next((each.device for each in tensors if type(each) is EscapedActivation), None)
    if device is None or _torch.current_backward_id() != -1 or _torch.transforms_are_active():
        return func(*args, **kwargs)
    engine = engine_for(device)
    with no_torch_function():
        for each in tensors:
            if type(each) is EscapedActivation and is_dense(each):
                note_survivor(engine, each.untyped_storage())
    run = call_function if func in WORKAROUNDS else lambda func, args, kwargs: func(*args, **kwargs)
    result = call_on_survivors(engine, func, args, lambda args: run(func, args, kwargs))
    with no_torch_function():
        for each in result if isinstance(result, tuple | list) else (result,):
            if (
                type(each) is torch.Tensor
                and is_survivor(engine, each)
                and not any(each is t for t in tensors)
            ):
                each.__class__ = EscapedActivation
    return result


def call_on_survivors(
    engine: RematEngine, func: Callable[..., Any], args: Sequence[Any], run: Callable[[Sequence[Any]], Any]
) -> Any:
    """`run(args)`, which calls `func`. What that computes from plain activations is a remat tensor."""
    if func == SET_DATA:  # without the tape, a plain target would have been a remat tensor too
        target, source = args
        if isinstance(source, Handle) and (
            type(target) is torch.Tensor or isinstance(target, PlainActivation)
        ):
            return run((target, source._cell.engine.lend(source._cell.value, source._layout)))
    # These work on their tensors' raw memory, or run no operator of their own.
    if (
        func in WORKAROUNDS
        or func in BACKWARD
        or func is torch.Tensor.__deepcopy__
        or type(func) is MethodWrapperType
    ):
        return run(args)
    with _RematResultsMode(engine):
        return run(args)


class _RematResultsMode(_torch.TorchDispatchMode):
    """The mode around one function that may read plain activations."""

    def __init__(self, engine: RematEngine) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._engine = engine

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps each call, and imports the compiler to do it

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        return (
            func(*args, **kwargs) if types else dispatch_plain(RematTensor, self._engine, func, args, kwargs)
        )


# The compiler may be watching every frame.
for _function in (
    EscapedActivation.__torch_function__.__func__,  # type: ignore[attr-defined]
    _call_on_escaped,
    _RematResultsMode.__torch_dispatch__,
):
    not_traced(_function)
