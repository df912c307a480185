"""Bundles: small items, which share a message when they come in a flood.

An item of built-in types, such as a token, is a bare pickle. That runs none of the user's code, so the thread
that reads the lane can open it. Any other is the pickle and the parts of the message that it would have been.
"""

import io
import pickle
from collections import deque
from typing import Any, NoReturn

from cudarpc._base.reentry import tracked_lock
from cudarpc._native.core import OutgoingMessage
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._tensors import ATOMS
from cudarpc.agent import Agent, Peer

_MOST_BYTES = 16 << 10
_lock = tracked_lock()


class _BuiltInsPickler(pickle.Pickler):
    """A pickler that refuses whatever is not of a built-in type."""

    def reducer_override(self, obj: Any) -> NoReturn:
        raise pickle.PicklingError  # pickle asks about everything but its own few types


class Bundler:
    """The items of one stream that wait for the next. A timer sends them if that is slow to come."""

    def __init__(self, agent: Agent, peer: Peer, stream_id: int) -> None:
        self._timers = agent.timers
        self._counters = agent.counters[peer.name]
        self._peer = peer
        self._id = stream_id
        self._limit = min(_MOST_BYTES, peer.max_message_bytes // 4)
        self._suitable = True
        """Whether to try items as built-in types: until one is not, since that costs a second pickling."""
        self._held: deque[bytes | tuple[bytes, list[bytearray]]] = deque()
        self._bytes = 0
        self._timer_set = False

    def add(self, item: Any, more: bool) -> bool:
        """Capture `item`, which with `more` may wait. False if it is not small and built in."""
        if not self._suitable:
            return False
        try:
            data = pickle.dumps(item, 5) if type(item) in ATOMS else _dump_built_ins(item)
        except (pickle.PicklingError, RecursionError):
            data = b""
        if not 0 < len(data) <= self._limit:
            self._suitable = False
            return False
        self._hold(data, len(data), more)
        return True

    def add_packed(self, message: OutgoingMessage) -> bool:
        """Capture a message that has no device tensors. On False, `flush` and send it alone."""
        data = message.envelope.pickle
        if not data or message.size > self._limit or message.encoded.references or message.encoded.export:
            return False
        self._hold((data, list(map(bytearray, message.parts))), message.size, more=True)
        return True

    def flush(self) -> None:
        """When it returns, all items so far are in the lane, so a later message cannot overtake them."""
        with _lock:
            self._bytes = 0
            if held := self._held:
                payload = pickle.dumps([held.popleft() for _ in range(len(held))], 5)
                self._counters.bytes_sent += len(payload)
                self._peer.lane.send(
                    Envelope(kind=Envelope.KIND_ITEM, call_id=self._id, bundle=True, pickle=payload)
                )

    def _hold(self, entry: bytes | tuple[bytes, list[bytearray]], size: int, more: bool) -> None:
        self._held.append(entry)
        self._bytes += size
        if not more or self._bytes > self._limit:
            self.flush()
        elif not self._timer_set:
            self._timer_set = True
            self._timers.after(0, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_set = False
        self.flush()


def open_bundle(agent: Agent, peer: Peer, envelope: Envelope) -> list[Any]:
    """Its items of built-in types as they are, and the others as messages."""
    items, counted = [], 0
    for entry in pickle.loads(envelope.pickle):
        if type(entry) is bytes:
            items.append(pickle.loads(entry))
        else:
            data, parts = entry[0], [memoryview(part) for part in entry[1]]
            items.append(agent.codec.accept(peer, Envelope(kind=Envelope.KIND_ITEM, pickle=data), parts))
            counted += len(data) + sum(map(len, parts))  # by the codec
    agent.counters[peer.name].bytes_received += len(envelope.pickle) - counted
    return items


def _dump_built_ins(item: object) -> bytes:
    file = io.BytesIO()
    _BuiltInsPickler(file, 5).dump(item)
    return file.getvalue()
