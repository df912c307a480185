"""Finds the workers to which a lost worker passed references on, with one poll for all their owners. Pure.

An owner asks the coordinator (INQUIRE). That asks every worker whose references it was given by the lost ones
(POLL, POLLED), and tells each owner whom to audit (FINDINGS). The dead give no more, so the answers keep.
"""

from collections import defaultdict
from collections.abc import Set

from cudarpc._proto.worker_pb2 import ForkNotes

Note = ForkNotes.Note
Gift = ForkNotes.Gift


class Inquiries:
    """One worker's part in polls, both as the one that runs them and as one that answers."""

    def __init__(self, live: Set[bytes], lost: Set[bytes], outbox: list[tuple[bytes, Note]]) -> None:
        """The arguments are the ledger's own."""
        self._live = live
        self._lost = lost
        self._outbox = outbox
        # Answering:
        self._given: defaultdict[bytes, set[bytes]] = defaultdict(set)  # giver: owners
        self._owed: dict[bytes, Note] = {}  # asker: its poll
        # Polling:
        self._inquiries: dict[bytes, Note] = {}  # owner: its latest
        self._found: dict[bytes, defaultdict[bytes, set[bytes]]] = {}  # giver, owner: holders
        self._poll: dict[bytes, defaultdict[bytes, set[bytes]]] = {}
        self._number = 0
        self._unanswered: set[bytes] = set()
        self._provisional = False

    def note_gift(self, giver: bytes, owner: bytes) -> None:
        self._given[giver].add(owner)

    def lose(self, worker: bytes) -> None:
        self._owed.pop(worker, None)
        self._inquiries.pop(worker, None)
        self._unanswered.discard(worker)
        for asker in list(self._owed):
            self._answer_if_final(asker)
        self._advance()

    def receive(self, sender: bytes, note: Note) -> None:
        if note.kind == Note.KIND_POLL:
            self._owed[sender] = note
            self._answer_if_final(sender)
            return
        if note.kind == Note.KIND_INQUIRE:
            self._inquiries[sender] = note
        elif note.number == self._number and sender in self._unanswered:
            self._unanswered.remove(sender)
            self._provisional |= note.provisional
            for gift in note.gifts:
                self._poll[gift.giver][gift.worker].add(sender)
        self._advance()

    def answer(self, asker: bytes, number: int) -> None:
        """Answer a poll, even if it is about a worker that is still alive here."""
        poll = self._owed.get(asker)
        if poll is not None and poll.number == number:
            del self._owed[asker]
            gifts = [
                Gift(giver=giver, worker=owner)
                for giver in poll.workers
                for owner in self._given.get(giver, ())
            ]
            provisional = not self._live.isdisjoint(poll.workers)
            answer = Note(kind=Note.KIND_POLLED, number=number, gifts=gifts, provisional=provisional)
            self._outbox.append((asker, answer))

    def is_idle(self) -> bool:
        return not (self._owed or self._inquiries or self._poll)

    def _answer_if_final(self, asker: bytes) -> None:
        poll = self._owed[asker]
        if self._live.isdisjoint(poll.workers):  # else a message from one of them may be on its way
            self.answer(asker, poll.number)

    def _advance(self) -> None:
        polled: dict[bytes, defaultdict[bytes, set[bytes]]] = {}
        if self._poll and not self._unanswered:
            polled, self._poll = self._poll, {}
            if not self._provisional:
                self._found |= polled
        elif self._poll:
            return
        known = self._found | polled if self._provisional else self._found
        for owner, inquiry in list(self._inquiries.items()):
            if all(giver in known for giver in inquiry.workers):
                del self._inquiries[owner]
                gifts = [
                    Gift(giver=giver, worker=holder)
                    for giver in inquiry.workers
                    for holder in sorted(known[giver].get(owner, ()))
                ]
                findings = Note(
                    kind=Note.KIND_FINDINGS, number=inquiry.number, gifts=gifts, workers=self._lost
                )
                self._outbox.append((owner, findings))
        if self._inquiries:
            givers = {
                giver for each in self._inquiries.values() for giver in each.workers
            } - self._found.keys()
            self._poll = {giver: defaultdict(set) for giver in givers}
            self._number += 1
            self._unanswered, self._provisional = set(self._live), False
            poll = Note(kind=Note.KIND_POLL, number=self._number, workers=sorted(givers))
            self._outbox.extend((worker, poll) for worker in sorted(self._live))
