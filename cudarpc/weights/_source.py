"""The source's side of a push: it asks the targets to hold their calls, and sends to them in rounds.

A round is for the targets that are ready. So one that is busy or frozen does not keep the others idle.

Weights on a device go in large buckets on that device, as the tensors of ordinary calls. Others go in small
buckets, which stay in the processor's cache, and which targets on this host read from one file in memory.
"""

import contextlib
import functools
import queue
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, describe
from cudarpc._base.memory_files import MemoryFile
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._devices.ring import Ring
from cudarpc._devices.snapshot import mark_private
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import plain
from cudarpc.agent import Peer
from cudarpc.futures import CUDAFuture
from cudarpc.futures._blocking import block
from cudarpc.futures._inspection import exception_of, on_settled
from cudarpc.weights import _target
from cudarpc.weights._buckets import changed, checksums_of, pack, room_on, size_of
from cudarpc.weights._pieces import Piece, fill_buckets
from cudarpc.weights._relays import WINDOW, Delivery, Schedule
from cudarpc.weights._shards import Senders
from cudarpc.weights._state import Weight
from cudarpc.weights._target import Acceptance, Key, Offer, Relay, Version
from cudarpc.weights._versions import Checksums

BUCKET_BYTES = 4 << 20
"""In host memory, and at least. For all the senders together, since a target takes from all at once."""
_FAR_BUCKET_BYTES = 64 << 20  # a relay passes on only whole buckets
_PAGE = 4096
_FIRST_ROUND_SECONDS = 0.5

_last_rooms: weakref.WeakKeyDictionary[Peer, int] = weakref.WeakKeyDictionary()
"""What each worker had room for at the last push, so that buckets seldom have to be cut twice."""


class Target:
    """A module on the worker `peer`, as the source sees it. Without `reference`, that worker is pulling."""

    def __init__(self, peer: Peer, key: Key, reference: RRef[Any] | None, attribute: str | None) -> None:
        self.peer = peer
        self.key = key
        self.reference = reference
        self.attribute = attribute
        self.acceptance: Acceptance | None = None
        self.error: BaseException | None = None
        self.done = False


class Push:
    """One sender's part in a push. With gradients off. `timeout` is for each call that it makes.

    It sends the values that the weights have when it is made, or raises: it takes their checksums then, and
    checks each bucket against those. So all rounds, and all the ranks of a sharded source, agree.
    """

    def __init__(
        self,
        weights: list[Weight],
        senders: Senders,
        targets: Sequence[Target],
        timeout: float,
    ) -> None:
        self._agent = current_worker().agent
        self._weights = weights
        self._senders = senders
        self._sender = senders.position
        self._targets = targets
        self._timeout = timeout
        self._boxes = [
            (number, box, weight.tensor.element_size())
            for number, weight in enumerate(weights)
            if senders.sends(weight.tensor)
            for box, _ in weight.shards
        ]
        self._device = device = _main_device(weights)
        reaches = self._agent.devices.reaches
        self._by_device = {each for each in targets if device and reaches(each.peer, device, request=True)}
        self._room = room_on([device], weights) if device and self._by_device else 0
        self._cut(self._capacity_for(targets))
        self._calls: dict[CUDAFuture[Any], tuple[Target, Callable[[Any], object]]] = {}
        self._answered: TimedQueue[CUDAFuture[Any]] = TimedQueue()

    def _capacity_for(self, targets: Sequence[Target]) -> int:
        """The size of bucket for which this worker and `targets` have room, as far as is known."""
        total, room, host = self._senders.total, self._room, self._agent.roster.me.host_id
        for target in targets:
            accepted = target.acceptance
            theirs = accepted.room if accepted else _last_rooms.get(target.peer, self._room * total)
            if target not in self._by_device:
                theirs = 0
            elif target.peer.member.host_id != host:
                theirs = min(theirs, _FAR_BUCKET_BYTES)
            room = min(room, theirs // total)
        limits = (target.peer.max_message_bytes // 2 for target in targets)
        return max(_PAGE, min([max(room, BUCKET_BYTES // total), *limits]) // _PAGE * _PAGE)

    def _cut(self, capacity: int) -> None:
        self._capacity = capacity
        self._buckets = list(fill_buckets(self._boxes, capacity))
        self.checksums = self._checksums_of(self._buckets)
        self._packed: dict[tuple[int, bool], tuple[int, torch.Tensor]] = {}
        """For each place in the window, on the device and in the ring: the bucket that is there."""

    def _cut_smaller(self, capacity: int) -> None:
        """The old checksums are read again after the new ones are taken, and so vouch for those."""
        buckets, expected = self._buckets, self.checksums
        self._cut(capacity)
        for (name, box), found in self._checksums_of(buckets).items():
            if found != expected[name, box]:
                raise changed(name)

    def _checksums_of(self, buckets: list[list[Piece]]) -> Checksums:
        return {key: value for each in buckets for key, value in checksums_of(self._weights, each).items()}

    def run(self, version: Version) -> None:
        """Afterwards each target is `done`, or has an `error`."""
        offer = Offer(self._senders, version, [weight.entry() for weight in self._weights])
        cause = "The push was interrupted"
        file = MemoryFile(WINDOW * min(self._capacity, max(BUCKET_BYTES, _PAGE)))
        self._ring = Ring.over(file.memory, WINDOW)
        try:
            self._agent.roster.connect(target.peer for target in self._targets)
            for target in self._targets:
                shares_memory = (
                    target.peer.lane.shares_memory or target.peer.name == self._agent.roster.me.name
                )
                ring = file.address if shares_memory else None
                arguments = (target.reference, target.attribute, offer, ring)
                self._call(target, _target.hold, arguments, functools.partial(self._accepted, target))
            waiting, grace = list(self._targets), _FIRST_ROUND_SECONDS
            while waiting := [target for target in waiting if target.error is None]:
                ready = self._await_ready(waiting, grace)
                self._send_round(ready)
                waiting = [target for target in waiting if target not in ready]
                # A round costs the source a copy of the model. But a busy target may wait for a held one.
                grace = (self._timeout or self._agent.options.dead_after) / 2
            while self._calls:
                self._take_answers(None)
        except RpcError as error:
            cause = describe(error)
            raise
        finally:
            file.close()
            self._packed.clear()
            for target in self._targets:
                if not target.done:
                    self._fail(target, RpcError(cause))

    def _accepted(self, target: Target, acceptance: Acceptance) -> None:
        for first, *others in acceptance.tied:
            for other in others:
                if not _equal(self._weights[first], self._weights[other]):
                    names = f"{self._weights[first].names[0]!r} and {self._weights[other].names[0]!r}"
                    self._fail(
                        target, ValueError(f"{names} are tied in the target, and differ in the source")
                    )
                    return
        target.acceptance, _last_rooms[target.peer] = acceptance, acceptance.room

    def _await_ready(self, waiting: list[Target], grace: float) -> list[Target]:
        """Until all have answered, or one has been ready for `grace` seconds."""
        deadline = None
        while True:
            ready = [target for target in waiting if target.acceptance and not target.error]
            if all(target.acceptance or target.error for target in waiting):
                return ready
            deadline = (deadline or time.monotonic() + grace) if ready else None
            if not self._take_answers(deadline):
                return ready

    def _send_round(self, targets: list[Target]) -> None:
        if (capacity := self._capacity_for(targets)) < self._capacity:
            self._cut_smaller(capacity)
        near = [
            number for number, each in enumerate(targets) if each.acceptance and each.acceptance.reads_ring
        ]
        far = [number for number in range(len(targets)) if number not in near]
        schedule = Schedule(len(self._buckets), near, far)
        while True:
            for number, target in enumerate(targets):
                if target.error is not None:
                    schedule.drop(number)
            if schedule.finished():
                break
            for delivery in schedule.due():
                self._deliver(schedule, delivery, targets)
            self._take_answers(None)
        for target in targets:
            self._call(target, _target.finish, (self._sender,), functools.partial(_mark_done, target))

    def _deliver(self, schedule: Schedule, delivery: Delivery, targets: list[Target]) -> None:
        target, timeout = targets[delivery.target], self._timeout
        origin: slice | torch.Tensor | Relay
        if delivery.relay is not None:
            relay = targets[delivery.relay]
            origin = Relay(relay.peer.name, relay.key, timeout)
            timeout *= 2  # so that a frozen relay does not fail the target that waits for it
        elif target in self._by_device:
            origin = self._bucket(delivery.bucket, on_device=True)
        else:
            origin = bucket = self._bucket(delivery.bucket, on_device=False)
            if target.acceptance and target.acceptance.reads_ring:
                origin = slice(start := int(bucket.storage_offset()), start + len(bucket))
        arguments = (self._sender, delivery.bucket, schedule.oldest, self._buckets[delivery.bucket], origin)
        self._call(
            target,
            _target.write,
            arguments,
            lambda arrived: schedule.arrived(delivery) if arrived else schedule.missed(delivery),
            timeout,
        )

    def _bucket(self, number: int, on_device: bool) -> torch.Tensor:
        """Bucket `number`, packed once. The schedule's window is what keeps a slot from being reused."""
        place, pieces = (number % WINDOW, on_device), self._buckets[number]
        if place not in self._packed or self._packed[place][0] != number:
            self._packed.pop(place, None)
            if on_device:  # a new one, which nobody writes again, so that no call has to copy it
                bucket = mark_private(torch.empty(size_of(pieces), dtype=torch.uint8, device=self._device))
            else:
                bucket = self._ring.memory(number % WINDOW)[: size_of(pieces)]
            pack(self._weights, pieces, bucket, self.checksums)
            self._packed[place] = number, bucket
        return self._packed[place][1]

    def _call(
        self,
        target: Target,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        then: Callable[[Any], object],
        timeout: float | None = None,
    ) -> None:
        if target.error is not None:
            return
        request = (function, (target.key, *arguments), None)
        try:
            future = self._agent.caller.call(target.peer, request, timeout or self._timeout)
        except RpcError as error:
            future = CUDAFuture()
            future.set_exception(error)
        self._calls[future] = target, then
        on_settled(future, functools.partial(self._answered.put, future))

    def _take_answers(self, deadline: float | None) -> bool:
        """Wait for an answer, and act on all that have come. False if none has by `deadline`."""
        answers: list[CUDAFuture[Any]] = []

        def take(_blocking: bool, seconds: float) -> bool:
            with contextlib.suppress(queue.Empty):
                answers.append(self._answered.get(seconds))
            return bool(answers)

        if not block(take, None if deadline is None else max(0.0, deadline - time.monotonic())):
            return False
        while not self._answered.empty():
            take(False, 0)
        for future in answers:
            error = exception_of(future)
            if future in self._calls:
                target, then = self._calls.pop(future)
                if error is None:
                    then(future.value())
                else:
                    self._fail(target, error)
        return True

    def _fail(self, target: Target, error: BaseException) -> None:
        if target.error is not None:
            return
        target.error = error
        for future in [future for future, (each, _) in self._calls.items() if each is target]:
            del self._calls[future]
            future.cancel()
            exception_of(future)
        with contextlib.suppress(RpcError):  # nobody waits for it, since the target may be frozen
            request = (_target.abort, (target.key, self._agent.roster.me.name, describe(error)), None)
            aborted = self._agent.caller.call(target.peer, request, 0)
            on_settled(aborted, functools.partial(exception_of, aborted))


def _main_device(weights: Sequence[Weight]) -> torch.device | None:
    """The device that holds most of the weights' bytes, unless that is the CPU."""
    held: Counter[torch.device] = Counter()
    for weight in weights:
        for box, tensor in weight.shards:
            held[tensor.device] += box.numel() * tensor.element_size()
    return next((device for device, _ in held.most_common(1) if device.type != "cpu"), None)


def _mark_done(target: Target, _answer: None) -> None:
    target.done = True


def _equal(one: Weight, other: Weight) -> bool:
    return [box for box, _ in one.shards] == [box for box, _ in other.shards] and all(
        torch.equal(plain(ours), plain(theirs).to(ours.device))
        for (_, ours), (_, theirs) in zip(one.shards, other.shards, strict=True)
    )
