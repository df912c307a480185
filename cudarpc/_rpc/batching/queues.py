"""The queues in which calls wait for a batch, and the jobs that run the batches."""

import contextlib
import contextvars
import dataclasses
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from cudarpc._base.errors import RpcError
from cudarpc._base.reentry import tracked_lock
from cudarpc._devices.stream_pool import on_pool_streams
from cudarpc._devices.thread_state import run_clean
from cudarpc._rpc.batching.rules import Row, Rules
from cudarpc._rpc.turns import Turns, running_turns
from cudarpc.agent import Agent, IncomingCall, Spans
from cudarpc.futures._blocking import block
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._promise import Promise

_lock = tracked_lock()
in_batch: contextvars.ContextVar[frozenset[bytes]] = contextvars.ContextVar("batches", default=frozenset())
"""The functions whose batches are waiting for this code."""


@dataclasses.dataclass(eq=False)
class _Entry:
    """A call in a queue."""

    function: Callable[..., Any]
    row: CUDAFuture[Row]
    """It orders the batch's streams after those that made the arguments."""
    call: IncomingCall | None
    due: float
    outer_batches: frozenset[bytes]
    promise: Promise[Any]

    def wanted(self) -> bool:
        return not (self.promise.future.done() or (self.call is not None and self.call.cancelled))


class Batches:
    """One worker's queues, of which there is one for each function and receiver that has calls under way."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.queues: dict[Hashable, _Queue] = {}
        self.batches_run = self.calls_batched = 0
        self._stopped = False

    def add(
        self,
        rules: Rules,
        function: Callable[..., Any],
        receiver: Any,
        row: Row,
        call: IncomingCall | None,
        turns: Turns | None,
    ) -> CUDAFuture[Any]:
        devices, executor = self.agent.devices.bounds, self.agent.executor
        arguments: Promise[Row] = Promise(devices)
        arguments.set_result(row)
        due = time.monotonic() + rules.max_wait
        entry = _Entry(function, arguments.future, call, due, in_batch.get(), Promise(devices))
        key = (rules.identity, id(receiver), turns)
        with _lock:
            if self._stopped:
                raise self._refusal(rules)
            queue = self.queues.get(key)
            if queue is None:
                queue = self.queues[key] = _Queue(self, key, rules, receiver, turns)
                executor.submit(executor.handlers, queue.run)
            queue.entries.append(entry)
            if len(queue.entries) >= rules.max_size:
                queue.wake()
        return entry.promise.future

    def stop(self) -> None:
        """The executor drops the jobs that have not started, and a caller in this process may be waiting."""
        with _lock:
            self._stopped = True
            queues = list(self.queues.values())
        for queue in queues:
            for entry in queue.entries.copy():
                entry.promise.set_exception(self._refusal(queue.rules), seen=True)
            with _lock:
                queue.wake()

    def _refusal(self, rules: Rules) -> RpcError:
        return RpcError(
            f"The batch of {rules.name}() cannot run: worker {self.agent.roster.me.name!r} has shut down"
        )


class _Queue:
    """The calls that wait for one function. Its batches run one at a time, so the next fills meanwhile."""

    def __init__(
        self, batches: Batches, key: Hashable, rules: Rules, receiver: Any, turns: Turns | None
    ) -> None:
        self.entries: deque[_Entry] = deque()
        self._filled = threading.Lock()
        """Released whenever there may be enough calls for a batch."""
        self._batches = batches
        self._key = key
        self.rules = rules
        self._receiver = receiver
        self._turns = turns

    def wake(self) -> None:
        """Under the lock."""
        if self._filled.locked():
            self._filled.release()

    def run(self) -> None:
        while due := self._next_due():
            left = due - time.monotonic()
            if left <= 0 or len(self.entries) >= self.rules.max_size:
                run_clean(self._run_batch)
            else:
                block(self._filled.acquire, left)

    def _next_due(self) -> float | None:
        """When the oldest call will have waited enough. With none left, the queue is dropped."""
        if len(self.entries) <= self.rules.max_size:  # a longer one is weeded as it is taken
            for entry in [entry for entry in self.entries.copy() if not entry.wanted()]:
                self.entries.remove(entry)
                entry.promise.future.cancel()
        with _lock:
            if self.entries:
                return self.entries[0].due
            del self._batches.queues[self._key]
            return None

    def _take(self) -> list[_Entry]:
        batch: list[_Entry] = []
        while self.entries and len(batch) < self.rules.max_size:
            entry = self.entries.popleft()
            if entry.wanted():
                batch.append(entry)
            else:
                entry.promise.future.cancel()
        return batch

    def _run_batch(self) -> None:
        devices, turns = self._batches.agent.devices.bounds, self._turns
        batch: list[_Entry] | None = None
        try:
            with (
                on_pool_streams(devices, turns.streams if turns else None),
                turns.taken() if turns else contextlib.nullcontext(),
            ):
                if batch := self._take():
                    self._call(batch)
        except BaseException as error:
            self._deliver(self._take() if batch is None else batch, None, error)

    def _call(self, batch: list[_Entry]) -> None:
        agent, rules, began = self._batches.agent, self.rules, time.monotonic_ns()
        self._batches.batches_run += 1
        self._batches.calls_batched += len(batch)
        in_batch.set(frozenset([rules.identity]).union(*(entry.outer_batches for entry in batch)))
        running_turns.set(self._turns)
        result = rules.apply(batch[0].function, self._receiver, [entry.row.wait() for entry in batch])
        if type(result) is types.CoroutineType:
            finished: Promise[None] = Promise()

            def finish(result: Any, error: BaseException | None) -> None:
                self._deliver(batch, result, error)
                finished.set_result(None)

            agent.callee.coroutines.start(result, finish, agent.devices.bounds)
            finished.future.wait()
        else:
            self._deliver(batch, result, None)
        if record := Spans.record:
            record(f"batch {rules.name}", began, len(batch))

    def _deliver(self, batch: list[_Entry], result: Any, error: BaseException | None) -> None:
        """Within the turn, so that the actor's next call cannot change a result before it has been sent."""
        outcomes: list[Any] = [error] * len(batch)
        try:
            if error is None:
                outcomes = self.rules.outcomes(result, len(batch))
        except Exception as failure:
            outcomes = [failure] * len(batch)
        for entry, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                entry.promise.set_exception(outcome, seen=True)
            else:
                entry.promise.set_result(outcome)
