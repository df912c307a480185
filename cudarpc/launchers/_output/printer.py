"""The driver's thread that prints the workers' output."""

import collections
import itertools
import queue
import threading
import time
from collections.abc import Callable

from cudarpc._base.sizes import format_size
from cudarpc._base.threads import start_thread
from cudarpc._base.timed_queue import TimedQueue
from cudarpc.launchers._console import Console
from cudarpc.launchers._output.capture import Chunk
from cudarpc.launchers._output.folding import Folding, Line
from cudarpc.launchers._output.lines import Lines

_BYTES_PER_SECOND = 1 << 20  # a notebook keeps all that it is given
_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 10

_Batch = tuple[list[Chunk], Callable[[], object]]


class Printer:
    """After construction, `close` is owed."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._queue: TimedQueue[_Batch | threading.Event | None] = TimedQueue()
        self._streams: dict[tuple[str, bool], Lines] = collections.defaultdict(Lines)
        self._folding = Folding()
        self._closing = threading.Event()
        self._thread = start_thread("cudarpc-output", self._run)

    def add(self, chunks: list[Chunk], ask_for_more: Callable[[], object]) -> None:
        self._queue.put((chunks, ask_for_more))

    def flush(self, timeout: float) -> None:
        """Show all that has been added, without waiting for repeats or for the ends of lines."""
        self._queue.put(done := threading.Event())
        done.wait(timeout)

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        while True:
            is_waiting = self._folding.is_waiting or any(each.is_waiting for each in self._streams.values())
            try:
                item = self._queue.get(timeout=_POLL_SECONDS if is_waiting else None)
            except queue.Empty:
                item = [], lambda: None
            if isinstance(item, tuple):
                self._print(item[0])
                self._closing.wait(sum(len(chunk.data) for chunk in item[0]) / _BYTES_PER_SECOND)
                item[1]()
                continue
            self._fold({key: lines.finish() for key, lines in self._streams.items()})
            self._write(self._folding.finish())
            if item is None:
                return
            item.set()

    def _print(self, chunks: list[Chunk]) -> None:
        now = time.monotonic()
        found: dict[tuple[str, bool], list[str]] = collections.defaultdict(list)
        for chunk in chunks:
            key = chunk.worker, chunk.is_error
            lines = self._streams[key]
            if chunk.dropped:
                found[key] += lines.finish()
                found[key].append(f"[{format_size(chunk.dropped)} of output came too fast, and were dropped]")
            found[key] += lines.feed(chunk.data, now)
            if chunk.is_last:
                found[key] += self._streams.pop(key).finish()
        for key, lines in self._streams.items():
            found[key] += lines.overdue(now)
        self._fold(found)
        self._write(self._folding.overdue(now))

    def _fold(self, found: dict[tuple[str, bool], list[str]]) -> None:
        now, shown = time.monotonic(), []
        for (worker, is_error), texts in found.items():
            for text in texts:
                shown += self._folding.add(worker, (text, is_error), now)
        self._write(shown)

    def _write(self, lines: list[Line]) -> None:
        for is_error, run in itertools.groupby(lines, key=lambda line: line[1]):
            self._console.write("".join(f"{text}\n" for text, _ in run), is_error)
