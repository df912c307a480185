"""The target's side of a push: the functions that a source calls, and the update that they work on.

`hold` waits until every sender has come and the calls on the target have ended, and checks the names.
`write` takes one bucket. `finish`, from the last sender, sets the version and lets calls in again. It brings
the bucket along if that is the only one.
An update that does not get that far is aborted, by its source or by that worker's loss.
"""

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import CallCancelledError, RpcError, WorkerLostError, describe
from cudarpc._base.memory_files import MemoryFileAddress
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.turns import Turns
from cudarpc._tensors import Box
from cudarpc.agent import Agent, Peer, WorkerCall, running_call
from cudarpc.futures._inspection import wait_settled
from cudarpc.futures._promise import Promise
from cudarpc.weights._buckets import size_of
from cudarpc.weights._deltas import Delta
from cudarpc.weights._loaders import LoaderSink
from cudarpc.weights._messages import Acceptance, Key, Offer, Relay
from cudarpc.weights._pieces import Piece, PlainPiece, from_plain
from cudarpc.weights._remote import real_tensors
from cudarpc.weights._sinks import ModuleSink, TensorSink, WeightSink, claimed
from cudarpc.weights._state import Weight, find, require_module
from cudarpc.weights._versions import Checksums

Content = torch.Tensor | Delta
Arrival = Literal["written", "stale", "missed"]
"""A delta is stale if it does not fit what the target holds. A bucket is missed if its relay fails."""


class _Inlet:
    """What an update keeps for one sender."""

    def __init__(self, peer: Peer, offer: Offer, ring: MemoryFileAddress | None) -> None:
        self.peer = peer
        self.offer = offer
        self.ring = ring and ring.open()
        self.kept: dict[int, Content] = {}
        """Buckets that other targets may fetch."""
        self.finished = False


class Update:
    """One push into one target, which `locate` finds once `turns` has given it an exclusive turn."""

    def __init__(self, key: Key, locate: Callable[[], object], turns: Turns | None) -> None:
        self.key = key
        self.inlets: dict[int, _Inlet] = {}
        self._steps = 0
        self._locate = locate
        self._turns = turns
        self._lock = threading.Lock()
        self._admitted: Promise[None] = Promise()
        self._ended: Promise[None] = Promise()
        self._held = contextlib.ExitStack()
        self._sink: WeightSink | None = None

    def join(self, peer: Peer, offer: Offer, ring: MemoryFileAddress | None) -> None:
        with self._lock:
            self._require_open()
            for inlet in self.inlets.values():
                for name, other, own in zip(offer.mode._fields, inlet.offer.mode, offer.mode, strict=True):
                    if other != own:
                        raise ValueError(f"One rank pushes {name} {other}, and another {own}")
            self.inlets[offer.senders.position] = _Inlet(peer, offer, ring)
            self._steps += 1
            if len(self.inlets) < offer.senders.total:
                return
            admit = functools.partial(self._admitted.settle_result, None)
            if self._turns is None:
                admit()
            else:
                self._turns.take(admit, exclusive=True)
                self._held.callback(self._turns.leave, admit, exclusive=True)

    def accept(self, sender: int) -> Acceptance:
        self._admitted.future.wait()
        with self._lock, torch.no_grad():
            self._require_open()
            inlet = self.inlets[sender]
            self._sink = self._sink or self._open(inlet.offer)
            return Acceptance(inlet.ring is not None, self._sink.accept(inlet.offer))

    def write(self, inlet: _Inlet, pieces: Sequence[Piece], content: Content) -> Arrival:
        if sink := self._sink:
            sink.make_room(pieces)
        with self._lock:
            self._require_open()
            assert sink is not None
            self._steps += 1
            return "written" if sink.write(inlet.offer, pieces, content) else "stale"

    def finish(self, sender: int, patience: float | None) -> int | None:
        """None once the push has ended. After `patience` seconds its progress, and the sender asks again."""
        with self._lock:
            if not self._ended.future.done() and not self.inlets[sender].finished:
                self.inlets[sender].finished = True
                if self._sink and all(inlet.finished for inlet in self.inlets.values()):
                    if self._sink.drains:  # on a thread, so that it ends even if the sender does not
                        threading.Thread(target=self._drain, args=(self._sink,), daemon=True).start()
                    else:
                        self._commit()
        if not wait_settled(self._ended.future, patience):
            return self.progress()
        return self._ended.future.wait()

    def progress(self) -> int:
        """It grows for as long as the push gets on."""
        return self._steps + (sink.progress() if (sink := self._sink) else 0)

    def depends_on(self, peer: Peer) -> bool:
        return any(inlet.peer is peer and not inlet.finished for inlet in list(self.inlets.values()))

    def abort(self, error: BaseException) -> None:
        """When this returns, nothing more is written."""
        with self._lock:
            if self._ended.future.done():
                return
            _note_failure(self.key, describe(error))
            try:
                if self._sink is not None:
                    self._sink.abort(error)
            finally:
                self._close()
                self._admitted.settle_exception(error, seen=True)
                self._ended.settle_exception(error, seen=True)

    def _open(self, offer: Offer) -> WeightSink:
        target, mode = self._locate(), offer.mode
        self._held.enter_context(claimed([target]))
        if mode.loader is not None:
            return LoaderSink(target, mode.loader, [each.offer for _, each in sorted(self.inlets.items())])
        open_part = functools.partial(_ask_for_part, self.key)
        return ModuleSink(require_module(target, "A target"), mode.adapters == "only", open_part)

    def _drain(self, sink: WeightSink) -> None:
        try:
            sink.drain()
            with self._lock:
                self._require_open()
                self._commit()
        except BaseException as error:
            self.abort(error)

    def _commit(self) -> None:
        assert self._sink is not None
        self._sink.commit(self.inlets[0].offer.mode.version)
        _completed.append(self.key)
        self._close()
        self._ended.settle_result(None)

    def _close(self) -> None:
        updates.pop(self.key, None)
        self.inlets, self._sink = {}, None
        self._held.close()

    def _require_open(self) -> None:
        if self._ended.future.done():
            self._ended.future.value()
            raise RpcError("This push has ended")


class PartUpdate(Update):
    """Of a split model's weights on this worker. The model's own update, on `opener`, holds its calls."""

    def __init__(self, key: Key, weights: list[Weight], opener: Peer) -> None:
        super().__init__(key, tuple, None)
        self._opener = opener
        self._sink = self._tensors = TensorSink(weights, partial=True)
        self._held.enter_context(claimed([weight.tensor for weight in weights]))

    def depends_on(self, peer: Peer) -> bool:
        return peer is self._opener or super().depends_on(peer)

    def checksums(self) -> Checksums:
        return self._tensors.checksums

    def give_up(self, reason: str) -> bool:
        """Returns whether anything was written."""
        self.abort(RpcError(reason))
        return self._tensors.is_written


def _ask_for_part(
    model: Key, worker: str, names: list[list[str]], tensors: list[RRef[Any]]
) -> tuple[Key, RRef[Any]]:
    key = model[0], model[1] + b"/" + worker.encode()
    return key, rpc_sync(worker, _open_part, (key, names, tensors))


def _open_part(key: Key, names: list[list[str]], references: list[RRef[Any]]) -> RRef[PartUpdate]:
    call = running_call.get()
    assert isinstance(call, WorkerCall)
    _watch_for_losses(current_worker().agent)
    pairs = zip(names, real_tensors(references), strict=True)
    weights = [Weight(own, tensor, [(Box.whole(tensor.shape), tensor)]) for own, tensor in pairs]
    update = updates[key] = PartUpdate(key, weights, call.peer)
    if call.cancelled:
        update.abort(CallCancelledError(f"Worker {call.peer.name!r} gave up its push"))
    return RRef(update)


updates: dict[Key, Update] = {}
_failures: OrderedDict[Key, str] = OrderedDict()
"""Why the last pushes broke off. A sender that comes late would otherwise wait for those that have left."""
_FAILURES_KEPT = 1024
_completed: deque[Key] = deque(maxlen=_FAILURES_KEPT)
"""A sender that waits for the others may ask once more after the end."""
_watched: weakref.WeakSet[Agent] = weakref.WeakSet()


def hold(
    key: Key, target: RRef[Any] | None, attribute: str | None, offer: Offer, ring: MemoryFileAddress | None
) -> Acceptance:
    """With no `target`, the update is one that `pull` or a split model has made."""
    call = running_call.get()
    assert isinstance(call, WorkerCall)
    _watch_for_losses(current_worker().agent)
    if target is None:
        update = _update(key)
    else:
        locate = functools.partial(find, target.local_value(), attribute)
        update = updates.setdefault(key, Update(key, locate, target._owned().turns))
    try:
        _require_unbroken(key)
        update.join(call.peer, offer, ring)
        if call.cancelled:  # the source gave up, or was lost, before there was an update to find
            raise CallCancelledError(f"Worker {call.peer.name!r} gave up its push")
        return update.accept(offer.senders.position)
    except BaseException as error:
        update.abort(error)
        raise


def write(
    key: Key,
    sender: int,
    number: int,
    keep_from: int,
    plain_pieces: list[PlainPiece],
    origin: int | Content | Relay,
) -> Arrival:
    """Take bucket `number` from an offset in the ring, the call itself or a relay."""
    update, pieces = _update(key), from_plain(plain_pieces)
    inlet = update.inlets[sender]
    for old in list(inlet.kept):
        if old < keep_from:
            inlet.kept.pop(old, None)
    if isinstance(origin, int):
        assert inlet.ring is not None
        return update.write(inlet, pieces, inlet.ring[origin : origin + size_of(pieces)])
    if isinstance(origin, Relay):
        try:
            bucket = rpc_sync(origin.worker, fetch, (origin.key, sender, number), timeout=origin.timeout)
        except RpcError:
            return "missed"
    else:
        bucket = origin
    inlet.kept[number] = bucket
    return update.write(inlet, pieces, bucket)


def fetch(key: Key, sender: int, number: int) -> Content:
    call, inlet = running_call.get(), _update(key).inlets.get(sender)
    bucket = inlet.kept.get(number) if inlet else None
    if not isinstance(call, WorkerCall) or bucket is None:
        raise RpcError("This target no longer has the bucket")
    if isinstance(bucket, Delta) or bucket.is_cpu:
        return bucket
    reaches = current_worker().agent.devices.reaches(call.peer, bucket.device, request=False)
    return bucket if reaches else bucket.cpu()


def finish(
    key: Key, sender: int, patience: float | None, only_bucket: tuple[list[PlainPiece], torch.Tensor] | None
) -> int | None:
    if only_bucket is not None:
        write(key, sender, 0, 0, *only_bucket)
    if (update := updates.get(key)) is None and key in _completed:
        return None
    return (update or _update(key)).finish(sender, patience)


def abort(key: Key, sender: str, cause: str) -> None:
    reason = f"Worker {sender!r} gave up its part of the push: {cause}"
    _note_failure(key, reason)  # first, since `hold` makes the update and then looks for a failure
    if update := updates.get(key):
        update.abort(RpcError(reason))


def _update(key: Key) -> Update:
    if update := updates.get(key):
        return update
    _require_unbroken(key)
    raise RpcError("The push into this target has broken off, because one of its senders failed or gave up")


def _note_failure(key: Key, reason: str) -> None:
    _failures.setdefault(key, reason)
    if len(_failures) > _FAILURES_KEPT:
        _failures.popitem(last=False)


def _require_unbroken(key: Key) -> None:
    if reason := _failures.get(key):
        raise RpcError(f"The push into this target has broken off. {reason}")


def _watch_for_losses(agent: Agent) -> None:
    if agent not in _watched:
        _watched.add(agent)
        agent.roster.on_loss.append(functools.partial(_on_loss, agent))


def _on_loss(agent: Agent, peer: Peer) -> None:
    for update in list(updates.values()):
        if update.depends_on(peer):
            error = WorkerLostError(
                f"Worker {peer.name!r} was lost during its push, because {peer.departure}"
            )
            agent.executor.submit(agent.executor.callbacks, functools.partial(update.abort, error))
