"""Counts clients' calls for `stats`, and tells a trace of their events."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from cudarpc._serving.services import GrpcExchange
from cudarpc._serving.status import StatusError
from cudarpc.agent import CallEvent

Mark = Callable[[CallEvent, int | str | None], None]
"""Says, from any thread, that one call has reached an event. The second argument is the event's detail."""


class ClientCounters:
    """The totals of all gRPC clients. Only gRPC's loop adds to the totals, so they need no lock."""

    def __init__(self) -> None:
        self.calls_received = self.calls_failed = self.bytes_sent = self.bytes_received = 0
        self.streams = self.items_sent = 0
        self.queued: set[int] = set()
        self.running: set[int] = set()
        """A function may run on after its client has gone."""
        self.probe: Callable[[CallEvent, int, object], None] | None = None
        self._ids = itertools.count(1)

    @contextlib.contextmanager
    def counting(self, exchange: GrpcExchange, name: str | None) -> Iterator[Mark]:
        """Around one call, whose function's `name` may not be known yet."""
        mark = functools.partial(self._mark, next(self._ids))
        self.calls_received += 1
        mark(CallEvent.REQUEST_ARRIVED, name)
        failure = None
        try:
            yield mark
        except BaseException as error:
            self.calls_failed += 1
            failure = _describe(error)
            raise
        finally:
            self.bytes_sent += exchange.bytes_written
            self.bytes_received += exchange.bytes_read
            mark(CallEvent.ANSWER_SENT, failure)

    def _mark(self, call_id: int, event: CallEvent, detail: int | str | None) -> None:
        if event is CallEvent.REQUEST_ARRIVED:
            self.queued.add(call_id)
        else:
            self.queued.discard(call_id)
        if event is CallEvent.REQUEST_DEQUEUED:
            self.running.add(call_id)
        elif event is CallEvent.HANDLER_ENDED:
            self.running.discard(call_id)
        if probe := self.probe:
            probe(event, call_id, detail)


def _describe(error: BaseException) -> str:
    if isinstance(error, StatusError):
        return f"{error.code.name}: {error}"
    if isinstance(error, asyncio.CancelledError):
        return "The client cancelled, timed out or went away"
    return type(error).__name__
