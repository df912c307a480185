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

    return _replaced(vars(peer.lane), "send", send)


@contextlib.contextmanager
def received_from(dispatcher: Dispatcher, peer: Peer, tap: Tap) -> Iterator[None]:
    def receive(original: Receiver, sender: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        if sender is peer:
            tap(envelope, parts, functools.partial(original, sender, envelope, parts))
        else:
            original(sender, envelope, parts)

    with contextlib.ExitStack() as stack:
        for kind, original in dispatcher.receivers.copy().items():
            stack.enter_context(_replaced(dispatcher.receivers, kind, functools.partial(receive, original)))
        yield


@contextlib.contextmanager
def _replaced(table: dict[Any, Any], key: object, value: Any) -> Iterator[None]:
    before = table.get(key)
    table[key] = value
    try:
        yield
    finally:
        if table.get(key) is value:  # else a later tap leads through this one, which now passes all
            if before is None:
                del table[key]
            else:
                table[key] = before
