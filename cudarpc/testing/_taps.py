"""Puts a function between this worker and one peer, and takes it out again without a trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Dispatcher, Peer, Receiver

Tap = Callable[[Envelope, Sequence[Buffer], Callable[[], None]], None]
"""Is given each message, and a function that sends it on its way."""


def sent_to(peer: Peer, tap: Tap) -> contextlib.AbstractContextManager[None]:
    original = peer.lane.send

    def send(envelope: Envelope, parts: Sequence[Buffer] = (), more: bool = False) -> None:
        copies = [bytes(part) for part in parts]  # the sender may change its tensors once this returns
        tap(envelope, copies, functools.partial(original, envelope, copies))

    return _replaced(peer.lane, "send", send)


def received_from(dispatcher: Dispatcher, peer: Peer, tap: Tap) -> contextlib.AbstractContextManager[None]:
    def receive(original: Receiver, sender: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        if sender is peer:
            tap(envelope, parts, functools.partial(original, sender, envelope, parts))
        else:
            original(sender, envelope, parts)

    tapped = {kind: functools.partial(receive, original) for kind, original in dispatcher.receivers.items()}
    return _replaced(dispatcher, "receivers", tapped)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:  # else a later tap leads through this one, which now passes all
            if before is None:
                del attributes[name]
            else:
                attributes[name] = before
