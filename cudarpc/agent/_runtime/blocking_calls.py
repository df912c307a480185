"""A runner of blocking calls that Ctrl-C cannot end: they run on other threads, so the wait for them can."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from cudarpc._base.threads import start_thread

_T = TypeVar("_T")


class BlockingCalls:
    """Named calls that run one at a time, in order. For use by one thread."""

    def __init__(self, thread_name: str, timeout: float) -> None:
        self._thread_name = thread_name
        self._timeout = timeout
        self._unclaimed: dict[str, tuple[concurrent.futures.Future[Any], threading.Thread]] = {}
        self._last: concurrent.futures.Future[Any] | None = None

    def run(self, name: str, work: Callable[[], _T]) -> _T:
        """Raises TimeoutError if it takes too long. It goes on, and the next run of that name awaits it."""
        if name not in self._unclaimed:
            self._unclaimed[name] = self._start(work)
        outcome, thread = self._unclaimed[name]
        outcome.exception(self._timeout)
        thread.join()
        del self._unclaimed[name]
        result: _T = outcome.result()
        return result

    def finish_with(self, work: Callable[[], None]) -> None:
        """Forget what is unclaimed, and do `work`, which is quick, as soon as no call is running."""
        self._unclaimed.clear()
        if self._last is None:
            work()
        else:
            concurrent.futures.wait([self._last], self._timeout)
            self._last.add_done_callback(lambda _: work())

    def _start(self, work: Callable[[], Any]) -> tuple[concurrent.futures.Future[Any], threading.Thread]:
        earlier = [self._last] if self._last else []
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def do() -> None:
            concurrent.futures.wait(earlier)
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        thread = start_thread(self._thread_name, do)
        self._last = outcome
        return outcome, thread
