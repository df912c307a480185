"""One member's c10d backends. They are not registered with torch, so the user's groups are left alone."""

import contextlib
import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cudarpc._base import _torch
from cudarpc._base.memory_files import MemoryFile, MemoryFileAddress
from cudarpc._devices.streams import own_stream
from cudarpc.collectives import _nccl
from cudarpc.collectives._board import EVERYONE, NOTE_BYTES, Board, Route, board_bytes
from cudarpc.collectives._gpu_locks import GpuLocks

FOR_EVER = timedelta(days=365)
"""The timeout that c10d gets. The group keeps the real one, and gives it a typed error."""

_DATA_TAG, _SENDER_TAG, _RECEIVER_TAG, _UNUSED_TAG = range(4)
# Two ranks share three routes, whose threads must not take each other's messages.
_EVERYONE_LOCKED_TAG, _UPWARD_LOCKED_TAG, _DOWNWARD_LOCKED_TAG = range(4, 7)

_spare_streams: defaultdict[torch.device, list[torch.Stream]] = defaultdict(list)
"""Those of groups that have ended."""


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_nccl_available()


def carrier_of(device: torch.device) -> torch.device:
    """Where a tensor must be to travel. Without NCCL, a device's tensors go through the host."""
    return device if uses_nccl(device) else torch.device("cpu")


class Backends:
    """A member's Gloo and NCCL. Every method but `abort` blocks until the others have done their part."""

    def __init__(self, store: dist.Store, rank: int, names: Sequence[str], later: _nccl.Later) -> None:
        self.rank, self.size = rank, len(names)
        self._names = names
        self._later = later
        self.gpu_locks = GpuLocks()
        self._board: Board | None = None
        self._streams: dict[torch.device, torch.Stream] = {}
        self._store = store
        self._gloo: Any = None
        self._nccl: dict[Route, Any] = {}
        self._route_devices: dict[Route, torch.device] = {}

    @property
    def connected(self) -> bool:
        return self._gloo is not None

    def connect(self, host: str, timeout: float, on_one_host: bool) -> None:
        with contextlib.ExitStack() as stack:
            memory = self._share_memory(stack) if on_one_host else None
            self._connect_gloo(host, timeout)
            # A member in another container may be unable to map it.
            if on_one_host and not self.compare_calls(str(memory is None), EVERYONE) and memory is not None:
                self._board = Board(memory, self.rank, self.size)

    def _share_memory(self, stack: contextlib.ExitStack) -> torch.Tensor | None:
        if self.rank:
            address = json.loads(self._store.get("board"))
            return MemoryFileAddress(*address).open() if address else None
        file = None
        with contextlib.suppress(OSError):
            file = stack.enter_context(contextlib.closing(MemoryFile(board_bytes(self.size))))
        self._store.set("board", json.dumps(file and file.address))
        return file.memory if file else None

    def _connect_gloo(self, host: str, timeout: float) -> None:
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

    def stream_on(self, device: torch.device) -> torch.Stream:
        """The stream of this member's NCCL operations. Only the holder of the GPU's lock may ask."""
        if device not in self._streams:
            spare = _spare_streams[device]
            self._streams[device] = spare.pop() if spare else own_stream(device)
        return self._streams[device]

    def lock_gpu(self, device: torch.device, route: Route) -> None:
        """Lock this member's GPU for an NCCL operation that all on `route` have called and are ready for."""
        if self._board is not None:  # usually all are free, and then the order does not matter
            locked = self.gpu_locks.try_acquire(device)
            if not self.compare_calls(str(locked), route) and locked:
                return
            if locked:
                self.gpu_locks.release(device)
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
        self.gpu_locks.acquire(device)
        if place + 1 < len(ranks):
            self.transfer(token, Route(self.rank, ranks[place + 1]), tag)

    def wait_for(self, work: Any, tensor: torch.Tensor) -> None:
        """Block until `work`, an operation on `tensor`, has finished. Raise if it has failed."""
        if tensor.is_cpu:
            work.wait(FOR_EVER)  # the default is the timeout for connecting
        else:
            _nccl.wait(work, tensor.device, self._later)

    def transfer(self, tensor: torch.Tensor, route: Route, tag: int = _DATA_TAG) -> None:
        backend = self.of(tensor, route)
        source, target = route if tensor.is_cpu else (0, 1)
        sending = route.source == self.rank
        work = backend.send([tensor], target, tag) if sending else backend.recv([tensor], source, tag)
        self.wait_for(work, tensor)

    def compare_calls(self, call: str, route: Route) -> dict[int, str]:
        """Each rank's call on `route`, or nothing if all agree. Others would hang, or mix up the data."""
        text = call.encode()
        if len(text) > NOTE_BYTES:
            text = text[: NOTE_BYTES - 20] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
        ours = text.ljust(NOTE_BYTES)
        ranks = range(self.size) if route == EVERYONE else route
        notes = self._board.all_gather(ours, route) if self._board else self._all_gather_by_gloo(ours, route)
        if notes == ours * len(ranks):
            return {}
        return {
            rank: notes[place * NOTE_BYTES :][:NOTE_BYTES].decode(errors="replace").rstrip()
            for place, rank in enumerate(ranks)
        }

    def _all_gather_by_gloo(self, note: bytes, route: Route) -> bytes:
        ours = torch.frombuffer(bytearray(note), dtype=torch.uint8)
        notes = ours.repeat(self.size if route == EVERYONE else 2, 1)
        if route == EVERYONE:
            self._gloo.allgather([list(notes)], [ours]).wait()
        else:
            self.transfer(notes[0], route, _SENDER_TAG)
            self.transfer(notes[1], Route(route.target, route.source), _RECEIVER_TAG)
        return notes.numpy().tobytes()

    def give_up_on(self, rank: int) -> None:
        """Fail the comparisons that `rank` has not reached, as Gloo does when its connections close."""
        if self._board is not None:
            self._board.leave(rank)

    def abort(self) -> None:
        """Close every connection, which ends the operations that are blocked on one. NCCL may not return.

        NCCL comes last, so that no member can confirm an operation that the abort has cut short.
        """
        self.gpu_locks.close()
        self.give_up_on(self.rank)
        gloo, self._gloo = self._gloo, None
        for rank in range(self.size if gloo is not None else 0):
            if rank != self.rank:
                # Gloo's own `abort` does nothing, but it closes all connections when a wait times out.
                with contextlib.suppress(RuntimeError):
                    gloo.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG).wait(
                        timedelta(milliseconds=1)
                    )
        communicators, self._nccl = self._nccl, {}
        streams, self._streams = self._streams, {}
        for communicator in communicators.values():
            _nccl.close(communicator)
        for device, stream in streams.items():
            _spare_streams[device].append(stream)
