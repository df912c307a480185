"""Runs exposed functions as any other handler: in the executor's slots, on streams of their own."""

import collections
import contextvars
import functools
import logging
import threading
import types
from collections.abc import Callable
from typing import Any

import grpc
import torch

from cudarpc._base.errors import RpcError, describe
from cudarpc._devices.stream_pool import on_pool_streams
from cudarpc._devices.streams import Fence
from cudarpc._serving.arguments import Arguments
from cudarpc._serving.client_call import ClientCall
from cudarpc._serving.results import Result
from cudarpc._serving.status import StatusError, exhausted, invalid
from cudarpc.agent import Agent, Stage, served_client
from cudarpc.futures._blocking import this_thread
from cudarpc.futures._combinators import FUTURE_TYPES, result_of

_log = logging.getLogger("cudarpc")

_Queued = tuple[Arguments, Callable[[], None]]


class Runner:
    """The queue of clients' calls, and the jobs that run them."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._executor = agent.executor
        self._lock = threading.Lock()
        # A job cannot be taken out of the executor. So a job runs whichever call is next, and one that a
        # cancelled call has left is used again.
        self._queued: collections.OrderedDict[ClientCall, _Queued] = collections.OrderedDict()
        self._jobs = 0

    def submit(self, call: ClientCall, arguments: Arguments, on_start: Callable[[], None]) -> None:
        with self._lock:
            self._queued[call] = arguments, on_start
            if self._jobs >= len(self._queued):
                return
            self._jobs += 1
        self._executor.submit(self._executor.handlers, self._run_next)

    def cancel(self, call: ClientCall) -> None:
        with self._lock:
            self._queued.pop(call, None)
        call.cancel()

    def _run_next(self) -> None:
        with self._lock:
            self._jobs -= 1
            if not self._queued:
                return
            call, (arguments, on_start) = self._queued.popitem(last=False)
        on_start()
        call.mark(Stage.REQUEST_DEQUEUED, call.request_bytes)
        token = served_client.set(call.client)
        try:
            with on_pool_streams(self._agent.devices.bounds):
                self._run(call, arguments)
        except BaseException as error:
            self._finish(call, None, error)
        finally:
            served_client.reset(token)

    def _run(self, call: ClientCall, arguments: Arguments) -> None:
        if self._executor.overloaded():
            raise exhausted("The worker has too many handlers waiting, each on a thread. Try later")
        args, kwargs = arguments.finish()
        call.mark(Stage.HANDLER_STARTED, call.name)
        result = call.function(*args, **kwargs)
        devices = self._agent.devices.bounds
        if type(result) is types.CoroutineType:
            finish = functools.partial(self._finish, call)
            call.on_cancel = cancel = self._agent.callee.coroutines.start(result, finish, devices)
            if call.client.cancelled:
                cancel()
        elif isinstance(result, FUTURE_TYPES):
            # The future may be shared with other calls, so cancelling this one leaves it alone.
            body = Fence(devices) if devices else None
            context = contextvars.copy_context()  # a stream's generator may ask for `current_call`
            result.add_done_callback(lambda _: context.run(self._finish_with, call, result, body))
        else:
            self._finish(call, result, None)

    def _finish_with(self, call: ClientCall, future: Any, body: Fence | None) -> None:
        try:
            if body is not None:  # the future may know nothing of what the function itself queued
                body.order_current_streams()
            result = result_of(future)
        except BaseException as error:
            self._finish(call, None, error)
        else:
            self._finish(call, result, None)

    def _finish(self, call: ClientCall, value: Any, error: BaseException | None) -> None:
        """With the streams current on which `value` is safe. It does not wait for a device."""
        call.mark(Stage.HANDLER_ENDED, None)
        if error is None and call.start_stream is not None:
            try:
                call.start_stream(value)
            except Exception as failure:
                call.answer(status_of(call, failure))
        elif call.client.cancelled:
            call.on_cancel = None
        elif error is not None:
            call.answer(status_of(call, error))
        elif isinstance(value, types.GeneratorType | types.AsyncGeneratorType):
            call.answer(
                invalid(f"{call.name}() is a generator, and this method has one result. Use CallStream")
            )
        else:
            self.capture(call, value, call.answer)

    def capture(self, call: ClientCall, value: Any, done: Callable[[Result | StatusError], None]) -> None:
        """Snapshot `value` in the order of the current streams. `done` hears when it is on the host."""
        devices = self._agent.devices.bounds
        try:
            result = Result(value, devices, call.chunked, self._agent.options.max_message_bytes)
            if devices:
                job = functools.partial(self._fetch, call, result, Fence(devices), done)
                self._executor.submit(self._executor.callbacks, job)
            else:
                result.fetch()
                done(result)
        except Exception as failure:
            done(status_of(call, failure))

    def _fetch(
        self, call: ClientCall, result: Result, queued: Fence, done: Callable[[Result | StatusError], None]
    ) -> None:
        """The answer waits for all that the function queued, or the client's next call could overtake it."""
        if slot := this_thread.slot:
            slot.give_back()
        try:
            queued.make_safe_on_any_stream()
            with on_pool_streams(self._agent.devices.bounds):
                result.fetch()
        except Exception as failure:
            done(status_of(call, failure))
        else:
            done(result)


def status_of(call: ClientCall, error: BaseException) -> StatusError:
    """A new error, with no traceback to keep the call's tensors alive. The traceback goes to the log."""
    if isinstance(error, StatusError):
        return StatusError(error.code, str(error))
    _log.info("The exposed function %r raised", call.name, exc_info=error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        code = grpc.StatusCode.RESOURCE_EXHAUSTED
    elif isinstance(error, ValueError | TypeError) and not isinstance(error, RpcError):
        code = grpc.StatusCode.INVALID_ARGUMENT
    else:
        code = grpc.StatusCode.UNKNOWN
    return StatusError(code, f"{call.name}() raised {describe(error)}".removesuffix(": "))
