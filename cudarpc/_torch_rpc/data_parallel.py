"""Makes torch's DistributedDataParallel average the gradients of an autograd context, as it does in torch.

Its reducer looks for them in torch's own contexts, inside C++. Left alone, the replicas would drift apart.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from cudarpc._base import _torch
from cudarpc.autograd._contexts import Context, context_listeners


class _ContextAverager:
    """Hears of each backward in a context, for one replica."""

    def __init__(self, replica: DistributedDataParallel) -> None:
        self._replica = weakref.ref(replica)
        self.synchronizing = False
        context_listeners[self] = None

    def on_context_backward(self, context: Context, leaves: Iterable[torch.Tensor]) -> None:
        replica = self._replica()
        if replica is None or not self.synchronizing:
            return
        named = replica.module.named_parameters()
        trained = [
            each for name, each in named if each.requires_grad and name not in replica.parameters_to_ignore
        ]
        if not set(map(id, trained)).isdisjoint(map(id, leaves)):
            _average(context, trained, replica)


class _HookBucket:
    """What a communication hook gets in place of torch's `GradBucket`, which Python cannot make."""

    def __init__(self, index: int, last: bool, parameters: list[torch.Tensor]) -> None:
        self._index, self._last, self._parameters = index, last, parameters
        self._buffer = parameters[0].new_zeros(sum(each.numel() for each in parameters))

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._last

    def parameters(self) -> list[torch.Tensor]:
        return self._parameters

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[torch.Tensor]:
        pieces = self._buffer.split([each.numel() for each in self._parameters])
        return [piece.view(each.shape) for piece, each in zip(pieces, self._parameters, strict=True)]


@torch.no_grad()
def _average(context: Context, parameters: list[torch.Tensor], replica: DistributedDataParallel) -> None:
    """A parameter that only some replicas used counts as zero on the others."""
    # Here, since only programs that mix replicas with contexts should wait for it.
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    own, group = context.gradients(), replica.process_group
    users = torch.tensor([each in own for each in parameters], dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(users, group=group)
    used = set(itertools.compress(parameters, users.tolist()))
    ((hook, state),) = _torch.communication_hooks_of(replica) or [(allreduce_hook, group)]
    kinds = collections.defaultdict(list)
    for parameter in parameters:
        kinds[parameter.device, parameter.dtype].append(parameter)
    for index, alike in enumerate(kinds.values()):
        bucket = _HookBucket(index, index == len(kinds) - 1, alike)
        for parameter, slot in zip(alike, bucket.gradients(), strict=True):
            if parameter in own:
                slot.copy_(own[parameter].to_dense())
        bucket.set_buffer(hook(state, bucket).wait().to(alike[0].dtype))
        for parameter, average in zip(alike, bucket.gradients(), strict=True):
            if parameter in own and own[parameter].is_sparse:
                context.replace(parameter, average.to_sparse(own[parameter].sparse_dim()))
            elif parameter in used:
                if not parameter.is_contiguous():  # a fused optimizer takes both to have one layout
                    average = torch.empty_like(parameter).copy_(average)
                context.replace(parameter, average)


def average_in_contexts() -> None:
    averagers: weakref.WeakKeyDictionary[DistributedDataParallel, _ContextAverager] = (
        weakref.WeakKeyDictionary()
    )
    original: Any = DistributedDataParallel.forward

    @functools.wraps(original)
    def forward(replica: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            averager = averagers.get(replica) or averagers.setdefault(replica, _ContextAverager(replica))
            averager.synchronizing = replica.require_backward_grad_sync
        return original(replica, *args, **kwargs)

    DistributedDataParallel.forward = forward  # type: ignore[method-assign,assignment]
