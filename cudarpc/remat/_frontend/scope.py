"""The scope of a remat module's call: plain tensors are welcome, and factories make remat tensors.

Only the factory calls of Python code are redirected. A dispatch mode around the whole forward would
also catch those inside torch's composites, some of which then fill the result through a raw pointer.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cudarpc._base import _torch
from cudarpc.remat._frontend.inference import WHOLE_FUNCTIONS, adopt_if_large, call_whole
from cudarpc.remat._frontend.mixing import mixing_is_allowed
from cudarpc.remat._frontend.taped import TapedCall
from cudarpc.remat._frontend.tensor import OWN_TYPES, RematTensor, call_function
from cudarpc.remat._operators.dispatch import dispatch
from cudarpc.remat._operators.engine import engine_for
from cudarpc.remat._operators.guards import not_traced
from cudarpc.remat._tapes.plans import enter_module

_FACTORIES = frozenset({
    torch.arange, torch.empty, torch.empty_strided, torch.eye, torch.full, torch.linspace, torch.logspace,
    torch.ones, torch.rand, torch.randint, torch.randn, torch.randperm, torch.zeros,
})  # fmt: skip

_without_subclasses = _torch.DisableTorchFunctionSubclass
_CALL = _torch.COMPILED_CALL


class _CurrentModule(threading.local):
    """The device of the remat module that this thread is in, and what follows the functions that it runs."""

    device: torch.device | None = None
    taped: TapedCall | None = None


_running = _CurrentModule()


@not_traced
def leave_tape() -> None:
    """For what this thread is about to do with its module's tensors, unseen by the dispatcher."""
    if _running.taped is not None:
        _running.taped.leave()


@not_traced
def _exit(taped: TapedCall, output: Any, completed: bool) -> None:
    taped.exit(output, completed)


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
        if (taped := _running.taped) is None:
            return _call(func, types, args, kwargs)
        return taped.call(_call, func, types, args, kwargs)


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


# The compiler may be watching every frame.
for _function in (
    ModuleMode.__torch_function__,
    _FactoryMode.__torch_dispatch__,
    enter_module,
    mixing_is_allowed,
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
        if outer == self._device and self._move_later is None:
            return call(*args, **kwargs)
        modes = _torch.function_mode_count()
        outer_taped, _running.taped = _running.taped, None
        if outer_taped is not None:  # its tape would not see what this module does with its tensors
            outer_taped.leave()
        try:
            if self._move_later is None:
                _running.device = self._device
                return self._run(module, call, args, kwargs)
            with ModuleMode():
                _running.device = None  # a lazy module's own hook comes first, and makes plain weights
                with module.register_forward_pre_hook(self._move_weights):
                    return _torch.call_of(module)(*args, **kwargs)
        finally:
            _running.device, _running.taped = outer, outer_taped
            if _torch.function_mode_count() > modes:  # Ctrl-C came as the mode was entered or left
                _torch.pop_function_mode()

    @functools.partial(not_traced, recursive=False)
    def _run(self, module: torch.nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        engine, output, completed = engine_for(self._device), None, False
        try:
            if torch.is_grad_enabled() and mixing_is_allowed(engine):
                tape = enter_module(RematTensor, engine, module, (args, kwargs))
                _running.taped = None if tape is None else TapedCall(tape)
            with ModuleMode():
                output, completed = call(*args, **kwargs), True
        finally:
            if _running.taped is not None:
                _exit(_running.taped, output, completed)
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
