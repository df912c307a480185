"""The progress bar of `Executor.map`: redrawn in a terminal or a notebook, and in lines on a pipe."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from cudarpc._base.threads import start_thread

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_SECONDS, _LINE_SECONDS = 0.1, 10.0


class MapProgress:
    """Counts the rows whose tasks have ended. A thread draws the count until all have, or until `stop`."""

    def __init__(self, name: str, total: int | None) -> None:
        from rich import progress  # only now, since it is slow to import
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._row = self._bar.add_task(name, total=total)
        self._total = total
        self._submitted = self._completed = self._cancelled = 0
        self._has_all_tasks = False
        self._counting = threading.RLock()  # a finalizer may cancel a task
        self._stopping = threading.Event()
        with contextlib.ExitStack() as stack:
            # The first drawing is made here, so that a notebook puts it in this cell.
            draw, interval = stack.enter_context(_display(self._bar))
            self._thread = start_thread("cudarpc-progress", self._run, draw, interval, stack.pop_all())

    def follow(self, future: concurrent.futures.Future[Any], rows: int) -> None:
        def count(_: object) -> None:
            with self._counting:
                if future.cancelled():
                    self._cancelled += rows
                else:
                    self._completed += rows
                self._stop_if_done()

        self._submitted += rows
        future.add_done_callback(count)

    def note_last_task(self) -> None:
        with self._counting:
            self._has_all_tasks, self._total = True, self._submitted
            self._stop_if_done()

    def stop(self) -> None:
        self._stopping.set()

    def close(self, is_early: bool) -> None:
        """Return after the last drawing. Unless this `is_early`, that waits for the last task's callback."""
        if is_early or not self._has_all_tasks:
            self.stop()
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _stop_if_done(self) -> None:
        if self._has_all_tasks and self._completed + self._cancelled == self._submitted:
            self.stop()

    def _run(self, draw: Callable[[], object], interval: float, display: contextlib.ExitStack) -> None:
        with display:
            is_last = False
            while not is_last:
                is_last = self._stopping.wait(interval)
                self._bar.update(self._row, completed=self._completed, total=self._total)
                draw()


@contextlib.contextmanager
def _display(bar: "Progress") -> Iterator[tuple[Callable[[], object], float]]:
    """A function that draws `bar`, and how often to call it."""
    if bar.console.is_jupyter:  # rich's own way needs ipywidgets
        from IPython.display import DisplayHandle

        handle: Any = DisplayHandle()  # type: ignore[no-untyped-call]
        handle.display(bar)
        yield lambda: handle.update(bar), _REDRAW_SECONDS
    elif bar.console.is_interactive:
        with bar:
            yield bar.refresh, _REDRAW_SECONDS
    else:
        yield lambda: bar.console.print(bar), _LINE_SECONDS
