"""The stream table: the streams that a worker reads and those that it produces, and their messages."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from cudarpc._base.interrupts import hold, release
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.streams.bundles import open_bundle
from cudarpc._rpc.streams.call_stream import CallStream
from cudarpc._rpc.streams.counters import StreamCounters
from cudarpc._rpc.streams.opening import Opener
from cudarpc._rpc.streams.outlet import Outlet
from cudarpc._rpc.streams.producer import Producer, producer_of
from cudarpc._rpc.streams.reader import Reader
from cudarpc._rpc.turns import running_turns
from cudarpc._wire.memory import Buffer
from cudarpc.agent import Agent, Deferred, Peer, Request, WorkerCall, running_call


class StreamTable:
    """One worker's open streams. An entry goes when its stream ends, however that comes about."""

    def __init__(self, agent: Agent, deferred: Deferred) -> None:
        self.counters = StreamCounters()
        self.readers: dict[int, Reader] = {}
        self.producers: dict[tuple[bytes, int], tuple[Producer, WorkerCall]] = {}
        self._agent = agent
        self._deferred = deferred
        self._ids = itertools.count(1)
        agent.dispatcher.register(
            {
                Envelope.KIND_ITEM: self._on_item,
                Envelope.KIND_END: self._on_end,
                "stream_credit": self._on_credit,
            }
        )
        agent.roster.on_loss.append(self._on_loss)
        agent.drains.append(self._awaits_items)

    def open(
        self, peer: Peer, request: Request, timeout: float, window: int, target: bytes = b""
    ) -> CallStream[Any]:
        """`target` is the reference whose method the request names, if any."""
        function, args, kwargs = request
        stream_id = next(self._ids)
        opener = Opener(stream_id, window, function)
        forget = functools.partial(self.readers.pop, stream_id, None)
        reader = Reader(self._agent, peer, opener, timeout, bool(target), forget)
        held = hold()
        try:
            stream: CallStream[Any] = CallStream(reader, self._deferred.token(reader.close))
            self.readers[stream_id] = reader
            envelope = Envelope(target=target)
            opening = self._agent.caller.call(peer, (opener, args, kwargs), timeout, envelope)
            reader.opened_by(opening, envelope.call_id)
            return stream
        except BaseException:
            forget()
            raise
        finally:
            release(held)

    def serve(self, stream_id: int, window: int, result: Any) -> None:
        """In the call that opens a stream, with what its function has returned."""
        call = running_call.get()
        assert isinstance(call, WorkerCall)
        key = (call.peer.incarnation, stream_id)
        outlet = Outlet(
            self._agent, call, stream_id, window, self.counters, lambda: self.producers.pop(key, None)
        )
        producer = producer_of(self._agent, call, result, outlet, running_turns.get())
        self.producers[key] = producer, call
        # A reader cancels the call before it closes the stream, so one of the two is never missed.
        if call.cancelled or call.peer.departure is not None:
            self._close(key)
        else:
            producer.grant(window)

    def _close(self, key: tuple[bytes, int]) -> None:
        if entry := self.producers.get(key):
            producer, call = entry
            call.cancelled = True
            producer.close()

    def _on_credit(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        credit = envelope.stream_credit
        key = (peer.incarnation, credit.stream_id)
        if not credit.limit:
            self._close(key)
        elif entry := self.producers.get(key):
            entry[0].grant(credit.limit)

    def _on_item(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        if envelope.bundle:
            items = open_bundle(self._agent, peer, envelope)
            self.counters.items_received += len(items)
            if reader := self.readers.get(envelope.call_id):
                reader.add_bundle(items)
            return
        message = self._agent.codec.accept(peer, envelope, parts)  # even if unwanted, for its references
        self.counters.items_received += 1
        if reader := self.readers.get(envelope.call_id):
            reader.add(message)

    def _on_end(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        message = self._agent.codec.accept(peer, envelope, parts)
        if reader := self.readers.get(envelope.call_id):
            reader.add(message, last=True)

    def _on_loss(self, peer: Peer) -> None:
        for reader in self.readers.copy().values():
            if reader.peer is peer:
                reader.add(reader.loss(), last=True)
        for key in self.producers.copy():
            if key[0] == peer.incarnation:
                self._close(key)

    def _awaits_items(self) -> bool:
        """A graceful shutdown waits for an item that somebody waits for, and not for an idle stream."""
        return any(any(reader.waiters.copy().values()) for reader in self.readers.copy().values())
