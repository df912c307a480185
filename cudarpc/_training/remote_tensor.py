"""A tensor whose values are on another worker, so that code written for one process can still handle it.

`remote_operators` runs its operators there. Whatever is not an operator is overridden here, or else refused.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from cudarpc._base import _torch
from cudarpc._base.errors import RpcError
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import (
    check_data_assignments,
    checksum,
    identity_of,
    is_dense,
    is_remat,
    is_wrapper,
    plain,
)
from cudarpc._training import tensor_owner
from cudarpc._training.contexts import open_context_id
from cudarpc._training.local_copies import LocalCopy
from cudarpc._training.operator_queue import TensorHandle, finish_queues, queue_for
from cudarpc._training.refusals import refuse
from cudarpc._training.remote_gradients import WeightGradient
from cudarpc._training.remote_operators import RemoteMemory, RemoteOperand
from cudarpc._training.tensor_owner import TensorLayout, flattened

_local_gradient: Any = torch.Tensor.grad  # the descriptor that the stand-in's property hides
_MAX_PRINTED = 1000


class TensorRef(NamedTuple):
    """A reference to a tensor, with its description."""

    reference: RRef[torch.Tensor]
    identity: Hashable
    """Equal for all references to one tensor. For a weight, its worker and its `id` there."""
    layout: TensorLayout

    @classmethod
    def to(cls, tensor: torch.Tensor) -> "TensorRef":
        if isinstance(tensor, RemoteTensor):
            return tensor.remote
        reference = RRef(tensor)
        return cls(reference, (reference.owner_name(), id(tensor)), TensorLayout.of(tensor))

    def tensor(self) -> torch.Tensor:
        """On its owner the tensor itself, and elsewhere a stand-in."""
        if self.reference.is_owner():
            return self.reference.local_value()
        return self._stand_in(torch.device("cpu"), is_shared=True)

    def _stand_in(self, device: torch.device, is_shared: bool) -> "RemoteTensor":
        handle = TensorHandle(queue_for(self.reference.owner_name()), self.layout, self.reference)
        tensor = RemoteTensor(handle, device, RemoteMemory(is_shared))
        tensor._tie, tensor._is_weight = [self.identity], True
        return tensor


def _as_number(convert: Callable[[Any], Any]) -> Any:
    return lambda tensor: convert(tensor.fetch())


class RemoteTensor(RemoteOperand):
    """It stands for one tensor on a worker, and has no memory here."""

    _gradient: WeightGradient | None = None
    """Set once the gradients that this gets here go to the real tensor."""
    _has_address = True

    @property
    def worker(self) -> str:
        return self._handle.queue.worker

    @property
    def handle(self) -> TensorHandle:
        """It stays the same object for as long as this stand-in lives."""
        return self._handle

    @property
    def remote(self) -> TensorRef:
        """The tensor that this stands for, for any use. So no write to it is deferred from now on."""
        self._memory.is_shared = True
        if self._gradient is not None:
            self._gradient.share()
        return self.settled()

    def settled(self) -> TensorRef:
        """As `remote`, for a model that calls `send_local_writes` before each use."""
        if self.grad_fn is not None or torch.autograd.forward_ad.unpack_dual(self).tangent is not None:
            refuse("Using a result that has a graph or a tangent as a weight", self)
        if self.requires_grad:
            self.send_gradients()
        self._handle.queue.finish()
        return TensorRef(self._handle.settled(), self._tie[0], self._handle.layout)

    def writes(self) -> Hashable:
        """Changes whenever this process writes it. Unless it `is_referenced`, no other does."""
        return self._memory.stamp, _torch.version_of(self)

    def is_referenced(self) -> bool:
        return self._memory.is_shared

    def move_to(self, remote: TensorRef) -> None:
        """Its worker has been restarted, and `remote` has the values that it had. Its aliases stay lost."""
        handle = self._handle
        handle.queue.epoch += 1  # which ends any lease
        with contextlib.suppress(RpcError):
            handle.queue.finish()
        handle.queue, handle.reference = queue_for(self.worker), remote.reference
        self._take_layout(remote.layout)
        self._tie = [remote.identity]
        if self._gradient is not None:
            self._gradient.restart()

    def expect_gradient(self) -> None:
        """A backward is about to reach its worker."""
        if self._gradient is not None and self.requires_grad:
            self._gradient.may_exist = True

    def identity(self) -> Hashable:
        reference = self._handle.reference
        is_here = reference is not None and reference.is_owner()
        return identity_of(self._handle.settled().local_value()) if is_here else self._tie[0]

    def weight_id(self) -> Hashable:
        """The `TensorRef.identity` of the weight that this stands for or is an alias of."""
        return self._tie[0]

    def leaf_elsewhere(self) -> RRef[torch.Tensor] | None:
        return None if self._gradient is None else self.settled().reference

    def describe(self) -> str:
        return f"<a tensor of {list(self.shape)} and {self.dtype} on worker {self.worker!r}>"

    @property
    def data(self) -> torch.Tensor:
        alias = self._alias(counts_writes=False)
        alias._has_address = False  # whoever asks for it is about to write there
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self._is_weight or value.device != self.device:
            # PEFT widens a quantized model's frozen weights. No gradient or optimizer has the old dtype.
            is_widened = self.dtype in (torch.float16, torch.bfloat16) and value.dtype is torch.float32
            may_cast = is_widened and not self.requires_grad and self.grad is None
            self.require_fit(value.shape, self.dtype if may_cast else value.dtype, value.device)
        new, is_shared = self._sharing(value), self._memory.is_shared
        if new._memory is self._memory and new._handle.layout == self._handle.layout:
            return
        self._handle.queue.defer(tensor_owner.set_attribute, self._handle, "data", new._handle)
        self._take_layout(new._handle.layout)
        tie, self._tie, self._memory = self._tie, [object()], new._memory
        if self._is_weight:
            self._tie[0], tie[0] = tie[0], self._tie[0]
        self._memory.is_shared |= is_shared
        self._after_write()

    @property
    def grad(self) -> torch.Tensor | None:
        return _local_gradient.__get__(self) if self._gradient is None else self._gradient.get()

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        _local_gradient.__set__(self, gradient)  # which checks it
        if self._gradient is not None:
            _local_gradient.__set__(self, None)
            self._gradient.set(None if gradient is None else self._sharing(gradient))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        if self._gradient is None or not self.requires_grad:
            return super().register_hook(hook)  # type: ignore[no-any-return, no-untyped-call]
        return self._gradient.add_hook(hook, after=False)

    def register_post_accumulate_grad_hook(self, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
        if self._gradient is None or not self.requires_grad:
            return super().register_post_accumulate_grad_hook(hook)  # type: ignore[no-any-return, no-untyped-call]
        self._gradient.weight = weakref.ref(self)
        return self._gradient.add_hook(hook, after=True)

    def has_hooks(self) -> bool:
        return self._gradient is not None and any(self._gradient.hooks)

    def require_fit(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        """Raise unless a value of this kind can be written into it."""
        if (shape, dtype, device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"A weight on worker {self.worker!r} cannot change its shape, dtype or device. "
                "Give the dtype and the devices when you load the model"
            )

    def send_gradients(self) -> None:
        """From now on, this leaf's `.grad` and hooks are the real one's, which also gets what this does."""
        if self._gradient is None and (self.is_floating_point() or self.is_complex()):
            self._take_over(*_leaf_state(self))

    def view_as(self, other: torch.Tensor) -> torch.Tensor:
        self._refuse_to_show_node(other)
        return super().view_as(other)

    def expand_as(self, other: torch.Tensor) -> torch.Tensor:
        self._refuse_to_show_node(other)
        return super().expand_as(other)

    def is_shared(self) -> bool:
        return False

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

    # `torch.tensor(norms)` calls these with the dispatcher's way to us turned off.
    __bool__ = _as_number(bool)
    __int__ = _as_number(int)
    __index__ = _as_number(operator.index)
    __float__ = _as_number(float)
    __complex__ = _as_number(complex)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return self.describe() if self._is_weight or self.numel() > _MAX_PRINTED else repr(self.fetch())

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() else format(self.item(), spec)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        copy = self.__deepcopy__({}) if self.is_leaf else plain(self)
        if int(protocol) <= torch.serialization.DEFAULT_PROTOCOL:  # torch.load allows only its own functions
            return copy.__reduce_ex__(protocol)
        return operator.getitem, ((copy,), 0)

    def __copy__(self) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self, self.requires_grad)
        return self._alias().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.fetch().to(self.device).requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def _take_over(self, gradient: torch.Tensor | None, tables: list[Any]) -> None:
        """Send this leaf's gradients to the real one, which gets the gradient and hooks that it had here."""
        _install_hooks()
        self._gradient, self._is_weight, wanted = WeightGradient(self), True, self.requires_grad
        check = functools.partial(_check_use_here, weakref.ref(self._gradient))
        torch.Tensor.register_hook(self.requires_grad_(), check)  # type: ignore[no-untyped-call]
        torch.Tensor.register_post_accumulate_grad_hook(self, _send_gradient)  # type: ignore[no-untyped-call]
        self.requires_grad_(wanted)
        if gradient is not None:
            self.grad = gradient
        if any(tables):  # the very tables from which their handles remove them
            pairs = zip(tables, self._gradient.hooks, strict=True)
            self._gradient.hooks = [table or empty for table, empty in pairs]
            if tables[1]:
                self._gradient.weight = weakref.ref(self)
            for after in (False, True):
                self._gradient.connect(after)

    def _refuse_to_show_node(self, other: torch.Tensor) -> None:
        """A view of a leaf as itself is the way to its node, whose hooks the real one's would not call."""
        if other is self and self._gradient is not None and self.requires_grad and torch.is_grad_enabled():
            refuse("get_gradient_edge, and any hook but register_hook and post-accumulate ones,", self)

    def _sharing(self, other: torch.Tensor) -> "RemoteTensor":
        """`other` if it is on this tensor's worker and device, or else a copy there that is kept equal."""
        if self._is_with(other):
            return other
        if not is_dense(other):
            refuse("A sparse value", self)
        copy = self._beside(other)
        copy._keep_equal(other)
        return copy

    def _exposed(self) -> torch.Tensor:
        """A copy at a fixed address, for libraries such as safetensors that save a state dict by pointer."""
        if isinstance(self, torch.nn.Parameter) or not self._has_address:
            raise RuntimeError(f"{self.describe()} has no address in this process")
        now = self.fetch().to(self.device)
        copy, link = vars(self).get("_copy", (now, None))
        if link is None or link.has_ended:
            vars(self)["_copy"] = copy, self._keep_equal(copy.copy_(now), follows=False)
        else:
            link.take(now, self._handle.queue.call(checksum, self._handle))
        return copy  # type: ignore[no-any-return]

    def _keep_equal(self, other: torch.Tensor, follows: bool = True) -> LocalCopy:
        """`other` has the same values now, and one process would have them in the same memory."""
        holder = None
        if isinstance(other, RemoteTensor):
            holder, other = other._memory, RemoteTensor(other._alias()._handle, other.device)
        call = functools.partial(_call, self._alias()._handle, weakref.ref(self._memory))
        copy = LocalCopy(other, call, follows, holder)
        self._memory.copies[:] = [*(each for each in self._memory.copies if not each.has_ended), copy]
        return copy


def _call(
    handle: TensorHandle, memory: "weakref.ref[RemoteMemory]", function: Callable[..., Any], *args: Any
) -> Any:
    if function is tensor_owner.write_unless_changed and (written := memory()) is not None:
        written.note_write()
    return handle.queue.call(function, handle, *args)


def stand_in(remote: TensorRef, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A `RemoteTensor` that is a parameter if `like` is one. `remote` is not used in any other way."""
    tensor = remote._stand_in(device, is_shared=False)
    if isinstance(like, torch.nn.Parameter):
        setattr(tensor.requires_grad_(like.requires_grad), _torch.IS_PARAMETER, True)
    return tensor


def become_stand_in(weight: Any, remote: TensorRef, device: torch.device) -> None:
    """Turn a local weight into the stand-in for its copy `remote`, for whoever holds it already."""
    state = _leaf_state(weight)
    _swap(weight, stand_in(remote, weight, device))
    if isinstance(weight, torch.nn.Parameter) and (weight.is_floating_point() or weight.is_complex()):
        weight._take_over(*state)  # type: ignore[attr-defined]


def _leaf_state(weight: torch.Tensor) -> tuple[torch.Tensor | None, list[Any]]:
    """Takes its gradient and its tables of hooks from it."""
    state = weight.grad, [getattr(weight, name) for name in _torch.TENSOR_HOOKS]
    for name, table in zip(_torch.TENSOR_HOOKS, state[1], strict=True):
        if table is not None:
            setattr(weight, name, None)
    return state


def _swap(local: torch.Tensor, remote: torch.Tensor) -> None:
    attributes = {} if is_wrapper(local) else dict(vars(local))  # a wrapper's are its machinery
    torch.utils.swap_tensors(local, remote)
    vars(local).update(attributes)


def _check_use_here(gradient: "weakref.ref[WeightGradient]", part: torch.Tensor) -> None:
    if (own := gradient()) is not None and any(own.hooks):  # they would see the gradient in two parts
        raise RuntimeError("Another worker's weight that has a hook can be used only by its module")
    if open_context_id() is not None:
        raise RuntimeError("In an autograd context, another worker's weight can be used only by its module")


def _send_gradient(parameter: RemoteTensor) -> None:
    part, gradient = _local_gradient.__get__(parameter), parameter._gradient
    _local_gradient.__set__(parameter, None)
    assert gradient is not None
    gradient.add(part if parameter._is_with(part) else parameter._beside(part.to_dense()))


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_move_state)
    register_optimizer_step_post_hook(_finish_step)
    check_data_assignments(_lend_memory)


def _lend_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """`tensor.data = other` is about to take the memory of `other`, which a stand-in must then have."""
    if isinstance(other, RemoteTensor) and not isinstance(tensor, RemoteTensor):
        shape, stride, offset, dtype, _ = other._handle.layout
        size = offset + 1 + sum(max(length - 1, 0) * step for length, step in zip(shape, stride, strict=True))
        with torch.inference_mode(False), torch.no_grad():
            values = torch.empty(size, dtype=dtype, device=other.device).as_strided(shape, stride, offset)
            other._keep_equal(values.copy_(other.fetch()))
            vars(torch.Tensor.__base__)["data"].__set__(other, values)
    return True


def _move_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """State that was loaded or made in this process goes to its parameter, and does not travel each step."""
    for parameter in _stand_ins_of(optimizer):
        for each in flattened(optimizer.state.get(parameter)):
            is_movable = (type(each) is torch.Tensor or is_remat(each)) and is_dense(each) and each.dim()
            if is_movable and not each.requires_grad and each.device == parameter.device and _is_alone(each):
                _swap(each, parameter._beside(each))


def _is_alone(tensor: torch.Tensor) -> bool:
    """Whether it can be swapped, and no other tensor would miss its writes."""
    if weakref.getweakrefs(tensor) or _torch.use_count_of(tensor)() > 1 or _torch.base_of(tensor) is not None:
        return False
    if is_remat(tensor):
        return True
    storage = tensor.untyped_storage()  # whose Python object is one more user
    return _torch.storage_use_count(_torch.storage_address(storage)) <= 2  # type: ignore[no-any-return]


def _finish_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """So that `step` raises the errors of its own operators."""
    if _stand_ins_of(optimizer):
        finish_queues()


def _stand_ins_of(optimizer: torch.optim.Optimizer) -> list[RemoteTensor]:
    return [
        each for group in optimizer.param_groups for each in group["params"] if type(each) is RemoteTensor
    ]
