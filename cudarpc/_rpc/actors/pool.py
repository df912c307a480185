"""ActorPool, and its calls as tasks."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from cudarpc._base import pauses
from cudarpc._base.current import current_worker
from cudarpc._base.errors import CallCancelledError, RpcTimeoutError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._native.core import Proxy
from cudarpc._rpc.actors.members import PoolMembers
from cudarpc._rpc.refs.requests import count_of, names_of, request_of, seconds_of
from cudarpc._rpc.refs.rref import RRef
from cudarpc._rpc.tasks.queue import TaskQueue, weakly
from cudarpc._rpc.tasks.task import QueuedTask, Runner
from cudarpc.agent import Bucket, Peer, Request, WorkerInfo
from cudarpc.futures._combinators import wait_all
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import wait_settled
from cudarpc.futures._promise import Promise


class ActorPool:
    """One actor of `cls` for each entry of `workers`, which is built again whenever that worker comes back.

    It returns when each live worker's actors are ready. `on_start(actor)` runs here, on a thread of its own,
    before an actor gets calls. Each actor runs `max_concurrency` calls at once. A call of `any()` whose
    worker dies runs again on another, at most `retries` times. The actors are freed by `close`, at the end of
    a `with` block, or when the pool is dropped.
    """

    def __init__(
        self,
        workers: Iterable[str | int | WorkerInfo],
        cls: Callable[..., Any],
        args: tuple[Any, ...] | list[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        *,
        on_start: Callable[[RRef[Any]], object] | None = None,
        retries: int = 0,
        max_concurrency: int = 1,
    ) -> None:
        worker = current_worker()
        self._agent = agent = worker.agent
        self._names = names_of(workers, agent)
        if on_start is not None and not callable(on_start):
            raise TypeError(f"on_start must be a function of an actor, not {on_start!r}")
        self._retries = count_of(retries, "retries", least=0)
        request, capacity = request_of(cls, args, kwargs), count_of(max_concurrency, "max_concurrency")
        self._queue = TaskQueue(agent)
        self._members = PoolMembers(worker.references, self._queue, request, on_start, capacity)
        self._queue.tell(self._on_change)
        self._token = agent.deferred.token(weakly(self._members.close))
        try:
            wait_all([self._members.add(name) for name in self._names])
        except BaseException:
            self.close()
            raise

    @property
    def actors(self) -> dict[str, RRef[Any]]:
        """The actors that are ready now, by their workers' names. A second one on "a" is "a#2", and so on."""
        return {key: runner.actor for key, runner in self._members.live().items() if runner.actor is not None}

    def any(self, timeout: float | None = -1) -> Any:
        """A proxy: `pool.any().method(x)` is a future from the first actor that is free for the call.

        `timeout` covers the wait for one, and all attempts.
        """
        seconds = seconds_of(timeout, self._agent.options.rpc_timeout)
        return Proxy(lambda request: uninterrupted(self._call, request, seconds, self._retries, None))

    def all(self, timeout: float | None = -1) -> Any:
        """A proxy: `pool.all().method(x)` maps each key of `actors` to a future.

        Each actor takes it after the pool's earlier calls. If none is alive, it blocks until one is. These
        calls are never made again.
        """
        seconds = seconds_of(timeout, self._agent.options.rpc_timeout)

        def send(request: Request) -> dict[str, CUDAFuture[Any]]:
            runners = self._await_actors(_PoolCall(self, request[0], seconds))
            return {
                key: uninterrupted(self._call, request, seconds, 0, runner) for key, runner in runners.items()
            }

        return Proxy(send)

    def add(self, worker: str | int | WorkerInfo) -> None:
        """Add an actor on `worker`, and return when it is ready. If that raises, nothing has changed."""
        name = self._agent.roster.find(worker).name
        self._queue.require_open(f"An actor on {name!r}")
        self._members.add(name).wait()
        self._names.append(name)

    def close(self) -> None:
        """Build no more actors, and let go of them once they have run the calls that have been made."""
        uninterrupted(self._queue.close, "the pool has been closed", False)
        uninterrupted(self._members.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ActorPool of {', '.join(self._names)}: {len(self._members.live())} ready>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An ActorPool cannot be sent. Send the references in its `actors`")

    def _on_change(self, peer: Peer, alive: bool) -> None:
        if alive:
            self._members.on_join(peer)
        elif self._queue.closed:
            self._members.close()

    def _call(self, request: Request, timeout: float, retries: int, pin: Runner | None) -> CUDAFuture[Any]:
        if not retries and (future := self._queue.call_at_once(request, timeout, pin)) is not None:
            return future
        return _PoolCall(self, request[0], timeout).start(request, retries, pin)

    def _await_actors(self, call: "_PoolCall") -> dict[str, Runner]:
        while True:
            change = self._members.next_change.future
            self._queue.require_open(call)
            if runners := self._members.live():
                return runners
            if not wait_settled(change, call.deadline and max(0.0, call.deadline - time.monotonic())):
                raise call.timeout_error(self)


class _PoolCall(QueuedTask):
    """A call that waits for an actor, or may be retried. It keeps its pool alive until it ends."""

    def __init__(self, pool: ActorPool, method: str, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout if timeout else None
        self._pool: ActorPool | None = pool
        self._names = pool._names
        self.function = method
        self._timeout = timeout
        self._promise: Promise[Any] | None = None
        self._attempt: CUDAFuture[Any] | None = None
        self._timer: Bucket | None = None

    def __str__(self) -> str:
        return f"The call of {self.function}() on the pool of {', '.join(self._names)}"

    def start(self, request: Request, retries: int, pin: Runner | None) -> CUDAFuture[Any]:
        assert self._pool is not None
        agent, queue = self._pool._agent, self._pool._queue
        queue.admit(self, request, self.deadline)
        promise = self._promise = Promise(agent.devices.bounds, self)
        self.on_queued()
        queue.enqueue(self, retries, pin)
        return promise.future

    def on_queued(self) -> None:
        if self.deadline is not None and (pool := self._pool):
            self._timer = pool._agent.timers.at(self.deadline, self._expire)

    def begin_attempt(self) -> float | None:
        self._stop_timer()  # the attempt has its own
        if self._promise is None or self._promise.future.done():
            return None
        if self.deadline is None:
            return 0
        return round(max(self.deadline - time.monotonic(), pauses.time_owed(self._timeout), 0.001), 3)

    def on_sent(self, attempt: CUDAFuture[Any]) -> None:
        self._attempt = attempt
        if self._promise is None or self._promise.future.done():
            self._attempt = None
            attempt.cancel()

    def has_callbacks(self) -> bool:
        return self._promise is not None and self._promise.has_callbacks()

    def end(self, value: object, error: BaseException | None) -> None:
        promise, self._promise, self._pool, self._attempt = self._promise, None, None, None
        self._stop_timer()
        if promise is not None:
            promise.set_result(value) if error is None else promise.set_exception(error)

    def cancel(self) -> None:
        if pool := self._pool:
            pool._queue.withdraw(self, CallCancelledError(f"{self} was cancelled"))
        if (attempt := self._attempt) is not None:
            attempt.cancel()

    def collect(self) -> None:
        """The answer comes through a job, so there is nothing to read here."""

    def timeout_error(self, pool: ActorPool) -> RpcTimeoutError:
        why = "no actor was free" if pool._queue.runners() else "no actor was alive"
        if failure := pool._members.failure:
            why += f", and one failed to start {failure}"
        return RpcTimeoutError(f"{self} timed out after {self._timeout:g} s: {why}")

    def _expire(self) -> None:
        if pool := self._pool:
            if pauses.extension(self._timeout):
                self.deadline = time.monotonic() + self._timeout
                self.on_queued()
            else:
                pool._queue.withdraw(self, self.timeout_error(pool))

    def _stop_timer(self) -> None:
        if (timer := self._timer) is not None:
            timer.pop(self._expire, None)
