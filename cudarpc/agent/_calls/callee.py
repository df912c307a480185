"""Incoming calls. Each is answered exactly once, whatever its function does."""

import concurrent.futures
import contextvars
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from cudarpc._base.errors import (
    CallCancelledError,
    MisuseError,
    RpcError,
    RpcTimeoutError,
    SerializationError,
    describe,
)
from cudarpc._devices.stream_pool import release_pool_streams
from cudarpc._devices.streams import Fence
from cudarpc._native.core import CalleeBase, CallSource, IncomingCall, IncomingMessageBase, WorkerCall
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._wire.exceptions import printable
from cudarpc._wire.memory import Buffer
from cudarpc._wire.sources.loaded import loaded
from cudarpc.agent._calls.code_check import CodeCheck, StaleCodeError
from cudarpc.agent._calls.codec import Codec, explain
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.coroutines import CoroutineRunner
from cudarpc.agent._calls.probe import CallEvent
from cudarpc.agent._group.membership import WorkerInfo
from cudarpc.agent._group.peer import Peer, PerPeer
from cudarpc.futures._combinators import FUTURE_TYPES, result_of
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of, on_settled

__all__ = ["CallContext", "Callee", "IncomingCall", "WorkerCall", "running_call"]

running_call: contextvars.ContextVar[IncomingCall | None] = contextvars.ContextVar("call", default=None)


class Router(Protocol):
    """The upper layer's part in serving the requests that concern references. It sees them in order."""

    owned: dict[bytes, Any]
    """This worker's values, by their references' ids. Each has `admit`, for the calls on it."""

    def route(self, call: IncomingCall, envelope: Envelope) -> None:
        """Look at a request that makes a reference, or is aimed at one that may not be in `owned`."""


class CallContext:
    """What a handler can know of the call that it serves."""

    def __init__(self, call: IncomingCall) -> None:
        self._call = call

    @property
    def caller(self) -> WorkerInfo | None:
        """The worker that made the call. None if a gRPC client has called an exposed function."""
        return self._call.peer.info if isinstance(self._call, WorkerCall) else None

    @property
    def deadline(self) -> float | None:
        """When the caller gives up, on the clock of `time.monotonic()`. None if it never does."""
        return self._call.deadline

    @property
    def metadata(self) -> Mapping[str, str | bytes]:
        """The metadata of a gRPC client's request. It is empty if a worker has called."""
        return self._call.metadata

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled, timed out or died, so that a long handler may as well return."""
        return self._call.cancelled


class Callee(CalleeBase):
    """The side of a worker that serves calls. The base class takes a plain function to its result."""

    def __init__(self, core: Core, codec: Codec, code: CodeCheck, references: Router) -> None:
        counters, owned = core.counters, references.owned
        sources = PerPeer(lambda peer: CallSource(peer.profile.max_inflight_bytes, counters[peer.name]))
        super().__init__(
            core, codec, sources, owned, running_call, CallEvent, release_pool_streams, FUTURE_TYPES, loaded
        )
        self._code = code
        code.serve(sources.__getitem__)
        self._name = core.roster.me.name
        self._devices = core.devices
        self._overload = core.executor.overload
        self._route = references.route
        self._roster = core.roster
        self.unlisted: set[IncomingCall] = set()
        """The running calls that are no peer's unanswered ones: gRPC clients', and those of streams."""
        self.coroutines = CoroutineRunner(core.executor)
        core.dispatcher.register({Envelope.KIND_REQUEST: self._on_request, "cancel": self._on_cancel})
        core.roster.on_loss.append(self._on_loss)

    def serving(self, peer: Peer) -> list[WorkerCall]:
        """The calls of `peer` that have not been answered."""
        return list(self.sources[peer].unanswered.copy().values())

    def running(self) -> set[IncomingCall]:
        """The calls that have started and are not answered, and the streams that are making an item."""
        calls = (call for peer in self._roster.peers.values() for call in self.serving(peer))
        return {call for call in (*calls, *self.unlisted.copy()) if call.started}

    def busy(self) -> bool:
        return bool(self._answering) or self.coroutines.busy()

    def stop(self) -> None:
        self.coroutines.stop()

    def _hold_back(self, call: IncomingCall, message: IncomingMessageBase) -> None:
        if message.device_bytes is not None:
            self.hold(call)
            on_settled(message.device_bytes, functools.partial(self.release, call))
        if message.envelope.target or message.envelope.creates:
            self._route(call, message.envelope)

    def _compare_code(
        self, call: WorkerCall, message: IncomingMessageBase
    ) -> Callable[[object], None] | None:
        return self._code.prepare(call, message.envelope.function)

    def _on_cancel(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        if call := self.sources[peer].unanswered.get(envelope.cancel.call_id):
            self.cancel(call, envelope.cancel.timed_out)

    def _on_loss(self, peer: Peer) -> None:
        for call in self.serving(peer):
            if call.keep is None:  # other workers may be waiting for a kept result
                self.cancel(call)

    def cancel(self, call: IncomingCall, timed_out: bool = False) -> None:
        """Nobody wants the answer any more. A call that is waiting in a queue leaves it."""
        call.cancelled = True
        if call.keep is not None:
            why = "timed out" if timed_out else "was cancelled"
            text = f"The remote() call that makes this RRef on worker {self._name!r} {why}"
            call.keep(None, RpcTimeoutError(text) if timed_out else CallCancelledError(text))
        if call.take_request() is not None:
            self._skip(call)
        elif on_cancel := call.on_cancel:
            on_cancel()

    def _follow(self, call: IncomingCall, result: Any) -> None:
        if type(result) is types.CoroutineType:
            call.coroutine = result
            call.set_queued(True)  # a busy event loop is a queue too
            call.on_cancel = self.coroutines.start(
                result,
                functools.partial(self._finish, call),
                self._devices.bounds,
                on_dequeue=functools.partial(call.set_queued, False),
            )
        else:
            self._defer(call, result)
        if call.cancelled and (on_cancel := call.on_cancel):
            on_cancel()

    def _defer(self, call: IncomingCall, future: Any) -> None:
        if not isinstance(future, FUTURE_TYPES):
            raise MisuseError(
                f"{call.name}() has @async_execution, so it must return a future, not {future!r}"
            )
        call.on_cancel = functools.partial(self._stop_waiting, call, call.on_cancel)
        body = Fence(self._devices.bounds) if self._devices.bounds else None
        future.add_done_callback(lambda _: self._answer_with(call, future, body))
        self._end_body(call)

    def _stop_waiting(self, call: IncomingCall, on_cancel: Callable[[], object] | None) -> None:
        """The future may be shared with other calls, so it is left to the function's own `on_cancel`."""
        if on_cancel is not None:
            on_cancel()
        self._answer(call, None, None)

    def _answer_with(self, call: IncomingCall, future: Any, body: Fence | None) -> None:
        # Raising it here would give it a traceback that holds the future, and its completer's frames.
        if isinstance(future, CUDAFuture) and (failure := exception_of(future)) is not None:
            self._answer(call, None, failure)
            return
        try:
            if body is not None:  # the future may know nothing of what the function itself queued
                body.order_current_streams()
            result = result_of(future)
        except concurrent.futures.CancelledError:
            self._answer(
                call, None, CallCancelledError(f"The future that {call.name}() returned was cancelled")
            )
        except BaseException as error:
            self._answer(call, None, error)
        else:
            self._answer(call, result, None)

    def _reply_plainly(self, call: WorkerCall, cause: BaseException) -> None:
        text = f"Worker {self._name!r} could not answer the call of {call.name}(): {describe(cause)}"
        try:
            if call.keep is not None:
                call.keep(None, RpcError(text))
            call.peer.lane.send(
                Envelope(kind=Envelope.KIND_ERROR, call_id=call.id, error_text=printable(text))
            )
        except BaseException:
            call.peer.lane.close(text)

    def _overloaded(self) -> Exception:
        return RpcError(f"Worker {self._name!r} {self._overload()}")

    def _unopenable(self, cause: BaseException) -> Exception:
        if isinstance(cause, StaleCodeError):
            return cause
        error = explain(cause, f"The function or arguments sent to worker {self._name!r}", "unpickled")
        if advice := self._code.advice(running_call.get(), cause):
            error.args = (f"{error}. {advice}",)
        return error

    def _unpackable(self, call: IncomingCall, result: object, cause: BaseException) -> Exception:
        if type(result) in (types.GeneratorType, types.AsyncGeneratorType):
            return SerializationError(
                f"{call.name}() is a generator, and a call has one result. Use rpc_stream for its items"
            )
        return explain(cause, f"The result of {call.name}() on worker {self._name!r}", "pickled")
