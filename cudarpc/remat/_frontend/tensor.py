"""The remat tensor: everything that torch and Python may ask of it."""

import copy
import inspect
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import GetSetDescriptorType
from typing import Any, SupportsIndex

import torch

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS, is_dense, is_wrapper
from cudarpc.remat._frontend.mixing import check_mixing, find_plain
from cudarpc.remat._frontend.raw_access import expose, storage_of
from cudarpc.remat._frontend.workarounds import WORKAROUNDS
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.dispatch import dispatch
from cudarpc.remat._operators.engine import engine_for
from cudarpc.remat._operators.guards import no_torch_function, not_traced
from cudarpc.remat._operators.handle import Handle, PlainActivation
from cudarpc.remat._operators.template import operands_in
from cudarpc.remat._storage.layout import layout_of
from cudarpc.remat._tapes.aliases import repoint_aliases

_Tensor: Any = torch.Tensor  # for the descriptors of its properties
_without_subclasses = _torch.DisableTorchFunctionSubclass
_mode_count = _torch.dispatch_mode_count
_stand_ins: weakref.WeakKeyDictionary[Cell, torch.UntypedStorage] = weakref.WeakKeyDictionary()


def _unchecked(name: str) -> Any:
    getter = getattr(torch.Tensor, name).__get__

    def get(tensor: torch.Tensor) -> Any:
        with no_torch_function():
            return getter(tensor)

    return property(get)


def _as_number(convert: Callable[[Any], Any]) -> Any:
    return lambda tensor: tensor._read(convert)


class RematTensor(Handle):
    """A tensor on a remat device."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if len(types) > 1:
            return NotImplemented
        if _mode_count() and _torch.dispatch_mode_of_kind(_torch.TRACING_MODE) is not None:
            raise NotImplementedError(
                "torch.func.linearize and make_fx cannot trace remat tensors. Use jvp, or torch.compile"
            )
        return dispatch(cls, func, args, kwargs or {})

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if len(types) > 1 and not OWN_TYPES.issuperset(types):
            return NotImplemented
        with _without_subclasses():
            arguments = (*args, *kwargs.values()) if kwargs else args
            if not _NEVER_PLAIN.issuperset(map(type, arguments)) and find_plain(arguments) is not None:
                check_mixing(func, _first_remat(arguments), arguments)
            return call_function(func, args, kwargs or {})

    # Metadata is asked for all the time. It need not take the way through `__torch_function__`.
    shape = _unchecked("shape")
    dtype = _unchecked("dtype")
    device = _unchecked("device")
    grad_fn = _unchecked("grad_fn")

    # `torch.tensor(losses)` calls these with the dispatcher's way to us turned off.
    __bool__ = _as_number(bool)
    __int__ = _as_number(int)
    __index__ = _as_number(operator.index)
    __float__ = _as_number(float)
    __complex__ = _as_number(complex)

    @property
    def data(self) -> torch.Tensor:
        with no_torch_function():
            return _Tensor.data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        self._cell.engine.leave_tape()  # it may have saved an alias in place of this tensor
        if isinstance(source, torch.Tensor) and not isinstance(source, Handle):
            require_ordinary(source)
            source = RematTensor._on(engine_for(source.device).adopt(source), layout_of(source))
        with no_torch_function():
            _Tensor.data.__set__(self, source)
        old, self._cell, self._layout = self._cell, source._cell, source._layout
        offloaded = old.value in old.engine.pool.residence.offloading.weights
        if offloaded or old.value.anchored:  # a weight stays a weight
            self._cell.engine.mark_weight(self._cell, offloaded)
        repoint_aliases(self)

    @property
    def grad(self) -> torch.Tensor | None:
        with no_torch_function():
            grad: torch.Tensor | None = _Tensor.grad.__get__(self)
            # A few derivatives build theirs from scratch. A plain pass moves its own when it ends.
            if type(grad) is torch.Tensor and is_dense(grad) and not self._cell.engine.in_plain_pass():
                grad = transfer(grad, self._cell.engine.device, remat=True)
                _Tensor.grad.__set__(self, grad)
            return grad

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        with no_torch_function():
            _Tensor.grad.__set__(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def data_ptr(self) -> int:
        return expose(self).data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        if _torch.current_compilation() is not None:  # the compiler asks only for its size and identity
            stand_in = torch.UntypedStorage(self._cell.value.nbytes, device="meta")
            return _stand_ins.setdefault(self._cell, stand_in)
        return storage_of(self)

    def __coerce_same_metadata_as_tangent__(self, metadata: object, kind: type | None = None) -> Any:
        """A compiled backward graph that expects a plain gradient takes this one as it is."""
        return self if kind is torch.Tensor else None

    def share_memory_(self) -> "RematTensor":
        raise NotImplementedError("share_memory_() is not supported on remat tensors: use a plain copy")

    def is_shared(self) -> bool:
        return False

    def tolist(self) -> Any:
        return copy_out(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = copy_out(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # a write would be lost, where the user expects an alias
        return array

    def __dlpack__(self, **options: Any) -> Any:
        if self.requires_grad or options.get("copy"):  # torch refuses the first
            plain = copy_out(self).requires_grad_(self.requires_grad)
        else:
            plain = self._cell.engine.lend(self._cell.value, self._layout)
        return plain.__dlpack__(**options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        notes = f", device='{self._cell.engine.name}'"
        if self.grad_fn is not None:
            notes += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            notes += ", requires_grad=True"
        text = repr(copy_out(self, torch.device("cpu")))[:-1] + notes + ")"
        return f"Parameter containing:\n{text}" if isinstance(self, torch.nn.Parameter) else text

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles a plain copy, so that whoever loads it needs no cudarpc."""
        return reduce_as(leaf_like(self, copy_out(self)), protocol)

    def __copy__(self) -> torch.Tensor:
        alias = self.detach().requires_grad_(self.requires_grad)
        vars(alias).update(self._user_attributes())
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        cell = self._cell
        if id(cell.value) not in memo:  # views of one storage stay views of one storage
            memo[id(cell.value)] = cell.engine.duplicate(cell)
        twin = memo[id(self)] = RematTensor._on(memo[id(cell.value)], self._layout)
        twin.requires_grad_(self.requires_grad)
        if not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(self._user_attributes(), memo))
        return twin


OWN_TYPES = frozenset({RematTensor, torch.Tensor, torch.nn.Parameter})
_NEVER_PLAIN = ATOMS | {slice, RematTensor}


def copy_in(plain: torch.Tensor, device: torch.device) -> RematTensor:
    require_ordinary(plain)
    return RematTensor._on(*engine_for(device).take_in(plain))


def copy_out(handle: Handle, device: torch.device | None = None) -> torch.Tensor:
    return handle._read(lambda real: real.to(device, copy=True))


def reduce_as(plain: torch.Tensor, protocol: SupportsIndex) -> Any:
    if int(protocol) <= torch.serialization.DEFAULT_PROTOCOL:  # torch.load allows only its own functions
        return plain.__reduce_ex__(protocol)
    return operator.getitem, ((plain,), 0)  # a pickler with a fast path for tensors gets to see one


def require_ordinary(tensor: torch.Tensor) -> None:
    if type(tensor) not in OWN_TYPES and not isinstance(tensor, PlainActivation):
        raise TypeError(f"A {type(tensor).__name__} cannot become a remat tensor: only torch.Tensor can")
    if not is_dense(tensor):
        raise TypeError("A sparse, nested or quantized tensor cannot become a remat tensor")
    if tensor.is_meta:
        raise ValueError("A tensor on the meta device has no data to move")


def leaf_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` with the `requires_grad` and attributes of `original`, and a parameter if that is one."""
    attributes = original._user_attributes() if isinstance(original, Handle) else dict(vars(original))
    attributes.pop(_torch.IS_PARAMETER, None)
    if isinstance(original, torch.nn.Parameter):
        data = torch.nn.Parameter(data, requires_grad=False)
    vars(data).update(attributes)
    return data.requires_grad_(original.requires_grad)


class _Transfer(torch.autograd.Function):
    """A differentiable copy to or from a remat device."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, device: torch.device, remat: bool) -> torch.Tensor:
        ctx.origin = tensor.device, isinstance(tensor, Handle)
        return _copy(tensor, device, remat)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        device, remat = ctx.origin
        return transfer(grad, device, remat=remat and is_dense(grad)), None, None


def transfer(tensor: torch.Tensor, device: torch.device, *, remat: bool) -> torch.Tensor:
    """Like `Tensor.to`: differentiable, and `tensor` itself if it is already there."""
    if not remat and isinstance(tensor, PlainActivation):
        with _without_subclasses():
            return tensor.to(device, copy=True)
    if not remat and not isinstance(tensor, Handle):
        return tensor.to(device)
    if remat and isinstance(tensor, Handle) and tensor._cell.engine.device == device:
        return tensor
    if _torch.is_transformed(tensor):
        raise NotImplementedError(
            "A tensor cannot move to or from a remat device inside vmap, grad, jvp or another transform of "
            "torch.func. Move it before the call"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Transfer.apply(tensor, device, remat)  # type: ignore[no-any-return, no-untyped-call]
    return _copy(tensor, device, remat)


def _copy(tensor: torch.Tensor, device: torch.device, remat: bool) -> torch.Tensor:
    plain = copy_out(tensor, device) if isinstance(tensor, Handle) else tensor
    return copy_in(plain, device) if remat else plain


def call_function(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function of torch's on remat tensors. The caller has turned `__torch_function__` off."""
    result = WORKAROUNDS[func](func, args, kwargs) if func in WORKAROUNDS else func(*args, **kwargs)
    if func is _torch.pad_packed_sequence:  # its lengths stay plain, as they stay on the CPU
        return _keep_remat(func, args, result[0]), result[1]
    return _keep_remat(func, (*args, *kwargs.values()), result) if type(result) is torch.Tensor else result


def _keep_remat(func: Callable[..., Any], arguments: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
    """Some composites, such as `one_hot`, build their result in a plain tensor. The user expects remat."""
    remat = _first_remat(arguments)
    if (
        remat is None or remat._cell.engine.in_plain_pass() or _torch.transforms_are_active()
    ):  # or only looks plain
        return result
    if result.device != remat._cell.engine.device or not is_dense(result):
        return result
    if func in _PLAIN_ON_PURPOSE or property_of(func) is not None:
        return result
    plain = [each for each in operands_in(arguments) if is_dense(each) and not is_wrapper(each)]
    if any(result.untyped_storage() is each.untyped_storage() for each in plain):  # as `plain[remat_index]`
        return result
    return transfer(result, result.device, remat=True)


_PLAIN_ON_PURPOSE = frozenset(
    {
        _Tensor.pin_memory,
        _Tensor.to,
        _Tensor.type_as,
        _Tensor.reshape_as,
        _torch.shape_as_tensor,
        _torch.flatten_dense_tensors,
    }
)


def property_of(func: Callable[..., Any]) -> object | None:
    """The attribute, such as `.grad`, for whose getter or setter `__torch_function__` got `func`."""
    owner = getattr(func, "__self__", None)
    return owner if isinstance(owner, GetSetDescriptorType | property) else None


def _first_remat(arguments: Sequence[Any]) -> Handle | None:
    for tensor in operands_in(arguments):
        if isinstance(tensor, Handle):
            return tensor
    return None


# Code between two compiled graphs uses remat tensors while the compiler watches every frame.
for _member in (*vars(RematTensor).values(), transfer, _Transfer.forward):
    for _function in (_member, *(getattr(_member, part, None) for part in ("__func__", "fget", "fset"))):
        if inspect.isfunction(_function):
            not_traced(_function)
