"""Averages gradients in buckets while backward runs.

Torch's own reducer is not used: it hands a gradient's memory to c10d, which a remat tensor may not have,
and it waits inside C++, where the loss of a member cannot reach it.
"""

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_remat, tensors_in
from cudarpc.autograd._contexts import Context, context_listeners
from cudarpc.collectives import Group
from cudarpc.futures import CUDAFuture, wait_all
from cudarpc.nn._data_parallel_state import in_buckets, views_of

_FIRST_BUCKET_BYTES = 1 << 20
"""Small, so that sending starts early."""
_UNUSED, _DENSE = -1, 1 << 16
"""Kinds of gradient. Those between are the numbers of sparse axes, and the replicas' greatest wins."""

Gradients = Callable[[torch.Tensor], torch.Tensor | None]


class _GradientBucket:
    """One flat buffer for the gradients of several parameters, which are reduced together."""

    def __init__(self, indices: list[int], parameters: Sequence[torch.Tensor], purpose: str) -> None:
        self.indices, self.purpose = indices, purpose
        members = [parameters[index] for index in indices]
        size = sum(each.numel() for each in members)
        self.flat = torch.empty(size, dtype=members[0].dtype, device=members[0].device)
        self.views = dict(zip(indices, views_of(self.flat, members), strict=True))


@dataclasses.dataclass
class _Round:
    """One backward. Buckets are sent in order, so that all replicas agree whatever order autograd takes."""

    filled: set[int] = dataclasses.field(default_factory=set)
    sent: list[CUDAFuture[torch.Tensor]] = dataclasses.field(default_factory=list)
    outdated: set[int] = dataclasses.field(default_factory=set)
    """Buckets with a gradient that grew after they were sent, as reentrant checkpoints can make one."""
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)


class Averager:
    """The gradient hooks and buckets of one replica, for one set of trained parameters."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], group: Group) -> None:
        self._group = group
        self._signature = _signature(parameters)
        self._names = list(parameters)[::-1]  # roughly the order in which their gradients come
        self._parameters = [parameters[name] for name in self._names]
        self._make_buckets()
        self._lock = threading.Lock()  # each device has an autograd thread of its own
        self._round: _Round | None = None
        self._used: set[int] = set()
        """The parameters that have got a gradient since the last average."""
        self._synchronizing = self._expecting = False
        on_gradient = weakref.WeakMethod(self._on_gradient)
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(_call_weakly, on_gradient, index))
            for index, parameter in enumerate(self._parameters)
        ]
        self._remove_hooks = weakref.finalize(self, lambda: [hook.remove() for hook in hooks])
        context_listeners[self] = None

    def serves(self, parameters: Mapping[str, torch.Tensor]) -> bool:
        return _signature(parameters) == self._signature

    def retire(self) -> None:
        self._remove_hooks()
        context_listeners.pop(self, None)

    def after_forward(self, output: object, synchronizing: bool) -> None:
        self._forget_failed_round(no_backward_runs=_torch.current_backward_id() == -1)
        self._synchronizing = self._expecting = synchronizing
        if synchronizing:
            on_output = functools.partial(_call_weakly, weakref.WeakMethod(self._on_output))
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(on_output)

    def on_context_backward(self, context: Context, leaves: Iterable[torch.Tensor]) -> None:
        """Gradients that go to a context never reach `.grad`, so they are averaged when all are there."""
        reached = set(map(id, leaves))
        used = {index for index, each in enumerate(self._parameters) if id(each) in reached}
        if used and self._synchronizing:
            gradients = context.gradients()
            used = {index for index, each in enumerate(self._parameters) if each in gradients}
            for parameter, average in self._average(_Round(), used, gradients.get):
                context.replace(parameter, _stored(average, parameter, gradients.get(parameter)))

    def _make_buckets(self) -> None:
        self._buckets = [
            _GradientBucket(indices, self._parameters, f" for the gradients from {self._names[indices[0]]!r}")
            for indices in in_buckets(self._parameters, _FIRST_BUCKET_BYTES)
        ]
        self._number_of = {index: n for n, bucket in enumerate(self._buckets) for index in bucket.indices}

    def _on_output(self, _gradient: torch.Tensor) -> None:
        """Starting here ties the round to the whole backward, not to one that a checkpoint nests in it."""
        if _torch.backward_is_complete():  # false if only some gradients are wanted, as in `grad()`
            with self._lock:
                self._forget_failed_round()
                self._start_round()

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        with self._lock, torch.no_grad():
            self._used.add(index)
            self._forget_failed_round()
            if self._round is None and not self._expecting:
                return
            current = self._start_round()
            number = self._number_of[index]
            if number < len(current.sent):
                current.outdated.add(number)
                return
            self._fill(index, parameter.grad)
            current.filled.add(index)
            for bucket in self._buckets[len(current.sent) :]:
                if bucket.indices[-1] not in current.filled or not current.filled.issuperset(bucket.indices):
                    break
                current.sent.append(self._send(bucket))

    def _start_round(self) -> _Round:
        if self._round is None:
            self._round = _Round()
            finish = functools.partial(self._finish_round, self._round)
            # Autograd drops the callback of a backward that fails, and tells of it in no other way.
            weakref.finalize(finish, self._round.ended.set).atexit = False
            _torch.call_after_backward(finish)
        return self._round

    def _forget_failed_round(self, *, no_backward_runs: bool = False) -> None:
        if self._round is not None and (no_backward_runs or self._round.ended.is_set()):
            self._round = None
            self._make_buckets()  # it may still be writing to the old ones

    def _finish_round(self, current: _Round) -> None:
        try:
            with torch.no_grad():
                for parameter, average in self._average(current, self._used, lambda each: each.grad):
                    parameter.grad = _stored(average, parameter, parameter.grad)
        finally:
            current.ended.set()
        self._round, self._used, self._expecting = None, set(), False

    def _average(
        self, current: _Round, used: set[int], gradient_of: Gradients
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Send what is left, and yield each parameter that any replica used with its average gradient."""

        def send(bucket: _GradientBucket, filled: Iterable[int]) -> CUDAFuture[torch.Tensor]:
            for index in set(bucket.indices).difference(filled):
                self._fill(index, gradient_of(self._parameters[index]))
            return self._send(bucket)

        current.sent += [send(bucket, current.filled) for bucket in self._buckets[len(current.sent) :]]
        ours = [_kind(gradient_of(each)) if i in used else _UNUSED for i, each in enumerate(self._parameters)]
        ours += [number in current.outdated for number in range(len(self._buckets))]
        agreed = self._group._all_reduce(torch.tensor(ours, device="cpu"), "max", " after a backward")
        flags = wait_all([*current.sent, agreed])[-1].tolist()
        kinds, outdated = flags[: len(self._parameters)], flags[len(self._parameters) :]
        wait_all([send(bucket, ()) for bucket in itertools.compress(self._buckets, outdated)])
        for bucket in self._buckets:
            for index, view in bucket.views.items():
                if (kind := kinds[index]) != _UNUSED:
                    yield self._parameters[index], view if kind == _DENSE else view.to_sparse(kind)

    def _fill(self, index: int, gradient: torch.Tensor | None) -> None:
        """Divides before the sum, as torch does, so that half precision does not overflow."""
        view, share = self._buckets[self._number_of[index]].views[index], 1 / self._group.size
        if gradient is None:
            view.zero_()
        elif gradient.is_sparse:
            view.zero_().add_(gradient, alpha=share)
        elif is_remat(gradient):
            view.copy_(gradient).mul_(share)
        else:
            torch.mul(gradient, share, out=view)

    def _send(self, bucket: _GradientBucket) -> CUDAFuture[torch.Tensor]:
        return self._group._all_reduce(bucket.flat, "sum", bucket.purpose)


def _kind(gradient: torch.Tensor | None) -> int:
    return _UNUSED if gradient is None else gradient.sparse_dim() if gradient.is_sparse else _DENSE


def _stored(average: torch.Tensor, parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """`average` as a gradient that is not part of a bucket, in the memory of `gradient` if that can be."""
    if average.is_sparse:
        return average
    if gradient is None or gradient.is_sparse:
        gradient = torch.empty_like(parameter)
    return gradient.copy_(average)


def _signature(parameters: Mapping[str, torch.Tensor]) -> list[object]:
    return [(id(each), type(each), each.shape, each.dtype, each.device) for each in parameters.values()]


def _call_weakly(method: "weakref.WeakMethod[Any]", *args: object) -> None:
    if (bound := method()) is not None:
        bound(*args)
