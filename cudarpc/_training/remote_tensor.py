"""A tensor whose values are on another worker, so that code written for one process can still handle it.

A view is made on that worker. Any other operator fetches the values, runs here, and sends back what it wrote.
Whatever is not an operator is overridden here, or else refused.
"""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch.utils.hooks import RemovableHandle

from cudarpc._base import _torch
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import (
    StandIn,
    checksum,
    identity_of,
    is_dense,
    is_wrapper,
    map_tensors,
    plain,
    tensors_in,
)
from cudarpc._training import tensor_owner
from cudarpc._training.contexts import open_context_id
from cudarpc._training.local_copies import LocalCopy, fetch_remote_writes, send_local_writes
from cudarpc._training.refusals import refuse, refuse_unknown_members
from cudarpc._training.remote_hooks import GradientHooks

_aten = torch.ops.aten
_ABOUT_MEMORY = frozenset({_aten.is_set_to, _aten.record_stream})
"""Operators whose answer or effect would be that of the fetched copy."""
_local_gradient: Any = torch.Tensor.grad  # the descriptor that the stand-in's property hides


class TensorRef(NamedTuple):
    """A reference to a tensor, with its description."""

    reference: RRef[torch.Tensor]
    identity: tuple[str, int]
    """Equal for all references to one tensor."""
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def to(cls, tensor: torch.Tensor) -> "TensorRef":
        if isinstance(tensor, RemoteTensor):
            return tensor.remote
        reference = RRef(tensor)
        return cls(
            reference,
            (reference.owner_name(), id(tensor)),
            tensor.shape,
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.dtype,
        )

    def tensor(self) -> torch.Tensor:
        """On its owner the tensor itself, and elsewhere a stand-in."""
        return self.reference.local_value() if self.reference.is_owner() else RemoteTensor(self)


class _CurrentMemory:
    """The memory that a stand-in has now. Its aliases share this, and so keep it when its `.data` is set."""

    def __init__(self, remote: TensorRef, copies: list[LocalCopy] | None = None) -> None:
        self.remote = remote
        self.copies = [] if copies is None else copies
        """One list for all the views of that memory."""


class RemoteTensor(StandIn):
    """It has no memory here, and says that it is on `device`, where its values arrive.

    It stands for one tensor on the worker. An alias, as `detach` and `.data` make, stands only for that
    tensor's memory, and costs no message until it needs a tensor of its own there.
    """

    _remote: TensorRef | None
    _memory: _CurrentMemory
    _hooks: GradientHooks | None = None
    """Set once the gradients that this gets here go to the real tensor."""
    _gradient_copies: list[LocalCopy] | None = None
    _has_address = True

    __torch_function__ = _torch.no_torch_function_override

    def __new__(
        cls, remote: TensorRef, device: torch.device | str = "cpu", copies: list[LocalCopy] | None = None
    ) -> "RemoteTensor":
        refuse_unknown_members(cls)
        with torch.inference_mode(False):
            tensor: RemoteTensor = _torch.make_wrapper_subclass(
                cls,
                remote.shape,
                strides=remote.stride,
                storage_offset=remote.offset,
                dtype=remote.dtype,
                device=device,
            )
        _torch.forbid_raw_access(tensor)
        tensor._remote, tensor._memory = remote, _CurrentMemory(remote, copies)
        return tensor

    @property
    def remote(self) -> TensorRef:
        """The tensor that this stands for."""
        if self._remote is None:
            self._remote = self._call(_by_reference, torch.Tensor.detach)
            self._memory = _CurrentMemory(self._remote, self._memory.copies)
        return self._remote

    def identity(self) -> Hashable:
        remote = self._memory.remote
        is_here = remote.reference.is_owner()
        return identity_of(remote.reference.local_value()) if is_here else remote.identity

    def weight_id(self) -> tuple[str, int]:
        """The worker of the tensor that this stands for or is an alias of, and its `id` there."""
        return self._memory.remote.identity

    def fetch(self) -> torch.Tensor:
        """A plain copy on the CPU."""
        return self._call(tensor_owner.read)  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is _aten.detach.default or func is _aten.alias.default:
            return args[0]._alias()
        if func is _aten.copy_.default and isinstance(args[0], RemoteTensor):
            args[0]._write(args[1])
            return args[0]
        if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:  # as in inference mode
            return composed
        # Another library's operator may keep the copy and write to it later, as a collective does.
        is_known = func.namespace == "aten" and func.overloadpacket not in _ABOUT_MEMORY
        if not is_known or torch.Tag.inplace_view in func.tags:
            refuse(str(func), tensors_in((args, kwargs), (RemoteTensor,))[0])
        if func.is_view:
            views = args[0]._call(_by_reference, tensor_owner.view, str(func), args[1:], kwargs)
            device, copies = args[0].device, args[0]._memory.copies
            return map_tensors(lambda view: RemoteTensor(view, device, copies), views, (TensorRef,))
        return _run_here(func, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        alias = self._alias()
        alias._has_address = False  # whoever asks for it is about to write there
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.require_fit(value.shape, value.dtype, value.device)
        if isinstance(value, RemoteTensor) and value._memory is self._memory:
            return
        own = self.remote
        shared = (
            value._memory if isinstance(value, RemoteTensor) and value._place() == self._place() else None
        )
        new = _sendable(value) if shared is None else shared.remote.reference
        self._memory.remote = self._call(_by_reference, tensor_owner.rebind, new)
        self._memory = _CurrentMemory(own, None if shared is None else shared.copies)
        if shared is None:
            self._keep_equal(value)

    @property
    def grad(self) -> torch.Tensor | None:
        if self._hooks is None:
            return _local_gradient.__get__(self)  # type: ignore[no-any-return]
        gradient = self._call(_by_reference, tensor_owner.gradient)
        return None if gradient is None else RemoteTensor(gradient, self.device, self._gradient_copies)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if self._hooks is None:
            _local_gradient.__set__(self, gradient)
            return
        is_its_own = (  # as after `weight.grad *= 2`
            isinstance(gradient, RemoteTensor)
            and (now := self._call(_by_reference, tensor_owner.gradient)) is not None
            and now.identity == gradient.weight_id()
        )
        if is_its_own:
            return
        self._call(tensor_owner.set_gradient, None if gradient is None else _sendable(gradient))
        self._gradient_copies = []
        if gradient is not None and is_dense(gradient):
            self.grad._keep_equal(gradient)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        if self._hooks is None or not self.requires_grad:
            return super().register_hook(hook)  # type: ignore[no-any-return, no-untyped-call]
        handle = self._hooks.add(hook)
        self._hooks.connect(self._call)
        return handle

    def require_fit(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        """Raise unless a value of this kind can be written into it."""
        if (shape, dtype, device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"A weight on worker {self._worker()!r} cannot change its shape, dtype or device. "
                "Give the dtype and the devices when you load the model"
            )

    def send_gradients(self) -> None:
        """From now on, this leaf's `.grad` and hooks are the real one's, which also gets what this does."""
        if self._hooks is not None or not (self.is_floating_point() or self.is_complex()):
            return
        self._remote = self.remote
        self._hooks, wanted = GradientHooks(self.device, OrderedDict()), self.requires_grad
        torch.Tensor.register_hook(self.requires_grad_(), _refuse_context)  # type: ignore[no-untyped-call]
        torch.Tensor.register_post_accumulate_grad_hook(self, _send_gradient)  # type: ignore[no-untyped-call]
        self.requires_grad_(wanted)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.fetch().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exposed().untyped_storage()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a tensor of {list(self.shape)} and {self.dtype} on worker {self._worker()!r}>"

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() else format(self.item(), spec)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        copy = self.__deepcopy__({})
        if int(protocol) <= torch.serialization.DEFAULT_PROTOCOL:  # torch.load allows only its own functions
            return copy.__reduce_ex__(protocol)
        return operator.getitem, ((copy,), 0)

    def __copy__(self) -> torch.Tensor:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(self, self.requires_grad) if is_parameter else self._alias()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.fetch().to(self.device)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def _alias(self) -> "RemoteTensor":
        alias = RemoteTensor(self._memory.remote, self.device)
        alias._remote, alias._memory = None, self._memory
        return alias

    def _exposed(self) -> torch.Tensor:
        """A copy at a fixed address, for libraries such as safetensors that save a state dict by pointer."""
        if isinstance(self, torch.nn.Parameter) or not self._has_address:
            raise RuntimeError(f"{self!r} has no address in this process")
        now = self.fetch().to(self.device)
        copy, link = vars(self).get("_copy", (now, None))
        if link is None or link.has_ended:
            vars(self)["_copy"] = copy, self._keep_equal(copy.copy_(now), follows=False)
        else:
            link.take(now, self._call(checksum))
        return copy  # type: ignore[no-any-return]

    def _keep_equal(self, other: torch.Tensor, follows: bool = True) -> LocalCopy:
        """`other` has the same values now, and one process would have them in the same memory."""
        holder = None
        if isinstance(other, RemoteTensor):
            holder = other._memory
            other = RemoteTensor(other._call(_by_reference, torch.Tensor.detach), other.device)
        memory = self._call(_by_reference, torch.Tensor.detach).reference
        copy = LocalCopy(other, functools.partial(_on_owner, memory), follows, holder)
        self._memory.copies[:] = [*(each for each in self._memory.copies if not each.has_ended), copy]
        return copy

    def _write(self, values: torch.Tensor) -> None:
        self._call(tensor_owner.write, _sendable(values))
        fetch_remote_writes(self._memory.copies)

    def _place(self) -> object:
        """Equal for stand-ins that can be given one memory."""
        return self._worker(), self.stride(), self.storage_offset()

    def _worker(self) -> str:
        return self._memory.remote.identity[0]

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(real tensor, *args)`, on its worker."""
        if self._memory.copies and function is not _by_reference:  # which reads no values
            send_local_writes(self._memory.copies)
        return _on_owner(self._memory.remote.reference, function, *args)


def _on_owner(reference: RRef[torch.Tensor], function: Callable[..., Any], *args: Any) -> Any:
    if reference.is_owner():
        return tensor_owner.serve(function, reference, *args)
    return rpc_sync(reference.owner_name(), tensor_owner.serve, (function, reference, *args), timeout=0)


def stand_in(remote: TensorRef, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A `RemoteTensor` that is a parameter if `like` is one."""
    tensor: Any = RemoteTensor(remote, device)
    if isinstance(like, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, like.requires_grad)
        tensor._remote = remote  # and not an alias of it
    return tensor  # type: ignore[no-any-return]


def become_stand_in(weight: Any, remote: TensorRef, device: torch.device) -> None:
    """Turn a local weight into the stand-in for its copy `remote`, for whoever holds it already."""
    hooks, later_hooks = (getattr(weight, name) for name in _torch.TENSOR_HOOKS)
    if later_hooks:
        raise RuntimeError("A weight that moves to another worker cannot have a post-accumulate-grad hook")
    gradient, attributes = weight.grad, _user_attributes(weight)
    for name in _torch.TENSOR_HOOKS:
        setattr(weight, name, None)
    torch.utils.swap_tensors(weight, stand_in(remote, weight, device))
    vars(weight).update(attributes)
    if isinstance(weight, torch.nn.Parameter):
        parameter: Any = weight
        parameter.send_gradients()
        if gradient is not None:
            parameter.grad = gradient
        if hooks:
            parameter._hooks.table = hooks  # the very table from which their handles remove them
            parameter._hooks.connect(parameter._call)


def _user_attributes(weight: torch.Tensor) -> dict[str, Any]:
    return {} if is_wrapper(weight) else dict(vars(weight))  # a wrapper's are its machinery


def _sendable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fetch() if isinstance(tensor, RemoteTensor) else plain(tensor.detach(), "cpu")


def _by_reference(real: torch.Tensor, function: Callable[..., Any], *args: Any) -> Any:
    """Runs on the owner of `real`, and keeps the tensors that `function` returns there."""
    return map_tensors(TensorRef.to, function(real, *args))


def _run_here(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    remotes = tensors_in((args, kwargs), (RemoteTensor,))
    if any(isinstance(each, list) and len(tensors_in(each, (RemoteTensor,))) > 4 for each in args):
        raise RuntimeError(
            f"{func} would bring {len(remotes)} tensors of other workers here at once. "
            "Train them with DistributedOptimizer(optimizer_class, model.remote_parameters())"
        )
    copies = {id(each): each.fetch().to(each.device) for each in remotes}
    # The schema does not tell all that an operator writes: a batch norm's running statistics, for one.
    before = {key: checksum(copy) for key, copy in copies.items() if is_dense(copy)}
    own_args, own_kwargs = map_tensors(lambda each: copies[id(each)], (args, kwargs), (RemoteTensor,))
    result = func(*own_args, **own_kwargs)
    originals = {id(copies[id(each)]): each for each in remotes}
    for each in tensors_in(result):
        if id(each) not in originals and any(_shares_memory(each, copy) for copy in copies.values()):
            refuse(f"{func}, which makes a view behind autograd's back,", remotes[0])
    for each in remotes:
        copy = copies[id(each)]
        if id(each) not in before or checksum(copy) != before[id(each)]:
            each.require_fit(copy.shape, copy.dtype, copy.device)
            each._write(copy)
    return map_tensors(lambda each: originals.get(id(each), each), result)


def _shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    have_memory = all(is_dense(each) and not is_wrapper(each) for each in (one, other))
    return have_memory and one.untyped_storage() is other.untyped_storage()


def _refuse_context(gradient: torch.Tensor) -> None:
    if open_context_id() is not None:
        raise RuntimeError("In an autograd context, another worker's weight can be used only by its module")


def _send_gradient(parameter: RemoteTensor) -> None:
    gradient = _local_gradient.__get__(parameter)
    _local_gradient.__set__(parameter, None)
    if parameter._hooks is not None and parameter._hooks.table:  # they would see the gradient in two parts
        raise RuntimeError("Another worker's weight that has a hook can be used only by its module")
    parameter._call(tensor_owner.add_gradient, _sendable(gradient))
