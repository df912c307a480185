"""Outgoing calls. Each ends exactly once: by its answer, its timeout, `cancel`, or the loss of the callee."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cudarpc._base import pauses
from cudarpc._base.errors import OwnerLostError, RpcError, RpcTimeoutError, WorkerLostError, describe
from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.reentry import is_refusal_to_wait, reentered
from cudarpc._native.core import CallerBase, Destination, IncomingMessageBase, OutgoingMessage, PendingCall
from cudarpc._proto.worker_pb2 import Cancel, Envelope
from cudarpc._wire.memory import Buffer
from cudarpc._wire.sources.loaded import loaded
from cudarpc.agent._calls.callee import running_call
from cudarpc.agent._calls.code_check import CodeCheck
from cudarpc.agent._calls.codec import Codec, explain
from cudarpc.agent._calls.core import Core
from cudarpc.agent._calls.credit import CreditQueue
from cudarpc.agent._calls.gradients import AutogradContext, opened_context
from cudarpc.agent._calls.probe import CallEvent
from cudarpc.agent._group.peer import Peer, PerPeer
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import has_failed, on_settled
from cudarpc.futures._promise import Promise

_T = TypeVar("_T")

nesting_depth: contextvars.ContextVar[int] = contextvars.ContextVar("depth", default=0)
"""What `current_depth` says outside a handler. Code that works for several calls at once sets it."""


def current_depth() -> int:
    """How many calls, each made by the handler of the one before, lead to this code."""
    call = running_call.get()
    return nesting_depth.get() if call is None else call.depth + 1


def current_context() -> AutogradContext | None:
    """The autograd context in which this code's calls are made."""
    call = running_call.get()
    return opened_context.get() or (None if call is None else call.context)


class Caller(CallerBase):
    """The side of a worker that makes calls. The base class has the way of one that goes well."""

    def __init__(self, core: Core, codec: Codec, code: CodeCheck) -> None:
        limit, counters = core.options.max_inflight_bytes, core.counters
        destinations = PerPeer(lambda peer: Destination(CreditQueue(limit), counters[peer.name]))
        super().__init__(
            core, codec, destinations, Promise, running_call, opened_context, nesting_depth, CallEvent, loaded
        )
        self._code = code
        self._deferred, self._timers = core.deferred, core.timers
        self._unsent: set[PendingCall] = set()
        """Calls that finalizers have made, and that the deferred thread has yet to send."""
        answers = dict.fromkeys((Envelope.KIND_RESULT, Envelope.KIND_ERROR), self._on_answer)
        core.dispatcher.register({**answers, "credit": self._on_credit})
        core.roster.on_loss.append(self._on_loss)

    def in_flight(self, peer: Peer) -> int:
        """How many calls `peer` has not answered."""
        return len(self.destinations[peer].unanswered)

    def notify(self, peer: Peer, envelope: Envelope) -> None:
        if reentered():
            self._deferred.submit(functools.partial(peer.lane.send, envelope))
        else:
            uninterrupted(peer.lane.send, envelope)

    def busy(self) -> bool:
        return bool(self._unsent)

    def disable(self, reason: str) -> None:
        self._disabled = reason

    def fail(self, call: PendingCall, error: Exception) -> None:
        self._reject(call, call.take_promise(), error)

    def _reject(self, call: PendingCall, promise: Promise[Any] | None, error: Exception) -> None:
        """Waiters hear at once. Callbacks are user code, so they go to the pool."""
        if promise is None:
            return
        call.to.counters.calls_failed += 1
        if self.probe:
            self.probe(CallEvent.COMPLETED, call.peer, call.id, error)
        if promise.settle_exception(error, seen=call.quiet):
            self._executor.submit(self._executor.replies, functools.partial(self._run_callbacks, promise))

    def watch_late_answer(self, future: CUDAFuture[Any], watcher: Callable[[], object]) -> bool:
        """For a failed call: whether its handler may still be running, as after a timeout.

        If so, `watcher`, which must not block, is called when that ends, unless its worker is lost.
        """
        call = future._call
        assert isinstance(call, PendingCall)

        def tell() -> None:
            call.on_late_answer = None  # or the future would keep the watcher alive
            watcher()

        call.on_late_answer = tell
        if call.id not in call.to.unanswered:
            call.on_late_answer = None
        return call.on_late_answer is not None

    def give_up(self, peer: Peer, call_id: int, why: str) -> None:
        """End a call whose answer will never come, as timed out."""
        if call := self.destinations[peer].unanswered.get(call_id):
            self.fail(call, RpcTimeoutError(f"{call} timed out: {why}"))
            call.to.unanswered.pop(call_id, None)
            if watcher := call.on_late_answer:
                watcher()

    def _time_out(self, call: PendingCall) -> None:
        if call.promise is not None and (seconds := pauses.extension(call.timeout)):
            self._timers.after(seconds, call)
            return
        promise = call.take_promise()  # first, or the answer to the cancellation could end the call
        try:
            # Before the caller wakes, so that whatever it sends next arrives after the cancellation.
            if call.id in call.to.unanswered:
                call.peer.lane.send(Envelope(cancel=Cancel(call_id=call.id, timed_out=True)))
        finally:
            self._reject(call, promise, RpcTimeoutError(f"{call} timed out after {call.timeout:g} s"))

    def _describe_code(self, call: PendingCall) -> None:
        self._code.describe(call.peer, call.to)

    def _await_credit(self, call: PendingCall, size: int) -> None:
        take = functools.partial(call.to.credit.take, call.channel, size)
        if not pauses.wait_through_pauses(lambda seconds: take(seconds or 0), call.timeout):
            raise RpcTimeoutError(
                f"{call} was not sent: earlier requests have filled max_inflight_bytes for {call.timeout:g} s"
            )

    def _send_later(
        self,
        call: PendingCall,
        promise: Promise[Any],
        message: OutgoingMessage,
        deadline: float,
        context: AutogradContext | None,
    ) -> None:
        def send() -> None:
            try:
                if call.promise is not None:  # else it has been cancelled
                    call.to.credit.overdraw(call.channel, message.size)
                    self._send(call, message, deadline, context)
            except BaseException as error:
                self._reject(call, promise, RpcError(f"{call} could not be sent: {describe(error)}"))
            finally:
                self._unsent.discard(call)

        message.parts = list(map(bytes, message.parts))  # the arguments are captured when this returns
        call.promise = promise
        self._unsent.add(call)
        self._deferred.submit(send)

    def _on_loss(self, peer: Peer) -> None:
        destination = self.destinations[peer]
        destination.credit.close()
        for call in list(destination.unanswered.values()):
            if not call.awaits_transfer:
                self._fail_as_lost(call)

    def _fail_as_lost(self, call: PendingCall) -> None:
        kind = OwnerLostError if call.on_reference else WorkerLostError
        self.fail(call, kind(f"{call} failed: that worker {call.peer.absence()}"))
        call.on_late_answer = None
        call.to.unanswered.pop(call.id, None)

    def _await_transfer(self, call: PendingCall, message: IncomingMessageBase) -> None:
        transfer = message.device_bytes
        assert transfer is not None
        call.awaits_transfer = True
        on_settled(transfer, functools.partial(self._on_transferred, call, message))

    def _on_transferred(self, call: PendingCall, message: IncomingMessageBase) -> None:
        if call.peer.departure and message.device_bytes and has_failed(message.device_bytes):
            self._fail_as_lost(call)
        else:
            self._queue_answer(call, message)

    def _fail_to_complete(
        self, call: PendingCall, promise: Promise[Any] | None, cause: BaseException
    ) -> None:
        if promise is not None and not promise.future.done():
            call.take_promise()
            self._reject(
                call, promise, RpcError(f"{call} was answered, but could not be completed: {describe(cause)}")
            )

    def _unpackable(self, call: PendingCall, cause: BaseException) -> Exception:
        return explain(cause, str(call), "pickled")

    def _unopenable(self, call: PendingCall, cause: BaseException) -> Exception:
        return explain(cause, f"{call} returned, but its result", "unpickled")

    def _on_credit(self, peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
        self.destinations[peer].credit.give_back(envelope.credit.channel, envelope.credit.bytes)


def result_or_cancel(future: CUDAFuture[_T]) -> _T:
    """Wait for a call whose future nobody else has, so that Ctrl-C may as well cancel it."""
    try:
        return future.wait()
    except BaseException as error:
        if not is_refusal_to_wait(error):
            future.cancel()
        raise
