"""Outgoing calls. Each ends exactly once: by its answer, its timeout, `cancel`, or the loss of the callee."""

import functools
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from cudarpc._devices.streams import on_idle_streams
from cudarpc._errors import OwnerLostError, RemoteError, RpcError, RpcTimeoutError, WorkerLostError
from cudarpc._proto.worker_pb2 import Cancel, Envelope
from cudarpc._wire.memory import Buffer
from cudarpc.agent._callee import running_call
from cudarpc.agent._courier import Courier, Delivery, Parcel, explain
from cudarpc.agent._executor import Executor
from cudarpc.agent._flow import REQUEST_OVERHEAD, channel_of
from cudarpc.agent._gradients import opened_context
from cudarpc.agent._interrupts import uninterrupted
from cudarpc.agent._peer import Peer
from cudarpc.agent._probe import Probe, Stage
from cudarpc.agent._roster import Roster
from cudarpc.agent._timers import Bucket, Timers
from cudarpc.futures._blocking import this_thread
from cudarpc.futures._future import CUDAFuture, bounded_future
from cudarpc.futures._torch_base import Failure

_T = TypeVar("_T")
_REQUEST, _RESULT = Envelope.KIND_REQUEST, Envelope.KIND_RESULT
_NONE = Delivery(Envelope(kind=_RESULT), ())
_BURST = 8
"""With more calls than this unanswered, requests may wait for one another and share a write."""
_grad_enabled = torch.is_grad_enabled
_inference_mode = torch.is_inference_mode_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack


class _PendingCall:
    """Called by the timer thread when its time is up. Its text is the subject of error messages."""

    future: CUDAFuture[Any] | None = None
    bucket: Bucket | None = None
    siblings: set[object] | None = None
    collector: tuple[int, list[Delivery]] | None = None
    """The thread that is reading the lane for this call's answer, and where to put it."""
    quiet = False
    on_reference = False
    landing = False
    """Its answer is here, and the transfer of the device tensors decides how it ends."""

    def __init__(self, caller: "Caller", peer: Peer, call_id: int, function: Any, timeout: float) -> None:
        self.caller = caller
        self.peer = peer
        self.id = call_id
        self.name = getattr(function, "__name__", None) or _name_of(function)
        self.timeout = timeout

    def __str__(self) -> str:
        what = "The fetch of an RRef from" if self.name is None else f"The call of {self.name}() on"
        return f"{what} worker {self.peer.name!r}"

    def __call__(self) -> None:
        self.caller.fail(self, RpcTimeoutError(f"{self} timed out after {self.timeout:g} s"))
        self.cancel(timed_out=True)

    def cancel(self, timed_out: bool = False) -> None:
        self.take_future()
        if self.id in self.peer.outstanding:
            uninterrupted(self.peer.lane.send, Envelope(cancel=Cancel(call_id=self.id, timed_out=timed_out)))

    def collect(self) -> None:
        self.caller.require_enabled()
        # With more calls in flight, or torch in a mode that would shape the result, leave it to the pool.
        if len(self.peer.outstanding) > 1 or _inference_mode() or _dispatch_modes() or _function_modes():
            return
        self.caller.collect(self)

    def take_future(self) -> CUDAFuture[Any] | None:
        future, self.future = self.future, None
        if self.bucket is not None:
            self.bucket.pop(self, None)
        if self.siblings is not None:
            self.siblings.discard(self)
        return future


def _name_of(function: Any) -> str | None:
    """Of what has no `__name__`: a method's name, None for a fetch, or a callable object."""
    return function if function is None or type(function) is str else type(function).__name__


class Caller:
    def __init__(self, roster: Roster, courier: Courier, executor: Executor, timers: Timers) -> None:
        self._courier = courier
        self._executor = executor
        self._timers = timers
        self._devices = courier.devices
        self._ids = itertools.count(1)
        self._disabled = ""
        self.probe: Probe | None = None
        self.started = 0
        """Changes whenever a call is made."""
        roster.receivers[_RESULT] = roster.receivers[Envelope.KIND_ERROR] = self._on_answer
        roster.receivers["credit"] = _on_credit
        roster.on_loss.append(self._on_loss)

    def call(
        self, peer: Peer, request: tuple[Any, Any, Any], timeout: float, envelope: Envelope | None = None
    ) -> CUDAFuture[Any]:
        """Send (function, args, kwargs). Raises if it cannot be sent, unless the peer is gone."""
        if self._disabled:
            raise RpcError(self._disabled)
        self.started = call_id = next(self._ids)
        call = _PendingCall(self, peer, call_id, request[0], timeout)
        if probe := self.probe:
            probe(Stage.CALLED, peer, call_id, call.name)
        if envelope is None:
            envelope = Envelope()
        else:
            call.on_reference = bool(envelope.target)
            call.quiet = bool(envelope.creates)  # nobody holds this future; `to_here` tells
        envelope.kind, envelope.call_id, envelope.timeout = _REQUEST, call_id, timeout
        context = opened_context.get()
        if (outer := running_call.get()) is not None:
            envelope.depth = outer.depth + 1
            context = context or outer.context
        if context is not None:
            envelope.autograd_context = context.id
        if not _grad_enabled():
            envelope.no_grad = True
        deadline = time.monotonic() + timeout
        try:
            parcel = self._courier.pack_request(peer, envelope, request)
        except Exception as error:
            raise explain(error, str(call), "pickled") from error
        if probe:
            probe(Stage.REQUEST_PACKED, peer, call_id, parcel.size - REQUEST_OVERHEAD)
        if not peer.take_credit(channel_of(call.on_reference, envelope.depth), parcel.size, timeout):
            raise RpcTimeoutError(
                f"{call} was not sent: earlier requests have filled max_inflight_bytes for {timeout:g} s"
            )
        call.future = future = bounded_future(self._devices.bounds)
        future._call = call
        if probe:
            probe(Stage.REQUEST_ADMITTED, peer, call_id, None)
        peer.calls_made += 1
        uninterrupted(self._send, call, parcel, deadline)
        if probe:
            probe(Stage.REQUEST_SENT, peer, call_id, None)
        if context is not None:
            context.reached(peer)
        return future

    def collect(self, call: _PendingCall) -> None:
        answers: list[Delivery] = []
        try:
            call.collector = (threading.get_ident(), answers)
            try:
                uninterrupted(
                    call.peer.lane.read_here, lambda: answers or call.id not in call.peer.outstanding, True
                )
            finally:
                call.collector = None
            if answers and torch.is_grad_enabled():
                self._complete(call, answers[0])
            elif answers:
                with torch.enable_grad():  # as in the pool
                    self._complete(call, answers[0])
        except BaseException:
            if answers:  # Ctrl-C ends the wait, not the call
                self._executor.submit(
                    self._executor.replies, functools.partial(self._complete, call, answers[0])
                )
            raise

    def require_enabled(self) -> None:
        if self._disabled:
            raise RpcError(self._disabled)

    def disable(self, reason: str) -> None:
        self._disabled = reason

    def fail(self, call: _PendingCall, error: Exception) -> None:
        """Waiters hear at once. Callbacks are user code, so they go to the pool."""
        future = call.take_future()
        if future is None:
            return
        call.peer.calls_failed += 1
        if self.probe:
            self.probe(Stage.COMPLETED, call.peer, call.id, error)
        if future._settle(None, Failure(error, seen=call.quiet), None):
            self._executor.submit(self._executor.replies, functools.partial(self._run_callbacks, future))

    def _send(self, call: _PendingCall, parcel: Parcel, deadline: float) -> None:
        peer = call.peer
        peer.outstanding[call.id] = call
        if call.timeout:
            call.bucket = self._timers.at(deadline, call)
        if (slot := this_thread.slot) is not None:
            call.siblings = slot.calls
            slot.calls.add(call)
        try:
            if peer.departure is None:
                self._courier.ship(peer, parcel, len(peer.outstanding) > _BURST)
        except BaseException:
            peer.outstanding.pop(call.id, None)
            peer.add_credit(channel_of(call.on_reference, parcel.envelope.depth), parcel.size)
            call.take_future()
            raise
        if peer.departure is not None:
            self._on_loss(peer)
        elif call.future is None:  # it timed out while it was being sent, and that news went first
            call.cancel(timed_out=True)

    def _on_loss(self, peer: Peer) -> None:
        for call_id in list(peer.outstanding):
            if (call := peer.outstanding.get(call_id)) and not call.landing:
                self._fail_as_lost(call)

    def _fail_as_lost(self, call: _PendingCall) -> None:
        kind = OwnerLostError if call.on_reference else WorkerLostError
        self.fail(call, kind(f"{call} failed: that worker is gone, because {call.peer.departure}"))
        call.peer.outstanding.pop(call.id, None)

    def _on_answer(self, peer: Peer, envelope: Envelope, parts: Sequence[Buffer]) -> None:
        if self.probe:
            self.probe(Stage.ANSWER_ARRIVED, peer, envelope.call_id, None)
        is_none = not (envelope.pickle or parts) and envelope.kind == _RESULT
        delivery = _NONE if is_none else self._courier.accept(peer, envelope, parts)
        if delivery.device_bytes is None:
            self._queue_answer(peer, envelope.call_id, delivery)
        elif call := peer.outstanding.get(envelope.call_id):
            call.landing = True
            delivery.device_bytes._watch(functools.partial(self._on_landed, call, delivery))

    def _on_landed(self, call: _PendingCall, delivery: Delivery) -> None:
        if call.peer.departure and delivery.device_bytes and delivery.device_bytes._failure:
            self._fail_as_lost(call)
        else:
            self._queue_answer(call.peer, call.id, delivery)

    def _queue_answer(self, peer: Peer, call_id: int, delivery: Delivery) -> None:
        call = peer.outstanding.get(call_id)
        if call is None:
            return
        collector = call.collector
        if collector is not None and collector[0] == threading.get_ident():
            collector[1].append(delivery)
        elif call.future is not None:
            self._executor.submit(self._executor.replies, functools.partial(self._complete, call, delivery))
        peer.outstanding.pop(call.id, None)  # last, so that this worker never looks idle in between

    def _complete(self, call: _PendingCall, delivery: Delivery) -> None:
        if self.probe:
            self.probe(Stage.ANSWER_DEQUEUED, call.peer, call.id, None)
        if devices := self._devices.bounds:
            with on_idle_streams(devices):
                uninterrupted(self._settle, call, *_outcome(call, delivery))
        else:
            value, failure = (None, None) if delivery is _NONE else _outcome(call, delivery)
            uninterrupted(self._settle, call, value, failure)

    def _settle(self, call: _PendingCall, value: Any, failure: Failure | None) -> None:
        future = call.take_future()
        if future is None:
            if failure is not None:
                failure.observe()
            return
        if failure is not None:
            call.peer.calls_failed += 1
        if self.probe:
            self.probe(Stage.COMPLETED, call.peer, call.id, failure and failure.error)
        if future._settle_with(value) if failure is None else future._settle(None, failure, None):
            self._run_callbacks(future)

    def _run_callbacks(self, future: CUDAFuture[Any]) -> None:
        if future._callbacks:
            self._executor.submit(self._executor.callbacks, future._run_callbacks)
        else:
            future._run_callbacks()


def result_or_cancel(future: CUDAFuture[_T]) -> _T:
    """Wait for a call whose future nobody else has, so that Ctrl-C may as well cancel it."""
    try:
        return future.wait()
    except BaseException:
        future.cancel()
        raise
    finally:
        del future  # an error's traceback holds this frame, and the future holds the error


def _on_credit(peer: Peer, envelope: Envelope, _parts: Sequence[Buffer]) -> None:
    peer.add_credit(envelope.credit.channel, envelope.credit.bytes)


def _outcome(call: _PendingCall, delivery: Delivery) -> tuple[Any, Failure | None]:
    """Unpickle the answer, while the timeout still runs."""
    if delivery.envelope.kind != _RESULT:
        return None, Failure(_remote_exception(call, delivery), seen=call.quiet)
    try:
        return delivery.open(), None
    except Exception as cause:
        return None, Failure(explain(cause, f"{call} returned, but its result", "unpickled"), seen=call.quiet)


def _remote_exception(call: _PendingCall, delivery: Delivery) -> Exception:
    try:
        error = delivery.open()
        if isinstance(error, Exception):
            notes = [*getattr(error, "__notes__", ())[-8:], f"Raised on worker {call.peer.name!r}"]
            vars(error)["__notes__"] = notes
            return error
    except Exception:
        pass
    return RemoteError(
        f"{call} raised an exception that cannot be rebuilt here:\n{delivery.envelope.error_text}"
    )
