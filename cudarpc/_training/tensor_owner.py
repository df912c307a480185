"""What stand-ins do to the real tensors, on the worker that owns them."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from cudarpc._base.stored_error import StoredError
from cudarpc._rpc.abandoned import ModelWork
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import beside, checksum, device_of, is_dense, plain

References = dict[int, RRef[torch.Tensor]]
"""By the numbers that the caller has given the tensors."""

leases: set[bytes] = set()
"""The ids of the callers' queues that must be told before a backward changes a gradient here."""


class TensorNumber(int):
    """Takes the place of one of this worker's tensors among a function's arguments."""

    __slots__ = ()


class TensorLayout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: str
    """On its worker, such as "cuda:0+remat"."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        like = tensor if is_dense(tensor) else torch.empty(tensor.shape, device="meta")
        offset = int(like.storage_offset())
        return cls(tuple(like.shape), like.stride(), offset, tensor.dtype, device_of(tensor))


class DeferredCall(NamedTuple):
    """`function(*args)`, which the caller does not wait for."""

    function: Callable[..., Any]
    args: Any
    reads: list[int]
    results: dict[int, TensorLayout]
    """The numbers of the tensors that it returns, and what the caller has taken them to be."""


def serve(given: References, function: Callable[..., Any], args: Any) -> Any:
    tensors = {number: each.local_value() for number, each in given.items()}
    with ModelWork(tensors.values), torch.no_grad():
        return function(*_filled(args, tensors))


def run_batch(
    given: References, calls: list[DeferredCall], kept: set[int]
) -> tuple[References, RRef[StoredError] | None]:
    """Returns the results that are `kept`, and the error at which the calls stopped, if any."""
    weights = [each.local_value() for each in given.values()]
    tensors, failure = dict(zip(given, weights, strict=True)), None
    last_use = {number: call for call in calls for number in (*call.results, *call.reads)}
    with ModelWork(lambda: weights), torch.no_grad():
        for call in calls:
            try:
                _run(call, tensors)
            except Exception as error:
                name = call.args[0] if call.function is operate else call.function.__name__
                error.add_note(
                    f"It comes from {name}, which was called earlier on a weight, a gradient or a tensor "
                    "made of one. The operators that followed it on this worker have not been run"
                )
                failure = RRef(StoredError(error))
                break
            for number in {*call.results, *call.reads} - kept:
                if last_use[number] is call:
                    del tensors[number]
    return {number: RRef(tensors[number]) for number in kept & tensors.keys()}, failure


def _run(call: DeferredCall, tensors: dict[int, torch.Tensor]) -> None:
    returned = call.function(*_filled(call.args, tensors))
    if call.results:
        results = flattened(returned)
        if (found := list(map(TensorLayout.of, results))) != list(call.results.values()):
            raise RuntimeError(f"An operator gave {found}, unlike in such a call before")
        tensors.update(zip(call.results, results, strict=True))


def raise_stored(error: RRef[StoredError]) -> NoReturn:
    raise error.local_value().copy()


def replaced(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`map_tensors` for an operator's arguments or results, at a fraction of its cost."""
    if (own := type(value)) is list or own is tuple:
        return own([replaced(each, kind, function) for each in value])
    if own is dict:
        return {name: replaced(each, kind, function) for name, each in value.items()}
    return function(value) if issubclass(own, kind) else value


def flattened(value: Any, kind: type = torch.Tensor) -> list[Any]:
    """What `replaced` would replace, in its order."""
    found: list[Any] = []
    replaced(value, kind, found.append)
    return found


def _filled(args: Any, tensors: Mapping[int, torch.Tensor]) -> Any:
    return replaced(args, TensorNumber, tensors.__getitem__)


def operate(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _operator(name)(*args, **kwargs)


@functools.cache
def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def alias(real: torch.Tensor, counts_writes: bool) -> torch.Tensor:
    return real.detach() if counts_writes else real.data


def receive(like: torch.Tensor, value: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    if value.stride() != stride:
        value = value.new_empty_strided(value.shape, stride).copy_(value)
    return beside(value, like)


def read(real: torch.Tensor) -> torch.Tensor:
    return plain(real.detach(), "cpu", copy=True)


def read_all(reals: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(read, reals))


def write(real: torch.Tensor, value: torch.Tensor) -> None:
    real.copy_(value)


def write_unless_changed(real: torch.Tensor, value: torch.Tensor, expected: int) -> int | None:
    """Returns the new checksum, or None if `real` has neither the `expected` one nor these values."""
    if checksum(real) != expected and not torch.equal(read(real), value):
        return None
    return checksum(real.copy_(value))


def set_attribute(real: torch.Tensor, name: str, value: torch.Tensor | None) -> None:
    setattr(real, name, value)


def end_lease(queue_id: bytes) -> None:
    leases.discard(queue_id)
