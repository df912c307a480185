"""The dispatcher, which hands each message that arrives to the part of the worker that deals with it."""

from collections.abc import Mapping, Sequence
from typing import Any

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._group.peer import Peer, Receiver


class Dispatcher:
    """A table of receivers, by an envelope's kind or, for a control message, by the name of its field."""

    def __init__(self) -> None:
        self.receivers: dict[int | str | None, Receiver] = {}

    def register(self, receivers: Mapping[Any, Receiver]) -> None:
        """Before the worker joins."""
        self.receivers.update(receivers)

    def dispatch(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        if piggybacked := envelope.piggybacked:
            for control in piggybacked:
                self.receivers[control.WhichOneof("control")](peer, control, ())
        self.receivers[envelope.kind or envelope.WhichOneof("control")](peer, envelope, parts)
