"""One call of an exposed function, and how its outcome gets back."""

import asyncio
import contextlib
import time
import types
from collections.abc import Callable
from typing import Any

from cudarpc._serving.counters import Mark
from cudarpc._serving.results import Result
from cudarpc._serving.services import Exchange
from cudarpc._serving.status import StatusError
from cudarpc.agent import Client


class ClientCall:
    """A gRPC client's call. It is made, awaited and cancelled on gRPC's loop. Any thread may answer it."""

    def __init__(
        self, name: str, function: Callable[..., Any], chunked: bool, exchange: Exchange, mark: Mark
    ) -> None:
        self.name = name
        self.function = function
        self.chunked = chunked
        self.mark = mark
        self.request_bytes = 0
        timeout = exchange.time_remaining()
        self.client = Client(
            deadline=None if timeout is None else time.monotonic() + timeout,
            metadata=types.MappingProxyType(exchange.metadata()),
            deferred=getattr(function, "_wrapped_async_rpc_function", None),
        )
        self.start_stream: Callable[[Any], None] | None = None
        """Set if the client wants a stream. It takes what the function has returned."""
        self.outcome: asyncio.Future[Result | StatusError] = asyncio.get_running_loop().create_future()
        self.on_cancel: Callable[[], object] | None = None

    def answer(self, outcome: Result | StatusError) -> None:
        self.on_cancel = None
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.outcome.get_loop().call_soon_threadsafe(self._settle, outcome)

    def cancel(self) -> None:
        self.client.cancelled = True
        if on_cancel := self.on_cancel:
            on_cancel()

    def _settle(self, outcome: Result | StatusError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
