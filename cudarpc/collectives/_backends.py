"""One member's c10d backends. They are not registered with torch, so the user's groups are left alone."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cudarpc._base import _torch
from cudarpc.collectives import _nccl
from cudarpc.collectives._gpu_locks import GpuLocks

FOR_EVER = timedelta(days=365)
"""The timeout that c10d gets. The group keeps the real one, and gives it a typed error."""

_CALL_BYTES = 192
_DATA_TAG, _SENDER_TAG, _RECEIVER_TAG, _UNUSED_TAG = range(4)
# Two ranks share three routes, whose threads must not take each other's messages.
_EVERYONE_LOCKED_TAG, _UPWARD_LOCKED_TAG, _DOWNWARD_LOCKED_TAG = range(4, 7)


class Route(NamedTuple):
    """A direction between two ranks. Its operations run in order, and wait for none on another route."""

    source: int
    target: int


EVERYONE = Route(-1, -1)


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_nccl_available()


def carrier_of(device: torch.device) -> torch.device:
    """Where a tensor must be to travel. Without NCCL, a device's tensors go through the host."""
    return device if uses_nccl(device) else torch.device("cpu")


def wait_for(work: Any, tensor: torch.Tensor) -> None:
    """Block until `work`, an operation on `tensor`, has finished. Raise if it has failed."""
    if tensor.is_cpu:
        work.wait(FOR_EVER)  # the default is the timeout for connecting
    else:
        _nccl.wait(work, tensor.device)


class Backends:
    """A member's Gloo and NCCL. Every method but `abort` blocks until the others have done their part."""

    def __init__(self, store: dist.Store, rank: int, names: Sequence[str]) -> None:
        self.rank, self.size = rank, len(names)
        self._names = names
        self._gpu_locks = GpuLocks()
        self._store = store
        self._gloo: Any = None
        self._nccl: dict[Route, Any] = {}
        self._route_devices: dict[Route, torch.device] = {}

    @property
    def connected(self) -> bool:
        return self._gloo is not None

    def connect(self, host: str, timeout: float) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = _torch.with_settings(
            _torch.GlooOptions(),
            devices=[gloo.create_device(hostname=host, lazy_init=False)],
            threads=1,
            timeout=timedelta(seconds=timeout) if timeout else FOR_EVER,
        )
        self._gloo = gloo(dist.PrefixStore("gloo", self._store), self.rank, self.size, options)
        _torch.default_timeout_setter(self._gloo)(FOR_EVER)

    def of(self, tensor: torch.Tensor, route: Route = EVERYONE) -> Any:
        if tensor.is_cpu:
            return self._gloo
        # torch keeps a pair's communicator on the GPU of its first tensor, and does not check later ones.
        if (
            route != EVERYONE
            and (first := self._route_devices.setdefault(route, tensor.device)) != tensor.device
        ):
            raise ValueError(
                f"the first tensor from rank {route.source} to rank {route.target} was on {first} here, "
                f"so one on {tensor.device} needs another group"
            )
        if route not in self._nccl:  # one each, because a communicator runs its operations in order
            rank, size = (self.rank, self.size) if route == EVERYONE else (route.index(self.rank), 2)
            store = dist.PrefixStore(f"nccl{tuple(route)}", self._store)
            self._nccl[route] = _nccl.new_backend(store, rank, size, tensor.device, FOR_EVER)
        return self._nccl[route]

    @contextlib.contextmanager
    def gpu_locked(self, device: torch.device, route: Route) -> Iterator[None]:
        """Hold this member's GPU for an NCCL operation that all on `route` have called and are ready for."""
        if route == EVERYONE:
            ranks, tag = list(range(self.size)), _EVERYONE_LOCKED_TAG
        else:
            ranks, tag = (
                list(route),
                _UPWARD_LOCKED_TAG if route.source < route.target else _DOWNWARD_LOCKED_TAG,
            )
        ranks.sort(key=self._names.__getitem__)
        place, token = ranks.index(self.rank), torch.zeros(1, dtype=torch.uint8, device="cpu")
        if place:
            self.transfer(token, Route(ranks[place - 1], self.rank), tag)
        with self._gpu_locks.held(device):
            if place + 1 < len(ranks):
                self.transfer(token, Route(self.rank, ranks[place + 1]), tag)
            yield

    def transfer(self, tensor: torch.Tensor, route: Route, tag: int = _DATA_TAG) -> None:
        backend = self.of(tensor, route)
        source, target = route if tensor.is_cpu else (0, 1)
        sending = route.source == self.rank
        work = backend.send([tensor], target, tag) if sending else backend.recv([tensor], source, tag)
        wait_for(work, tensor)

    def compare_calls(self, call: str, route: Route) -> dict[int, str]:
        """What each rank on `route` is about to do. If they differ, Gloo would abort or mix up the data."""
        text = call.encode()
        if len(text) > _CALL_BYTES:
            text = text[: _CALL_BYTES - 20] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
        ours = torch.frombuffer(bytearray(text.ljust(_CALL_BYTES)), dtype=torch.uint8)
        if route == EVERYONE:
            calls = {rank: torch.empty_like(ours) for rank in range(self.size)}
            self._gloo.allgather([list(calls.values())], [ours]).wait()
        else:
            calls = {rank: ours if rank == self.rank else torch.empty_like(ours) for rank in route}
            self.transfer(calls[route.source], route, _SENDER_TAG)
            self.transfer(calls[route.target], Route(route.target, route.source), _RECEIVER_TAG)
        return {
            rank: each.numpy().tobytes().decode(errors="replace").rstrip() for rank, each in calls.items()
        }

    def abort(self) -> None:
        """Close every connection, which ends the operations that are blocked on one."""
        self._gpu_locks.close()
        communicators, self._nccl = self._nccl, {}
        for communicator in communicators.values():
            _nccl.close(communicator)
        gloo, self._gloo = self._gloo, None
        for rank in range(self.size if gloo is not None else 0):
            if rank != self.rank:
                # Gloo's own `abort` does nothing, but it closes all connections when a wait times out.
                with contextlib.suppress(RuntimeError):
                    gloo.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG).wait(
                        timedelta(milliseconds=1)
                    )
