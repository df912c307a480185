"""One call of an exposed function. The callee runs it, and this takes its outcome back to gRPC's loop."""

import asyncio
import contextlib
import contextvars
import functools
import time
import types
from collections.abc import Callable
from typing import Any

from cudarpc._devices.stream_pool import on_pool_streams
from cudarpc._devices.streams import Fence
from cudarpc._rpc.streams.thread_locals import call_with_own_locals
from cudarpc._serving.arguments import Arguments
from cudarpc._serving.backlog import ByteCredit
from cudarpc._serving.counters import Mark
from cudarpc._serving.results import Result
from cudarpc._serving.services import GrpcExchange
from cudarpc._serving.status import StatusError, exhausted, invalid, status_of
from cudarpc.agent import Agent, CallEvent, IncomingCall, running_call
from cudarpc.futures._blocking import this_thread

Done = Callable[[Result | StatusError], None]


class ClientCall(IncomingCall):
    """A gRPC client's call. It is made, awaited and cancelled on gRPC's loop. Any thread may answer it."""

    unopened: Arguments
    _credit: ByteCredit

    def __init__(
        self,
        agent: Agent,
        name: str,
        function: Callable[..., Any],
        arguments: Arguments,
        size: int,
        exchange: GrpcExchange,
        mark: Mark,
    ) -> None:
        super().__init__(agent.callee, arguments, name)
        timeout = exchange.time_remaining()
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.metadata = types.MappingProxyType(exchange.metadata())
        self.size = size
        """The bytes of the request."""
        self.start_stream: Callable[[Any], None] | None = None
        """Set if the client wants a stream. It takes what the function has returned."""
        self._agent = agent
        self._function = function
        self._chunked = arguments.chunked
        self._mark = mark
        self._started = False
        self._outcome: asyncio.Future[Result | StatusError] = asyncio.get_running_loop().create_future()

    async def run(self, credit: ByteCredit) -> Result:
        """Queue the call, for which `size` bytes have been taken from `credit`, and wait for its result."""
        self._credit = credit
        self._agent.callee.release(self)
        try:
            outcome = await self._outcome
        except asyncio.CancelledError:  # gRPC's word for a cancellation, a deadline or a lost connection
            self._agent.callee.cancel(self)
            raise
        if isinstance(outcome, StatusError):
            # Raising that very object would make a cycle, through its traceback, that holds this call.
            raise StatusError(outcome.code, str(outcome))
        self._mark(CallEvent.ANSWER_PACKED, outcome.nbytes)
        return outcome

    def settle(self, outcome: Result | StatusError) -> None:
        """End `run`, from any thread."""

        def on_loop() -> None:
            if not self._outcome.done():
                self._outcome.set_result(outcome)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._outcome.get_loop().call_soon_threadsafe(on_loop)

    def capture(self, value: Any, done: Done) -> None:
        """Encode `value` in the order of the current streams. `done` hears when it is on the host."""
        devices, executor = self._agent.devices.bounds, self._agent.executor
        try:
            result = Result(value, devices, self._chunked, self._agent.options.max_message_bytes)
            if devices:
                executor.submit(
                    executor.callbacks, functools.partial(self._fetch, result, Fence(devices), done)
                )
            else:
                done(result)
        except BaseException as failure:
            done(status_of(self.name, failure))

    def _count(self, queued: bool) -> None:
        (self._credit.overdraw if queued else self._credit.give_back)(self.size)

    def _device_streams(self) -> contextlib.AbstractContextManager[None]:
        return on_pool_streams(self._agent.devices.bounds, for_user=True)

    def _open(self, request: Arguments) -> tuple[Any, list[Any], dict[str, Any]]:
        self._started = True
        self._agent.callee.unlisted.add(self)
        self._mark(CallEvent.REQUEST_DEQUEUED, self.size)
        if self._agent.executor.overloaded():
            raise exhausted("The worker has too many handlers waiting, each on a thread. Try later")
        args, kwargs = request.finish()
        self._mark(CallEvent.HANDLER_STARTED, self.name)
        if self.start_stream and not hasattr(self._function, "_wrapped_async_rpc_function"):
            return call_with_own_locals, [self._agent.devices.bounds, self._function, *args], kwargs
        return self._function, args, kwargs

    def _reply(self, result: Any, error: BaseException | None) -> None:
        if self._started:
            self._agent.callee.unlisted.discard(self)
            self._mark(CallEvent.HANDLER_ENDED, None)
        start_stream, self.start_stream = self.start_stream, None
        if self.cancelled and (start_stream is None or result is None):  # a generator must still be closed
            return
        if error is not None:
            self.settle(status_of(self.name, error))
        elif start_stream is not None:
            context = contextvars.copy_context()  # a future's callback does not have the call's own
            context.run(running_call.set, self)
            try:
                context.run(start_stream, result)
            except BaseException as failure:
                self.settle(status_of(self.name, failure))
        elif isinstance(result, types.GeneratorType | types.AsyncGeneratorType):
            self.settle(
                invalid(f"{self.name}() is a generator, and this method has one result. Use CallStream")
            )
        else:
            self.capture(result, self.settle)

    def _fetch(self, result: Result, queued: Fence, done: Done) -> None:
        """The answer waits for all that the function queued, or the client's next call could overtake it."""
        if slot := this_thread.slot:
            slot.give_back()
        try:
            queued.make_safe_on_any_stream()
            with self._device_streams():
                result.fetch()
        except Exception as failure:
            done(status_of(self.name, failure))
        else:
            done(result)
