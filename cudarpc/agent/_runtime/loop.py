"""An asyncio loop on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from cudarpc._base.reentry import service
from cudarpc._base.threads import ThreadRefusedError, start_thread

_T = TypeVar("_T")
_log = logging.getLogger("cudarpc")


class LoopThread:
    """A running loop. With a `task_factory` it is for the user's code, and otherwise for the worker's own."""

    def __init__(self, name: str, task_factory: Callable[..., asyncio.Task[Any]] | None = None) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(task_factory)
        self._stopping = False
        self.loop.set_exception_handler(_report)
        self._tasks: set[asyncio.Task[Any]] = set()
        try:
            self._thread = start_thread(name, self._run)
        except ThreadRefusedError:
            self.loop.close()
            raise

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> concurrent.futures.Future[_T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` on the loop soon, unless the loop has closed."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(function, *args)

    def spawn(
        self, coroutine: Coroutine[Any, Any, _T], context: contextvars.Context | None = None
    ) -> asyncio.Task[_T]:
        """On the loop: start a task and keep it alive, which asyncio does not."""
        task = self.loop.create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self.call(self.loop.stop)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        service.serving = self.loop.get_task_factory() is None
        if service.serving:  # a handshake writes to a peer that may have gone
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        while True:
            # A task's SystemExit or KeyboardInterrupt goes to whoever awaits it, and also ends `run_forever`.
            with contextlib.suppress(BaseException):
                self.loop.run_forever()
            if self._stopping:
                break
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            with contextlib.suppress(BaseException):
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        with contextlib.suppress(BaseException):
            self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()


def _report(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    # Every loop in the process that uses gRPC races to read one wake-up socket.
    if not isinstance(error, BlockingIOError):
        _log.error("%s", context["message"], exc_info=error)
