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
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, RpcTimeoutError, describe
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
from cudarpc.weights._buckets import changed, checksums_of, pack, room_on, size_of, with_checksums
from cudarpc.weights._deltas import DEPTHS, Baseline, Delta, DeltaEncoder, Holding
from cudarpc.weights._messages import Acceptance, Key, Mode, Offer, Relay
from cudarpc.weights._order import QueuePlace
from cudarpc.weights._pieces import Piece, PlainPiece, fill_buckets, to_plain
from cudarpc.weights._relays import WINDOW, Delivery, Schedule
from cudarpc.weights._rings import leave_file, take_file
from cudarpc.weights._state import Weight
from cudarpc.weights._versions import Checksums

BUCKET_BYTES = 8 << 20
"""In host memory, and at least. For all the senders together, since a target takes from all at once."""
_FAR_BUCKET_BYTES = 64 << 20  # a relay passes on only whole buckets
_PAGE = 4096
_FIRST_ROUND_SECONDS = 0.5

_last_rooms: weakref.WeakKeyDictionary[Peer, int] = weakref.WeakKeyDictionary()
"""What each worker had room for at the last push, so that buckets seldom have to be cut twice."""


class Target:
    """A module on the worker `peer`, as the source sees it. Without `reference`, that worker expects it."""

    def __init__(self, peer: Peer, key: Key, reference: RRef[Any] | None, attribute: str | None) -> None:
        self.peer = peer
        self.key = key
        self.reference = reference
        self.attribute = attribute
        self.queue_place: QueuePlace | None = None
        self.acceptance: Acceptance
        self.has_accepted = False
        self.is_near = False
        """Whether it takes each bucket from the source, with which it shares memory."""
        self.lacking: set[int] = set()
        """The buckets that it has yet to get right."""
        self.parts: list[Target] = []
        """If it is a split model, the other workers' shares."""
        self.model: Target | None = None
        """The model that it is a part of."""
        self.error: BaseException | None = None
        self.done = False

    def with_parts(self) -> list["Target"]:
        return [self, *self.parts]

    def is_ready(self) -> bool:
        return self.error is None and all(each.has_accepted for each in self.with_parts())


class _Feed:
    """The targets that take the same weights, and so can pass buckets on to one another."""

    def __init__(self, targets: list[Target], buckets: int) -> None:
        self.targets = targets
        near = [number for number, each in enumerate(targets) if each.is_near]
        far = [number for number in range(len(targets)) if number not in near]
        self.schedule = Schedule(buckets, near, far, set[int]().union(*(each.lacking for each in targets)))
        self.holdings: defaultdict[int, set[Holding]] = defaultdict(set)
        for target in targets:
            for number, holdings in target.acceptance.needs.holdings.items():
                self.holdings[number].update(holdings)
        self.deltas: dict[int, tuple[int, Delta | None]] = {}
        """For each place in the window: a bucket's number, and what is sent in its place."""

    def finished(self) -> bool:
        for number, target in enumerate(self.targets):
            if target.error is not None:
                self.schedule.drop(number)
        return self.schedule.finished()


class Push:
    """One sender's part in a push. With gradients off. `timeout` is for each call that it makes.

    It sends the values that the weights have when it is made, or raises: it takes their checksums then, and
    checks each bucket against those. So all rounds, and all the ranks of a sharded source, agree.
    Weights that are private, as those of a snapshot are, need no such check.
    """

    def __init__(
        self,
        weights: list[Weight],
        offer: Offer,
        targets: Sequence[Target],
        timeout: float,
        baseline: Baseline,
        is_private: bool,
    ) -> None:
        self._agent = current_worker().agent
        self._weights = weights
        self._offer = offer
        self._sender = offer.senders.position
        self._targets = targets
        self._timeout = timeout
        self._baseline = baseline
        self._encoder = DeltaEncoder(baseline, offer.entries)
        self._is_private = is_private
        self._boxes = [
            (number, box, tensor.element_size())
            for number, weight in enumerate(weights)
            for box, tensor in weight.shards
        ]
        # A delta is found in host memory, where the baseline is.
        self._device = device = None if offer.mode.delta else _main_device(weights)
        self._room = room_on([device], weights) if device and any(map(self._by_device, targets)) else 0
        self._cut(self._capacity_for(targets))
        self._file: MemoryFile | None = None
        self._calls: dict[CUDAFuture[Any], tuple[Target, Callable[[Any], object]]] = {}
        self._answered: TimedQueue[CUDAFuture[Any] | str] = TimedQueue()

    def _by_device(self, target: Target) -> bool:
        return self._device is not None and self._agent.devices.reaches(
            target.peer, self._device, request=True
        )

    def _capacity_for(self, targets: Sequence[Target]) -> int:
        """The size of bucket for which this worker and `targets` have room, as far as is known."""
        total, room, host = self._offer.senders.total, self._room, self._agent.roster.me.host_id
        for target in targets:
            theirs = _last_rooms.get(target.peer, self._room * total)
            if target.has_accepted:
                theirs = target.acceptance.needs.room
            if not self._by_device(target):
                theirs = 0
            elif target.peer.member.host_id != host:
                theirs = min(theirs, _FAR_BUCKET_BYTES)
            room = min(room, theirs // total)
        limits = (target.peer.max_message_bytes // 2 for target in targets)
        return max(_PAGE, min([max(room, BUCKET_BYTES // total), *limits]) // _PAGE * _PAGE)

    def _cut(self, capacity: int) -> None:
        self._capacity = capacity
        self._buckets = list(fill_buckets(self._boxes, capacity))
        self.checksums = {} if self._is_private else self._checksums_of(self._buckets)
        self._plain_pieces: dict[int, list[PlainPiece]] = {}
        self._packed: dict[tuple[int, bool], tuple[int, torch.Tensor]] = {}
        """For each place in the window, on the device and in the ring: the bucket that is there."""

    def _cut_smaller(self, capacity: int) -> None:
        """The old checksums are read again after the new ones are taken, and so vouch for those."""
        buckets, expected = self._buckets, self.checksums
        self._cut(capacity)
        for (name, box), found in self._checksums_of(buckets).items() if expected else ():
            if found != expected[name, box]:
                raise changed(name)

    def _checksums_of(self, buckets: list[list[Piece]]) -> Checksums:
        return {key: value for each in buckets for key, value in checksums_of(self._weights, each).items()}

    def run(self, mode: Mode) -> None:
        """Afterwards each target is `done`, or has an `error`."""
        boxes = [(number, box) for number, box, _ in self._boxes] if mode.loader else []
        self._offer = self._offer._replace(mode=mode, boxes=boxes)
        cause = "The push was interrupted"
        try:
            self._agent.roster.connect(target.peer for target in self._targets)
            for target in self._targets:
                if target.queue_place and (turn := target.queue_place.turn()):
                    self._expect(turn, target, functools.partial(self._hold, target))
                else:
                    self._hold(target)
            # A loader makes ranks wait for each other, so they must all have the same rounds.
            in_one_round = mode.loader is not None and self._offer.senders.total > 1
            waiting, grace = list(self._targets), _FIRST_ROUND_SECONDS
            while waiting := [target for target in waiting if target.error is None]:
                ready = self._await_ready(waiting, None if in_one_round else grace)
                self._send_round(ready)
                waiting = [target for target in waiting if target not in ready]
                # A round costs the source a copy of the model. But a busy target may wait for a held one.
                grace = (self._timeout or self._agent.options.dead_after) / 2
            while self._calls:
                self._take_answers(None)
        except Exception as error:
            cause = describe(error)
            raise
        finally:
            self._packed.clear()
            if self._file and all(target.done for target in self._targets):
                leave_file(self._agent, self._file)
            elif self._file:
                self._file.close()
            for target in self._targets:
                if not target.done:
                    self._fail(target, RpcError(cause))

    def interrupt(self, cause: str) -> None:
        """From any thread: make `run` raise."""
        self._answered.put(cause)

    def _hold(self, target: Target, _turn: None = None) -> None:
        shares_memory = target.peer.lane.shares_memory or target.peer.name == self._agent.roster.me.name
        target.is_near = shares_memory and self._by_device(target)
        ring = self._host_file().address if shares_memory and not target.is_near else None
        arguments = (target.reference, target.attribute, self._offer, ring)
        self._call(target, _target.hold, arguments, functools.partial(self._accepted, target))

    def _host_file(self) -> MemoryFile:
        if self._file is None:
            self._file = take_file(self._agent, WINDOW * max(BUCKET_BYTES, _PAGE))
        return self._file

    @functools.cached_property
    def _ring(self) -> Ring:
        return Ring.over(self._host_file().memory, WINDOW)

    def _accepted(self, target: Target, acceptance: Acceptance) -> None:
        for first, *others in acceptance.needs.tied:
            for other in others:
                if not _equal(self._weights[first], self._weights[other]):
                    names = f"{self._weights[first].names[0]!r} and {self._weights[other].names[0]!r}"
                    self._fail(
                        target, ValueError(f"{names} are tied in the target, and differ in the source")
                    )
                    return
        target.acceptance, target.has_accepted = acceptance, True
        target.is_near |= acceptance.reads_ring
        _last_rooms[target.peer] = acceptance.needs.room
        try:
            for worker, key in acceptance.needs.parts:
                target.parts.append(Target(self._agent.roster.find(worker), key, None, None))
        except RpcError as error:
            self._fail(target, error)
            return
        self._agent.roster.connect(part.peer for part in target.parts)
        for part in target.parts:
            part.model = target
            self._hold(part)

    def _await_ready(self, waiting: list[Target], grace: float | None) -> list[Target]:
        """Until all have answered, or one has been ready for `grace` seconds."""
        deadline = None
        while True:
            ready = [target for target in waiting if target.is_ready()]
            if len(ready) == sum(target.error is None for target in waiting):
                return ready
            deadline = (deadline or time.monotonic() + grace) if ready and grace is not None else None
            if not self._take_answers(deadline):
                return ready

    def _send_round(self, models: list[Target]) -> None:
        targets = [each for model in models for each in model.with_parts()]
        if (capacity := self._capacity_for(targets)) < self._capacity:
            self._cut_smaller(capacity)
        for target in targets:
            wanted = target.acceptance.needs.wanted
            target.lacking = {
                number
                for number, pieces in enumerate(self._buckets)
                if any(p.weight in wanted for p in pieces)
            }
        for model in filter(self._takes_all_at_once, models):
            self._finish(model, (self._pieces_of(0), self._bucket(0, on_device=True)))
            model.lacking, models = set(), [each for each in models if each is not model]
        if self._offer.mode.delta:
            entries = self._offer.entries
            self._baseline.fit([(entries[p.weight].names[0], p.box) for each in self._buckets for p in each])
        for depth in (*DEPTHS, 0) if self._offer.mode.delta else (0,):
            self._send_lacking([each for each in targets if each.lacking and not each.error], depth)
            for model in [each for each in models if not any(part.lacking for part in each.with_parts())]:
                models = [each for each in models if each is not model]
                for target in model.parts or [model]:
                    self._finish(target)

    def _takes_all_at_once(self, model: Target) -> bool:
        """Whether its one bucket can go with `finish`: nobody fetches that from it, or reuses its memory."""
        is_plain = not model.parts and self._offer.mode.loader is None
        is_one_bucket = len(self._buckets) == 1 and bool(model.lacking)
        return is_one_bucket and is_plain and model.is_near and self._by_device(model)

    def _send_lacking(self, targets: list[Target], depth: int) -> None:
        """As deltas that go `depth` pushes back, or with 0 whole."""
        alike = defaultdict(list)
        for target in targets:
            alike[target.acceptance.needs.wanted].append(target)
        feeds = [_Feed(each, len(self._buckets)) for each in alike.values()]
        while feeds := [feed for feed in feeds if not feed.finished()]:
            window = min(feed.schedule.oldest for feed in feeds)
            for feed in feeds:
                for delivery in feed.schedule.due(window):
                    self._deliver(feed, delivery, depth)
            self._take_answers(None)

    def _deliver(self, feed: _Feed, delivery: Delivery, depth: int) -> None:
        target, timeout, number = feed.targets[delivery.target], self._timeout, delivery.bucket
        origin: int | _target.Content | Relay
        if delivery.relay is not None:
            relay = feed.targets[delivery.relay]
            origin = Relay(relay.peer.name, relay.key, timeout)
            timeout *= 2  # so that a frozen relay does not fail the target that waits for it
        elif depth and (delta := self._delta(feed, number, depth)):
            origin = delta
        elif self._by_device(target):
            origin = self._bucket(number, on_device=True)
        else:
            origin = bucket = self._bucket(number, on_device=False)
            if target.acceptance.reads_ring:
                origin = int(bucket.storage_offset())

        def arrived(arrival: _target.Arrival) -> None:
            (feed.schedule.missed if arrival == "missed" else feed.schedule.arrived)(delivery)
            if arrival == "written":
                target.lacking.discard(number)
            else:
                target.lacking.add(number)

        arguments = (self._sender, number, feed.schedule.oldest, self._pieces_of(number), origin)
        self._call(target, _target.write, arguments, arrived, timeout)

    def _pieces_of(self, number: int) -> list[PlainPiece]:
        if number not in self._plain_pieces:
            pieces = with_checksums(self._weights, self._buckets[number], self.checksums)
            self._plain_pieces[number] = to_plain(pieces)
        return self._plain_pieces[number]

    def _delta(self, feed: _Feed, number: int, depth: int) -> Delta | None:
        if feed.deltas.get(place := number % WINDOW, (None,))[0] != number:
            bucket = self._bucket(number, on_device=False)
            feed.deltas[place] = (
                number,
                self._encoder.encode(self._buckets[number], bucket, feed.holdings, depth),
            )
        return feed.deltas[place][1]

    def _finish(
        self, target: Target, only_bucket: object = None, progress: int = -1, since: float = 0
    ) -> None:
        """It may have to wait for other senders or for its loader, for as long as those get on."""

        def answered(now: int | None) -> None:
            if now is None:
                self._done(target)
            elif now != progress:
                self._finish(target, None, now, time.monotonic())
            elif time.monotonic() - since < self._timeout / 2:
                self._finish(target, None, progress, since)
            else:
                self._fail(target, RpcTimeoutError(f"The push got no further for {self._timeout:g} s"))

        self._call(target, _target.finish, (self._sender, self._timeout / 2 or None, only_bucket), answered)

    def _done(self, target: Target) -> None:
        target.done = True
        if target.queue_place:
            target.queue_place.end()
        if target.model and all(part.done for part in target.model.parts):
            self._finish(target.model)

    def _bucket(self, number: int, on_device: bool) -> torch.Tensor:
        """Bucket `number`, packed once. The schedule's window is what keeps a slot from being reused."""
        place, pieces = (number % WINDOW, on_device), self._buckets[number]
        if place not in self._packed or self._packed[place][0] != number:
            self._packed.pop(place, None)
            if on_device:  # a new one, which nobody writes again, so that no call has to copy it
                bucket = mark_private(torch.empty(size_of(pieces), dtype=torch.uint8, device=self._device))
            else:
                bucket = self._ring.memory(number % WINDOW)[: size_of(pieces)]
            pack(self._weights, pieces, bucket, None if self._is_private else self.checksums)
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
        self._expect(future, target, then)

    def _expect(self, future: CUDAFuture[Any], target: Target, then: Callable[[Any], object]) -> None:
        self._calls[future] = target, then
        on_settled(future, functools.partial(self._answered.put, future))

    def _take_answers(self, deadline: float | None) -> bool:
        """Wait for an answer, and act on all that have come. False if none has by `deadline`."""
        answers: list[CUDAFuture[Any] | str] = []

        def take(_blocking: bool, seconds: float) -> bool:
            with contextlib.suppress(queue.Empty):
                answers.append(self._answered.get(seconds))
            return bool(answers)

        if not block(take, None if deadline is None else max(0.0, deadline - time.monotonic())):
            return False
        while not self._answered.empty():
            take(False, 0)
        for future in answers:
            if isinstance(future, str):
                raise RpcError(future)
            error = exception_of(future)
            if future in self._calls:
                target, then = self._calls.pop(future)
                if error is None:
                    then(future.value())
                else:
                    self._fail(target, error)
        return True

    def _fail(self, target: Target, error: BaseException) -> None:
        """A split model fails with any of its parts, and aborts the others itself."""
        if (target := target.model or target).error is not None:
            return
        for each in target.with_parts():
            each.error = error
        for future in [future for future, (each, _) in self._calls.items() if target in (each, each.model)]:
            del self._calls[future]
            future.cancel()
            exception_of(future)
        with contextlib.suppress(RpcError):  # nobody waits for it, since the target may be frozen
            request = (_target.abort, (target.key, self._agent.roster.me.name, describe(error)), None)
            aborted = self._agent.caller.call(target.peer, request, 0)
            on_settled(aborted, functools.partial(exception_of, aborted))
        if target.queue_place:
            target.queue_place.end()


def _main_device(weights: Sequence[Weight]) -> torch.device | None:
    """The device that holds most of the weights' bytes, unless that is the CPU."""
    held: Counter[torch.device] = Counter()
    for weight in weights:
        for box, tensor in weight.shards:
            held[tensor.device] += box.numel() * tensor.element_size()
    return next((device for device, _ in held.most_common(1) if device.type != "cpu"), None)


def _equal(one: Weight, other: Weight) -> bool:
    return [box for box, _ in one.shards] == [box for box, _ in other.shards] and all(
        torch.equal(ours := plain(one.part(box)), plain(other.part(box)).to(ours.device))
        for box, _ in one.shards
    )
