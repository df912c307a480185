"""Makes torch's DistributedDataParallel average the gradients of an autograd context, as it does in torch.

Its reducer looks for them in torch's own contexts, inside C++. Left alone, the replicas would drift apart.
"""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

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
            _average(context, trained, replica.process_group)


def _average(context: Context, parameters: list[torch.Tensor], group: Any) -> None:
    """A parameter that only some replicas used counts as zero on the others."""
    gradients = context.gradients()
    users = torch.tensor(
        [each in gradients for each in parameters], dtype=torch.int32, device=parameters[0].device
    )
    dist.all_reduce(users, group=group)
    sums = []
    for parameter in itertools.compress(parameters, users.tolist()):
        own = gradients.get(parameter)
        share = (torch.zeros_like(parameter) if own is None else own.to_dense()) / group.size()
        sums.append((parameter, own, share, dist.all_reduce(share, group=group, async_op=True)))
    for parameter, own, average, work in sums:
        work.wait()
        context.replace(
            parameter, average.to_sparse(own.sparse_dim()) if own is not None and own.is_sparse else average
        )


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
