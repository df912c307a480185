"""Tensors that the caller is shown, while the model goes on using the originals on their workers."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from cudarpc._base import _torch
from cudarpc._rpc.api import get_worker_info, rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import beside, is_dense, is_wrapper, map_tensors, plain, tensors_in
from cudarpc._training.placement import for_caller, sendable
from cudarpc._training.refusals import StandInError
from cudarpc.huggingface._snapshot import fingerprint

_numbers = itertools.count()
_gradient_hooks: "weakref.WeakValueDictionary[int, _GradientHooks]" = weakref.WeakValueDictionary()


class Observed(torch.Tensor):
    """A copy of a tensor from inside a block, such as attention weights, that requires grad.

    A loss can be computed from it. The block's own gradient reaches only the original, so hooks go there.
    """

    _original: tuple[RRef[list[Any]], int, object, list[Any]]
    _retains = False

    @classmethod
    def convert(cls, tensor: Any, originals: RRef[list[Any]], number: int, kept: list[Any]) -> None:
        """`kept` lives as long as the graph."""
        tensor._original = originals, number, tensor.grad_fn, kept
        tensor.__class__ = cls

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if any(each._is_a_copy() for each in tensors_in(_differentiated(func, args, kwargs), (cls,))):
            raise RuntimeError(
                "This is a copy of a tensor inside a remote block, so it cannot be among the inputs of "
                "autograd.grad or backward. Call its retain_grad(), and read its .grad after a backward"
            )
        if getattr(func, "__self__", None) is torch.Tensor.grad_fn and args[0]._is_a_copy():
            return _RemoteNode()
        if set(types) - {cls, torch.Tensor}:  # the other class must have its turn
            args, kwargs = map_tensors(_as_plain, (args, kwargs), (cls,))
            return func(*args, **kwargs)
        with _torch.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        if not self._is_a_copy():
            return super().register_hook(hook)  # type: ignore[no-any-return, no-untyped-call]
        table = self._hooks().table
        handle = RemovableHandle(table)
        table[handle.id] = hook
        return handle

    def retain_grad(self) -> None:
        if self._is_a_copy():
            self._hooks().retaining = weakref.ref(self)
            self._retains = True
        else:
            super().retain_grad()

    @property
    def retains_grad(self) -> bool:  # type: ignore[override]
        return self._retains or super().retains_grad

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def _is_a_copy(self) -> bool:
        """After a write in place, the graph goes through this tensor itself."""
        return node_of(self) is self._original[2]

    def _hooks(self) -> "_GradientHooks":
        if "_gradient_hooks" not in vars(self):
            originals, number, _, kept = self._original
            kept.append(hooks := _GradientHooks(self.device))
            arguments = originals, number, get_worker_info().name, hooks.number
            rpc_sync(originals.owner_name(), _send_gradients, arguments, timeout=0)
            self._gradient_hooks = hooks
        return self._gradient_hooks


class _RemoteNode:
    """The `grad_fn` of a copy. The node that it has here would miss the block's own gradient."""

    def __getattr__(self, name: str) -> NoReturn:
        raise StandInError("The grad_fn of this tensor is inside a remote block, on another worker")


def node_of(tensor: torch.Tensor) -> Any:
    """Its `grad_fn` in this process."""
    with _torch.DisableTorchFunctionSubclass():
        return tensor.grad_fn


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def _differentiated(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The `inputs`, if this is a call of `autograd.grad` or `backward`."""
    if func is torch.autograd.grad:
        return args[1:2]
    return kwargs.get("inputs") if func in (torch.autograd.backward, torch.Tensor.backward) else None


class _GradientHooks:
    """Those of one `Observed`. Its worker names them by number, since they may hold the tensor."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.table: OrderedDict[int, Callable[[torch.Tensor], torch.Tensor | None]] = OrderedDict()
        self.retaining: Callable[[], torch.Tensor | None] = lambda: None
        self.number = next(_numbers)
        _gradient_hooks[self.number] = self


def _run_gradient_hooks(number: int, gradient: torch.Tensor, makes_graph: bool) -> torch.Tensor | None:
    if (hooks := _gradient_hooks.get(number)) is None:
        return None
    with torch.set_grad_enabled(makes_graph):
        gradient = gradient.to(hooks.device)
        for hook in list(hooks.table.values()):
            gradient = gradient if (result := hook(gradient)) is None else result
        if (tensor := hooks.retaining()) is not None:
            before = vars(tensor).get("_has_gradient") and tensor.grad  # torch warns of reading None
            tensor.grad = gradient + before if torch.is_tensor(before) else gradient.clone()
            vars(tensor)["_has_gradient"] = True
        return for_caller(plain(gradient, "cpu"))  # type: ignore[no-any-return]


def _send_gradients(originals: RRef[list[Any]], number: int, caller: str, hooks: int) -> None:
    """Runs on the worker that has the original."""

    def send(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        arguments = hooks, sendable(plain(gradient, "cpu"), caller, request=True), torch.is_grad_enabled()
        result = rpc_sync(caller, _run_gradient_hooks, arguments, timeout=0)
        return None if result is None else beside(result, gradient)

    originals.local_value()[number].register_hook(send)


_DESCRIPTIONS = """
    shape size dim ndim numel dtype device layout is_cpu is_cuda is_meta is_floating_point element_size nbytes
    itemsize __len__ __hash__"""
_NEED_THE_ORIGINAL = """
    __set__ __delete__ __setitem__ __setstate__ __dlpack__ data_ptr untyped_storage storage resize resize_as
    retain_grad register_hook register_post_accumulate_grad_hook module_load"""
_FREE, _REFUSED = frozenset(_DESCRIPTIONS.split()), frozenset(_NEED_THE_ORIGINAL.split())


class Cached(torch.Tensor):
    """A tensor of a KV cache that is on a worker. Its values are fetched when they are first read.

    It cannot be written, and neither can its views.
    """

    _load: Callable[[], torch.Tensor]
    _copy: torch.Tensor | None
    _sources: Sequence["Cached"] = ()
    """Those of which it may be a view."""

    @classmethod
    def like(cls, tensor: torch.Tensor, device: torch.device, load: Callable[[], torch.Tensor]) -> "Cached":
        with torch.inference_mode(False):
            made: Cached = _torch.make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device=device)
        _torch.forbid_raw_access(made)
        vars(made).update(_load=load, _copy=None)
        return made

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "fget", func.__self__).__name__
        if name in _FREE:
            with _torch.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "grad_fn":
            return _RemoteNode() if args[0].requires_grad else None
        is_in_place = name.endswith("_") and not name.endswith("__")
        if args and type(args[0]) is cls and (is_in_place or name in _REFUSED):
            refuse_change()
        if tensors_in(_differentiated(func, args, kwargs), (cls,)):
            refuse_change()
        given = tensors_in((args, kwargs), (cls,))
        values = {id(each): each._fetched() for each in given}
        before = [fingerprint(each) for each in values.values()]
        args, kwargs = map_tensors(lambda each: values[id(each)], (args, kwargs), (cls,))
        result = func(*args, **kwargs)
        if before != [fingerprint(each) for each in values.values()]:
            for each in given:
                each._forget()
            refuse_change()
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        memory = {id(each.untyped_storage()): each.untyped_storage() for each in values.values()}

        def guarded(tensor: torch.Tensor) -> torch.Tensor:
            is_view = is_dense(tensor) and not is_wrapper(tensor) and id(tensor.untyped_storage()) in memory
            if not is_view:
                return tensor
            vars(view := cls.like(tensor, tensor.device, lambda: tensor))["_sources"] = given
            return view

        return map_tensors(guarded, result, (torch.Tensor,))

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"This tensor of a cache is on another worker. Give {func} its clone()")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        refuse_change()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._fetched().__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        return self.view_as(self)

    def _forget(self) -> None:
        vars(self)["_copy"] = None
        for each in self._sources:
            each._forget()

    def _fetched(self) -> torch.Tensor:
        if self._copy is None:
            vars(self)["_copy"] = self._load()
        return self._copy  # type: ignore[return-value]


def refuse_change() -> NoReturn:
    raise RuntimeError(
        "This layer of the cache is on another worker, so only its methods, such as crop(), can change it. "
        "clone() gives a copy of one of its tensors in this process"
    )
