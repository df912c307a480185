"""Observability notes: the messages by which workers ask each other for stats and traces.

They are answered by the thread that reads the lane. So they get through when every handler slot is taken
and every byte of credit is spent, and they show in no counter or trace.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base.interrupts import uninterrupted
from cudarpc._proto.observability_pb2 import ObservabilityNote
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Dispatcher, Peer


def send(peer: Peer, note: ObservabilityNote) -> None:
    """Hold no lock: a lane that breaks here tells the roster's listeners at once."""
    uninterrupted(peer.lane.send, Envelope(observability_note=note.SerializeToString()))


def listen(dispatcher: Dispatcher, **receivers: Callable[[Peer, Any], None]) -> None:
    """`receivers` are named for the fields of `ObservabilityNote`, and must not block."""

    def receive(peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        note = ObservabilityNote.FromString(envelope.observability_note)
        content = note.WhichOneof("content")
        if content is None:
            raise ValueError("an observability note has no content")
        receivers[content](peer, getattr(note, content))

    dispatcher.register({"observability_note": receive})
