"""Sends what is done to one worker's tensors there, in order, with many operators to a message.

1. A deferred call only joins the queue. The queue is sent as a batch when it is full, when it has been idle
   for a moment, and before anything that needs its effects. One batch is under way at a time.
2. The results that the program still holds by then come back as references. The worker frees the others as
   soon as the batch is done with them.
3. A batch stops at an error, and the calls behind it are dropped, as an exception would have skipped them.
   The next use of the queue raises that error. A result that was never made raises when it is used.
"""

import contextvars
import itertools
import logging
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc._base.current import Process, current_worker
from cudarpc._base.interrupts import uninterrupted
from cudarpc._rpc.api import rpc_async, rpc_sync
from cudarpc._rpc.refs.rref import RRef
from cudarpc._training import tensor_owner
from cudarpc._training.tensor_owner import DeferredCall, TensorLayout, TensorNumber, replaced
from cudarpc.futures import CUDAFuture
from cudarpc.futures._inspection import has_failed, wait_settled

_MAX_CALLS = 1024
_MAX_BYTES = 16 << 20  # of the tensors that a batch makes, since it may keep those that they replace
_IDLE_SECONDS = 0.02

_log = logging.getLogger("cudarpc")
_numbers = itertools.count()
_queues: "weakref.WeakValueDictionary[tuple[bytes, bytes], OperatorQueue]" = weakref.WeakValueDictionary()
"""By the incarnations of this worker and the other. The handles keep them alive."""
_creating = threading.Lock()
comes_first: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar(
    "comes_first", default=tuple
)
"""Runs what this thread has put off by other means, such as the calls of a split model's blocks."""


class TensorHandle:
    """A tensor on the worker of `queue`. It has no reference until the batch that makes it has returned."""

    def __init__(
        self, queue: "OperatorQueue", layout: TensorLayout, reference: RRef[torch.Tensor] | None = None
    ) -> None:
        self.queue, self.layout, self.reference = queue, layout, reference
        self.number = TensorNumber(next(_numbers))

    def settled(self) -> RRef[torch.Tensor]:
        """Its reference, once the queue has been finished."""
        if self.reference is None:
            raise RuntimeError(
                f"This tensor has no values, because an operator failed on worker {self.queue.worker!r} "
                "before it was made"
            )
        return self.reference


class _OperatorBatch:
    """The calls of one message."""

    def __init__(self) -> None:
        self.calls: list[DeferredCall] = []
        self.given: dict[int, TensorHandle] = {}
        self.made: dict[int, weakref.ref[TensorHandle]] = {}
        self.nbytes = 0

    def is_full(self) -> bool:
        return len(self.calls) >= _MAX_CALLS or self.nbytes >= _MAX_BYTES


class OperatorQueue:
    """This process's way to its tensors on `worker`. Handles among a function's arguments become those."""

    def __init__(self, worker: str) -> None:
        self.worker, self.id = worker, uuid.uuid4().bytes
        self.forms: dict[Any, Any] = {}
        """What each operator has returned for arguments of some layouts."""
        self.gradients: dict[int, weakref.ref[Any]] = {}
        """The gradients of the weights there, by the numbers of the weights."""
        self.epoch = 0
        """Grows whenever those may have changed."""
        self.lease = -1
        """The epoch in which they were last read. While it lasts, the worker will say when it ends."""
        self._agent = current_worker().agent
        self._lock = threading.RLock()  # nobody waits for a reply under it
        self._open = _OperatorBatch()
        self._sent: tuple[CUDAFuture[Any], dict[int, weakref.ref[TensorHandle]]] | None = None
        self._failure: CUDAFuture[Any] | None = None
        self._is_watched = False

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)`, which runs after all that is queued."""
        comes_first.get()()
        self.finish()
        given = {}

        def numbered(handle: TensorHandle) -> int:
            given[int(handle.number)] = handle.settled()
            return handle.number

        args = replaced(args, TensorHandle, numbered)
        return rpc_sync(self.worker, tensor_owner.serve, (given, function, args), timeout=0)

    def defer(
        self, function: Callable[..., Any], *args: Any, gives: Sequence[TensorLayout] = (), nbytes: int = 0
    ) -> list[TensorHandle]:
        """Queue `function(*args)`, which `gives` tensors of these layouts and takes `nbytes` more memory."""
        comes_first.get()()
        while self._open.is_full():
            self._wait()
        results = [TensorHandle(self, layout) for layout in gives]
        if not uninterrupted(self._add, function, args, results, nbytes):
            self._raise_failure()
        return results

    def start(self) -> None:
        """Send what is queued, unless a batch is under way."""
        if self._open.calls:
            uninterrupted(self._advance)

    def finish(self) -> None:
        """Wait for all that is queued, and raise its error."""
        if self._open.calls or self._sent:
            self._wait()  # for the batch that was under way, if any
            self._wait()
            uninterrupted(self._advance)
        self._raise_failure()

    def give_up_lease(self) -> None:
        """Saves the worker a call when its next backward begins."""
        if self.lease == self.epoch:
            self.defer(tensor_owner.end_lease, self.id)
            self.epoch += 1

    def _add(self, function: Callable[..., Any], args: Any, results: list[TensorHandle], nbytes: int) -> bool:
        with self._lock:
            if self._failure is not None:
                return False
            batch, reads = self._open, []

            def numbered(handle: TensorHandle) -> int:
                if handle.number not in batch.made:
                    if not (self._sent and handle.number in self._sent[1]):
                        handle.settled()
                    batch.given[int(handle.number)] = handle
                reads.append(int(handle.number))
                return handle.number

            layouts = {int(each.number): each.layout for each in results}
            batch.calls.append(DeferredCall(function, replaced(args, TensorHandle, numbered), reads, layouts))
            batch.made.update(zip(layouts, map(weakref.ref, results), strict=True))
            batch.nbytes += nbytes
            if not self._is_watched:
                self._watch()
            return True

    def _wait(self) -> None:
        if (sent := uninterrupted(self._advance)) is not None:
            wait_settled(sent, None)

    def _advance(self) -> CUDAFuture[Any] | None:
        """Take the outcome of a batch that has ended, and send the next. Returns the one under way."""
        with self._lock:
            if self._sent and self._sent[0].done():
                self._collect(*self._sent)
            if not self._sent and self._open.calls:
                batch, self._open = self._open, _OperatorBatch()
                given = {number: each.settled() for number, each in batch.given.items()}
                kept = {number for number, handle in batch.made.items() if handle() is not None}
                try:
                    request = given, batch.calls, kept
                    self._sent = (
                        rpc_async(self.worker, tensor_owner.run_batch, request, timeout=0),
                        batch.made,
                    )
                except BaseException as error:
                    self.epoch += 1
                    error.add_note(f"Earlier operators may not have been run on worker {self.worker!r}")
                    raise
            return self._sent[0] if self._sent else None

    def _collect(self, reply: CUDAFuture[Any], made: dict[int, weakref.ref[TensorHandle]]) -> None:
        self._sent = None
        references, error = ({}, None) if has_failed(reply) else reply.wait()
        for number, reference in references.items():
            if (handle := made[number]()) is not None:
                handle.reference = reference
        if error is not None:  # raised there, it arrives with its traceback, as any call's error does
            reply = rpc_async(self.worker, tensor_owner.raise_stored, (error,), timeout=0)
        if error is not None or has_failed(reply):
            self._failure, self._open = reply, _OperatorBatch()
            self.epoch += 1

    def _raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            wait_settled(failure, None)
            self._failure = None
            try:
                failure.wait()
            finally:
                del failure  # or the error's traceback would keep it in a cycle

    def _watch(self) -> None:
        self._is_watched, executor, size = True, self._agent.executor, len(self._open.calls)
        self._agent.timers.after(
            _IDLE_SECONDS, lambda: executor.submit(executor.callbacks, lambda: self._send_if_idle(size))
        )

    def _send_if_idle(self, size: int) -> None:
        """So that nothing stays undone, and no memory taken, when the program turns to other things."""
        with self._lock:
            self._is_watched, failure = False, self._failure
            if Process.worker is None or Process.worker.agent is not self._agent:
                return
            if len(self._open.calls) == size:
                self._advance()
            if self._failure is not failure:
                _log.error("An operator failed on worker %r. The next use of its tensors raises", self.worker)
            if self._open.calls or self._sent:
                self._watch()


def queue_for(worker: str) -> OperatorQueue:
    roster = current_worker().agent.roster
    key = roster.me.incarnation, roster.find(worker).incarnation
    with _creating:
        if _has_work not in (drains := current_worker().agent.drains):
            drains.append(_has_work)
        if (queue := _queues.get(key)) is None:
            queue = _queues[key] = OperatorQueue(worker)
        return queue


def live_queues() -> list[OperatorQueue]:
    if not _queues or Process.worker is None:
        return []
    agent, queues = Process.worker.agent, (each() for each in _queues.valuerefs())
    return [each for each in queues if each is not None and each._agent is agent]


def _has_work() -> bool:
    """A shutdown waits for it, so that no error goes unreported."""
    return any(each._open.calls or each._sent for each in live_queues())


def finish_queues() -> None:
    """All the workers work at once."""
    queues = live_queues()
    for queue in queues:
        queue.start()
    for queue in queues:
        queue.finish()


def bytes_of(layouts: Sequence[TensorLayout]) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in layouts)
