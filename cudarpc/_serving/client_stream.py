"""The stream of a gRPC client: a producer's sink, which hands the items to gRPC's loop."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from cudarpc._proto.functions_pb2 import CallResponse
from cudarpc._rpc.streams.flow import ReaderWindow
from cudarpc._rpc.streams.producer import Producer, producer_of
from cudarpc._serving.client_call import ClientCall
from cudarpc._serving.results import Result
from cudarpc._serving.status import StatusError, status_of
from cudarpc.agent import Agent

_WINDOW = 4
"""How many items the generator may be ahead of those that gRPC has taken."""

_Outcome = concurrent.futures.Future[Result | StatusError]


class ClientStream:
    """A `CallStream` call. It lives on gRPC's loop, where a write waits for HTTP/2's flow control."""

    def __init__(self, agent: Agent, call: ClientCall) -> None:
        self._agent = agent
        self._call = call
        self._loop = asyncio.get_running_loop()
        # In order, though their tensors may reach the host in another. Each says whether it is the end.
        self._outcomes: asyncio.Queue[tuple[_Outcome, bool]] = asyncio.Queue()
        self._producer: Producer | None = None
        call.start_stream = self._start

    async def responses(self) -> AsyncIterator[CallResponse]:
        window, written = ReaderWindow(_WINDOW), 0
        while True:
            pending, last = await self._outcomes.get()
            outcome = pending.result() if pending.done() else await asyncio.wrap_future(pending)
            if isinstance(outcome, StatusError):
                raise StatusError(outcome.code, str(outcome))
            if last:
                return
            yield outcome.response
            written += 1
            if (limit := window.due(written)) and (producer := self._producer):
                producer.grant(limit)

    def close(self) -> None:
        self._call.cancelled = True
        if producer := self._producer:
            producer.close()

    def send(self, item: Any, more: bool) -> None:
        self._call.capture(item, self._enqueue(last=False).set_result)

    def flush(self) -> None:
        """No item is held back."""

    def await_grant(self, granted: object) -> None:
        """Its turn ends instead."""

    def linger(self) -> None:
        """Grants come from gRPC's loop, so there is nothing to read here."""

    def end(self, error: BaseException | None) -> None:
        self._producer = None
        if self._call.cancelled:
            return
        if error is None:  # as an item, so that the end waits for the generator's device work
            self._call.capture(None, self._enqueue(last=True).set_result)
        else:
            self._enqueue(last=True).set_result(status_of(self._call.name, error))

    def _start(self, result: Any) -> None:
        self._producer = producer = producer_of(self._agent, self._call, result, self)
        self._call.settle(Result(None, (), False, self._agent.options.max_message_bytes))
        if self._call.cancelled:  # `close` may have come too early to see the producer
            producer.close()
        else:
            producer.grant(_WINDOW)

    def _enqueue(self, last: bool) -> _Outcome:
        outcome = _Outcome()
        outcome.set_running_or_notify_cancel()  # so that a cancelled wait leaves it alone
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._outcomes.put_nowait, (outcome, last))
        return outcome
