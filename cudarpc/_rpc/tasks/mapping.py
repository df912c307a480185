"""One call of `Executor.map`: cuts the rows into tasks, and gives their results in order."""

import concurrent.futures
import contextlib
import inspect
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from cudarpc._rpc.refs.snapshots import is_snapshot
from cudarpc._rpc.tasks.futures import TaskFuture
from cudarpc._rpc.tasks.progress import MapProgress
from cudarpc.agent import Request

# A reader that is woken for each quick task fights for the GIL with the thread that sends the next one.
_READ_TOGETHER, _LONGEST_DELAY = 64, 0.005


class TaskMap:
    """The tasks whose results have yet to be read, and the rows that have yet to be submitted."""

    def __init__(
        self,
        submit: Callable[[Request], TaskFuture[Any]],
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        chunksize: int,
        progress: bool,
    ) -> None:
        self._submit = submit
        self._function = function
        self._rows = zip(*iterables, strict=False)
        self._chunksize = chunksize
        self._ready: deque[Any] = deque()
        """Results that come before those of `_pending`. They take far less memory than their futures."""
        self._pending: deque[TaskFuture[Any]] = deque()
        name = getattr(function, "__name__", type(function).__name__)
        self._progress = MapProgress(name, _length(iterables)) if progress else None

    def start(self, buffersize: int | None, deadline: float | None) -> Iterator[Any]:
        try:
            for _ in itertools.count() if buffersize is None else range(buffersize):
                if not self._submit_next():
                    break
                if buffersize is None:
                    self._set_aside_results()
        except BaseException:
            self._close()
            raise
        results = self._read(deadline, is_submitted=buffersize is None)
        if self._progress is not None and buffersize is not None:  # it may be dropped before it is read
            weakref.finalize(results, self._progress.stop)
        return results

    def _submit_next(self) -> bool:
        rows = list(itertools.islice(self._rows, self._chunksize))
        if not rows:
            if self._progress is not None:
                self._progress.note_last_task()
            return False
        if self._chunksize == 1:
            future = self._submit((self._function, rows[0], None))
        else:  # as direct arguments, so that futures among them are waited for
            run = _await_chunk if inspect.iscoroutinefunction(self._function) else _run_chunk
            future = self._submit((run, (self._function, len(rows[0]), *itertools.chain(*rows)), None))
        self._pending.append(future)
        if self._progress is not None:
            self._progress.follow(future, len(rows))
        return True

    def _set_aside_results(self) -> None:
        pending = self._pending
        while len(pending) > 1 and (first := pending[0])._task is None and not (first._error or first._fence):
            self._ready.append(pending.popleft()._value)

    def _read(self, deadline: float | None, is_submitted: bool) -> Iterator[Any]:
        try:
            while self._ready or self._pending:
                if is_submitted and not self._ready and len(self._pending) > _READ_TOGETHER:
                    with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
                        self._pending[_READ_TOGETHER].exception(_LONGEST_DELAY)
                    self._set_aside_results()
                if not self._ready:
                    self._ready.append(self._pending[0].result(deadline and deadline - time.monotonic()))
                    self._pending.popleft()
                    self._submit_next()
                    if not self._pending:
                        self._close()  # the reader may never ask for more than there is
                if self._chunksize == 1:
                    yield self._ready.popleft()
                else:
                    yield from self._ready.popleft()
        finally:
            self._close()

    def _close(self) -> None:
        has_unread_tasks = bool(self._pending)
        while self._pending:
            self._pending.pop().cancel()
        if self._progress is not None:
            self._progress.close(has_unread_tasks)


def _length(iterables: Sequence[Iterable[Any]]) -> int | None:
    """Only a guess: the bar takes the true number once every row has been read."""
    lengths = []
    for each in iterables:
        if isinstance(each, Sized):
            with contextlib.suppress(TypeError, OverflowError):  # as from a DataLoader of a stream
                lengths.append(len(each))
    return min(lengths, default=None)


def _rows_of(width: int, arguments: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (arguments[start : start + width] for start in range(0, len(arguments), width))


def _run_chunk(function: Callable[..., Any], width: int, *arguments: Any) -> list[Any]:
    """A value of `put` is copied for one row at a time."""
    rows = _rows_of(width, arguments)
    return [function(*[each.to_here(0) if is_snapshot(each) else each for each in row]) for row in rows]


async def _await_chunk(function: Callable[..., Any], width: int, *arguments: Any) -> list[Any]:
    rows = _rows_of(width, arguments)
    return [await function(*[await each if is_snapshot(each) else each for each in row]) for row in rows]
