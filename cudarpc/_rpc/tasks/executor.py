"""Executor: the group's workers as a `concurrent.futures.Executor`."""

import atexit
import concurrent.futures
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from cudarpc._base.current import Process, current_worker
from cudarpc._base.interrupts import uninterrupted
from cudarpc._rpc.refs.requests import count_of, names_of, request_of, seconds_of
from cudarpc._rpc.refs.snapshots import FetchedOnArrival, is_snapshot
from cudarpc._rpc.tasks.futures import ExecutorTask, TaskFuture
from cudarpc._rpc.tasks.mapping import TaskMap
from cudarpc._rpc.tasks.queue import TaskQueue, lock
from cudarpc._rpc.tasks.task import Runner
from cudarpc.agent import Agent, Peer, Place, Request, WorkerInfo

_T = TypeVar("_T")

_awaited_at_exit: "weakref.WeakKeyDictionary[Agent, weakref.WeakSet[Executor]]" = weakref.WeakKeyDictionary()


class Executor(concurrent.futures.Executor):
    """Runs tasks on `workers`, or on all other workers of the group as they come and go.

    A worker runs one task at a time for each time that it is listed. A task whose worker dies runs again, at
    most `retries` times. `timeout` limits each attempt, from its start, and 0 is no limit.
    """

    def __init__(
        self,
        workers: Iterable[str | int | WorkerInfo] | None = None,
        *,
        retries: int = 0,
        timeout: float | None = 0,
    ) -> None:
        self._agent = agent = current_worker().agent
        self._capacities = None if workers is None else Counter(names_of(workers, agent))
        self._retries = count_of(retries, "retries", least=0)
        self._timeout = seconds_of(timeout, agent.options.rpc_timeout)
        if workers is None and agent.roster.me.world_size == 1:
            raise ValueError("The group has no other worker. To run tasks on this one, list it in `workers`")
        self._incarnations: set[bytes] = set()
        self._queue = TaskQueue(agent, stall_timeout=agent.options.rpc_timeout)
        self._queue.tell(self._on_change)
        for peer in list(agent.roster.peers.values()):
            uninterrupted(self._on_change, peer, True)
        if agent not in _awaited_at_exit:  # only now, so that it runs before the hook that ends the cluster
            atexit.register(_finish_tasks)
        _awaited_at_exit.setdefault(agent, weakref.WeakSet()).add(self)

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[_T]:
        """Queue `fn(*args, **kwargs)`, with its arguments as they are now.

        An argument that is an executor's future, or a reference from `put`, arrives as its value. If such a
        future fails, so does this task. It blocks while the queue holds `max_inflight_bytes`.
        """
        return self._submit(_with_snapshots_fetched(request_of(fn, args, kwargs)), None)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[_T]:
        """Submit `fn` for each row of `iterables`, and return an iterator of the results in order.

        `timeout` covers them all, from now. A task takes `chunksize` rows. With a `buffersize`, only that
        many tasks are submitted ahead of the reader. `progress` shows a bar on stderr or in the notebook.
        """
        request_of(fn, (), None)
        self._queue.require_open("A map")
        deadline = None if timeout is None else time.monotonic() + timeout
        size = count_of(chunksize, "chunksize")
        ahead = None if buffersize is None else count_of(buffersize, "buffersize")

        def submit(request: Request) -> TaskFuture[Any]:
            return self._submit(
                request if request[0] is not fn else _with_snapshots_fetched(request), deadline
            )

        return TaskMap(submit, fn, iterables, size, progress).start(ahead, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, cancel those that have not started if asked to, and `wait` for the rest."""
        uninterrupted(self._queue.close, "the executor has been shut down", True)
        if cancel_futures:
            for task in reversed(self._queue.unsent()):  # a dependent first, so that it does not just fail
                assert isinstance(task, ExecutorTask)
                task.future.cancel()
        if wait:
            self._queue.await_drained()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._give_up()
            return
        try:
            self.shutdown()
        except KeyboardInterrupt:
            self._give_up()
            raise

    def __repr__(self) -> str:
        names = "the group" if self._capacities is None else ", ".join(self._capacities.elements())
        return f"<cudarpc.Executor of {names}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Executor cannot be sent. A task can make one of its own")

    @property
    def _max_workers(self) -> int:
        """Python's executors have this, and libraries such as Dask ask for it."""
        return self._capacities.total() if self._capacities else max(1, len(self._queue.runners()))

    def _give_up(self) -> None:
        """After Ctrl-C, start no more tasks and wait for none."""
        _awaited_at_exit[self._agent].discard(self)
        self.shutdown(wait=False, cancel_futures=True)

    def _on_change(self, peer: Peer, alive: bool) -> None:
        if self._capacities is None:
            capacity = int(peer.name != self._agent.roster.me.name)
        else:
            capacity = self._capacities[peer.name]
        with lock:
            if not alive:
                self._incarnations.discard(peer.incarnation)
            elif capacity and peer.incarnation not in self._incarnations:
                self._incarnations.add(peer.incarnation)
                self._queue.add_runner(Runner(peer), capacity, peer.info.id)

    def _submit(self, request: Request, deadline: float | None) -> TaskFuture[Any]:
        function, args, kwargs = request
        futures: dict[Place, TaskFuture[Any]] = {}
        if TaskFuture in map(type, (*args, *kwargs.values()) if kwargs else args):
            places: list[tuple[Place, Any]] = [*enumerate(args), *(kwargs or {}).items()]
            futures = {place: each for place, each in places if type(each) is TaskFuture}
            request = _replaced(request, lambda each: None if type(each) is TaskFuture else each)
        task = ExecutorTask(self, self._queue, function, self._timeout, self._retries)
        uninterrupted(task.start, request, futures, deadline)
        return task.future


def _finish_tasks() -> None:
    """As with Python's executors, a program's tasks run before it exits, but not if it has crashed."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # a prompt survives its errors
    if Process.worker is not None and not has_crashed:
        for executor in list(_awaited_at_exit.get(Process.worker.agent, ())):
            executor.shutdown()


def _with_snapshots_fetched(request: Request) -> Request:
    _, args, kwargs = request
    if not any(map(is_snapshot, (*args, *kwargs.values()) if kwargs else args)):
        return request
    return _replaced(request, lambda each: FetchedOnArrival(each) if is_snapshot(each) else each)


def _replaced(request: Request, replace: Callable[[Any], Any]) -> Request:
    function, args, kwargs = request
    return (
        function,
        tuple(map(replace, args)),
        kwargs and {key: replace(each) for key, each in kwargs.items()},
    )
