"""One weight that several stages use.

The first stage has the parameter, and the others have replicas of it. Only the parameter is optimized: it
collects the replicas' gradients before a step, and gives them its value afterwards.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cudarpc._rpc.abandoned import wait_for_abandoned
from cudarpc._rpc.api import get_worker_info, rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import beside, checksum
from cudarpc._training.placement import for_caller, sendable
from cudarpc.autograd import backward, get_gradients

_roles: "weakref.WeakValueDictionary[int, Tie | Replica]" = weakref.WeakValueDictionary()
"""By the id of the weight, which its role keeps alive."""


def role_of(weight: torch.Tensor) -> "Tie | Replica | None":
    return _roles.get(id(weight))


class Replica:
    """A later stage's copy of a tied weight."""

    def __init__(self, name: str, weight: torch.Tensor) -> None:
        self.name = name
        self._weight = weight
        self._tie: tuple[str, int] | None = None
        """The parameter's worker, and its id there. A reference would make a cycle."""
        self._agreed: int | None = None
        _roles[id(weight)] = self

    def take_gradient(self, context_id: int | None) -> torch.Tensor | None:
        wait_for_abandoned(lambda: [self._weight])
        if context_id is None:
            gradient, self._weight.grad = self._weight.grad, None
        elif (gradient := get_gradients(context_id).get(self._weight)) is not None:
            kept, gradient = gradient, gradient.clone()
            kept.zero_()
        return gradient

    def drop_gradient(self) -> None:
        wait_for_abandoned(lambda: [self._weight])
        self._weight.grad = None

    def assign(self, value: torch.Tensor, tie: tuple[str, int]) -> None:
        with torch.no_grad():
            self._weight.copy_(value)
        self._tie, self._agreed = tie, checksum(self._weight)

    def check(self) -> None:
        """Raise if something else has changed this replica and not the parameter."""
        if self._tie is not None and (found := checksum(self._weight)) != self._agreed:
            worker, key = self._tie
            if worker == get_worker_info().name:
                _compare(key)
            else:
                rpc_sync(worker, _compare, (key,))
            self._agreed = found

    def equals(self, value: torch.Tensor) -> bool:
        own = self._weight.detach()
        return torch.allclose(own, beside(value, own), rtol=0, atol=0, equal_nan=True)


class Tie:
    """A tied weight on the stage that owns it, with the replicas that later stages have of it."""

    def __init__(self, name: str, weight: torch.Tensor) -> None:
        self.name = name
        self.replicas: dict[tuple[str, int], RRef[Replica]] = {}
        """By their workers and their ids there."""
        self._weight = weight
        self._agreed: int | None = None
        """The checksum of the value that the replicas were last known to have."""
        self._lock = threading.Lock()
        _roles[id(weight)] = self

    def collect_gradients(self, context_id: int | None) -> None:
        """Move the replicas' gradients into the parameter's."""
        weight = self._weight
        for replica in self.replicas.values():
            gradient = _call(replica, Replica.take_gradient, context_id)
            if gradient is None or not weight.requires_grad:
                continue
            gradient = beside(gradient, weight)
            if context_id is None:
                weight.backward(gradient)
            else:
                with torch.enable_grad():
                    backward(context_id, [(weight * gradient.to_dense()).sum()])

    def drop_gradients(self) -> None:
        for replica in self.replicas.values():
            _call(replica, Replica.drop_gradient)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """A block that may change the parameter, after which the replicas have its value."""
        with self._lock:
            try:
                yield
            finally:
                address = get_worker_info().name, id(self._weight)
                for replica in self.replicas.values():
                    _call(replica, Replica.assign, self._weight.detach(), address)
                self._agreed = checksum(self._weight)

    def check(self) -> None:
        """Raise if something else has changed the parameter and not the replicas."""
        if checksum(self._weight) != self._agreed:
            self.compare()

    def compare(self) -> None:
        with self._lock:
            found = checksum(self._weight)
            if not all(_call(each, Replica.equals, self._weight.detach()) for each in self.replicas.values()):
                raise RuntimeError(
                    f"The tied weight {self.name!r} was changed on one stage only. Train it with a "
                    "DistributedOptimizer, and set it with the Pipeline's load_state_dict"
                )
            self._agreed = found


def _compare(key: int) -> None:
    if isinstance(tie := _roles.get(key), Tie):
        tie.compare()


def _call(replica: RRef[Replica], method: Callable[..., Any], *args: Any) -> Any:
    if replica.is_owner():  # on this thread, which may hold a lock and the only handler slot
        return method(replica.local_value(), *args)
    worker = replica.owner_name()
    return rpc_sync(worker, _serve, (replica, method, sendable(args, worker, request=True)))


def _serve(replica: RRef[Replica], method: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return for_caller(method(replica.local_value(), *args))
