"""Distributed reference counting, as one worker does it. Pure: events in, notes and frees out.

Each holder of a reference has a *fork*, and the owner frees the value when it knows of none. Whoever
gives a fork away tells the owner (ADD), and does so before it drops its own (DROP). Notes between two
workers stay in order. So until the owner hears of a fork, it still counts the one that it came from.
A DROP that overtakes its ADD waits for it.

A death can lose an ADD, or the message that carried the fork. So an owner that loses a worker which had any
of its forks finds out to whom that worker gave some (inquiries.py), asks those which forks they still hold
(AUDIT), and frees nothing until all have answered.
"""

import itertools
from collections import Counter, defaultdict

from cudarpc._proto.worker_pb2 import ForkNotes
from cudarpc._rpc.refs.inquiries import Inquiries

Note = ForkNotes.Note
WORKER_ID_BYTES = 8


def maker(ref_or_fork: bytes) -> bytes:
    """The incarnation that made an id."""
    return ref_or_fork[:WORKER_ID_BYTES]


class Ledger:
    """One worker's counts: of the forks of what it owns, and of those that it holds."""

    def __init__(self, me: bytes) -> None:
        self.me = me
        self.outbox: list[tuple[bytes, Note]] = []
        """Notes to send, in order, and to whom."""
        self.freed: list[bytes] = []
        """References of ours that nobody holds any more."""
        self._live: set[bytes] = {me}
        self._lost: set[bytes] = set()
        self.inquiries = Inquiries(self._live, self._lost, self.outbox)
        # As an owner:
        self._coordinator: bytes | None = None
        self._unaudited: set[bytes] = set()  # lost workers that are not known to have had a fork of ours
        self._inquired: set[bytes] = set()  # lost workers about which the coordinator has yet to answer
        self._inquiry = 0
        self._created: set[bytes] = set()
        self._counts: Counter[bytes] = Counter()
        self._forks: defaultdict[bytes, dict[bytes, bytes]] = defaultdict(dict)  # holder, fork: ref
        self._early_drops: defaultdict[bytes, set[bytes]] = defaultdict(set)  # holder: forks
        self._audits: set[tuple[bytes, bytes]] = set()  # (lost worker, who has yet to answer)
        self._reported: defaultdict[bytes, dict[bytes, bytes]] = defaultdict(dict)  # holder, fork: ref
        self._unheld: set[bytes] = set()
        # As a holder:
        self._held: dict[bytes, tuple[bytes, bytes]] = {}  # fork: (ref, owner)
        self._owed_answers: defaultdict[bytes, list[bytes]] = defaultdict(list)  # worker: who asked

    def meet(self, worker: bytes) -> None:
        self._live.add(worker)

    def follow(self, coordinator: bytes | None) -> None:
        """Inquiries go to `coordinator` from now on."""
        if coordinator != self._coordinator:
            self._coordinator = coordinator
            if self._inquired:
                self._inquire()

    def lose(self, worker: bytes) -> None:
        """No more notes or messages will come from `worker`."""
        self._live.discard(worker)
        self._lost.add(worker)
        self._unaudited.add(worker)
        self.answer_audits(worker)
        self.inquiries.lose(worker)
        if self._inquired or self._audits or self._forks.get(worker) or self._holders_of_forks_by({worker}):
            self._inquire()
        self._audits = {audit for audit in self._audits if audit[1] != worker}
        self._early_drops.pop(worker, None)
        self._reported.pop(worker, None)
        for ref in self._forks.pop(worker, {}).values():
            self._decrement(ref)
        self._unheld.update(ref for ref in self._counts if maker(ref) == worker)
        self._free_unheld()

    def create(self, ref: bytes) -> None:
        """We own `ref` from now on. Its maker holds the first fork, which has the same id."""
        self._created.add(ref)
        self._add(ref, ref, maker(ref))

    def may_exist(self, ref: bytes) -> bool:
        """Whether we own `ref`, or its creation may yet arrive."""
        return ref in self._created or (maker(ref) != self.me and maker(ref) not in self._lost)

    def hold(self, ref: bytes, fork: bytes, owner: bytes) -> None:
        """We have made `ref`, or been given a fork of it."""
        self._held[fork] = (ref, owner)
        if owner == self.me and fork != ref:
            self._add(ref, fork, self.me)
        elif maker(fork) not in (self.me, owner):
            self.inquiries.note_gift(maker(fork), owner)

    def give(self, ref: bytes, fork: bytes, owner: bytes, to: bytes) -> None:
        if to == owner:
            return  # it counts the fork when the message arrives, which is before any DROP of ours
        if owner == self.me:
            self._add(ref, fork, to)
        else:
            self.outbox.append((owner, Note(kind=Note.KIND_ADD, ref_id=ref, fork_id=fork, worker=to)))

    def drop(self, fork: bytes) -> None:
        _, owner = self._held.pop(fork)
        if owner == self.me:
            self._remove(fork, self.me)
        else:
            self.outbox.append((owner, Note(kind=Note.KIND_DROP, fork_id=fork)))

    def receive(self, sender: bytes, note: Note) -> None:
        if note.kind == Note.KIND_ADD:
            self._add(note.ref_id, note.fork_id, note.worker)
        elif note.kind == Note.KIND_DROP:
            self._remove(note.fork_id, sender)
        elif note.kind == Note.KIND_AUDIT:
            self._owed_answers[note.worker].append(sender)
            if note.worker not in self._live:  # else a message from it may still be on its way
                self.answer_audits(note.worker)
        elif note.kind == Note.KIND_HELD:
            self._reported[sender][note.fork_id] = note.ref_id
        elif note.kind == Note.KIND_AUDITED:
            self._settle_audit(note.worker, sender)
        elif note.kind == Note.KIND_FINDINGS:
            self._audit(note)
        else:
            self.inquiries.receive(sender, note)

    def answer_audits(self, worker: bytes) -> None:
        """Tell the owners who asked which of their forks we have from `worker`."""
        for asker in self._owed_answers.pop(worker, ()):
            for fork, (ref, owner) in self._held.items():
                if owner == asker and maker(fork) == worker:
                    self.outbox.append((asker, Note(kind=Note.KIND_HELD, ref_id=ref, fork_id=fork)))
            self.outbox.append((asker, Note(kind=Note.KIND_AUDITED, worker=worker)))

    def is_empty(self) -> bool:
        tables = (*self._forks.values(), *self._early_drops.values(), *self._reported.values())
        waiting = (self._audits, self._inquired, self._unheld)
        return self.inquiries.is_idle() and not any(
            (self._created, self._counts, self._held, *waiting, *tables)
        )

    def _holders_of_forks_by(self, givers: set[bytes]) -> set[tuple[bytes, bytes]]:
        """The (giver, holder) of each fork in our books that one of `givers` has passed on."""
        return {
            (maker(fork), holder)
            for table in (self._forks, self._early_drops)
            for holder, forks in table.items()
            if holder != self.me
            for fork in forks
            if maker(fork) in givers
        }

    def _inquire(self) -> None:
        """About every lost worker, since the one in question may have passed forks on to any other."""
        self._inquired |= self._unaudited
        self._unaudited.clear()
        self._inquiry += 1
        if self._coordinator is not None:
            note = Note(kind=Note.KIND_INQUIRE, number=self._inquiry, workers=sorted(self._inquired))
            self.outbox.append((self._coordinator, note))

    def _audit(self, findings: Note) -> None:
        if findings.number != self._inquiry or not self._inquired:
            return
        givers, self._inquired = self._inquired, set()
        audits = self._holders_of_forks_by(givers) | {(gift.giver, gift.worker) for gift in findings.gifts}
        audits.update(itertools.product(givers, self._live.intersection(findings.workers)))
        for giver, holder in sorted(audits):
            if holder in self._live:
                self._audits.add((giver, holder))
                self.outbox.append((holder, Note(kind=Note.KIND_AUDIT, worker=giver)))
        self._free_unheld()

    def _settle_audit(self, worker: bytes, holder: bytes) -> None:
        held = self._reported.pop(holder, {})
        forks = self._forks[holder]
        self._early_drops[holder] = {fork for fork in self._early_drops[holder] if maker(fork) != worker}
        for fork in [fork for fork in forks if maker(fork) == worker and fork not in held]:
            self._decrement(forks.pop(fork))
        for fork, ref in held.items():
            if fork not in forks:
                self._add(ref, fork, holder)
        self._audits.discard((worker, holder))
        self._free_unheld()

    def _add(self, ref: bytes, fork: bytes, holder: bytes) -> None:
        self._counts[ref] += 1
        if holder in self._unaudited:
            self._inquire()
        if holder in self._lost or fork in self._early_drops[holder]:
            self._early_drops[holder].discard(fork)
            self._decrement(ref)
            self._free_unheld()
        else:
            self._forks[holder][fork] = ref

    def _remove(self, fork: bytes, holder: bytes) -> None:
        ref = self._forks[holder].pop(fork, None)
        if ref is None:
            self._early_drops[holder].add(fork)
            if maker(fork) in self._unaudited:
                self._inquire()
        else:
            self._decrement(ref)
            self._free_unheld()

    def _decrement(self, ref: bytes) -> None:
        self._counts[ref] -= 1
        if not self._counts[ref]:
            self._unheld.add(ref)

    def _free_unheld(self) -> None:
        while self._unheld and not (self._audits or self._inquired):
            ref = self._unheld.pop()
            # Forks can come and go before the creation arrives, and that brings the first one.
            if not self._counts[ref] and (ref in self._created or not self.may_exist(ref)):
                del self._counts[ref]
                self._created.discard(ref)
                self.freed.append(ref)
