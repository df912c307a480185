"""Lets the methods of any module reach the remote modules inside it.

Torch's `zero_grad`, `requires_grad_` and conversions go through a module's own tensors, and its
`load_state_dict` hides the versions of a child's children. None of them has a hook, and a parent may be of
any class. So they are wrapped on `torch.nn.Module`, once this process has a remote module or a split model.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch.nn import Module

from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import split_device
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc.futures import wait_all
from cudarpc.nn._module_stage import ModuleStage

metadata_being_loaded: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar(
    "metadata_being_loaded", default=None
)
"""The `_metadata` of the argument of the `load_state_dict` that is running."""

_MOVES = ("cpu", "cuda", "xpu", "ipu", "mtia", "to_empty")
_CASTS = ("half", "bfloat16", "float", "double")

_wrapping = threading.Lock()
_wrapped: set[str] = set()


def _refusal(method: str, advice: str) -> Any:
    def refuse(self: Module, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"Method ``{method}`` not supported for {type(self).__name__}. {advice}")

    refuse.__doc__ = f"Raises `ValueError`. {advice}"
    return refuse


_USE_REFERENCES = "Please use ``remote_parameters`` instead, and ``DistributedOptimizer.clip_grad_norm_``."
_DO_IT_THERE = "Its tensors are on another worker: use ``get_module_rref``, or do it in the constructor."


class WeightsElsewhere(Module):
    """The base of modules whose weights are on workers. It refuses what would quietly do nothing."""

    parameters = _refusal("parameters", _USE_REFERENCES)
    named_parameters = _refusal("named_parameters", _USE_REFERENCES)
    buffers = _refusal("buffers", _DO_IT_THERE)
    named_buffers = _refusal("named_buffers", _DO_IT_THERE)
    __deepcopy__ = _refusal("__deepcopy__", "Make another, and give it this one's ``state_dict``.")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:  # which unpickling calls too
        wrap_module_methods()
        return super().__new__(cls)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset `.grad` of the parameters on their workers."""
        _invoke(self, "zero_grad", set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the parameters on their workers."""
        _invoke(self, "requires_grad_", requires_grad)
        return self

    def _own_stage(self) -> RRef[ModuleStage] | None:
        """None if it only holds others."""
        return None


for _name in ("to", "type", "apply", *_CASTS, *_MOVES):
    setattr(WeightsElsewhere, _name, _refusal(_name, _DO_IT_THERE))


def wrap_module_methods() -> None:
    with _wrapping:
        for name in _WRAPPERS.keys() - _wrapped:
            if hasattr(Module, name):
                setattr(Module, name, _method(name, getattr(Module, name)))
            _wrapped.add(name)


def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return _WRAPPERS[name](name, original, self, *args, **kwargs)

    return method


def _stages_in(module: Module) -> list[RRef[ModuleStage]]:
    return [each._own_stage() for each in _remote_modules_in(module)]


def _remote_modules_in(module: Module) -> list[Any]:
    found = (each for each in module.modules() if isinstance(each, WeightsElsewhere))
    return [each for each in found if each._own_stage() is not None]


def _invoke(module: Module, method: str, /, *args: Any, **kwargs: Any) -> None:
    """Call `method` of every remote module in `module`."""
    if stages := _stages_in(module):
        wait_all([stage.rpc_async().invoke(method, *args, **kwargs) for stage in stages])


def _here_and_there(name: str, original: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    result = original(module, *args, **kwargs)
    _invoke(module, name, *args, **kwargs)
    return result


def _convert(name: str, original: Any, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """A remote module gets the dtype and the memory format. A refusal comes before any change."""

    def converted(dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
        probe = Module()
        probe.register_buffer("tensor", torch.empty(0, dtype=dtype, device=device))
        return original(probe, *args, **kwargs).tensor  # type: ignore[no-any-return]

    recurse = kwargs.get("recurse", True)
    named = *Module.named_parameters(module, "", recurse), *Module.named_buffers(module, "", recurse)
    for each in {(t.dtype, t.device): t for _, t in named if isinstance(t, RemoteTensor)}.values():
        result = converted(each.dtype, each.device)
        each.require_fit(each.shape, result.dtype, result.device)
    if recurse and _stages_in(module):
        one, other = converted(torch.float32), converted(torch.float64)
        if one.is_meta:
            raise ValueError(
                "A RemoteModule in this module has weights on its worker, and cannot become meta"
            )
        kinds = {split_device(each.device)[0].partition(":")[0] for each in _remote_modules_in(module)}
        if kinds - {one.device.type} and _names_a_device(converted):
            raise ValueError(
                f"A RemoteModule in this module cannot move to {one.device.type!r}. "
                "Move the local children, and give it its device when you make it"
            )
        changes = {"dtype": one.dtype} if one.dtype == other.dtype else {}
        changes |= {key: kwargs[key] for key in kwargs.keys() & {"memory_format"}}
        if name in _CASTS:
            _invoke(module, name)
        elif name == "type":
            _invoke(module, name, one.dtype)
        elif changes:
            _invoke(module, "to", **changes)
    return original(module, *args, **kwargs)


def _names_a_device(converted: Callable[[torch.dtype, str], torch.Tensor]) -> bool:
    try:
        return not converted(torch.float32, "meta").is_meta
    except NotImplementedError:  # it tried to copy the values out
        return True


def _load(_name: str, original: Any, module: Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    token = metadata_being_loaded.set(getattr(state_dict, "_metadata", None))
    try:
        return original(module, state_dict, *args, **kwargs)
    finally:
        metadata_being_loaded.reset(token)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zero_grad", "requires_grad_", "share_memory"), _here_and_there),
    **dict.fromkeys(("to", "type", *_CASTS, *_MOVES), _convert),
    "load_state_dict": _load,
}
