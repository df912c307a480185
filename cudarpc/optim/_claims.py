"""Keeps this process's saves and optimizer steps apart, so that no checkpoint mixes two steps.

Each waits for those of the other kind that began before it and have a weight in common with it.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Set

from cudarpc._base.current import Process
from cudarpc._rpc.api import get_worker_info
from cudarpc._training.remote_tensor import RemoteTensor
from cudarpc.futures._blocking import block

WeightId = Hashable
"""A weight's worker, and its `id` there."""

MID_STEP = (
    "The optimizer was used in the middle of its own step, or its weights were saved then, as by a signal "
    "handler or a hook. Set a flag there, and act on it between steps"
)


@dataclasses.dataclass(eq=False)
class _ParameterClaim:
    """One save or step that is under way, or waits to begin."""

    weights: Set[WeightId]
    is_step: bool
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    busy: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_claims: list[_ParameterClaim] = []


def stepping(weights: Set[WeightId]) -> contextlib.AbstractContextManager[None]:
    return _held(_ParameterClaim(weights, True))


def between_steps(weights: Iterable[object]) -> contextlib.AbstractContextManager[None]:
    """A block in which no DistributedOptimizer of this process steps these tensors or stand-ins."""
    if Process.worker is None:
        return contextlib.nullcontext()
    here = get_worker_info().name
    ids = {each.weight_id() if isinstance(each, RemoteTensor) else (here, id(each)) for each in weights}
    return _held(_ParameterClaim(ids, False))


@contextlib.contextmanager
def _held(claim: _ParameterClaim) -> Iterator[None]:
    with claim.busy:
        try:
            _claims.append(claim)
            for other in itertools.takewhile(lambda each: each is not claim, tuple(_claims)):
                if other.is_step == claim.is_step or claim.weights.isdisjoint(other.weights):
                    continue
                if other.thread == claim.thread:
                    raise RuntimeError(MID_STEP)
                block(other.busy.acquire, None)
                other.busy.release()
            yield
        finally:
            with contextlib.suppress(ValueError):  # Ctrl-C came before it was added
                _claims.remove(claim)
