"""The source's side of a push: it asks the targets to hold their calls, and sends to them in rounds.

A round is for the targets that are ready. So one that is busy or frozen does not keep the others idle.
"""

import contextlib
import functools
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, describe
from cudarpc._base.memory_files import MemoryFile
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._devices.ring import Ring
from cudarpc._rpc.refs.rref import RRef
from cudarpc._tensors import checksum, plain
from cudarpc.agent import Peer
from cudarpc.futures import CUDAFuture
from cudarpc.futures._blocking import block
from cudarpc.futures._inspection import exception_of, on_settled
from cudarpc.weights import _target
from cudarpc.weights._buckets import pack
from cudarpc.weights._pieces import fill_buckets
from cudarpc.weights._relays import WINDOW, Delivery, Schedule
from cudarpc.weights._shards import Senders
from cudarpc.weights._state import Weight
from cudarpc.weights._target import Acceptance, Key, Offer, Relay, Version
from cudarpc.weights._versions import Checksums

BUCKET_BYTES = 4 << 20
"""For all the senders of a push together, since a target takes from all at once."""
_PAGE = 4096
_FIRST_ROUND_SECONDS = 0.5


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
        limit = min([BUCKET_BYTES // senders.total, *(each.peer.max_message_bytes // 2 for each in targets)])
        self._capacity = max(_PAGE, limit // _PAGE * _PAGE)
        boxes = (
            (number, box, weight.tensor.element_size())
            for number, weight in enumerate(weights)
            if senders.sends(weight.tensor)
            for box, _ in weight.shards
        )
        self._buckets = list(fill_buckets(boxes, self._capacity))
        self.checksums: Checksums = {
            (weights[number].names[0], box): checksum(weights[number].part(box))
            for bucket in self._buckets
            for number, box, _, _ in bucket
        }
        self._calls: dict[CUDAFuture[Any], tuple[Target, Callable[[Any], object]]] = {}
        self._answered: TimedQueue[CUDAFuture[Any]] = TimedQueue()
        self._in_ring: dict[int, int] = {}
        """The bucket in each slot."""

    def run(self, version: Version) -> None:
        """Afterwards each target is `done`, or has an `error`."""
        offer = Offer(self._senders, version, [weight.entry() for weight in self._weights])
        cause = "The push was interrupted"
        file = MemoryFile(WINDOW * self._capacity)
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
        target.acceptance = acceptance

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
        elif target.acceptance and target.acceptance.reads_ring:
            bucket = self._packed(delivery.bucket)
            origin = slice(start := int(bucket.storage_offset()), start + len(bucket))
        else:
            origin = self._bucket_for(target.peer, delivery.bucket)
        arguments = (self._sender, delivery.bucket, schedule.oldest, self._buckets[delivery.bucket], origin)
        self._call(
            target,
            _target.write,
            arguments,
            lambda arrived: schedule.arrived(delivery) if arrived else schedule.missed(delivery),
            timeout,
        )

    def _size_of(self, number: int) -> int:
        last = self._buckets[number][-1]
        return last.offset + last.nbytes

    def _packed(self, number: int) -> torch.Tensor:
        """Bucket `number`, in the ring. The schedule's window is what keeps its slot from being reused."""
        slot = number % WINDOW
        bucket = self._ring.memory(slot)[: self._size_of(number)]
        if self._in_ring.get(slot) != number:
            pack(self._weights, self._buckets[number], bucket, self.checksums)
            self._in_ring[slot] = number
        return bucket

    def _bucket_for(self, peer: Peer, number: int) -> torch.Tensor:
        """On the weights' device if it can travel from there, so that it takes the fastest way."""
        pieces = self._buckets[number]
        device = self._weights[pieces[0].weight].shards[0][1].device
        if device.type == "cpu" or not self._agent.devices.reaches(peer, device, request=True):
            return self._packed(number)
        bucket = torch.empty(self._size_of(number), dtype=torch.uint8, device=device)
        pack(self._weights, pieces, bucket, self.checksums)
        return bucket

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


def _mark_done(target: Target, _answer: None) -> None:
    target.done = True


def _equal(one: Weight, other: Weight) -> bool:
    return [box for box, _ in one.shards] == [box for box, _ in other.shards] and all(
        torch.equal(plain(ours), plain(theirs).to(ours.device))
        for (_, ours), (_, theirs) in zip(one.shards, other.shards, strict=True)
    )
