"""This worker's part in one group: it runs operations in order, and ends them when a member is lost."""

import atexit
import contextlib
import functools
import os
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty
from typing import Any

import torch

from cudarpc._base.addresses import LOOPBACK
from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import RpcError, RpcTimeoutError, WorkerLostError
from cudarpc._base.reentry import tracked_lock
from cudarpc._base.stored_error import StoredError
from cudarpc._base.threads import ThreadRefusedError, start_thread
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._devices.stream_pool import on_pool_streams
from cudarpc._devices.streams import Fence
from cudarpc.agent import Agent, Peer
from cudarpc.collectives._backends import Backends, uses_nccl
from cudarpc.collectives._board import EVERYONE, Route
from cudarpc.collectives._gpu_locks import is_awaited
from cudarpc.collectives._rendezvous import arrive
from cudarpc.collectives._store import MirroredStore
from cudarpc.futures._future import CUDAFuture
from cudarpc.futures._promise import Promise

_THREAD_NAME = "cudarpc-collectives"
_IDLE_SECONDS = 1.0
"""How long a route's thread waits for another operation."""
_ABORT_SECONDS = 3.0
"""How long failed operations wait for the back ends to abort, before their futures fail anyway."""

_members: dict[bytes, "Member"] = {}
"""By address. One stays until all have finished with it, because closing could cut off data in flight."""


@dataclass
class _Operation:
    """A collective, a send or a receive that this member has called."""

    call: str
    run: Callable[[Backends], Any]
    promise: Promise[Any]
    number: int
    inputs_ready: Fence | None
    on_nccl: bool
    is_agreed: bool = False
    """Whether all members have it ready, and have kept their GPUs' locks for it."""


class _RouteQueue(deque[_Operation]):
    """A route's operations, of which the first is running. Its thread takes one of `wakeups` for each."""

    def __init__(self) -> None:
        self.wakeups: TimedQueue[None] = TimedQueue()

    def add(self, operation: _Operation) -> None:
        self.append(operation)
        self.wakeups.put(None)


class Member:
    """This worker as one of `peers`, with a queue of operations for each route."""

    def __init__(self, agent: Agent, peers: list[Peer], timeout: float) -> None:
        self.names = [peer.name for peer in peers]
        self.rank = self.names.index(agent.roster.me.name)
        self._agent, self._peers, self._timeout = agent, peers, timeout
        self._pid = os.getpid()
        self._address = secrets.token_bytes(16)
        self._addresses: list[bytes] = []
        self._store = MirroredStore(functools.partial(self._tell_others, "_on_value"))
        self._backends = Backends(self._store, self.rank, self.names, self._later)
        self._lock = tracked_lock()
        self._queues: dict[Route, _RouteQueue] = {}
        """A route has a thread for as long as it has a queue."""
        self._issued: Counter[Route] = Counter()
        self._dropped: dict[int, Counter[Route]] = {}
        """The ranks that have dropped the group, and how many operations each had issued."""
        self._finished: set[int] = set()
        """Those of them that have no operation left."""
        self._rendezvous: CUDAFuture[list[bytes]] | None = None
        self._error: StoredError | None = None
        self._ended = threading.Event()

    def __str__(self) -> str:
        return f"the group {self.names}"

    def join(self) -> None:
        _members[self._address] = self
        with self._agent.roster._lock:
            if _on_loss not in self._agent.roster.on_loss:
                self._agent.roster.on_loss.append(_on_loss)
        try:
            self.submit("", self._connect, (), EVERYONE).wait()
        except BaseException:
            self._end(RpcError(f"Worker {self.names[self.rank]!r} gave up joining {self}"), tell=True)
            raise

    def submit(
        self, call: str, run: Callable[[Backends], Any], devices: Devices, route: Route
    ) -> CUDAFuture[Any]:
        """Queue `run`, which starts once everyone on `route` has submitted the same `call`."""
        if os.getpid() != self._pid:
            raise RpcError(f"This process was forked from a member of {self}, and cannot use it")
        promise: Promise[Any] = Promise(devices)
        inputs_ready = Fence(devices) if devices else None
        on_nccl = any(map(uses_nccl, devices))
        with self._lock:
            operation = _Operation(call, run, promise, self._issued[route], inputs_ready, on_nccl)
            self._issued[route] += 1
            if self._error is not None:
                promise.set_exception(self._error.copy())
            elif error := self._loss(route) or self._dropped_by(operation, route):
                promise.set_exception(error)
            elif route in self._queues:
                self._queues[route].add(operation)
            else:
                self._queues[route] = _RouteQueue()
                self._queues[route].add(operation)
                try:
                    start_thread(_THREAD_NAME, self._serve, route)
                except ThreadRefusedError as refusal:  # the others count on this operation
                    self._explain(refusal, call or "Joining")
        return promise.future

    def drop(self) -> None:
        """The user has freed the group. Pending operations still finish."""
        if self._error is None:
            self._spawn(self._announce_drop)

    def _connect(self, backends: Backends) -> None:
        incarnations = frozenset(peer.incarnation for peer in self._peers)
        request = arrive, (incarnations, self.names, self.names[self.rank], self._address), None
        self._rendezvous = self._agent.caller.call(min(self._peers, key=lambda peer: peer.name), request, 0)
        if self._error is not None:
            self._rendezvous.cancel()
        self._addresses = self._rendezvous.wait()
        me, members = self._agent.roster.me, [peer.member for peer in self._peers]
        host, on_one_host = me.host, all(each.host_id == me.host_id for each in members)
        if on_one_host and any(each.encrypted for each in members):
            host = LOOPBACK  # Gloo lets anyone in, so it listens no more widely than it must
        try:
            backends.connect(host, self._timeout, on_one_host)
        except RuntimeError as error:
            raise RuntimeError(f"Gloo cannot listen on {host} or reach the others: {error}") from None

    def _serve(self, route: Route) -> None:
        queue = self._queues[route]
        while True:
            with contextlib.suppress(Empty):
                queue.wakeups.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if not queue:
                    del self._queues[route]
                    break
            if self._is_wanted(queue[0], route):
                self._run(queue[0], route)
            with self._lock:
                queue.popleft()
            if self._dropped:
                self._announce_if_finished()
        if self._error is not None:
            self._backends.abort()  # again, for one that was still connecting when the group ended

    def _is_wanted(self, operation: _Operation, route: Route) -> bool:
        """One that was cancelled still is, because the other members count on it."""
        with self._lock:
            return self._error is None and self._dropped_by(operation, route) is None

    def _run(self, operation: _Operation, route: Route) -> None:
        expire = functools.partial(self._expire, operation, route)
        timer = self._agent.timers.after(self._timeout, expire) if self._timeout else {}
        try:
            if operation.is_agreed:
                return self._perform_on_nccl(operation, route)
            if operation.on_nccl and operation.inputs_ready is not None:
                operation.inputs_ready.make_safe_on_any_stream()  # or it would hold GPUs while it waits
            calls = self._backends.compare_calls(operation.call, route) if operation.call else {}
            if calls:
                self._fail(operation, self._disagreement(calls))
            elif operation.on_nccl:
                self._perform_on_nccl(operation, route)
            else:
                self._perform(operation)
        except Exception as error:
            if self._is_wanted(operation, route):
                self._explain(error, operation.call or "Joining")
        finally:
            timer.pop(expire, None)

    def _perform(self, operation: _Operation) -> None:
        devices = operation.promise.future.devices
        with on_pool_streams(devices):
            if operation.inputs_ready is not None:
                operation.inputs_ready.order_current_streams()
            try:
                result = operation.run(self._backends)
            finally:
                for device in devices:
                    torch.accelerator.current_stream(device).synchronize()
            self._succeed(operation, result)

    def _perform_on_nccl(self, operation: _Operation, route: Route) -> None:
        backends, (device,) = self._backends, operation.promise.future.devices
        if not operation.is_agreed:
            backends.lock_gpu(device, route)  # if it raises, the group ends, and that unlocks the GPU
        following = None
        try:
            torch.accelerator.set_stream(stream := backends.stream_on(device))  # which selects the device too
            try:
                result = operation.run(backends)
            finally:
                stream.synchronize()  # the inputs were made on other streams
            # Torch may call a kernel complete that a member's loss has cut short. And a send may finish
            # before its receive starts, which the next operation must not overtake.
            following = self._ready_to_follow(route, device)
            if not backends.compare_calls(following.call if following else "", route) and following:
                following.is_agreed = True
        finally:
            if not (following and following.is_agreed):
                backends.gpu_locks.release(device)
        self._succeed(operation, result)

    def _ready_to_follow(self, route: Route, device: torch.device) -> _Operation | None:
        """The route's next operation, if this member could start it now under the lock that it holds."""
        queue = self._queues[route]
        if len(queue) < 2 or is_awaited(device):
            return None
        following = queue[1]
        is_here = following.promise.future.devices == (device,)
        return (
            following if is_here and following.inputs_ready and following.inputs_ready.is_passed() else None
        )

    def _succeed(self, operation: _Operation, result: object) -> None:
        promise = operation.promise
        if self._error is None and promise.settle_result(result):
            if promise.has_callbacks():
                self._in_pool(promise.run_callbacks)
            else:
                promise.run_callbacks()

    def _fail(self, operation: _Operation, error: BaseException) -> None:
        self._in_pool(functools.partial(operation.promise.set_exception, error))

    def _in_pool(self, job: Callable[[], object]) -> None:
        """Callbacks never run on a route's thread, so one may wait for a later operation."""
        if self._agent.roster.stopping:
            self._spawn(job)
        else:
            self._agent.executor.submit(self._agent.executor.callbacks, job)

    def _spawn(self, job: Callable[[], object]) -> None:
        """Run a short job on another thread, or on this one if there is no other to be had."""
        try:
            start_thread(_THREAD_NAME, job)
        except ThreadRefusedError:
            if self._agent.roster.stopping:
                job()
            else:
                self._agent.executor.submit(self._agent.executor.callbacks, job)

    def _later(self, seconds: float, job: Callable[[], None]) -> Callable[[], object]:
        spawn = functools.partial(self._spawn, job)
        return functools.partial(self._agent.timers.after(seconds, spawn).pop, spawn, None)

    def _disagreement(self, calls: dict[int, str]) -> ValueError:
        (first, call), *others = calls.items()
        rank, other = next((rank, other) for rank, other in others if other != call)
        return ValueError(
            f"The members of {self} disagree: {self.names[first]!r} called {call}, "
            f"but {self.names[rank]!r} called {other}"
        )

    def _ranks(self, route: Route) -> range | Route:
        return range(len(self.names)) if route == EVERYONE else route

    def _loss(self, route: Route = EVERYONE) -> WorkerLostError | None:
        for peer in (self._peers[rank] for rank in self._ranks(route)):
            if peer.departure is not None:
                return WorkerLostError(f"Worker {peer.name!r} of {self} is lost, because {peer.departure}")
        return None

    def _dropped_by(self, operation: _Operation, route: Route) -> RpcError | None:
        for rank, issued in self._dropped.items():
            if rank in self._ranks(route) and operation.number >= issued[route]:
                return RpcError(
                    f"Worker {self.names[rank]!r} dropped {self} without calling {operation.call}"
                )
        return None

    def _expire(self, operation: _Operation, route: Route) -> None:
        if not self._is_wanted(operation, route):
            return
        call = operation.call or "Joining"
        others = [self.names[rank] for rank in self._ranks(route) if rank != self.rank]
        text = f"{call} in {self} took over {self._timeout:g} s on {self.names[self.rank]!r}"
        self._end(RpcTimeoutError(f"{text}. Did all of {others} call it?"), tell=True)

    def _explain(self, error: Exception, call: str) -> None:
        """A broken connection is a symptom. The cause, a loss or another member's error, arrives by RPC."""
        if self._addresses or isinstance(error, RpcError):
            if self._loss() is None and _is_broken_connection(error):
                self._ended.wait(self._agent.options.dead_after)
            error = self._loss() or RpcError(f"{call} in {self} failed on {self.names[self.rank]!r}: {error}")
        self._end(error, tell=True)

    def _end(self, error: Exception, *, tell: bool) -> None:
        """Fail all operations, now and later. It does not block."""
        with self._lock:
            if self._error is not None:
                return
            self._error = stored = StoredError(error)
            pending = [operation for queue in self._queues.values() for operation in queue]
            for queue in self._queues.values():
                queue.wakeups.put(None)
        _members.pop(self._address, None)
        self._spawn(functools.partial(self._tear_down, stored, pending, tell))

    def _tear_down(self, error: StoredError, pending: list[_Operation], tell: bool) -> None:
        if self._rendezvous is not None:
            self._rendezvous.cancel()
        if tell:
            self._tell_others("_on_failure", error.copy())
        self._store.close()
        self._ended.set()

        def fail_pending() -> None:
            for operation in pending:
                self._fail(operation, error.copy())

        # The abort comes first, so that nothing arrives in a tensor whose future has failed.
        deadline = threading.Timer(_ABORT_SECONDS, fail_pending)  # the worker's timers may have stopped
        deadline.daemon = True
        if any(operation.on_nccl for operation in pending):
            with contextlib.suppress(RuntimeError):  # the system refuses the thread
                deadline.start()
        try:
            self._backends.abort()
        finally:
            deadline.cancel()
            fail_pending()

    def _announce_drop(self) -> None:
        self._tell_others("_on_drop", self.rank, self._issued)
        self._on_drop(self.rank, self._issued)

    def _announce_if_finished(self) -> None:
        with self._lock:
            if self.rank not in self._dropped or self.rank in self._finished:
                return
            if any(queue and self._is_wanted(queue[0], route) for route, queue in self._queues.items()):
                return
            self._finished.add(self.rank)
        self._tell_others("_on_finish", self.rank)
        self._on_finish(self.rank)

    def _tell_others(self, method: str, *args: object) -> None:
        for peer, address in zip(self._peers, self._addresses, strict=False):
            if address != self._address and peer.departure is None:
                with contextlib.suppress(RpcError):
                    told = self._agent.caller.call(peer, (_deliver, (address, method, args), None), 0)
                    told.add_done_callback(_ignore_outcome)

    def _on_value(self, key: str, value: bytes) -> None:
        self._store.receive(key, value)

    def _on_failure(self, error: Exception) -> None:
        self._end(error, tell=False)

    def _on_drop(self, rank: int, issued: Counter[Route]) -> None:
        with self._lock:
            self._dropped[rank] = issued
            for route, queue in self._queues.items():
                for operation in queue:
                    if error := self._dropped_by(operation, route):
                        self._fail(operation, error)
        self._announce_if_finished()

    def _on_finish(self, rank: int) -> None:
        self._finished.add(rank)
        if len(self._finished) == len(self.names):
            self._end(RpcError(f"All have dropped {self}"), tell=False)

    def _on_loss(self, peer: Peer) -> None:
        if peer not in self._peers:
            return
        if peer is self._peers[self.rank] or self._agent.roster.stopping:
            self._end(
                RpcError(f"Worker {self.names[self.rank]!r} has shut down, and left {self}"), tell=False
            )
        elif peer.goodbye is None or not self._backends.connected:
            self._end(self._loss() or WorkerLostError(peer.name), tell=True)
        else:  # one that said goodbye may have done its part
            self._backends.give_up_on(self._peers.index(peer))


def _is_broken_connection(error: Exception) -> bool:
    return (
        isinstance(error, threading.BrokenBarrierError)
        or "gloo/transport" in str(error)
        or "NCCL" in str(error)
    )


def _ignore_outcome(told: CUDAFuture[None]) -> None:
    with contextlib.suppress(RpcError):
        told.value()


def _deliver(address: bytes, method: str, args: tuple[object, ...]) -> None:
    if member := _members.get(address):
        getattr(member, method)(*args)


def _on_loss(peer: Peer) -> None:
    for member in list(_members.values()):
        member._on_loss(peer)


@atexit.register
def _end_all() -> None:
    """A thread that comes back from c10d while the interpreter is finalizing would abort the process."""
    for member in list(_members.values()):
        if member._pid == os.getpid():
            member._end(RpcError(f"This process is exiting, and has left {member}"), tell=False)
    deadline = time.monotonic() + 2
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(0.0, deadline - time.monotonic()))
