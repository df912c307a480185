"""Bundles: small items, which share a message when they come in a flood.

A plain item, such as a token or a small tensor, is only its payload. Any other is the payload and the parts
of the message that it would have been.
"""

import pickle
from collections import deque
from typing import Any, NoReturn

from cudarpc._base.reentry import tracked_lock
from cudarpc._native.core import OutgoingMessage, encode_plain
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc.agent import Agent, Peer

_MOST_BYTES = 16 << 10
_lock = tracked_lock()


class _RequiresGradError(Exception):
    """An item's gradient needs a message of its own."""


def _refuse_to_attach(*_: object) -> NoReturn:
    raise _RequiresGradError


class Bundler:
    """The items of one stream that wait for the next. A timer sends them if that is slow to come."""

    def __init__(self, agent: Agent, peer: Peer, stream_id: int, window: int) -> None:
        self._timers = agent.timers
        self._counters = agent.counters[peer.name]
        self._peer = peer
        self._id = stream_id
        self._limit = min(_MOST_BYTES, peer.max_message_bytes // 4)
        self._most_items = (window + 1) // 2
        """So the reader takes one half of the window while the producer fills the other."""
        self._suitable = True
        """Whether to try items as plain ones: until one is not, since that costs a second encoding."""
        self._held: deque[bytes | tuple[bytes, list[bytearray]]] = deque()
        self._bytes = 0
        self._timer_set = False

    def add(self, item: Any, more: bool) -> bool:
        """Capture `item`, which with `more` may wait. False if it is not small and plain."""
        if not self._suitable:
            return False
        try:
            encoded = encode_plain(item, self._peer.reply_recipient, _refuse_to_attach)
        except (_RequiresGradError, ValueError):  # packing it will say what is wrong
            encoded = None
        if encoded is None or encoded.buffers or len(data := encoded.pieces[0]) > self._limit:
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
        if not more or self._bytes > self._limit or len(self._held) >= self._most_items:
            self.flush()
        elif not self._timer_set:
            self._timer_set = True
            self._timers.after(0, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_set = False
        self.flush()


def open_bundle(agent: Agent, peer: Peer, envelope: Envelope) -> list[Any]:
    """Its plain items as their payloads, and the others as messages."""
    items: list[Any] = pickle.loads(envelope.pickle)
    counted = 0
    for index, entry in enumerate(items):
        if type(entry) is not bytes:
            data, parts = entry[0], [memoryview(part) for part in entry[1]]
            items[index] = agent.codec.accept(peer, Envelope(kind=Envelope.KIND_ITEM, pickle=data), parts)
            counted += len(data) + sum(map(len, parts))  # by the codec
    agent.counters[peer.name].bytes_received += len(envelope.pickle) - counted
    return items
