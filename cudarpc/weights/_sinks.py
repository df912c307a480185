"""Where a target puts what it is sent: into tensors of this process, or into a module that may be split."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError
from cudarpc._devices.streams import wait_for_all_streams
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training.local_copies import fetch_remote_writes
from cudarpc.futures import wait_all
from cudarpc.weights import _deltas
from cudarpc.weights._adapters import adapter_weights, require_unmerged
from cudarpc.weights._buckets import room_on, unpack
from cudarpc.weights._encodings import encodings_of, require_alike
from cudarpc.weights._guard import guard, is_guarded, unguard
from cudarpc.weights._messages import Key, Needs, Offer, Version
from cudarpc.weights._pieces import Piece
from cudarpc.weights._remote import by_worker, recover, worker_of
from cudarpc.weights._state import Weight, devices_of, match, require_own, target_weights
from cudarpc.weights._versions import Checksums, history_of


class WeightSink:
    """An update calls these under its lock, except `make_room`, `drain` and `progress`."""

    drains = False
    """Whether `drain` has work to do."""

    def accept(self, offer: Offer) -> Needs:
        raise NotImplementedError

    def make_room(self, pieces: Sequence[Piece]) -> None:
        """Block until `pieces` may be written."""

    def write(self, offer: Offer, pieces: Sequence[Piece], content: torch.Tensor | _deltas.Delta) -> bool:
        """False if a delta does not fit what is here."""
        raise NotImplementedError

    def drain(self) -> None:
        """Block until all that was written is in its place."""

    def progress(self) -> int:
        """It grows with the work that is done outside of `write`."""
        return 0

    def commit(self, version: Version) -> None: ...

    def abort(self, error: BaseException) -> None:
        """When this returns, nothing more is written."""


class TensorSink(WeightSink):
    """Writes into `weights`, which are all of a model or, if `partial`, one worker's share."""

    def __init__(self, weights: list[Weight], partial: bool = False) -> None:
        self.weights = weights
        self.checksums: Checksums = {}
        self.is_written = False
        self._partial = partial
        self._takers: dict[int, list[list[Weight]]] = {}
        self._matched: tuple[Offer, Needs] | None = None
        for device in devices_of(weights):
            wait_for_all_streams(device)  # a graph or a stream of the module's own may read them

    def accept(self, offer: Offer) -> Needs:
        if self._matched and self._matched[0].entries == offer.entries:  # as for the ranks of one source
            self._takers[offer.senders.position] = self._takers[self._matched[0].senders.position]
            return self._matched[1]
        takers, tied = match(offer.entries, self.weights, self._partial)
        self._takers[offer.senders.position] = takers
        wanted = [n for n, own in enumerate(takers) if any(worker_of(each.tensor) is None for each in own)]
        holdings = {
            number: [(box, tensor.dtype) for each in takers[number] for box, tensor in each.shards]
            for number in (wanted if offer.mode.delta else ())
        }
        room = room_on(current_worker().agent.devices.bounds, self.weights)
        self._matched = offer, Needs(frozenset(wanted), holdings, tied, [], room)
        return self._matched[1]

    def write(self, offer: Offer, pieces: Sequence[Piece], content: torch.Tensor | _deltas.Delta) -> bool:
        self.begin()
        takers = self._takers[offer.senders.position]
        if isinstance(content, torch.Tensor):
            self.checksums |= unpack(offer.entries, takers, pieces, content)
        elif (written := _deltas.apply(offer.entries, takers, pieces, content)) is None:
            return False
        else:
            self.checksums |= written
        return True

    def begin(self) -> None:
        if not self.is_written:
            self.is_written = True
            # So that backward refuses a graph from before. A DTensor does not see a write to its shard.
            torch.autograd.graph.increment_version([weight.tensor for weight in self.weights])


class PartOpener(Protocol):
    """Starts the update of a split model's `tensors`, which have `names`, on `worker`."""

    def __call__(
        self, worker: str, names: list[list[str]], tensors: list[RRef[Any]]
    ) -> tuple[Key, RRef[Any]]: ...


class ModuleSink(TensorSink):
    """Writes a module's weights, and keeps its version true. Those on other workers are its parts."""

    def __init__(self, module: torch.nn.Module, only_adapters: bool, open_part: PartOpener) -> None:
        self._module, self._history, self._only_adapters = module, history_of(module), only_adapters
        recover(module)
        if only_adapters:
            require_unmerged(module)
            if is_guarded(module) and not self._history.only_adapters_mixed:
                raise RpcError("A whole push into the target broke off, so its adapters alone will not do")
        super().__init__(
            require_own(module, adapter_weights(module, "The target"))
            if only_adapters
            else target_weights(module)
        )
        self._open_part = open_part
        self._parts: dict[str, tuple[Key, RRef[Any]]] = {}

    def accept(self, offer: Offer) -> Needs:
        needs = super().accept(offer)
        require_alike(offer.mode.encodings, encodings_of(self._module, self.weights, self._only_adapters))
        for worker, own in by_worker(self.weights).items() if not self._parts else ():
            names = [self.weights[number].names for number in own]
            self._parts[worker] = self._open_part(worker, names, list(own.values()))
        return needs._replace(parts=[(worker, key) for worker, (key, _) in self._parts.items()])

    def begin(self) -> None:
        self._history.receipt = None
        super().begin()

    def progress(self) -> int:
        return sum(wait_all([part.rpc_async().progress() for _, part in list(self._parts.values())]))

    def commit(self, version: Version) -> None:
        if self._parts:
            self.begin()
            for checksums in wait_all([part.rpc_async().checksums() for _, part in self._parts.values()]):
                self.checksums |= checksums
            fetch_remote_writes()
        self._history.record(self._module, version, self.weights, self.checksums)
        unguard(self._module)

    def abort(self, error: BaseException) -> None:
        for _, part in self._parts.values():
            is_written = True  # as far as can be known, if its worker does not answer
            with contextlib.suppress(RpcError):
                is_written = part.rpc_sync().give_up(str(error))
            if is_written:
                self.begin()
        if self.is_written:
            self._history.only_adapters_mixed = self._only_adapters
            guard(self._module)


_being_written: set[int] = set()
_claiming = threading.Lock()


@contextlib.contextmanager
def claimed(values: Sequence[object]) -> Any:
    """Keeps other pushes from modules, or from the tensors of a split model's part."""
    own = set(map(id, values))
    with _claiming:
        if own & _being_written:
            raise RpcError("Another push is writing this module, through another reference")
        _being_written.update(own)
    try:
        yield
    finally:
        _being_written.difference_update(own)
