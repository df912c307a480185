"""ActorPool, and the calls that it hands to its members."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError, RpcTimeoutError, WorkerLostError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.reentry import tracked_lock
from cudarpc._proto.worker_pb2 import Envelope
from cudarpc._rpc.actors.members import PoolMember, PoolMembers
from cudarpc._rpc.refs.requests import count_of, request_of, seconds_of
from cudarpc._rpc.refs.rref import Proxy, RRef
from cudarpc.agent import Bucket, Peer, Request, RequestSnapshot, WorkerInfo
from cudarpc.futures._combinators import wait_all
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._inspection import exception_of, on_settled
from cudarpc.futures._promise import Promise

_lock = tracked_lock()


class ActorPool:
    """One actor of `cls` on each of `workers`, which is built again whenever that worker comes back.

    It returns when each live worker's actor is ready. `on_start(actor)` runs here, on a thread of its own,
    before an actor gets calls. A call of `any()` whose worker dies runs again on another, at most `retries`
    times. The actors are freed by `close`, at the end of a `with` block, or when the pool is dropped.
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
    ) -> None:
        worker = current_worker()
        self._core = core = worker.references.core
        self._agent = worker.agent
        if isinstance(workers, str) or not isinstance(workers, Iterable):
            raise TypeError(f"workers must be a list of names, not {workers!r}")
        self._names = names = [core.roster.find(each).name for each in workers]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"A pool needs one or more workers, each named once, not {names}")
        if on_start is not None and not callable(on_start):
            raise TypeError(f"on_start must be a function of an actor, not {on_start!r}")
        self._retries = count_of(retries, "retries", least=0)
        self._waiting: dict[_PoolCall, None] = {}
        self._choices = itertools.count(1)
        self._closed = ""
        send_waiting = _weakly(self._send_waiting)
        self._members = PoolMembers(
            worker.references, names, request_of(cls, args, kwargs), on_start, send_waiting
        )
        on_change = _weakly(self._on_change)
        self._unsubscribe = worker.agent.changes.listen(on_change)
        self._tokens = (
            core.deferred.token(self._unsubscribe),
            core.deferred.token(_weakly(self._members.close)),
        )
        try:
            wait_all(self._members.start())
        except BaseException:
            self.close()
            raise

    @property
    def actors(self) -> dict[str, RRef[Any]]:
        """The actors that are ready now, by their workers' names."""
        return {member.peer.name: member.actor for member in self._members.live()}

    def any(self, timeout: float | None = -1) -> Any:
        """A proxy: `pool.any().method(x)` is a future from the actor with the fewest of this pool's calls.

        If none is alive, the call waits for one. `timeout` covers that wait and all attempts.
        """
        seconds = seconds_of(timeout, self._core.options.rpc_timeout)
        return Proxy(lambda request: uninterrupted(_PoolCall(self, request[0], seconds).start, request))

    def all(self, timeout: float | None = -1) -> Any:
        """A proxy: `pool.all().method(x)` maps the name of each live actor's worker to a future.

        If none is alive, it blocks until one is. These calls are never made again.
        """
        seconds = seconds_of(timeout, self._core.options.rpc_timeout)

        def send(request: Request) -> dict[str, CUDAFuture[Any]]:
            while self._closed or not (members := self._members.live()):
                _PoolCall(self, request[0], seconds).start(None).wait()
            return {member.peer.name: self._send(member, request, seconds) for member in members}

        return Proxy(send)

    def close(self) -> None:
        """Let go of the actors, and build no more. Calls that an actor has been sent run on."""
        self._close("the pool has been closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ActorPool of {', '.join(self._names)}: {len(self._members.live())} ready>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An ActorPool cannot be sent. Send the references in its `actors`")

    def _close(self, why: str) -> None:
        self._closed = self._closed or why
        self._unsubscribe()
        self._members.close()
        self._core.executor.submit(self._core.executor.callbacks, self._send_waiting)

    def _on_change(self, peer: Peer, alive: bool) -> None:
        if alive:
            self._members.on_join(peer)
        elif self._core.roster.stopping:
            self._close(f"worker {self._core.roster.me.name!r} has shut down")

    def _choose(self, call: "_PoolCall", queue: bool) -> PoolMember | None:
        """The least busy member, which then counts `call` as its own. Failing that, it may be queued."""
        with _lock:
            if self._closed:
                raise RpcError(f"{call} cannot be made: {self._closed}")
            member = min(
                self._members.live(), key=lambda each: (len(each.calls), each.last_chosen), default=None
            )
            if member is not None:
                member.calls.add(call)
                member.last_chosen = next(self._choices)
            elif queue:
                self._waiting[call] = None
            return member

    def _send(
        self, member: PoolMember, request: Request | RequestSnapshot, timeout: float
    ) -> CUDAFuture[Any]:
        """It counts as the member's until it ends."""
        caller, envelope = self._agent.caller, Envelope(target=member.actor._fork.ref_id)
        if isinstance(request, RequestSnapshot):
            future = request.send(caller, member.peer, timeout, envelope)
        else:
            future = caller.call(member.peer, request, timeout, envelope)
        key = object()
        member.calls.add(key)
        on_settled(future, functools.partial(member.calls.discard, key))
        return future

    def _send_waiting(self) -> None:
        with _lock:
            waiting, self._waiting = self._waiting, {}
        for call in list(waiting):
            call.resume()


class _PoolCall:
    """A call of `any()`, from its start to the end of its last attempt. Its text opens error messages."""

    def __init__(self, pool: ActorPool, method: str, timeout: float) -> None:
        self._pool = pool
        self._method = method
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._retries = pool._retries
        self._promise: Promise[Any] | None = None
        self._snapshot: RequestSnapshot | None = None
        self._attempt: CUDAFuture[Any] | None = None
        self._bucket: Bucket | None = None

    def __str__(self) -> str:
        return f"The call of {self._method}() on the pool of {', '.join(self._pool._names)}"

    def start(self, request: Request | None) -> CUDAFuture[Any]:
        """With no request, it only waits for a member."""
        pool, core = self._pool, self._pool._core
        if request is not None and not self._retries and (member := pool._choose(self, queue=False)):
            try:
                return pool._send(member, request, self._timeout)
            finally:
                member.calls.discard(self)
        if request is not None:
            peers = list(map(core.roster.find, pool._names))
            self._snapshot = RequestSnapshot(pool._agent.codec, request, peers, self)
        promise: Promise[Any] = Promise(core.devices.bounds, self)
        self._promise = promise
        on_settled(promise.future, self._forget)
        self._try()
        return promise.future

    def resume(self) -> None:
        try:
            self._try()
        except BaseException as error:
            self._fail(error)

    def cancel(self) -> None:
        if (attempt := self._attempt) is not None:
            attempt.cancel()

    def collect(self) -> None:
        """The answer comes through a callback, so there is nothing to read here."""

    def _try(self) -> None:
        promise, snapshot, core = self._promise, self._snapshot, self._pool._core
        if promise is None:
            return
        member = self._pool._choose(self, queue=True)
        if member is None:
            if self._timeout:
                self._stop_timer()
                self._bucket = core.timers.at(self._deadline, self._expire)
            return
        try:
            if snapshot is None:
                promise.set_result(None)
                return
            left = max(self._deadline - time.monotonic(), 0.001) if self._timeout else 0
            self._attempt = attempt = self._pool._send(member, snapshot, round(left, 3))
        finally:
            member.calls.discard(self)
        attempt.add_done_callback(functools.partial(self._on_answer, member.peer))
        if promise.future.done():
            attempt.cancel()

    def _on_answer(self, peer: Peer, attempt: CUDAFuture[Any]) -> None:
        self._attempt, error = None, exception_of(attempt)
        # A method may itself raise this error, over some other worker.
        if isinstance(error, WorkerLostError) and peer.departure is not None and self._retries:
            self._retries -= 1
            self.resume()
        elif error is not None:
            self._fail(error)
        elif promise := self._promise:
            promise.set_result(attempt.value())

    def _expire(self) -> None:
        if self in self._pool._waiting:
            failure = self._pool._members.failure
            why = "no actor was alive" + (f", and one failed to start {failure}" if failure else "")
            error = RpcTimeoutError(f"{self} timed out after {self._timeout:g} s: {why}")
            executor = self._pool._core.executor
            executor.submit(executor.callbacks, functools.partial(self._fail, error))

    def _fail(self, error: BaseException) -> None:
        if promise := self._promise:
            promise.set_exception(error)

    def _forget(self) -> None:
        self._promise = self._snapshot = None
        self._pool._waiting.pop(self, None)
        self._stop_timer()

    def _stop_timer(self) -> None:
        if (bucket := self._bucket) is not None:
            bucket.pop(self._expire, None)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """So that whoever keeps the result does not keep the method's object."""
    weak = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if (alive := weak()) is not None:
            alive(*args)

    return call
