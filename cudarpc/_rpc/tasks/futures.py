"""An executor's tasks, and their futures."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import CallCancelledError
from cudarpc._base.interrupts import uninterrupted
from cudarpc._base.stored_error import StoredError
from cudarpc._devices.streams import Fence
from cudarpc._rpc.tasks.queue import TaskQueue, lock
from cudarpc._rpc.tasks.task import QueuedTask
from cudarpc.agent import Place, Request

_T = TypeVar("_T")
_Dependent = tuple["ExecutorTask", Place]


class TaskFuture(concurrent.futures.Future[_T]):
    """Python's own kind of future, whose result is also safe on the streams of whoever asks for it."""

    _task: "ExecutorTask | None" = None
    """Until the task has ended. Then the next three hold its outcome, a moment before the base class does."""
    _value: Any = None
    _error: StoredError | None = None
    _fence: Fence | None = None
    _has_callbacks = False

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[_T]], object]) -> None:
        """Run `fn(self)` on the thread that completes this future, or now if it is complete."""
        self._has_callbacks = True
        super().add_done_callback(fn)

    def cancel(self) -> bool:
        """Take the task out of the queue. False if it has been sent to a worker."""
        return uninterrupted(self._cancel)

    def result(self, timeout: float | None = None) -> _T:
        """Wait for the task, and return its result or raise a copy of its exception."""
        super().exception(timeout)
        if self._fence is not None:
            self._fence.order_current_streams()
        if self._error is not None:
            raise self._error.copy()
        return super().result()

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Executor's future can be sent only as a direct argument of `submit` or `map`")

    def _cancel(self) -> bool:
        task = self._task
        if (is_cancelled := super().cancel()) and task is not None:
            task.queue.withdraw(task, CallCancelledError(f"{task} was cancelled"))
        return is_cancelled


class ExecutorTask(QueuedTask):
    """One call of `submit`. It waits for the futures among its arguments, and then for a worker."""

    def __init__(
        self, owner: object, queue: TaskQueue, function: Callable[..., Any], timeout: float, retries: int
    ) -> None:
        """It keeps `owner` alive until it ends."""
        self.queue = queue
        self.future: TaskFuture[Any] = TaskFuture()
        self._owner = owner
        self.function = function
        self._timeout = timeout
        self._retries = retries
        self._is_wanted: bool | None = None
        """None for as long as it can be cancelled."""
        self._unsupplied = 0
        self._dependents: list[_Dependent] = []

    def __str__(self) -> str:
        return f"The task {getattr(self.function, '__name__', type(self.function).__name__)}()"

    def start(self, request: Request, futures: dict[Place, TaskFuture[Any]], deadline: float | None) -> None:
        """The values of `futures` go to those places of `request`. `deadline` limits the wait for room."""
        self.future._task = self
        try:
            if not (futures or self._retries) and self.queue.start_at_once(self, request):
                return
            self.queue.admit(self, request, deadline)
        except BaseException:
            self.future._task = None  # it is a cycle
            raise
        self._unsupplied = len(futures)
        if not futures:
            self.queue.enqueue(self, self._retries)
        for place, future in futures.items():
            with lock:
                if (dependency := future._task) is not None:
                    dependency._dependents.append((self, place))
            if dependency is None:
                self._supply(place, future)

    def begin_attempt(self) -> float | None:
        if self._is_wanted is None:
            self._is_wanted = self.future.set_running_or_notify_cancel()
        return self._timeout if self._is_wanted else None

    def has_callbacks(self) -> bool:
        return self.future._has_callbacks

    def end(self, value: object, error: BaseException | None) -> None:
        future = self.future
        is_wanted = self.begin_attempt() is not None
        if error is None and (devices := self.queue.devices.bounds):
            error = self._await_devices(value, devices)
        if error is None:
            future._value = value
        else:
            future._error = StoredError(error if is_wanted else CallCancelledError(f"{self} was cancelled"))
            if devices := self.queue.devices.bounds:
                future._fence = Fence.after_error(error, devices)
        with lock:
            future._task = None
        for dependent, place in self._dependents:  # first, since whoever gets the result may change it
            dependent._supply(place, future)
        if is_wanted:
            future.set_result(value) if future._error is None else future.set_exception(future._error.copy())

    def _await_devices(self, value: object, devices: Devices) -> Exception | None:
        """Code that is written for Python's futures may take a result on one thread and use it on another."""
        try:
            self.future._fence = fence = Fence.after(value, devices)
            fence.make_safe_on_any_stream()
        except Exception as error:
            return error
        return None

    def _supply(self, place: Place, dependency: TaskFuture[Any]) -> None:
        if (snapshot := self.snapshot) is None:
            return
        try:
            if dependency._error is not None:
                raise dependency._error.copy()
            if dependency._fence is not None:
                dependency._fence.order_current_streams()
            self.queue.add_size(self, snapshot.supply(place, dependency._value, self))
        except BaseException as error:  # in a job, since a chain of failures may be of any length
            if dependency._error is not None:
                dependency._error.rewind(error)
            self.queue.soon(self.queue.withdraw, self, StoredError(error).copy())
            if not isinstance(error, Exception):
                raise
            return
        with lock:
            self._unsupplied -= 1
            is_ready = not self._unsupplied
        if is_ready:
            self.queue.enqueue(self, self._retries)
