"""Makes a push from this process and, for a split source, from each worker that has some of its weights.

Those workers are senders of their own, as the ranks of a sharded source are. So no block passes through here.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, describe
from cudarpc._devices.streams import wait_for_all_streams
from cudarpc._rpc.api import rpc_async
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import Box, checksum_each
from cudarpc.futures import CUDAFuture, wait_all
from cudarpc.futures._inspection import exception_of, has_failed, on_settled, wait_settled
from cudarpc.optim._claims import between_steps
from cudarpc.weights._memory import SourceMemory
from cudarpc.weights._merging import LayerMerge
from cudarpc.weights._messages import Key, Mode, Offer
from cudarpc.weights._remote import by_worker, real_tensors
from cudarpc.weights._shards import Senders
from cudarpc.weights._source import Push, Target
from cudarpc.weights._state import StateEntry, Weight, devices_of
from cudarpc.weights._versions import Checksums


class PushShare:
    """One process's share of a push. It sends the values of now, from a copy if `snapshot`."""

    def __init__(
        self,
        weights: list[Weight],
        offer: Offer,
        targets: list[Target],
        timeout: float,
        kept: SourceMemory,
        snapshot: bool,
    ) -> None:
        self.kept, self._memory = kept, None
        self._checksums: Checksums = {}
        weights = [each if offer.senders.sends(each.tensor) else each._replace(shards=[]) for each in weights]
        if snapshot:
            if isinstance(offer.mode.version, int):  # a device's checksums are unlike those of its copy
                self._checksums = _checksums_of([each for each in weights if devices_of([each])])
            weights, self._memory = kept.snapshot(weights)
        self._weights = weights
        self.push = Push(weights, offer, targets, timeout, kept.baseline, is_private=snapshot)

    def checksums(self) -> Checksums:
        """Of the source, for its version."""
        if self._memory is None:
            return self.push.checksums
        known = {name for name, _ in self._checksums}
        return self._checksums | _checksums_of([each for each in self._weights if each.names[0] not in known])

    def run(self, mode: Mode) -> Checksums:
        try:
            with torch.no_grad():
                self.push.run(mode)
                return self.checksums() if isinstance(mode.version, int) else {}
        finally:
            if self._memory is not None:
                self.kept.give_back(self._memory)


class Sending:
    """A whole push, or one rank's share. The outcome for each target is that of this process's sender."""

    def __init__(
        self,
        weights: list[Weight],
        senders: Senders,
        targets: list[Target],
        mode: Mode,
        timeout: float,
        kept: SourceMemory,
        snapshot: bool = False,
    ) -> None:
        self._targets, self._timeout = targets, timeout
        self._others: list[RRef[PushShare]] = []
        entries = [weight.entry() for weight in weights]
        if not (remote := by_worker(weights)):
            self._own = PushShare(weights, Offer(senders, mode, entries), targets, timeout, kept, snapshot)
            return
        if senders.total > 1:
            raise ValueError("The source is both sharded into DTensors and split over workers")
        senders, roster = (
            Senders(senders.push_id, 1 + len(remote), is_split=True),
            current_worker().agent.roster,
        )
        addresses = [
            _TargetAddress(each.peer.name, each.key, each.reference, each.attribute) for each in targets
        ]
        incarnations = [roster.find(worker).incarnation for worker in remote]
        with between_steps(weight.tensor for weight in weights):
            started = []
            for position, (worker, own) in enumerate(remote.items(), 1):
                offer = Offer(senders._replace(position=position), mode, entries)
                share = own, _merges(weights, own), offer, addresses, timeout
                arguments = *share, kept.elsewhere.get(incarnations[position - 1]), snapshot
                started.append(rpc_async(worker, _start_sender, arguments, timeout=0))
            self._own = PushShare(weights, Offer(senders, mode, entries), targets, timeout, kept, snapshot)
            self._others, elsewhere = map(list, zip(*wait_all(started), strict=True))
        kept.elsewhere = dict(zip(incarnations, elsewhere, strict=True))

    def checksums(self) -> Checksums:
        return _joined(
            [self._own.checksums(), *wait_all([each.rpc_async().checksums() for each in self._others])]
        )

    def run(self, mode: Mode) -> Checksums:
        """Afterwards each target is `done` or has an `error`. Returns the checksums for a version."""
        if not self._others:
            return self._own.run(mode)
        for target in self._targets:  # the other senders know nothing of earlier pushes
            if target.queue_place and (turn := target.queue_place.turn()):
                turn.wait()
        running: list[CUDAFuture[Checksums]] = []
        try:
            for other in self._others:
                running.append(future := other.rpc_async(timeout=0).run(mode))
                on_settled(future, functools.partial(self._note_end, future))
            checksums = [self._own.run(mode)]
            for future in running:
                if wait_settled(future, self._timeout or None) and not has_failed(future):
                    checksums.append(future.value())
            return _joined(checksums) if len(checksums) > len(running) else {}
        except RpcError:
            for future in filter(has_failed, running):
                future.wait()
            raise
        finally:
            for future in running:
                future.cancel()
                exception_of(future)

    def _note_end(self, other: CUDAFuture[Checksums]) -> None:
        if (error := exception_of(other)) is not None:  # or the targets would wait for it until `timeout`
            self._own.push.interrupt(describe(error))


class _TargetAddress(NamedTuple):
    worker: str
    key: Key
    reference: RRef[Any] | None
    attribute: str | None


def _merges(weights: Sequence[Weight], numbers: Any) -> dict[int, tuple[LayerMerge, str]]:
    own = {number: merge for number in numbers if (merge := weights[number].merge)}
    sendable = {layer: layer.sendable() for layer, _ in own.values()}
    return {number: (sendable[layer], name) for number, (layer, name) in own.items()}


def _start_sender(
    references: dict[int, RRef[torch.Tensor]],
    merges: dict[int, tuple[LayerMerge, str]],
    offer: Offer,
    addresses: list[_TargetAddress],
    timeout: float,
    earlier: RRef[SourceMemory] | None,
    snapshot: bool,
) -> tuple[RRef[PushShare], RRef[SourceMemory]]:
    weights, latest = list(map(_elsewhere, offer.entries)), dict[LayerMerge, Any]()
    for number, tensor in zip(references, real_tensors(references.values()), strict=True):
        shards = [(Box.whole(tensor.shape), tensor)]
        weights[number] = Weight(offer.entries[number].names, tensor, shards, merges.get(number))
    for layer, _ in merges.values():
        layer.latest = latest
    for device in devices_of(weights):
        wait_for_all_streams(device)  # its last step may have run on any stream
    targets, roster = [], current_worker().agent.roster
    for worker, *rest in addresses:
        with contextlib.suppress(RpcError):  # the caller finds it lost too
            targets.append(Target(roster.find(worker), *rest))  # type: ignore[arg-type]
    kept = earlier or RRef(SourceMemory())
    with torch.no_grad():
        return RRef(PushShare(weights, offer, targets, timeout, kept.local_value(), snapshot)), kept


def _elsewhere(entry: StateEntry) -> Weight:
    return Weight(entry.names, torch.empty(entry.shape, dtype=entry.dtype, device="meta"), [])


def _checksums_of(weights: Sequence[Weight]) -> Checksums:
    parts = [(weight, box) for weight in weights for box, _ in weight.shards if box.numel()]
    found = checksum_each(weight.part(box) for weight, box in parts)
    return {(weight.names[0], box): each for (weight, box), each in zip(parts, found, strict=True)}


def _joined(parts: Sequence[Checksums]) -> Checksums:
    return {key: value for each in parts for key, value in each.items()}
