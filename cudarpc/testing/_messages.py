"""Faults of the link between two workers."""

import contextlib
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from cudarpc._base.current import current_worker
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc import api
from cudarpc._rpc.api import To
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Peer
from cudarpc.testing._line import Line
from cudarpc.testing._taps import received_from, sent_to

Kind = Literal["request", "reply", "control"]

_KINDS = {
    Envelope.KIND_REQUEST: "request",
    Envelope.KIND_RESULT: "reply",
    Envelope.KIND_ERROR: "reply",
    Envelope.KIND_ITEM: "reply",
    Envelope.KIND_END: "reply",
    Envelope.KIND_CONTROL: "control",
}


@contextlib.contextmanager
def delayed(
    seconds: float, *, to: To | None = None, sender: To | None = None, kind: Kind | None = None
) -> Iterator[None]:
    """Delay the messages that this worker sends `to` another, or those that it receives from `sender`.

    `kind` picks only requests, replies (a stream's items too), or control messages such as cancellations.
    As on a real connection, later messages wait behind a delayed one. When the block ends, all go at once.
    Pings are not delayed, so nobody is declared dead.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise ValueError(f"seconds must be a number that is not negative, not {seconds!r}")
    if kind is not None and kind not in _KINDS.values():
        raise ValueError(f"kind must be 'request', 'reply', 'control' or None, not {kind!r}")
    if (to is None) == (sender is None):
        raise TypeError("Name one worker, as either to= or sender=")
    agent = current_worker().agent
    roster = agent.roster
    peer = _other_worker(sender if to is None else to)
    line = Line()

    def tap(envelope: Envelope, _parts: Sequence[Buffer], go: Callable[[], None]) -> None:
        line.add(go, seconds if kind in (None, _KINDS[envelope.kind]) else 0)

    def on_loss(lost: Peer) -> None:
        if lost is peer:  # nothing may arrive from a worker once its loss has been dealt with
            line.discard()

    with received_from(agent.dispatcher, peer, tap) if to is None else sent_to(peer, tap):
        roster.on_loss = [on_loss, *roster.on_loss]
        try:
            yield
        finally:
            line.close()
            roster.on_loss = [listener for listener in roster.on_loss if listener is not on_loss]


def held(
    *, to: To | None = None, sender: To | None = None, kind: Kind | None = None
) -> contextlib.AbstractContextManager[None]:
    """As `delayed`, until the block ends. This puts events in a chosen order with no sleep."""
    return delayed(math.inf, to=to, sender=sender, kind=kind)


@contextlib.contextmanager
def dropped_replies(sender: To) -> Iterator[None]:
    """Lose the replies that arrive from `sender`: its functions run, but this worker never hears.

    Such a call raises `RpcTimeoutError`, at its timeout or at the end of the block. No other kind of
    message can be dropped alone, since a real connection that loses one is lost with it: see `cut`.
    """
    agent = current_worker().agent
    peer = _other_worker(sender)
    dropped: list[int] = []
    dropping = True
    lock = threading.Lock()

    def tap(envelope: Envelope, parts: Sequence[Buffer], go: Callable[[], None]) -> None:
        with lock:
            if dropping and envelope.kind in (Envelope.KIND_RESULT, Envelope.KIND_ERROR):
                agent.codec.accept(peer, envelope, parts)  # so that the references in it are freed
                dropped.append(envelope.call_id)
                return
        go()

    with received_from(agent.dispatcher, peer, tap):
        try:
            yield
        finally:
            with lock:
                dropping = False
            for call_id in dropped:
                agent.caller.give_up(peer, call_id, "its reply was dropped")


def cut(one: To, other: To) -> None:
    """Break the link between two workers, so that each loses the other while the rest keep both.

    It returns when `one`, or this worker if it is one of the two, has noticed. This cannot be undone,
    because a lost worker stays lost until it is restarted.
    """
    me, first, second = api.get_worker_info(), api.get_worker_info(one), api.get_worker_info(other)
    if first == second:
        raise ValueError(f"cut takes two different workers, not {first.name!r} twice")
    if me in (first, second):
        _cut_off(second.name if me == first else first.name)
    else:
        api.rpc_sync(first, _cut_off, (second.name,))


def _cut_off(name: str) -> None:
    peer = _other_worker(name)
    peer.lane.close("cudarpc.testing cut the link")
    while peer.departure is None:
        time.sleep(0.002)


def _other_worker(worker: To | None) -> Peer:
    roster = current_worker().agent.roster
    peer = roster.find(worker)
    if peer.name == roster.me.name:
        raise ValueError(f"Faults lie between two workers, and {peer.name!r} is this one")
    roster.connect([peer])
    return peer
