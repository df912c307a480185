"""The task queue: sends tasks as the scheduler binds them, and tells it of answers and lost workers.

Whoever takes a task out of the backlog must see to its end. Most of the work is done in the worker's
thread pool, where the next task is sent before the last one's result is handed over.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

from cudarpc._base import pauses
from cudarpc._base.errors import RpcError, RpcTimeoutError, WorkerLostError
from cudarpc._base.reentry import reentered, tracked_lock
from cudarpc._devices.stream_pool import on_pool_streams
from cudarpc._rpc.tasks.backlog import TaskBacklog
from cudarpc._rpc.tasks.scheduler import WHOLE, Scheduler
from cudarpc._rpc.tasks.shares import share_of
from cudarpc._rpc.tasks.task import QueuedTask, Runner
from cudarpc.agent import Agent, Audience, Bucket, Peer, Request, RequestSnapshot
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of, has_failed, on_settled, wait_settled
from cudarpc.futures._promise import Promise

lock = tracked_lock()
"""One for all queues, since each tracked lock costs every wait a little."""


class TaskQueue:
    """The tasks of one executor or pool. Call its methods with signals held."""

    def __init__(self, agent: Agent, stall_timeout: float = 0) -> None:
        """Tasks fail if no worker has been able to take one for `stall_timeout` seconds, unless that is 0."""
        self.devices = agent.devices
        self.closed = ""
        """Why it takes no more tasks, if it does not."""
        self._agent = agent
        self._on_change: Callable[[Peer, bool], None] = lambda _peer, _alive: None
        self._stall_timeout = stall_timeout
        self._stall_timer: Bucket | None = None
        self._scheduler: Scheduler[object, Runner] = Scheduler()
        self._backlog: TaskBacklog[QueuedTask] = TaskBacklog(agent.options.max_inflight_bytes)
        self._unfinished: set[QueuedTask] = set()
        self._drained: Promise[None] = Promise()
        self._audience: Audience | None = None
        self._is_send_due = False
        self._refusal = ""
        """Why no task will be sent any more, if none will."""
        self._awaits_runners = True
        self._token = agent.deferred.token(agent.changes.listen(weakly(self._on_group_change)))

    def tell(self, method: Callable[[Peer, bool], None]) -> None:
        """Have `method`, which must not block, hear of joins and losses. Its object is not kept alive."""
        self._on_change = weakly(method)

    def runners(self) -> list[Runner]:
        with lock:
            return self._scheduler.runners()

    def add_runner(self, runner: Runner, capacity: int, position: int) -> None:
        with lock:
            if runner.peer.departure is None and not self._drained.future.done():
                self._scheduler.add_runner(runner, capacity, position)
                self._audience = None
                self._send_soon()

    def call_at_once(
        self, request: Request, timeout: float, pin: Runner | None = None
    ) -> CUDAFuture[Any] | None:
        """A plain call, if a runner is free for it now. It has no retries, so it needs no snapshot."""
        if reentered():
            return None
        key = object()
        with lock:
            if (runner := self._bind_at_once(key, request[0], pin)) is None:
                return None
        try:
            attempt = self._agent.caller.call(runner.peer, request, timeout, runner.envelope())
        except BaseException:
            self._vacate(key)
            raise
        on_settled(attempt, functools.partial(self._on_plain_answer, key, attempt))
        return attempt

    def start_at_once(self, task: QueuedTask, request: Request) -> bool:
        """As `call_at_once`, for a task. False, with nothing done, if no runner is free."""
        if reentered():
            return False
        with lock:
            if (runner := self._bind_at_once(task, request[0], None)) is None:
                return False
            self._unfinished.add(task)
        try:
            caller, peer, timeout = self._agent.caller, runner.peer, task.begin_attempt() or 0
            if peer.session_lane is None:  # if the dial fails, the task goes to another worker
                task.snapshot = RequestSnapshot(self._agent.codec, request, self.audience(), task)
                attempt = task.snapshot.send(caller, peer, timeout, runner.envelope())
            else:
                attempt = caller.call(peer, request, timeout, runner.envelope())
        except BaseException:
            self._vacate(task)
            self._forget(task)
            raise
        self._follow(task, runner, attempt)
        return True

    def admit(self, task: QueuedTask, request: Request, deadline: float | None) -> None:
        """Capture the request, once there is room for it. Then `enqueue` or `withdraw` is owed."""
        self.require_open(task)
        if self._backlog.is_full() and not reentered() and not self._backlog.await_room(lock, deadline):
            raise RpcTimeoutError(f"{task} was not sent: earlier tasks have filled max_inflight_bytes")
        task.snapshot = snapshot = RequestSnapshot(self._agent.codec, request, self.audience(), task)
        with lock:
            self.require_open(task)
            self._unfinished.add(task)
            self._backlog.add(task, snapshot.size)

    def enqueue(self, task: QueuedTask, retries: int, pin: Runner | None = None) -> None:
        if reentered():
            self.soon(self.enqueue, task, retries, pin)
            return
        with lock:
            if task in self._backlog.sizes:
                self._scheduler.submit(task, retries, pin)
                self._send_soon()

    def withdraw(self, task: QueuedTask, error: BaseException) -> None:
        """End the task with `error`, unless it has been sent or has ended."""
        if reentered():
            self.soon(self.withdraw, task, error)
            return
        with lock:
            if not self._backlog.remove(task):
                return
            self._scheduler.withdraw(task)
            self._send_soon()  # pinned tasks may have been waiting behind it
        self._end(task, None, error)

    def add_size(self, task: QueuedTask, size: int) -> None:
        """Count more bytes for a task that has been admitted."""
        with lock:
            if task in self._backlog.sizes:
                self._backlog.add(task, size)

    def unsent(self) -> list[QueuedTask]:
        with lock:
            return list(self._backlog.sizes)

    def audience(self) -> Audience:
        """The workers that may get a task which is submitted now."""
        if (known := self._audience) is not None:
            return known
        with lock:
            if self._audience is None:
                peers = [runner.peer for runner in self._scheduler.runners()]
                self._audience = Audience(self._agent.roster, peers)
            return self._audience

    def require_open(self, subject: object) -> None:
        self._agent.caller.require_enabled()
        if self.closed:
            raise RpcError(f"{subject} cannot be made: {self.closed}")

    def close(self, why: str, awaits_runners: bool) -> None:
        """Take no more tasks, and let go of the runners when the others have ended.

        Unless it `awaits_runners`, those tasks fail as soon as there is no runner.
        """
        with lock:
            self.closed = self.closed or why
            self._awaits_runners = awaits_runners
            self._send_soon()
            self._note_if_drained()

    def await_drained(self) -> None:
        """After `close`, block until every task has ended. A task's own callback does not wait for itself."""
        for task in list(self._unfinished):
            if task.ending_thread == threading.get_ident():
                self._forget(task)
        wait_settled(self._drained.future, None)

    def soon(self, job: Callable[..., object], *args: object) -> None:
        """Run `job` in the worker's thread pool."""
        executor = self._agent.executor
        executor.submit(executor.callbacks, functools.partial(job, *args))

    def _bind_at_once(self, key: object, function: Any, pin: Runner | None) -> Runner | None:
        runner = self._scheduler.free_runner(pin)
        if runner is None or runner.peer.departure is not None or self.closed:
            return None
        self._scheduler.bind(key, runner)
        self._shrink(key, function, runner)
        return runner

    def _shrink(self, key: object, function: Any, runner: Runner) -> None:
        share = share_of(function) if runner.actor is None else runner.shares.get(function, WHOLE)
        if share != WHOLE:
            self._scheduler.shrink(key, share)

    def _send_soon(self) -> None:
        """Call this under the lock, after any change that may let a task start or fail."""
        if not self._is_send_due and (
            self._scheduler.next_runner() or (self.closed and self._reason_to_fail())
        ):
            self._is_send_due = True
            self.soon(self._send_job)
        self._watch_for_stall()

    def _send_job(self) -> None:
        self._is_send_due = False
        with on_pool_streams(self._agent.devices.bounds):
            self._send_next()
        if why := self._reason_to_fail():
            for task in self.unsent():
                self.withdraw(task, RpcError(f"{task} cannot be made: {why}"))

    def _reason_to_fail(self) -> str:
        if not (self.closed and self._backlog.sizes):
            return ""
        return self._refusal or ("" if self._awaits_runners or self._scheduler.runners() else self.closed)

    def _send_next(self) -> None:
        """Send one task. Another job sends the next, since sending may block."""
        with lock:
            runner = self._scheduler.next_runner()
            if runner is not None and runner.peer.departure is not None:
                self._remove_lost_runners()
                runner = self._scheduler.next_runner()
            if runner is None:
                self._send_soon()
                return
            task = cast(QueuedTask, self._scheduler.bind_next(runner))
            self._shrink(task, task.function, runner)
            self._backlog.remove(task)
            self._send_soon()
        try:
            if (timeout := task.begin_attempt()) is None:
                raise RpcError(f"{task} was cancelled")
            assert task.snapshot is not None
            attempt = task.snapshot.send(self._agent.caller, runner.peer, timeout, runner.envelope())
        except BaseException as error:
            self._vacate(task)
            self._end(task, None, error)
        else:
            self._follow(task, runner, attempt)

    def _follow(self, task: QueuedTask, runner: Runner, attempt: CUDAFuture[Any]) -> None:
        task.sending_thread = threading.get_ident()  # an answer that is here already must not recurse
        on_settled(attempt, functools.partial(self._on_settled, task, runner, attempt))
        task.sending_thread = None
        task.on_sent(attempt)

    def _on_settled(self, task: QueuedTask, runner: Runner, attempt: CUDAFuture[Any]) -> None:
        """The usual result is dealt with on the thread that has read it, since a job would wake another."""
        thread = threading.get_ident()
        if attempt._failure or self.devices.bounds or task.sending_thread == thread or reentered():
            self.soon(self._on_answer, task, runner, attempt)
            return
        with lock:
            self._scheduler.finish(task)
        self._send_next()
        if task.has_callbacks():
            self.soon(self._end, task, attempt._value, None)
        else:
            self._end(task, attempt._value, None)

    def _on_answer(self, task: QueuedTask, runner: Runner, attempt: CUDAFuture[Any]) -> None:
        error = exception_of(attempt)
        # A task may itself raise this error, over some other worker.
        is_lost = isinstance(error, WorkerLostError) and runner.peer.departure is not None
        if is_lost and self._retry(task, may_have_started=runner.peer.session_lane is not None):
            return
        with on_pool_streams(self._agent.devices.bounds):
            with lock:
                self._note_end(task, attempt)
            self._send_next()
            if attempt._fence is not None:
                attempt._fence.order_current_streams()
            self._end(task, attempt.value() if error is None else None, error)

    def _retry(self, task: QueuedTask, may_have_started: bool) -> bool:
        with lock:
            self._remove_lost_runners()
            if is_queued := self._scheduler.retry(task, may_have_started):
                assert task.snapshot is not None
                self._backlog.add(task, task.snapshot.size)
                task.on_queued()
                self._send_soon()
            return is_queued

    def _on_plain_answer(self, key: object, attempt: CUDAFuture[Any]) -> None:
        if reentered():
            self.soon(self._on_plain_answer, key, attempt)
            return
        with lock:
            self._note_end(key, attempt)
            self._send_soon()

    def _note_end(self, key: object, attempt: CUDAFuture[Any]) -> None:
        """An attempt that has timed out or been cancelled keeps its place until its handler has returned."""
        if has_failed(attempt):
            self._remove_lost_runners()
            if self._agent.caller.watch_late_answer(attempt, functools.partial(self.soon, self._vacate, key)):
                self._scheduler.abandon(key)
                return
        self._scheduler.finish(key)

    def _vacate(self, key: object) -> None:
        with lock:
            self._scheduler.finish(key)
            self._send_soon()

    def _end(self, task: QueuedTask, value: object, error: BaseException | None) -> None:
        task.snapshot, task.ending_thread = None, threading.get_ident()
        try:
            task.end(value, error)
        finally:
            self._forget(task)

    def _forget(self, task: QueuedTask) -> None:
        self._unfinished.discard(task)
        if self.closed:
            with lock:
                self._note_if_drained()

    def _note_if_drained(self) -> None:
        if self.closed and not self._unfinished:
            for runner in self._scheduler.runners():
                self._scheduler.remove_runner(runner)
            self._drained.settle_result(None)

    def _remove_lost_runners(self) -> None:
        """A call may hear of a loss before this queue does, and no other task is to be bound there."""
        for runner in self._scheduler.runners():
            if runner.peer.departure is not None:
                self._scheduler.remove_runner(runner)
                self._audience = None

    def _on_group_change(self, peer: Peer, alive: bool) -> None:
        roster = self._agent.roster
        if not alive:
            with lock:
                self._remove_lost_runners()
                if roster.stopping:
                    self._refusal = f"worker {roster.me.name!r} has shut down"
                    self.closed = self.closed or self._refusal
                    self._note_if_drained()
                self._send_soon()
        self._on_change(peer, alive)

    def _watch_for_stall(self) -> None:
        if not self._stall_timeout or self._scheduler.is_stalled() == (self._stall_timer is not None):
            return
        if self._stall_timer is None:
            self._stall_timer = self._agent.timers.after(self._stall_timeout, self._on_stall)
        else:
            self._stall_timer.pop(self._on_stall, None)
            self._stall_timer = None

    def _on_stall(self) -> None:
        with lock:
            self._stall_timer = None
            if not self._scheduler.is_stalled():
                return
            if seconds := pauses.extension(self._stall_timeout):
                self._stall_timer = self._agent.timers.after(seconds, self._on_stall)
                return
            stuck = "every worker was still running a task that had timed out"
            why = stuck if self._scheduler.runners() else "no worker was alive"
            self.soon(self._fail_stalled, self.unsent(), why)

    def _fail_stalled(self, tasks: list[QueuedTask], why: str) -> None:
        for task in tasks:
            self.withdraw(
                task, RpcTimeoutError(f"{task} could not start for {self._stall_timeout:g} s: {why}")
            )


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """So that whoever keeps the result does not keep the method's object."""
    weak = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if (alive := weak()) is not None:
            alive(*args)

    return call
