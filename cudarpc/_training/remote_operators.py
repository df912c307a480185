"""Runs an operator on the worker that has its tensors, and leaves the results there.

1. An operator that writes a stand-in runs on that worker, and its other tensors are sent there. One that only
   reads runs there if all its tensors are there, or are numbers. Any other fetches them, and runs here.
2. An operator on lists of tensors, such as an optimizer's, is divided among their workers.
3. The first call with arguments of some layouts is waited for, so that the worker's own kernel checks them
   and describes the results. Later ones are only queued.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeGuard

import torch

from cudarpc._base import _torch
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import StandIn, is_dense, is_remat, is_wrapper, plain
from cudarpc._training import tensor_owner
from cudarpc._training.local_copies import LocalCopy, fetch_remote_writes, send_local_writes
from cudarpc._training.operator_queue import OperatorQueue, TensorHandle, bytes_of
from cudarpc._training.operator_traits import OperatorTraits, traits_of
from cudarpc._training.refusals import refuse, refuse_unknown_members
from cudarpc._training.tensor_owner import TensorLayout, flattened, replaced

_aten = torch.ops.aten
_ALIASES = frozenset({"detach.default", "alias.default", "_make_dual.default", "_fw_primal.default"})
_MAX_FORMS = 4096
_stamps = itertools.count()
_data: Any = vars(torch.Tensor.__base__)["data"]


class RemoteMemory:
    """What all the views of one memory on a worker have in common."""

    def __init__(self, is_shared: bool = False) -> None:
        self.copies: list[LocalCopy] = []
        self.is_shared = is_shared
        """Whether the program has a reference to it, through which it would miss a write that is queued."""
        self.stamp = next(_stamps)
        """No other memory has it, and nor has this one after a write."""

    def note_write(self) -> None:
        self.stamp = next(_stamps)


class RemoteOperand(StandIn):
    """A stand-in as operators see it. It says that it is on `device`, where its values arrive."""

    _handle: TensorHandle
    _memory: RemoteMemory
    _tie: list[Hashable]
    """Holds its identity. Its aliases have the same list, and so lose that when its `.data` is set."""
    _is_weight = False
    """Whether the worker's own code uses this very tensor, which must then keep its shape."""

    __torch_function__ = _torch.no_torch_function_override

    def __new__(cls, handle: TensorHandle, device: torch.device, memory: RemoteMemory | None = None) -> Self:
        refuse_unknown_members(cls)
        shape, stride, offset, dtype, _ = handle.layout
        with _torch.InferenceMode(False):
            tensor: Self = _torch.make_wrapper_subclass(
                cls, shape, strides=stride, storage_offset=offset, dtype=dtype, device=device
            )
        _torch.forbid_raw_access(tensor)
        tensor._handle, tensor._memory, tensor._tie = handle, memory or RemoteMemory(), [object()]
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _ALIASES:
            return args[0]._alias()
        if func.__name__ == "_has_same_storage_numel.default":  # of a tensor and its tangent
            return True
        if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:  # as in inference mode
            return composed
        traits = traits_of(func)
        if traits.is_refused:
            refuse(traits.name, flattened((args, kwargs), RemoteOperand)[0])
        return (_run_in_parts if traits.is_for_lists else _run)(traits, args, kwargs)

    def fetch(self) -> torch.Tensor:
        """A plain copy on the CPU."""
        return _fetch([self])[0]

    def _alias(self, counts_writes: bool = True) -> Self:
        own = self._handle
        (handle,) = own.queue.defer(tensor_owner.alias, own, counts_writes, gives=[own.layout])
        alias = type(self)(handle, self.device, self._memory)
        alias._tie = self._tie
        return alias

    def _place(self) -> object:
        """Equal for stand-ins that one operator can use."""
        return self._handle.queue, self._handle.layout.device

    def _is_with(self, other: torch.Tensor) -> TypeGuard[Self]:
        return isinstance(other, RemoteOperand) and other._place() == self._place()

    def _write(self, other: torch.Tensor) -> Self:
        values = _copy_of(other)
        values.expand(self.shape)  # which raises if it does not fit
        send_local_writes(self._memory.copies)
        self._handle.queue.defer(tensor_owner.write, self._handle, values, nbytes=values.nbytes)
        self._after_write()
        return self

    def _beside(self, other: torch.Tensor) -> Self:
        """A copy of `other` on this tensor's worker and device."""
        values, own = _copy_of(other), self._handle
        layout = TensorLayout.of(values)._replace(device=own.layout.device)
        arguments = own, values, layout.stride
        (handle,) = own.queue.defer(tensor_owner.receive, *arguments, gives=[layout], nbytes=values.nbytes)
        return type(self)(handle, self.device)

    def _take_layout(self, layout: TensorLayout) -> None:
        """The real tensor has it now."""
        if layout != self._handle.layout:
            self._handle.layout = layout
            _data.__set__(self, type(self)(self._handle, self.device))

    def _after_write(self) -> None:
        self._memory.note_write()
        if self._memory.is_shared:
            self._handle.queue.finish()
        if self._memory.copies:
            fetch_remote_writes(self._memory.copies)


def _run(traits: OperatorTraits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = flattened((args, kwargs))
    written: list[Any] = traits.written(args, kwargs)
    if traits.changes_layout and torch.Tag.inplace_view in traits.overload.tags and _is_weight(args[0]):
        refuse(traits.name, args[0])
    if (anchor := _anchor(traits, tensors, written, kwargs)) is None:
        return _run_here(traits, args, kwargs, written)
    strangers = [each for each in tensors if not anchor._is_with(each)]
    if strangers and traits.overload is _aten.copy_.default:  # with no second tensor in the worker's budget
        return anchor._write(args[1])
    moved = {id(each): anchor._beside(each) for each in strangers}
    for each in () if traits.is_view else tensors:
        if id(each) not in moved and each._memory.copies:
            send_local_writes(each._memory.copies)
    options = {name: each for name, each in kwargs.items() if name != "device"}
    arguments = replaced((args, options), torch.Tensor, lambda each: moved.get(id(each), each)._handle)
    result = _run_there(traits, anchor, arguments, [moved.get(id(each), each) for each in written])
    returning = [each for each in written if id(each) in moved]
    for each, values in zip(returning, _fetch([moved[id(each)] for each in returning]), strict=True):
        (each if each.shape == values.shape else each.resize_(values.shape)).copy_(values)
    for each in written:
        if id(each) not in moved:
            each._after_write()
    return traits.returned(args, kwargs) if traits.returns_its_arguments else result


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, RemoteOperand) and tensor._is_weight


def _anchor(
    traits: OperatorTraits,
    tensors: list[torch.Tensor],
    written: list[torch.Tensor],
    kwargs: Mapping[str, Any],
) -> RemoteOperand | None:
    """The stand-in on whose worker the operator runs, or None if it runs here."""
    remote = [each for each in written or tensors if isinstance(each, RemoteOperand)]
    local = [each for each in tensors if not isinstance(each, RemoteOperand)]
    if not remote or traits.stays_here or not all(map(_can_travel, local)):
        return None
    anchor = next((each for each in remote if each.dim()), remote[0])
    if written or traits.is_view:
        return anchor
    if kwargs.get("device") not in (None, anchor.device) or kwargs.get("pin_memory"):
        return None
    if traits.overload is _aten._to_copy.default and kwargs.get("dtype") in (None, anchor.dtype):
        return None  # `to(copy=True)` asks for the values
    if torch.get_default_dtype() is not torch.float32 and not anchor.is_floating_point():
        return None  # the result may have that dtype
    # What is computed from this process's own tensors, such as a loss, stays here with its gradients.
    others = [*local, *(each for each in remote if each._place() != anchor._place())]
    are_numbers = not any(each.dim() or each.requires_grad for each in others)
    return anchor if not others or (anchor.dim() and are_numbers) else None


def _can_travel(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta and (is_remat(tensor) or not is_wrapper(tensor))


def _run_there(
    traits: OperatorTraits, anchor: RemoteOperand, arguments: Any, written: list[RemoteOperand]
) -> Any:
    queue, memory = anchor._handle.queue, anchor._memory if traits.is_view else None
    key = (traits, _signature(arguments, traits.ignores_floats)) if traits.can_wait else None
    if key in queue.forms:
        layouts = flattened(form := queue.forms[key], TensorLayout)
        nbytes = 0 if traits.is_view else bytes_of(layouts)
        made = iter(queue.defer(tensor_owner.operate, traits.name, *arguments, gives=layouts, nbytes=nbytes))
        handles = replaced(form, TensorLayout, lambda _: next(made))
    else:
        changing = written if traits.changes_layout else []
        described, layouts = queue.call(
            _describe, traits.name, *arguments, traits.returns_its_arguments, [t._handle for t in changing]
        )
        for each, layout in zip(changing, layouts, strict=True):
            each._take_layout(layout)
        handles = replaced(
            described, _KeptResult, lambda each: TensorHandle(queue, each.layout, each.reference)
        )
        if key is not None and not flattened(described):
            if len(queue.forms) >= _MAX_FORMS:
                queue.forms.clear()
            queue.forms[key] = replaced(described, _KeptResult, lambda each: each.layout)
    return replaced(handles, TensorHandle, lambda each: type(anchor)(each, anchor.device, memory))


def _signature(value: Any, ignores_floats: bool) -> Any:
    if (kind := type(value)) is TensorHandle:
        return value.layout
    if kind is list or kind is tuple or kind is dict:
        return tuple(
            [_signature(each, ignores_floats) for each in (value.items() if kind is dict else value)]
        )
    return kind if kind is float and ignores_floats else (kind, value)


class _KeptResult:
    """A tensor that an operator has made, and that stays on its worker."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.reference, self.layout = RRef(tensor), TensorLayout.of(tensor)


def _describe(name: str, args: Any, kwargs: Any, returns_nothing: bool, changing: list[torch.Tensor]) -> Any:
    """Runs on the worker. A sparse result, for which there is no stand-in, travels."""
    result = tensor_owner.operate(name, args, kwargs)
    kept = None if returns_nothing else result
    described = replaced(kept, torch.Tensor, lambda each: _KeptResult(each) if is_dense(each) else each.cpu())
    return described, list(map(TensorLayout.of, changing))


def _run_here(
    traits: OperatorTraits, args: Sequence[Any], kwargs: Mapping[str, Any], written: list[torch.Tensor]
) -> Any:
    remote = {id(each): each for each in flattened((args, kwargs), RemoteOperand)}
    fetched = zip(remote.values(), _fetch(list(remote.values())), strict=True)
    copies = {id(each): values.to(each.device) for each, values in fetched}
    own_args, own_kwargs = replaced((args, kwargs), RemoteOperand, lambda each: copies[id(each)])
    result = traits.overload(*own_args, **own_kwargs)
    for each in written:
        if (copy := copies.get(id(each))) is not None:
            if copy.shape != each.shape:
                refuse(f"{traits.name} with an `out` of another shape", each)
            each.copy_(copy)
    return traits.returned(args, kwargs) if traits.returns_its_arguments else result


def _fetch(tensors: Sequence[RemoteOperand]) -> list[torch.Tensor]:
    """Their values on the CPU, with one call for each worker."""
    by_queue: defaultdict[OperatorQueue, list[TensorHandle]] = defaultdict(list)
    for each in tensors:
        if each._memory.copies:
            send_local_writes(each._memory.copies)
        by_queue[each._handle.queue].append(each._handle)
    for queue in by_queue:
        queue.start()
    values = {queue: iter(queue.call(tensor_owner.read_all, own)) for queue, own in by_queue.items()}
    return [next(values[each._handle.queue]) for each in tensors]


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, RemoteOperand):
        return tensor.fetch()
    return plain(tensor.detach(), "cpu", copy=True)


def _run_in_parts(traits: OperatorTraits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Each of the operator's lists has one item for each of the first's. The workers' parts come first."""
    if traits.overload.__name__.startswith("_foreach_addc") and isinstance(args[-1], torch.Tensor):
        args = (*args[:-1], args[-1].tolist())  # one factor for each
        traits = traits_of(traits.overload.overloadpacket.ScalarList)
    count = len(args[0])
    lists = [each for each in (*args, *kwargs.values()) if type(each) is list and each]
    if any(len(each) != count for each in lists):
        raise RuntimeError(f"{traits.name} needs lists of one length, not of {list(map(len, lists))}")
    parts: defaultdict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(zip(*lists, strict=True)):
        tensors = flattened(row)
        large = [each for each in tensors if each.dim()] or tensors
        places = {each._place() if isinstance(each, RemoteOperand) else None for each in large}
        parts[places.pop() if len(places) == 1 else index].append(index)  # what must travel goes alone
    results: dict[int, Any] = {}
    for place, indices in sorted(parts.items(), key=lambda part: part[0] is None):
        pick = _picker(indices)
        own = list(map(pick, args)), {name: pick(each) for name, each in kwargs.items()}
        result = _run(traits, *own)
        if isinstance(place, tuple) and len(indices) > 1:
            place[0].start()  # so that it works while the others do
        if result is not None:
            results.update(zip(indices, result, strict=True))
    return [results[index] for index in sorted(results)] or None


def _picker(indices: list[int]) -> Callable[[Any], Any]:
    return lambda value: [value[index] for index in indices] if type(value) is list and value else value
