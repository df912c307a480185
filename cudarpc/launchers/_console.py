"""The driver's terminal or notebook, for use from any thread.

`input` would do, if it could be made to stop waiting when the handler that it serves has gone.
"""

import contextlib
import contextvars
import ctypes
import os
import select
import sys
import termios
import time
from collections.abc import Callable
from typing import Any

from cudarpc._base.errors import RpcError
from cudarpc._base.ipython import current_shell, on_cell_event
from cudarpc._base.threads import start_thread

_POLL_SECONDS = 0.05
_LOCAL_MODES = 3


class Console:
    """After construction, `close` is owed."""

    def __init__(self) -> None:
        self._kernel: Any = getattr(current_shell(), "kernel", None)
        # A kernel keeps in context variables which cell is running, and so where output belongs.
        self._context = contextvars.copy_context()
        self._cell_is_running = True
        self._hooks = contextlib.ExitStack()
        self._hooks.callback(on_cell_event("pre_run_cell", self._begin_cell))
        self._hooks.callback(on_cell_event("post_run_cell", self._end_cell))

    def close(self) -> None:
        self._hooks.close()

    def write(self, text: str, is_error: bool = False) -> None:
        """It never raises: the stream may have been closed, or be a pipe that nobody reads any more."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream = sys.stderr if is_error else sys.stdout
            encoding = getattr(stream, "encoding", None) or "utf-8"
            self._context.copy().run(stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def require_input(self) -> None:
        if self._kernel is None and not os.isatty(0):
            raise RpcError("breakpoint() has no driver to attach to: the driver has no terminal or notebook")

    def read(self, prompt: str, is_wanted: Callable[[], bool]) -> str | None:
        """A line, or None at the end of the input or once it is no longer wanted."""
        while is_wanted():
            try:
                if self._kernel is None and _terminal_is_free():
                    line = self._read_terminal(prompt, lambda: is_wanted() and _terminal_is_free())
                elif self._kernel is not None and self._cell_is_running:
                    line = self._read_notebook(prompt, lambda: is_wanted() and self._cell_is_running)
                else:  # the user has Python's own prompt, and gets ours when something is running again
                    line = None
            except (EOFError, OSError, termios.error):
                return None
            if line is not None:
                return line
            time.sleep(_POLL_SECONDS)
        return None

    def _read_terminal(self, prompt: str, may_read: Callable[[], bool]) -> str | None:
        self.write(prompt)
        while may_read():
            if select.select([0], [], [], _POLL_SECONDS)[0] and may_read():
                if line := os.read(0, 1 << 16):  # a terminal gives one line at a time
                    return os.fsdecode(line).removesuffix("\n")
                raise EOFError
        self.write("\n")
        return None

    def _read_notebook(self, prompt: str, may_read: Callable[[], bool]) -> str | None:
        outcome: list[str | Exception] = []

        def ask() -> None:
            try:
                outcome.append(self._kernel.raw_input(prompt))
            except Exception as error:
                outcome.append(error)

        thread = start_thread("cudarpc-input", self._context.copy().run, ask)
        while thread.is_alive() and may_read():
            thread.join(_POLL_SECONDS)
        if (
            thread.is_alive()
        ):  # the kernel polls for the reply for ever, and would take that of the next `input`
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
            thread.join(1)
        match outcome:
            case [str(line)]:
                return line
            case [EOFError()]:
                raise EOFError
            case [error]:
                raise RpcError(
                    f"breakpoint() has no driver to attach to: the notebook takes no input ({error})"
                )
        return None

    def _begin_cell(self) -> None:
        self._context, self._cell_is_running = contextvars.copy_context(), True

    def _end_cell(self) -> None:
        self._cell_is_running = False


def _terminal_is_free() -> bool:
    """False while an interactive Python is at its prompt, for which it turns the terminal's line mode off."""
    return bool(termios.tcgetattr(0)[_LOCAL_MODES] & termios.ICANON)
