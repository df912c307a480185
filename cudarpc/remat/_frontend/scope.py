"""The scope of a remat module's call: plain tensors are welcome, and factories make remat tensors.

Only the factory calls of Python code are redirected. A dispatch mode around the whole forward would
also catch those inside torch's composites, some of which then fill the result through a raw pointer.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MethodWrapperType
from typing import Any, SupportsIndex

import torch
from torch.overrides import TorchFunctionMode

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._frontend.inference import WHOLE_FUNCTIONS, adopt_if_large, call_whole
from cudarpc.remat._frontend.mixing import mixing_is_allowed
from cudarpc.remat._frontend.tensor import OWN_TYPES, RematTensor, call_function, leaf_like, reduce_as
from cudarpc.remat._frontend.workarounds import WORKAROUNDS
from cudarpc.remat._operators.dispatch import dispatch
from cudarpc.remat._operators.engine import engine_for
from cudarpc.remat._operators.guards import no_torch_function, not_traced
from cudarpc.remat._operators.handle import Handle, PlainActivation
from cudarpc.remat._operators.passes import ForwardPass, WatchedForward, enter_module
from cudarpc.remat._operators.template import operands_in
from cudarpc.remat._operators.traits import Kind

_FACTORIES = frozenset({
    torch.arange, torch.empty, torch.empty_strided, torch.eye, torch.full, torch.linspace, torch.logspace,
    torch.ones, torch.rand, torch.randint, torch.randn, torch.randperm, torch.zeros,
})  # fmt: skip

_without_subclasses = _torch.DisableTorchFunctionSubclass
_NO_REMAT_RESULTS = {*WORKAROUNDS, torch.Tensor.__deepcopy__}  # they work on their tensors' raw memory
_MAKING = Kind.COMPUTE, Kind.SHAPE_ONLY
_CALL = _torch.COMPILED_CALL
_SET_DATA = vars(torch.Tensor.__base__)["data"].__set__
_BACKWARD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_NAMING_THE_CLASS = {torch.Tensor.__repr__, torch.Tensor.__format__, torch.Tensor.__deepcopy__}


class _CurrentModule(threading.local):
    """The device of the remat module that this thread is in, and what follows the functions that it runs."""

    device: torch.device | None = None
    forward: WatchedForward | ForwardPass | None = None


_running = _CurrentModule()


class ModuleMode(TorchFunctionMode):
    """The mode that lets plain tensors mix with remat ones, and redirects factories."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if (forward := _running.forward) is None:
            return _call(func, types, args, kwargs)
        if func == _SET_DATA:
            args = _with_lent_source(*args)
        if forward.needs_remat(func) and func not in _NO_REMAT_RESULTS:
            with _RematResultsMode(_running.device):
                result = _call(func, types, args, kwargs)
        elif forward.is_plain and RematTensor not in types:
            result = func(*args, **kwargs)
        else:
            result = _call(func, types, args, kwargs)
        forward.note(func, args, result)
        return result


def _call(
    func: Callable[..., Any], types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if RematTensor in types and OWN_TYPES.issuperset(types):
        with _without_subclasses():
            if func in WHOLE_FUNCTIONS and not torch.is_grad_enabled():
                return call_whole(func, args, kwargs)
            return call_function(func, args, kwargs)
    if func in _FACTORIES and "out" not in kwargs:
        with _FactoryMode():  # type: ignore[no-untyped-call]
            return func(*args, **kwargs)
    result = func(*args, **kwargs)
    if type(result) is torch.Tensor and not torch.is_grad_enabled():
        return adopt_if_large(func, args, kwargs, result, _running.device)
    return result


def _with_lent_source(target: torch.Tensor, source: Any) -> tuple[torch.Tensor, Any]:
    """For `target.data = source`. Without the plan, a plain `target` would have been a remat tensor too."""
    if isinstance(source, Handle) and (type(target) is torch.Tensor or isinstance(target, PlainActivation)):
        source = source._cell.engine.lend(source._cell.value, source._layout)
    return target, source


class EscapedActivation(PlainActivation):
    """A plain activation outside its module. What is computed from it is remat, and so within the budget."""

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
        with _without_subclasses():
            return _call_on_escaped(func, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        with no_torch_function():
            return reduce_as(leaf_like(self, self.detach()), protocol)


def _call_on_escaped(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if func in _NAMING_THE_CLASS:
        with no_torch_function():
            return func(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs)
    if func == _SET_DATA:
        return func(*_with_lent_source(*args))
    tensors = _torch.pytree.tree_leaves((args, kwargs))
    device = next((each.device for each in tensors if type(each) is EscapedActivation), None)
    in_backward = func in _BACKWARD or _torch.current_backward_id() != -1
    if device is None or in_backward or _torch.transforms_are_active() or engine_for(device).in_plain_pass():
        return func(*args, **kwargs)
    if func in _NO_REMAT_RESULTS or type(func) is MethodWrapperType:
        result = call_function(func, args, kwargs) if func in WORKAROUNDS else func(*args, **kwargs)
    else:
        with _RematResultsMode(device):
            result = func(*args, **kwargs)
    for each in result if isinstance(result, tuple | list) else (result,):
        is_new_view = type(each) is torch.Tensor and each._is_view() and not any(each is t for t in tensors)
        if is_new_view and each.grad_fn is not None and is_dense(each):
            each.__class__ = EscapedActivation
    return result


class _FactoryMode(_torch.TorchDispatchMode):
    """The mode around one factory call, which gives its operator to remat."""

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
        device = kwargs.get("device")
        home = _running.device
        if device is not None and home is not None and device.type == home.type and device.index is None:
            index = None if home.index is None else torch.accelerator.current_device_index()
            device = torch.device(device.type, index)
        # Unpickling makes an empty tensor and then points it at a storage, so those stay plain.
        empty = bool(args) and type(args[0]) is list and 0 in args[0]
        if device is None or device != home or empty or kwargs.get("pin_memory"):
            return func(*args, **kwargs)
        return dispatch(RematTensor, func, args, {**kwargs, "device": device}, engine_for(device))


class _RematResultsMode(_FactoryMode):
    """The mode around a function on the plain activations of a planned step that must give remat tensors."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, device = kwargs or {}, self._device
        if device is not None and not types:
            engine, tensors = engine_for(device), operands_in(args)
            operator = engine.operators[func]
            makes_new = operator.built_in and operator.makes_tensors and operator.kind in _MAKING
            if makes_new and tensors and all(is_dense(each) and each.device == device for each in tensors):
                return dispatch(RematTensor, func, args, kwargs, engine)
        return func(*args, **kwargs)


# The compiler may be watching every frame.
for _function in (
    *(ModuleMode.__torch_function__, _FactoryMode.__torch_dispatch__, _RematResultsMode.__torch_dispatch__),
    *(enter_module, mixing_is_allowed, WatchedForward.exit, ForwardPass.exit),
    *(EscapedActivation.__torch_function__.__func__, _call_on_escaped),  # type: ignore[attr-defined]
):
    not_traced(_function)

Move = Callable[[torch.nn.Module], None]


class ScopedCall:
    """A stand-in for the call of a remat module, which runs it inside the scope.

    It takes the place that `Module.compile` uses, not a pair of hooks: this one is left out of pickles,
    and its `finally` runs on Ctrl-C too. A second reference in the module's state follows `deepcopy`.
    """

    def __init__(self, module: torch.nn.Module, device: torch.device, move_later: Move | None = None) -> None:
        ScopedCall.remove(module)
        self._module = weakref.ref(module)  # a cycle would keep the weights until the next collection
        self._device = device
        self._move_later = move_later  # for a lazy module, once it has made its weights
        self._compiled: Callable[..., Any] | None = vars(module).get(_CALL)
        vars(module).update({_CALL: self, "_remat_call": self})

    @staticmethod
    def remove(module: torch.nn.Module) -> None:
        vars(module).pop("_remat_call", None)
        if isinstance(scoped := vars(module).get(_CALL), ScopedCall):
            vars(module)[_CALL] = scoped._compiled
        elif scoped is False:  # an RNN that an earlier release pickled
            del vars(module)[_CALL]

    @staticmethod
    def restore(module: torch.nn.Module) -> None:
        """Take the place again that `Module.compile` has just taken, if `module` is a remat module."""
        if isinstance(scoped := vars(module).get("_remat_call"), ScopedCall):
            ScopedCall(module, scoped._device, scoped._move_later)

    @functools.partial(not_traced, recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        if torch.compiler.is_dynamo_compiling():
            return _torch.call_of(module)(*args, **kwargs)
        call, outer = self._compiled or _torch.call_of(module), _running.device
        if outer is self._device and self._move_later is None:
            return call(*args, **kwargs)
        outer_forward, _running.forward = _running.forward, None
        try:
            if self._move_later is None:
                _running.device = self._device
                return self._run(module, call, args, kwargs)
            with ModuleMode():
                _running.device = None  # a lazy module's own hook comes first, and makes plain weights
                with module.register_forward_pre_hook(self._move_weights):
                    return _torch.call_of(module)(*args, **kwargs)
        finally:
            _running.device, _running.forward = outer, outer_forward

    @functools.partial(not_traced, recursive=False)
    def _run(self, module: torch.nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        engine, forward, output, completed = engine_for(self._device), None, None, False
        try:
            if torch.is_grad_enabled() and mixing_is_allowed(engine):
                forward = _running.forward = enter_module(engine, module, (args, kwargs))
            with ModuleMode():
                output, completed = call(*args, **kwargs), True
        finally:
            if forward is not None:
                forward.exit(output, completed, EscapedActivation)
        return output

    def _move_weights(self, module: torch.nn.Module, args: object) -> None:
        assert self._move_later is not None
        self._move_later(module)
        _running.device = self._device

    def __deepcopy__(self, memo: dict[int, Any]) -> "ScopedCall | None":
        twin = memo.get(id(self._module()))
        return None if twin is None else ScopedCall(twin, self._device, self._move_later)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # it loads without cudarpc, and an RNN does not leave it out
