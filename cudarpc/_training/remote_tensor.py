"""A tensor whose values are on another worker, so that code written for one process can still handle it.

A view is made on that worker. Any other operator fetches the values, runs here, and sends back what it wrote.
"""

import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch

from cudarpc import remat
from cudarpc._base import _torch
from cudarpc._rpc.abandoned import wait_for_abandoned
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import StandIn, map_tensors, tensors_in
from cudarpc._tensors import identity_of as local_identity_of
from cudarpc._training.contexts import open_context_id
from cudarpc._training.placement import beside, plain_copy

_PIECE_BYTES = 4 << 20
_aten = torch.ops.aten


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


class RemoteTensor(StandIn):
    """It has no memory here, and says that it is on `device`, where its values arrive."""

    remote: TensorRef

    __torch_function__ = _torch.no_torch_function_override

    def __new__(cls, remote: TensorRef, device: torch.device | str = "cpu") -> "RemoteTensor":
        with torch.inference_mode(False):
            tensor: RemoteTensor = _torch.make_wrapper_subclass(
                cls,
                remote.shape,
                strides=remote.stride,
                storage_offset=remote.offset,
                dtype=remote.dtype,
                device=device,
            )
        tensor.remote = remote
        return tensor

    def identity(self) -> Hashable:
        reference = self.remote.reference
        return local_identity_of(reference.local_value()) if reference.is_owner() else self.remote.identity

    def fetch(self) -> torch.Tensor:
        """A plain copy on the CPU."""
        return self._call(_read)  # type: ignore[no-any-return]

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
            return RemoteTensor(args[0].remote, args[0].device)
        if func is _aten.copy_.default and isinstance(args[0], RemoteTensor):
            args[0]._call(_write, _plain(args[1]))
            return args[0]
        if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:  # as in inference mode
            return composed
        if func.is_view:
            views = args[0]._call(_view, str(func), args[1:], kwargs)
            return map_tensors(lambda view: RemoteTensor(view, args[0].device), views, (TensorRef,))
        return _run_here(func, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return RemoteTensor(self.remote, self.device)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.require_fit(value.shape, value.dtype, value.device)
        if not isinstance(value, RemoteTensor) or value.remote is not self.remote:
            self._call(_write, _plain(value))

    @property
    def grad(self) -> torch.Tensor | None:
        gradient = self._call(_gradient) if self.requires_grad and self.is_leaf else None
        return None if gradient is None else RemoteTensor(gradient, self.device)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self._call(_set_gradient, None if gradient is None else _plain(gradient))

    def require_fit(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        """Raise unless a value of this kind can be written into it."""
        if (shape, dtype, device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"A weight on worker {self.remote.identity[0]!r} cannot change its shape, dtype or device. "
                "Give the dtype and the devices when you load the model"
            )

    def send_gradients(self) -> None:
        """From now on, a gradient that this leaf gets here is added to the real one's."""
        if self.is_floating_point() or self.is_complex():
            wanted = self.requires_grad
            self.requires_grad_().register_hook(_refuse_context)
            self.register_post_accumulate_grad_hook(_send_gradient)  # type: ignore[no-untyped-call]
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
        return f"<a tensor of {list(self.shape)} and {self.dtype} on worker {self.remote.identity[0]!r}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = self.__deepcopy__({})
        if int(protocol) <= torch.serialization.DEFAULT_PROTOCOL:  # torch.load allows only its own functions
            return plain.__reduce_ex__(protocol)
        return operator.getitem, ((plain,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        plain = self.fetch().to(self.device)
        return (
            torch.nn.Parameter(plain, self.requires_grad) if isinstance(self, torch.nn.Parameter) else plain
        )

    def _exposed(self) -> torch.Tensor:
        """A copy at a fixed address, for libraries such as safetensors that save a state dict by pointer."""
        if isinstance(self, torch.nn.Parameter):
            raise RuntimeError(f"{self!r} has no address in this process")
        now = self.fetch().to(self.device)
        return vars(self).setdefault("_copy", now).copy_(now)  # type: ignore[no-any-return]

    def _call(self, function: Any, *args: Any) -> Any:
        reference = self.remote.reference
        if reference.is_owner():
            return _serve(function, reference, *args)
        return rpc_sync(reference.owner_name(), _serve, (function, reference, *args), timeout=0)


def stand_in(remote: TensorRef, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A `RemoteTensor` that is a parameter if `like` is one."""
    tensor = RemoteTensor(remote, device)
    return torch.nn.Parameter(tensor, like.requires_grad) if isinstance(like, torch.nn.Parameter) else tensor


def identity_of(tensor: torch.Tensor) -> object:
    """Equal for the names of a tied weight in `state_dict(keep_vars=True)`."""
    if not isinstance(tensor, RemoteTensor):
        return id(tensor)
    return tensor.remote.identity[1] if tensor.remote.reference.is_owner() else tensor.remote.identity


def empty_beside(tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A new tensor on the worker and the device of `tensor`, under remat if that is."""
    if isinstance(tensor, RemoteTensor):
        return tensor._call(_empty, shape, dtype).tensor()  # type: ignore[no-any-return]
    return beside(torch.empty(shape, dtype=dtype, device="cpu"), tensor)


def pieces_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Consecutive views of any tensor, so small that a copy of one hardly adds to a budget."""
    tensor = tensor.detach()
    if tensor.nbytes <= _PIECE_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from pieces_of(tensor[0])
    else:
        rows = max(1, _PIECE_BYTES * len(tensor) // tensor.nbytes)
        for start in range(0, len(tensor), rows):
            yield from pieces_of(tensor[start : start + rows])


def plain_pieces_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The values of `pieces_of`, on this process's CPU."""
    return map(_plain, pieces_of(tensor))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fetch() if isinstance(tensor, RemoteTensor) else remat.to(tensor.detach(), "cpu")


def _run_here(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    remotes = tensors_in((args, kwargs), (RemoteTensor,))
    if any(isinstance(each, list) and len(tensors_in(each, (RemoteTensor,))) > 4 for each in args):
        raise RuntimeError(
            f"{func} would bring {len(remotes)} tensors of other workers here at once. "
            "Train them with DistributedOptimizer(optimizer_class, model.remote_parameters())"
        )
    copies = {id(each): each.fetch().to(each.device) for each in remotes}
    own_args, own_kwargs = map_tensors(lambda each: copies[id(each)], (args, kwargs), (RemoteTensor,))
    result = func(*own_args, **own_kwargs)
    parameters = _torch.schema_of(func).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False), **kwargs)
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    originals = {}
    for each in tensors_in(written, (RemoteTensor,)):
        each.data = copies[id(each)]
        originals[id(copies[id(each)])] = each
    return map_tensors(lambda each: originals.get(id(each), each), result)


def _refuse_context(gradient: torch.Tensor) -> None:
    if open_context_id() is not None:
        raise RuntimeError("In an autograd context, another worker's weight can be used only by its module")


def _send_gradient(parameter: RemoteTensor) -> None:
    own: Any = torch.Tensor.grad  # the descriptor that the property hides
    parameter._call(_add_gradient, _plain(own.__get__(parameter)))
    own.__set__(parameter, None)


# The rest runs on the worker that has the values.


def _serve(function: Any, reference: RRef[torch.Tensor], *args: Any) -> Any:
    wait_for_abandoned(lambda: [reference.local_value()])
    return function(reference, *args)


def _read(reference: RRef[torch.Tensor]) -> torch.Tensor:
    return plain_copy(reference.local_value().detach())


def _write(reference: RRef[torch.Tensor], value: torch.Tensor) -> None:
    reference.local_value().detach().copy_(value)


def _view(reference: RRef[torch.Tensor], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    views = operator.attrgetter(name)(torch.ops)(reference.local_value().detach(), *args, **kwargs)
    return map_tensors(TensorRef.to, views)


def _empty(reference: RRef[torch.Tensor], shape: Sequence[int], dtype: torch.dtype) -> TensorRef:
    return TensorRef.to(empty_beside(reference.local_value(), shape, dtype))


def _gradient(reference: RRef[torch.Tensor]) -> TensorRef | None:
    gradient = reference.local_value().grad
    return None if gradient is None else TensorRef.to(gradient)


def _set_gradient(reference: RRef[torch.Tensor], gradient: torch.Tensor | None) -> None:
    weight = reference.local_value()
    weight.grad = None if gradient is None else beside(gradient, weight)


def _add_gradient(reference: RRef[torch.Tensor], gradient: torch.Tensor) -> None:
    weight = reference.local_value()
    weight.requires_grad_().backward(beside(gradient, weight))
