"""The values of `put`, which never change, so that a worker may keep what it has fetched.

The owner and each worker that has fetched one hold it encoded, and every use decodes a copy of its own. A
worker keeps its copy between calls, when it holds no reference, so the owner tells it when the value is
freed.
"""

import contextlib
import functools
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import OwnerLostError, RpcError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._devices.thread_state import run_clean
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.refs.ledger import maker
from cudarpc._rpc.refs.owned import Owned
from cudarpc._rpc.refs.rref import RRef, wrap
from cudarpc._rpc.refs.table import SNAPSHOT_MARK, ReferenceTable
from cudarpc._tensors import Opaque
from cudarpc.agent import Agent, Audience, Peer, ValueSnapshot, WorkerCall, running_call
from cudarpc.futures._inspection import exception_of, on_settled


class _Stored(Opaque):
    """A snapshot, as the value of an `Owned`. On its owner, it also knows who has fetched it."""

    def __init__(self, snapshot: ValueSnapshot) -> None:
        self.snapshot = snapshot
        self.holders: set[bytes] = set()
        self.token: object = None

    def open(self) -> Any:
        return run_clean(self.snapshot.open)  # the reader's modes must not shape it


class Snapshots:
    """Makes one worker's snapshots, and keeps those that it has fetched from others."""

    def __init__(self, agent: Agent, references: ReferenceTable) -> None:
        self._agent = agent
        self._references = references
        self._fetched: dict[bytes, Owned] = {}
        agent.roster.on_loss.append(self._on_loss)

    def put(self, value: object) -> RRef[Any]:
        agent = self._agent
        audience = Audience(agent.roster, agent.roster.others(), replies=True)
        envelope = Envelope(kind=Envelope.KIND_RESULT, no_grad=True)
        stored = _Stored(ValueSnapshot.take(agent.codec, value, audience, envelope, "The value of put()"))
        fork = self._references.own(stored, SNAPSHOT_MARK)
        assert fork.owned is not None
        fork.owned.copy_of = _Stored.open
        stored.token = agent.deferred.token(functools.partial(self._evict_soon, fork.ref_id, stored.holders))
        return wrap(fork)

    def fetched(self, reference: RRef[Any]) -> Owned:
        """This worker's entry for another's snapshot. The first use starts the one fetch."""
        return uninterrupted(self._fetch_once, reference)

    def stop(self) -> None:
        self._fetched.clear()

    def _fetch_once(self, reference: RRef[Any]) -> Owned:
        ref_id, owner = reference._fork.ref_id, self._references.owner_of(reference._fork)
        if (entry := self._fetched.get(ref_id)) is not None:
            return entry
        new = Owned(self._agent.devices)
        new.copy_of = _Stored.open
        if (entry := self._fetched.setdefault(ref_id, new)) is new:
            # In a job, so that it does not belong to the handler or the autograd context that asked first.
            executor = self._agent.executor
            executor.submit(executor.replies, functools.partial(self._fetch, reference, owner, entry))
        return entry

    def _fetch(self, reference: RRef[Any], owner: Peer, entry: Owned) -> None:
        ref_id = reference._fork.ref_id
        try:
            request = (_hand_over, (_Unopened(reference),), None)
            stored = _Stored(self._agent.caller.call(owner, request, 0).wait())
        except BaseException as error:
            self._fetched.pop(ref_id, None)
            failure = error
            if owner.departure is not None:
                failure = OwnerLostError(
                    f"Worker {owner.name!r}, which owned this RRef, is gone, because {owner.departure}"
                )
            entry.complete(None, failure, seen=True)
        else:
            entry.complete(stored, None)

    def _evict_soon(self, ref_id: bytes, holders: set[bytes]) -> None:
        executor = self._agent.executor
        if holders:
            executor.submit(executor.callbacks, functools.partial(self._evict, ref_id, holders))

    def _evict(self, ref_id: bytes, holders: set[bytes]) -> None:
        for holder in holders:
            if (peer := self._agent.roster.peers.get(holder)) and not self._agent.roster.stopping:
                with contextlib.suppress(RpcError):  # this worker is stopping, and then all copies go
                    told = self._agent.caller.call(peer, (_forget, (ref_id,), None), 0)
                    on_settled(told, functools.partial(exception_of, told))

    def _on_loss(self, peer: Peer) -> None:
        lost = [self._fetched.pop(key, None) for key in list(self._fetched) if maker(key) == peer.incarnation]
        if lost:
            self._agent.executor.submit(self._agent.executor.replies, lost.clear)


class _Unopened(Opaque):
    """A snapshot that is handed over unopened, which runs none of its code. So no stale module can matter."""

    def __init__(self, reference: RRef[Any]) -> None:
        self.reference = reference


def _hand_over(unopened: _Unopened) -> ValueSnapshot:
    stored: _Stored = unopened.reference._owned().peek()
    call = running_call.get()
    assert isinstance(call, WorkerCall)
    stored.holders.add(call.peer.incarnation)
    return stored.snapshot


def _forget(ref_id: bytes) -> None:
    current_worker().snapshots._fetched.pop(ref_id, None)


def is_snapshot(value: object) -> bool:
    """Whether this is a reference that `put` has made."""
    return type(value) is RRef and value._fork.is_snapshot()


def refuse_snapshot(value: object, what: str) -> None:
    """For code that writes to a reference's value, whose writes would go to a passing copy."""
    if is_snapshot(value):
        raise TypeError(
            f"{what} cannot be a reference from put(), whose value never changes. Use RRef(value)"
        )


class FetchedOnArrival:
    """An argument that unpickles as the value of a snapshot."""

    def __init__(self, reference: RRef[Any]) -> None:
        self._reference = reference

    def __reduce__(self) -> tuple[Any, ...]:
        return RRef.to_here, (self._reference, 0)
