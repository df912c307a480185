"""The sink that sends a producer's items to the worker which opened the stream."""

from collections.abc import Callable
from typing import Any

from cudarpc._base.errors import describe
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.streams.bundles import Bundler
from cudarpc._rpc.streams.counters import StreamCounters
from cudarpc._rpc.streams.polling import Poller
from cudarpc._wire.exceptions import printable
from cudarpc.agent import Agent, WorkerCall, explain

_RESULT, _ITEM = Envelope.KIND_RESULT, Envelope.KIND_ITEM


class Outlet:
    """A stream's way to its reader. A message is packed as an answer, and then relabelled."""

    def __init__(
        self,
        agent: Agent,
        call: WorkerCall,
        stream_id: int,
        window: int,
        counters: StreamCounters,
        ended: Callable[[], object],
    ) -> None:
        self._agent = agent
        self._call = call
        self._id = stream_id
        self._counters = counters
        self._ended = ended
        self._devices = agent.devices
        self._bundler = Bundler(agent, call.peer, stream_id, window)
        self._poller = Poller(agent, call.peer)
        # The call's own result says nothing of whether its arguments will be part of a graph.
        self._leaf_links, call.leaf_links = call.leaf_links, None
        call.deadline = None  # it was the first item's

    def send(self, item: Any, more: bool) -> None:
        # With devices, an item also waits for the work that came before it.
        if self._devices.bounds or not self._bundler.add(item, more):
            self._send_packed(item, more)
        self._counters.items_sent += 1

    def flush(self) -> None:
        self._poller.stop()
        self._bundler.flush()

    def await_grant(self, granted: Callable[[], object]) -> None:
        self._bundler.flush()
        if not self._agent.executor.has_jobs():
            self._poller.poll(granted, False)

    def linger(self) -> None:
        self._agent.executor.linger(self._call.peer.lane.read_here)

    def end(self, error: BaseException | None) -> None:
        peer, codec = self._call.peer, self._agent.codec
        self._ended()
        if self._call.cancelled:
            return
        try:
            self._bundler.flush()
            if error is None:  # packed all the same, so that the end waits for the generator's device work
                message = codec.pack(peer, Envelope(kind=_RESULT), None)
            else:
                message = codec.pack_error(peer, Envelope(kind=Envelope.KIND_ERROR), error)
            message.envelope.kind, message.envelope.call_id = Envelope.KIND_END, self._id
            codec.ship(peer, message)
        except BaseException as cause:
            text = printable(describe(cause))
            peer.lane.send(Envelope(kind=Envelope.KIND_END, call_id=self._id, error_text=text))

    def _send_packed(self, item: Any, more: bool) -> None:
        call, codec = self._call, self._agent.codec
        envelope = Envelope(kind=_RESULT)
        if call.no_grad or call.context is not None:
            envelope.no_grad = call.no_grad
            envelope.autograd_context = call.context.id if call.context else 0
        if self._leaf_links is not None:
            self._leaf_links.settle(item, final=False)
        try:
            message = codec.pack(call.peer, envelope, item)
        except BaseException as cause:
            what = f"An item of {call.name}() on worker {self._agent.roster.me.name!r}"
            raise explain(cause, what, "pickled") from cause
        if not (more and message.transfer is None and self._bundler.add_packed(message)):
            self._bundler.flush()
            envelope.kind, envelope.call_id = _ITEM, self._id
            codec.ship(call.peer, message)
