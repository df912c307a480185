"""The target's side of a push: the functions that a source calls, and the update that they work on.

`hold` waits until every sender has come and the calls on the target have ended, and checks the names.
`write` takes one bucket. `finish`, from the last sender, sets the version and lets calls in again.
An update that does not get that far is aborted, by its source or by that worker's loss.
"""

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import CallCancelledError, RpcError, WorkerLostError, describe
from cudarpc._base.memory_files import MemoryFileAddress
from cudarpc._devices.streams import wait_for_all_streams
from cudarpc._rpc.api import rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.turns import Turns
from cudarpc.agent import Agent, Peer, WorkerCall, running_call
from cudarpc.futures._promise import Promise
from cudarpc.weights._buckets import room_on, unpack
from cudarpc.weights._guard import guard, unguard
from cudarpc.weights._pieces import Piece
from cudarpc.weights._shards import Senders
from cudarpc.weights._state import StateEntry, Weight, devices_of, find, match, require_module, target_weights
from cudarpc.weights._versions import Checksums, Label, Receipt, history_of

Key = tuple[str, bytes]
"""An update's name on its worker: the ids of the push and of the reference."""
Version = int | Literal["next"] | None
"""What a push makes its target's version. With "next", each target counts on from its last one."""


class Offer(NamedTuple):
    """What a sender is about to send."""

    senders: Senders
    version: Version
    entries: list[StateEntry]


class Acceptance(NamedTuple):
    """A target's answer to an offer."""

    reads_ring: bool
    tied: list[list[int]]
    """Groups of entries that are one weight here."""
    room: int
    """How large a bucket on a device may be, for all the senders together."""


class Relay(NamedTuple):
    """Another target, which has a bucket."""

    worker: str
    key: Key
    timeout: float


class _Inlet:
    """What an update keeps for one sender."""

    def __init__(self, peer: Peer, offer: Offer, ring: MemoryFileAddress | None) -> None:
        self.peer = peer
        self.offer = offer
        self.ring = ring and ring.open()
        self.takers: list[list[Weight]] = []
        self.kept: dict[int, torch.Tensor] = {}
        """Buckets that other targets may fetch."""
        self.finished = False


class Update:
    """One push into one module, which `locate` finds once `turns` has given it an exclusive turn."""

    def __init__(self, key: Key, locate: Callable[[], object], turns: Turns | None) -> None:
        self.key = key
        self.inlets: dict[int, _Inlet] = {}
        self.steps = 0
        """It grows for as long as the push gets on."""
        self._locate = locate
        self._turns = turns
        self._lock = threading.Lock()
        self._admitted: Promise[None] = Promise()
        self._ended: Promise[None] = Promise()
        self._held = contextlib.ExitStack()
        self._module: torch.nn.Module | None = None
        self._weights: list[Weight] = []
        self._written = False
        self._checksums: Checksums = {}

    def join(self, peer: Peer, offer: Offer, ring: MemoryFileAddress | None) -> None:
        with self._lock:
            self._require_open()
            if other := {inlet.offer.version for inlet in self.inlets.values()} - {offer.version}:
                raise ValueError(f"One rank pushes version {other.pop()}, and another {offer.version}")
            self.inlets[offer.senders.position] = _Inlet(peer, offer, ring)
            self.steps += 1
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
            if self._module is None:
                self._open(require_module(self._locate(), "A target"))
            inlet = self.inlets[sender]
            inlet.takers, tied = match(inlet.offer.entries, self._weights)
            room = room_on(current_worker().agent.devices.bounds, self._weights)
            return Acceptance(inlet.ring is not None, tied, room)

    def write(self, inlet: _Inlet, pieces: Sequence[Piece], bucket: torch.Tensor) -> None:
        with self._lock:
            self._require_open()
            assert self._module is not None
            if not self._written:
                self._written, history_of(self._module).receipt = True, None
                # So that backward refuses a graph from before. A DTensor does not see a write to its shard.
                torch.autograd.graph.increment_version([weight.tensor for weight in self._weights])
            self._checksums |= unpack(inlet.offer.entries, inlet.takers, pieces, bucket)
            self.steps += 1

    def finish(self, sender: int) -> None:
        with self._lock:
            self._require_open()
            self.inlets[sender].finished = True
            if all(inlet.finished for inlet in self.inlets.values()):
                self._commit(self.inlets[sender].offer.version)
        self._ended.future.wait()

    def abort(self, error: BaseException) -> None:
        """When this returns, nothing more is written."""
        with self._lock:
            if self._ended.future.done():
                return
            _note_failure(self.key, describe(error))
            try:
                if self._written and self._module is not None:
                    guard(self._module)
            finally:
                self._close()
                self._admitted.settle_exception(error, seen=True)
                self._ended.settle_exception(error, seen=True)

    def _open(self, module: torch.nn.Module) -> None:
        writing = history_of(module).writing
        if not writing.acquire(blocking=False):
            raise RpcError("Another push is writing this module, through another reference")
        self._held.callback(writing.release)
        self._module, self._weights = module, target_weights(module)
        for device in devices_of(self._weights):
            wait_for_all_streams(device)  # a graph or a stream of the module's own may read them

    def _commit(self, version: Version) -> None:
        assert self._module is not None
        history = history_of(self._module)
        if version is None:
            history.receipt = history.label = None
        else:
            history.last_whole = history.last_whole + 1 if version == "next" else version
            history.label = Label(history.last_whole, self._weights, self._checksums)
            history.receipt = Receipt(history.label, self._module, self._weights)
        unguard(self._module)
        self._close()
        self._ended.settle_result(None)

    def _close(self) -> None:
        updates.pop(self.key, None)
        self.inlets, self._weights = {}, []
        self._held.close()

    def _require_open(self) -> None:
        if self._ended.future.done():
            self._ended.future.value()
            raise RpcError("This push has ended")


updates: dict[Key, Update] = {}
_failures: OrderedDict[Key, str] = OrderedDict()
"""Why the last pushes broke off. A sender that comes late would otherwise wait for those that have left."""
_FAILURES_KEPT = 1024
_watched: weakref.WeakSet[Agent] = weakref.WeakSet()


def hold(
    key: Key, target: RRef[Any] | None, attribute: str | None, offer: Offer, ring: MemoryFileAddress | None
) -> Acceptance:
    """With no `target`, the update is one that `pull` has made."""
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
    pieces: list[Piece],
    origin: slice | torch.Tensor | Relay,
) -> bool:
    """Take bucket `number` from the ring, the call itself or a relay. False if the relay does not give it."""
    update = _update(key)
    inlet = update.inlets[sender]
    for old in list(inlet.kept):
        if old < keep_from:
            inlet.kept.pop(old, None)
    if isinstance(origin, slice):
        assert inlet.ring is not None
        update.write(inlet, pieces, inlet.ring[origin])
        return True
    if isinstance(origin, Relay):
        try:
            bucket = rpc_sync(origin.worker, fetch, (origin.key, sender, number), timeout=origin.timeout)
        except RpcError:
            return False
    else:
        bucket = origin
    update.write(inlet, pieces, bucket)
    inlet.kept[number] = bucket
    return True


def fetch(key: Key, sender: int, number: int) -> torch.Tensor:
    call, inlet = running_call.get(), _update(key).inlets.get(sender)
    bucket = inlet.kept.get(number) if inlet else None
    if not isinstance(call, WorkerCall) or bucket is None:
        raise RpcError("This target no longer has the bucket")
    reaches = bucket.is_cpu or current_worker().agent.devices.reaches(call.peer, bucket.device, request=False)
    return bucket if reaches else bucket.cpu()


def finish(key: Key, sender: int) -> None:
    _update(key).finish(sender)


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
        if any(inlet.peer is peer and not inlet.finished for inlet in list(update.inlets.values())):
            error = WorkerLostError(
                f"Worker {peer.name!r} was lost during its push, because {peer.departure}"
            )
            agent.executor.submit(agent.executor.callbacks, functools.partial(update.abort, error))
