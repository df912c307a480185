"""Runs `async def` handlers, on a loop apart from gRPC's so that one that blocks stalls only its kind."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any

from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import RpcError
from cudarpc._base.reentry import tracked_lock
from cudarpc._base.threads import ThreadRefusedError
from cudarpc._devices.default_stream import pauses_for_default_streams
from cudarpc._devices.shared_state import Reach
from cudarpc._devices.thread_state import ThreadState
from cudarpc.agent._runtime.executor import HandlerPool
from cudarpc.agent._runtime.loop import LoopThread

Finish = Callable[[Any, BaseException | None], None]
AnyCoroutine = Coroutine[Any, Any, Any]

_devices: contextvars.ContextVar[Devices] = contextvars.ContextVar("devices", default=())
"""Those of the handler that a task descends from."""


class CoroutineRunner:
    """The event loop of a worker's `async def` handlers, which is started for the first of them."""

    def __init__(self, executor: HandlerPool) -> None:
        self._executor = executor
        self._loop: LoopThread | None = None
        self._lock = tracked_lock()
        self._running: set[_Handler] = set()

    def start(
        self,
        coroutine: AnyCoroutine,
        finish: Finish,
        devices: Devices,
        background: bool = False,
        on_dequeue: Callable[[], object] | None = None,
    ) -> Callable[[], None]:
        """Run `coroutine`, then `finish`, with this thread's streams. Returns a way to cancel it.

        A graceful shutdown does not wait for one that is in the `background`. `on_dequeue` is called
        when it no longer waits for the loop: at its first step, or when it is cancelled before that.
        """
        try:
            with self._lock:
                loop = self._loop = self._loop or LoopThread("cudarpc-async", task_factory=_isolated_task)
        except ThreadRefusedError:
            coroutine.close()
            raise
        handler = _Handler(coroutine, ThreadState(devices), finish, on_dequeue)
        unstarted = handler.unstarted
        if not background:
            self._running.add(handler)
        context = contextvars.copy_context()
        context.run(_devices.set, devices)
        tasks: list[asyncio.Task[None]] = []

        def spawn() -> None:
            tasks.append(loop.spawn(handler, context))
            tasks[0].add_done_callback(forget)

        def forget(_task: object) -> None:
            self._running.discard(handler)
            tasks.clear()

        def cancel_task() -> None:
            for task in tasks:
                task.cancel()

        def cancel() -> None:
            if waiting := _claim(unstarted):  # which need not wait for a busy loop to let go of its arguments
                self._executor.submit(self._executor.replies, waiting.skip)
            else:
                loop.call(cancel_task)

        loop.call(spawn)
        return cancel

    def busy(self) -> bool:
        return bool(self._running)

    def stop(self) -> None:
        if self._loop is not None:
            self._loop.stop(timeout=2)


def _isolated_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """A task that a handler starts has a copy of the handler's thread state, as it has of its context."""
    if asyncio.iscoroutine(coroutine) and not isinstance(coroutine, _Isolated):
        coroutine = _Isolated(coroutine, ThreadState(_devices.get()))
    return asyncio.Task(coroutine, loop=loop, **options)


class _Isolated(Coroutine[Any, Any, Any]):
    """A coroutine with a thread state of its own, since all of them share one thread."""

    def __init__(self, coroutine: AnyCoroutine, state: ThreadState) -> None:
        self._coroutine = coroutine
        self._state = state
        self._delayed: tuple[Iterator[float], Callable[..., Any], tuple[Any, ...]] | None = None
        """A step that waits for the default stream."""
        self._sleep: AnyCoroutine | None = None

    def send(self, value: Any, /) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        self._delayed = self._delayed and (self._delayed[0], self._coroutine.throw, error)
        return self._resume(self._coroutine.throw, *error)

    def _resume(self, resume: Callable[..., Any], *args: Any) -> Any:
        with self._state.applied():
            if devices := self._state.devices:
                pauses = pauses_for_default_streams(devices, self._coroutine, Reach.HELD)
                (pauses, resume, args), self._delayed = self._delayed or (pauses, resume, args), None
                try:
                    seconds = next(pauses, None)
                except RpcError as error:
                    seconds, resume, args = None, self._coroutine.throw, (error,)
                if seconds is not None:  # only this task sleeps, and not the loop
                    self._delayed, self._sleep = (pauses, resume, args), asyncio.sleep(seconds)
                    return self._sleep.send(None)
            return self._step(resume, *args)

    def close(self) -> None:
        self._coroutine.close()

    def _step(self, resume: Callable[..., Any], *args: Any) -> Any:
        return resume(*args)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # asyncio and anyio look at a task's frame


class _Handler(_Isolated):
    """A handler's coroutine. However it ends, even cancelled before its first step, `finish` hears of it."""

    def __init__(
        self,
        coroutine: AnyCoroutine,
        state: ThreadState,
        finish: Finish,
        on_dequeue: Callable[[], object] | None,
    ) -> None:
        super().__init__(coroutine, state)
        self.unstarted = [self]
        """Emptied by whichever comes first, its first step or its cancellation."""
        self._started = False
        self._finish = finish
        self._on_dequeue = on_dequeue

    def send(self, value: Any, /) -> Any:
        self._begin()
        return super().send(value)

    def throw(self, *error: Any) -> Any:
        self._begin()
        return super().throw(*error)

    def skip(self) -> None:
        """End it without running it, on any thread."""
        self._leave_queue()
        self._coroutine.close()
        with self._state.applied():
            self._finish(None, asyncio.CancelledError())

    def _begin(self) -> None:
        if not self._started:
            if not _claim(self.unstarted):
                raise StopIteration
            self._started = True
            self._leave_queue()

    def _leave_queue(self) -> None:
        if self._on_dequeue is not None:
            self._on_dequeue()

    def _step(self, resume: Callable[..., Any], *args: Any) -> Any:
        try:
            return resume(*args)
        except StopIteration as stop:
            self._finish(stop.value, None)
        except BaseException as error:
            self._finish(None, error)
        raise StopIteration


def _claim(unstarted: list[_Handler]) -> _Handler | None:
    try:
        return unstarted.pop()
    except IndexError:
        return None
