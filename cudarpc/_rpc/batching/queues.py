"""The queues in which calls wait for a batch, and the jobs that run the batches.

A call that waits counts against its caller's max_inflight_bytes, unless it is in the next batch. So a batch
can always fill, however small that limit is.
"""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import time
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from cudarpc._base.errors import RpcError
from cudarpc._base.reentry import tracked_lock
from cudarpc._devices.stream_pool import on_pool_streams
from cudarpc._devices.thread_state import run_clean
from cudarpc._rpc.batching.copies import equivalence_keys
from cudarpc._rpc.batching.rules import BatchRules, Row
from cudarpc._rpc.turns import Turns, running_turns
from cudarpc.agent import Agent, IncomingCall, Spans, WorkerCall, current_depth, nesting_depth
from cudarpc.futures._blocking import block
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import on_settled
from cudarpc.futures._promise import Promise

_lock = tracked_lock()
in_batch: contextvars.ContextVar[frozenset[bytes]] = contextvars.ContextVar("batches", default=frozenset())
"""The functions whose batches are waiting for this code."""


@dataclasses.dataclass(eq=False)
class _BatchedCall:
    """A call in a queue."""

    function: Callable[..., Any]
    row: CUDAFuture[Row]
    """It orders the batch's streams after those that made the arguments."""
    served: IncomingCall | None
    """None if code in this process has called the function."""
    due: float
    outer_batches: frozenset[bytes]
    depth: int
    promise: Promise[Any]

    def set_queued(self, queued: bool) -> None:
        if self.served is not None:
            self.served.set_queued(queued)

    def needs_gradients(self) -> bool:
        return not (isinstance(self.served, WorkerCall) and self.served.no_grad)

    def discard(self) -> None:
        """It will be in no batch. This may run the user's finalizers and callbacks."""
        del self.function, self.row
        self.promise.future.cancel()


class Batches:
    """One worker's queues, of which there is one for each function and receiver that has calls under way."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.queues: dict[Hashable, _BatchQueue] = {}
        self.batches_run = self.calls_batched = 0
        self._stopped = False

    def add(
        self,
        rules: BatchRules,
        function: Callable[..., Any],
        receiver: Any,
        row: Row,
        served: IncomingCall | None,
        turns: Turns | None,
    ) -> CUDAFuture[Any]:
        devices, executor = self.agent.devices.bounds, self.agent.executor
        arguments: Promise[Row] = Promise(devices)
        arguments.set_result(row)
        due = time.monotonic() + rules.max_wait
        call = _BatchedCall(
            function, arguments.future, served, due, in_batch.get(), current_depth(), Promise(devices)
        )
        key = (rules.identity, id(receiver), turns)
        with _lock:
            if self._stopped:
                raise self._refusal(rules)
            queue = self.queues.get(key)
            if queue is None:
                queue = self.queues[key] = _BatchQueue(self, key, rules, receiver, turns)
                executor.submit(executor.handlers, queue.run)
            queue.add(call)
        if served is None:
            on_settled(call.promise.future, functools.partial(queue.remove, call))
        else:
            served.on_cancel = functools.partial(queue.remove, call)
        return call.promise.future

    def stop(self) -> None:
        """The executor drops the jobs that have not started, and a caller in this process may be waiting."""
        with _lock:
            self._stopped = True
            queues = list(self.queues.values())
        for queue in queues:
            while batch := queue.take():
                for call in batch:
                    call.promise.set_exception(self._refusal(queue.rules), seen=True)

    def _refusal(self, rules: BatchRules) -> RpcError:
        return RpcError(
            f"The batch of {rules.name}() cannot run: worker {self.agent.roster.me.name!r} has shut down"
        )


class _BatchQueue:
    """The calls that wait for one function. Its batches run one at a time, so the next fills meanwhile."""

    def __init__(
        self, batches: Batches, key: Hashable, rules: BatchRules, receiver: Any, turns: Turns | None
    ) -> None:
        self.rules = rules
        self._next_batch: OrderedDict[_BatchedCall, None] = OrderedDict()
        self._backlog: OrderedDict[_BatchedCall, None] = OrderedDict()
        self._changed = threading.Lock()
        """Released whenever the next batch may be full, or empty."""
        self._batches = batches
        self._key = key
        self._receiver = receiver
        self._turns = turns

    def add(self, call: _BatchedCall) -> None:
        """Put `call` in the next batch, or behind it if that is full. The caller holds the lock."""
        if self._is_full():
            self._backlog[call] = None
            call.set_queued(True)
        else:
            self._next_batch[call] = None
            self._wake_if_ready()

    def remove(self, call: _BatchedCall) -> None:
        """Take out a call that has ended, unless its batch has started. It runs none of the user's code."""
        with _lock:
            line = self._backlog if call in self._backlog else self._next_batch
            if call not in line:
                return
            del line[call]
            advanced = self._refill()
        for each in (call, *advanced):
            each.set_queued(False)
        executor = self._batches.agent.executor
        executor.submit(executor.replies, call.discard)

    def take(self) -> list[_BatchedCall]:
        with _lock:
            batch = list(self._next_batch)
            self._next_batch.clear()
            advanced = self._refill()
        for call in advanced:
            call.set_queued(False)
        return batch

    def run(self) -> None:
        while due := self._next_due():
            left = due - time.monotonic()
            if left <= 0 or self._is_full():
                run_clean(self._run_batch)
            else:
                block(self._changed.acquire, left)

    def _is_full(self) -> bool:
        return len(self._next_batch) >= self.rules.max_size

    def _refill(self) -> list[_BatchedCall]:
        """Move calls from the backlog to the next batch, and return them. Under the lock."""
        room = self.rules.max_size - len(self._next_batch)
        advanced = [self._backlog.popitem(last=False)[0] for _ in range(min(room, len(self._backlog)))]
        self._next_batch.update(dict.fromkeys(advanced))
        self._wake_if_ready()
        return advanced

    def _wake_if_ready(self) -> None:
        if (self._is_full() or not self._next_batch) and self._changed.locked():
            self._changed.release()

    def _next_due(self) -> float | None:
        """When the oldest call will have waited enough. With none left, the queue is dropped."""
        with _lock:
            if self._next_batch:
                return next(iter(self._next_batch)).due
            del self._batches.queues[self._key]
            return None

    def _run_batch(self) -> None:
        devices, turns = self._batches.agent.devices.bounds, self._turns
        batch: list[_BatchedCall] | None = None
        try:
            with (
                on_pool_streams(devices, turns.streams if turns else None, for_user=True),
                turns.taken() if turns else contextlib.nullcontext(),
            ):
                batch = self.take()
                if turns is None or turns.affinity is None:
                    self._call_all(batch)
                else:
                    executor = self._batches.agent.executor
                    done: Promise[None] = Promise()
                    job = functools.partial(self._call_all_as_job, batch, turns, done)
                    executor.submit(executor.callbacks, job, turns.affinity)
                    done.future.wait()
        except BaseException as error:
            self._deliver(self.take() if batch is None else batch, None, error)

    def _call_all_as_job(self, batch: list[_BatchedCall], turns: Turns, done: Promise[None]) -> None:
        """On the actor's own thread, and on the streams that the thread which has the turn is using."""
        try:
            with on_pool_streams(self._batches.agent.devices.bounds, turns.streams, for_user=True):
                self._call_all(batch)
        except BaseException as error:
            self._deliver(batch, None, error)
        finally:
            done.set_result(None)

    def _call_all(self, batch: list[_BatchedCall]) -> None:
        rows = {call: call.row.wait() for call in batch}
        for calls in _by_function(batch):
            try:
                run_clean(self._call, calls, [rows[call] for call in calls])
            except BaseException as error:
                self._deliver(calls, None, error)

    def _call(self, batch: list[_BatchedCall], rows: list[Row]) -> None:
        agent, rules, began = self._batches.agent, self.rules, time.monotonic_ns()
        self._batches.batches_run += 1
        self._batches.calls_batched += len(batch)
        in_batch.set(frozenset([rules.identity]).union(*(call.outer_batches for call in batch)))
        nesting_depth.set(max(call.depth for call in batch))  # or its calls could wait behind the backlog
        running_turns.set(self._turns)
        if agent.devices.bounds:
            agent.devices.share_state_with(batch[0].function, [each for row in rows for each in row.values()])
        result = rules.apply(batch[0].function, self._receiver, rows)
        if type(result) is types.CoroutineType:
            finished: Promise[None] = Promise()

            def finish(result: Any, error: BaseException | None) -> None:
                try:
                    self._deliver(batch, result, error)
                finally:
                    finished.set_result(None)

            agent.callee.coroutines.start(result, finish, agent.devices.bounds)
            finished.future.wait()
        else:
            self._deliver(batch, result, None)
        if record := Spans.record:
            record(f"batch {rules.name}", began, len(batch))

    def _deliver(self, batch: list[_BatchedCall], result: Any, error: BaseException | None) -> None:
        """Within the turn, so that the actor's next call cannot change a result before it has been sent."""
        try:
            outcomes = self.rules.outcomes(result, len(batch)) if error is None else [error] * len(batch)
        except BaseException as failure:
            self._deliver(batch, None, failure)
            return
        for call, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                call.promise.set_exception(outcome, seen=True)
            else:
                call.promise.set_result(outcome)


def _by_function(batch: list[_BatchedCall]) -> list[list[_BatchedCall]]:
    """The calls in groups, for each of which the function of its first call will do."""
    keys = equivalence_keys([call.function for call in batch], any(call.needs_gradients() for call in batch))
    groups: dict[Hashable, list[_BatchedCall]] = {}
    for call, key in zip(batch, keys, strict=True):
        groups.setdefault(key, []).append(call)
    return list(groups.values())
