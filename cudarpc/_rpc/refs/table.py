"""The reference table: the values that a worker owns and the forks that it holds, counted by the ledger."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base.errors import OwnerLostError, ReferenceLostError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.reentry import tracked_lock
from cudarpc._proto.worker_pb2 import Envelope, Fork, ForkNotes, Member
from cudarpc._rpc.refs.ledger import WORKER_ID_BYTES, Ledger, Note, maker
from cudarpc._rpc.refs.owned import Owned
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Core, IncomingCall, Peer

_NOTES_PER_MESSAGE = 4096
_ID_BYTES = WORKER_ID_BYTES + 8
SNAPSHOT_MARK = b"\0"
"""Follows the id of a reference that `put` has made."""


class HeldFork:
    """This worker's hold on one fork. When it is freed, the fork is dropped."""

    __slots__ = ("_token", "fork_id", "owned", "owner", "ref_id", "table")

    def __init__(
        self, table: "ReferenceTable", ref_id: bytes, fork_id: bytes, owner: Member, owned: Owned | None
    ) -> None:
        self.table = table
        self.ref_id = ref_id
        self.fork_id = fork_id
        self.owner = owner
        self.owned = owned
        self._token = table.core.releases.token(functools.partial(table.drop, fork_id))

    def is_snapshot(self) -> bool:
        return self.ref_id[_ID_BYTES:] == SNAPSHOT_MARK


class ReferenceTable:
    """One worker's references. Forks are dropped, and the ledger's notes are sent, as releases."""

    def __init__(self, core: Core, wrap: Callable[[HeldFork], object]) -> None:
        """`wrap` makes the public object for a fork that has arrived."""
        self.core = core
        self._wrap = wrap
        self._me = core.roster.me
        self._ids = itertools.count(1)
        self._lock = tracked_lock()
        self._ledger = Ledger(self._me.incarnation)
        self.owned: dict[bytes, Owned] = {}
        self._stopped = False
        core.dispatcher.register({"fork_notes": self._on_notes})
        core.roster.on_join.append(self._on_join)
        core.roster.on_loss.append(self._on_loss)
        core.roster.on_new_path.append(self._on_new_path)

    def stop(self) -> None:
        self._stopped = True
        with self._lock:
            owned = self.owned.copy()
            self.owned.clear()
        for entry in owned.values():
            entry.complete(None, ReferenceLostError(f"Worker {self._me.name!r} has shut down"), seen=True)

    def counts(self) -> tuple[int, int]:
        """How many values this worker owns, and how many forks it holds."""
        return len(self.owned), len(self._ledger._held)

    def owned_values(self) -> list[object]:
        """The values of this worker's references, as far as they have been made."""
        return [owned.peek() for owned in self.owned.copy().values() if owned.done(0)]

    def new_id(self) -> bytes:
        return self._me.incarnation + next(self._ids).to_bytes(8, "little")

    def own(self, value: object, mark: bytes = b"") -> HeldFork:
        return uninterrupted(self._own, value, mark)

    def drop(self, fork_id: bytes) -> None:
        with self._lock:
            self._ledger.drop(fork_id)
            self._flush()

    def _own(self, value: object, mark: bytes) -> HeldFork:
        ref_id = self.new_id() + mark
        with self._lock:
            self._ledger.create(ref_id)
            owned = self._entry(ref_id)
            owned.created = True
        owned.complete(value, None)
        return self.fork_of_created(ref_id, self._me)

    def fork_of_created(self, ref_id: bytes, owner: Member) -> HeldFork:
        """The maker's fork, once the owner has been told to create `ref_id`."""
        with self._lock:
            return self._hold(ref_id, ref_id, owner)

    def owner_of(self, fork: HeldFork) -> Peer:
        """The owner as a peer, which may be gone. Raises if it is known only by name."""
        if fork.table is not self or self._stopped:
            self.check([fork])
        owner, roster = fork.owner, self.core.roster
        if (peer := roster.peers.get(owner.incarnation)) is not None:
            return peer
        peer = roster.latest.get(owner.name)
        if peer is None:
            raise OwnerLostError(f"Worker {owner.name!r}, which owned this RRef, is gone")
        if peer.incarnation != owner.incarnation:
            raise OwnerLostError(
                f"Worker {owner.name!r} has been restarted, and this RRef's value died with it"
            )
        return peer

    def check(self, references: Sequence[Any]) -> None:
        for reference in references:
            fork = reference if isinstance(reference, HeldFork) else reference._fork
            if fork.table is not self or self._stopped:
                raise ReferenceLostError(
                    f"This RRef to a value on worker {fork.owner.name!r} is from before the last shutdown"
                )

    def export(self, references: Sequence[Any], to: Peer) -> list[Fork]:
        forks = []
        roster = self.core.roster
        for reference in references:
            known = roster.peers.get(reference._fork.owner.incarnation)
            if known is not None and known is not to and known.member is not self._me:
                roster.introduce(known, to)
        with self._lock:
            for reference in references:
                fork, fork_id = reference._fork, self.new_id()
                owner = fork.owner
                self._ledger.give(fork.ref_id, fork_id, owner.incarnation, to.incarnation)
                brief = Member(name=owner.name, rank=owner.rank, incarnation=owner.incarnation)
                forks.append(Fork(ref_id=fork.ref_id, fork_id=fork_id, owner=brief))
            self._flush()
        return forks

    def adopt(self, forks: Sequence[Fork]) -> list[Any]:
        with self._lock:
            held = [self._hold(f.ref_id, f.fork_id, self._owner_in(f)) for f in forks]
        return list(map(self._wrap, held))

    def _owner_in(self, fork: Fork) -> Member:
        """Never the field itself, which would keep its whole envelope alive."""
        peer = self.core.roster.peers.get(fork.owner.incarnation)
        return Member.FromString(fork.owner.SerializeToString()) if peer is None else peer.member

    def _hold(self, ref_id: bytes, fork_id: bytes, owner: Member) -> HeldFork:
        self._ledger.hold(ref_id, fork_id, owner.incarnation)
        owned = self._entry(ref_id) if owner.incarnation == self._me.incarnation else None
        return HeldFork(self, ref_id, fork_id, owner, owned)

    def _entry(self, ref_id: bytes) -> Owned:
        """A reference may be used here before its creation has arrived from another worker."""
        owned = self.owned.get(ref_id)
        if owned is None:
            owned = Owned(self.core.devices)
            if self._ledger.may_exist(ref_id):
                self.owned[ref_id] = owned
            else:
                self._abandon(owned)
        return owned

    def _abandon(self, owned: Owned) -> None:
        text = f"Worker {self._me.name!r} has no value for this RRef: the worker that called remote() is gone"
        owned.complete(None, ReferenceLostError(text), seen=True)

    def route(self, call: IncomingCall, envelope: Envelope) -> None:
        with self._lock:
            if envelope.creates:
                self._ledger.create(envelope.creates)
                owned = self._entry(envelope.creates)
                owned.await_creation(call, max_concurrency=envelope.actor)
            if envelope.target:
                self._entry(envelope.target).admit(call)

    def _on_notes(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        self.core.releases.catch_up()  # our own fork of the same value may be waiting to be dropped
        with self._lock:
            for note in envelope.fork_notes.notes:
                self._ledger.receive(peer.incarnation, note)
                if note.kind == Note.KIND_AUDIT:
                    self._answer_in_time(functools.partial(self._ledger.answer_audits, note.worker))
                elif note.kind == Note.KIND_POLL:
                    answer = self._ledger.inquiries.answer
                    self._answer_in_time(functools.partial(answer, peer.incarnation, note.number))
            self._flush()

    def _answer_in_time(self, answer: Callable[[], None]) -> None:
        """If only the asker has lost a worker, it must not wait for ever for us to lose it too."""

        def answer_now() -> None:
            with self._lock:
                answer()
                self._flush()

        self.core.timers.after(2 * self.core.options.dead_after, answer_now)

    def _on_new_path(self) -> None:
        peer = self.core.roster.towards_coordinator
        with self._lock:
            self._ledger.follow(peer.incarnation if peer else None)
            self._flush()

    def _on_join(self, peer: Peer) -> None:
        with self._lock:
            self._ledger.meet(peer.incarnation)

    def _on_loss(self, peer: Peer) -> None:
        if self.core.roster.stopping or self.core.roster.finished:
            return
        with self._lock:
            self._ledger.lose(peer.incarnation)
            for ref_id in [ref_id for ref_id, owned in self.owned.items() if not owned.created]:
                if maker(ref_id) == peer.incarnation:
                    self._abandon(self.owned.pop(ref_id))
            self._flush()

    def _flush(self) -> None:
        """Post the ledger's notes, under the lock so that they stay in order, and free what it has freed."""
        ledger = self._ledger
        if ledger.outbox:
            self._post_notes()
        freed: list[Owned | None] = []
        while ledger.freed:
            freed.append(self.owned.pop(ledger.freed.pop(), None))
        if freed:  # in the pool, because a value's finalizer is user code
            self.core.executor.submit(self.core.executor.replies, freed.clear)

    def _post_notes(self) -> None:
        notes: defaultdict[bytes, list[Note]] = defaultdict(list)
        outbox = self._ledger.outbox
        for worker, note in outbox:
            notes[worker].append(note)
        outbox.clear()
        for worker, batch in notes.items():
            if peer := self.core.roster.peers.get(worker):
                for start in range(0, len(batch), _NOTES_PER_MESSAGE):
                    some = ForkNotes(notes=batch[start : start + _NOTES_PER_MESSAGE])
                    self.core.releases.post(peer, Envelope(fork_notes=some))
