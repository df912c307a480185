"""The messages by which workers watch each other.

They are answered by the thread that reads the lane. So they get through when every handler slot is taken
and every byte of credit is spent, and they show in no counter or trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._proto.watching_pb2 import WatchingNote
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._interrupts import uninterrupted
from cudarpc.agent._peer import Peer
from cudarpc.agent._roster import Roster


def send(peer: Peer, note: WatchingNote) -> None:
    """Hold no lock: a lane that breaks here tells the roster's listeners at once."""
    uninterrupted(peer.lane.send, Envelope(watching_note=note.SerializeToString()))


def listen(roster: Roster, **receivers: Callable[[Peer, Any], None]) -> None:
    """`receivers` are named for the fields of `WatchingNote`, and must not block."""

    def receive(peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        note = WatchingNote.FromString(envelope.watching_note)
        content = note.WhichOneof("content")
        if content is None:
            raise ValueError("a watching note has no content")
        receivers[content](peer, getattr(note, content))

    roster.receivers["watching_note"] = receive
