"""The worker's side of the debugger: a pdb whose terminal is the driver's."""

import asyncio
import bdb
import contextlib
import contextvars
import inspect
import io
import linecache
import pdb
import secrets
import sys
import types
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcError
from cudarpc._observability.running import is_ours
from cudarpc._wire.exceptions import printable
from cudarpc._wire.sources.lines import script_lines, source_of
from cudarpc.agent import running_call
from cudarpc.futures._inspection import wait_settled
from cudarpc.launchers._debugging import driver
from cudarpc.launchers._launcher import DRIVER

_POLL_SECONDS = 0.05
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def attach(*, header: str | None = None, **options: Any) -> None:
    """Stop in the calling frame, as `pdb.set_trace` does."""
    frame = sys._getframe(1)
    _Debugger(frame, header).set_trace(frame, **options)


class _RemoteTerminal(io.StringIO):
    """Keeps what pdb writes, and sends it along with the request for the next line."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self._agent = current_worker().agent
        self._call = running_call.get()
        self._session = secrets.token_hex(8)
        self._has_console = False
        self._title = f"Worker {self._agent.roster.me.name!r} has stopped in {function}()"

    def readline(self, _size: int = -1, /) -> str:  # type: ignore[override]
        text, newline, prompt = self._take().rpartition("\n")
        title = "" if self._has_console else f"{self._title}\n"
        self._has_console = True
        answer = self._ask(driver.ask, self._session, title + text + newline, prompt)
        while not wait_settled(answer, _POLL_SECONDS):
            if self._call is not None and self._call.cancelled:
                answer.cancel()
                return ""
        line = answer.wait()
        return "" if line is None else f"{line}\n"

    def release(self) -> None:
        if self._has_console:
            self._has_console = False
            with contextlib.suppress(RpcError):
                self._ask(driver.leave, self._session, self._take()).wait()

    def script_lines(self, filename: str) -> list[str]:
        with contextlib.suppress(RpcError):  # asking for the first command reports it
            return list(self._ask(script_lines, filename).wait())
        return []

    def _take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return printable(text)

    def _ask(self, function: object, *args: str) -> Any:
        request = (function, args, None)
        return contextvars.Context().run(self._agent.caller.call, self._agent.roster.find(DRIVER), request, 0)


class _Debugger(pdb.Pdb):
    """It ends with its handler, so that it never follows the thread into cudarpc or into another call."""

    def __init__(self, frame: types.FrameType, header: str | None) -> None:
        self._outermost = outermost = _handler_frame(frame)
        self._terminal = terminal = _RemoteTerminal(outermost.f_code.co_name)
        super().__init__(stdin=terminal, stdout=terminal, skip=["cudarpc.*"], nosigint=True)
        self.use_rawinput = False
        self._has_ended = self._is_continuing = False
        self._task = asyncio.current_task() if outermost.f_code.co_flags & _ASYNC else None
        if self._task is not None:  # a coroutine's frame also "returns" at each `await`
            self._task.add_done_callback(lambda _: self._end())
        if header is not None:
            self.message(header)

    def trace_dispatch(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._has_ended:
            return None
        if self._task is not None and asyncio.current_task() is not self._task:
            return None
        try:
            tracer = super().trace_dispatch(frame, event, arg)
        except BaseException as error:
            self._end()
            if isinstance(error, bdb.BdbQuit):
                raise bdb.BdbQuit("The debugger was quit, which ends the call") from None
            raise
        if event == "return" and frame is self._outermost and self._task is None:
            self._end()
        return tracer

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[types.FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        first = next((number for number, (frame, _) in enumerate(stack) if frame is self._outermost), 0)
        codes = {frame.f_code.co_filename: frame.f_code for frame, _ in stack[first:]}
        for name, code in codes.items():  # the lines that run, whatever the file holds now
            source = source_of(code)
            lines = self._terminal.script_lines(name) if source is None else io.StringIO(source).readlines()
            if lines:
                linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        return stack[first:], index - first

    def do_interact(self, arg: str) -> None:
        self.error("interact needs the worker's own terminal. Type statements here instead")

    def set_continue(self) -> None:
        super().set_continue()
        self._is_continuing = True

    def postloop(self) -> None:
        super().postloop()
        if self._is_continuing:  # after a step it keeps the console
            self._is_continuing = False
            self._terminal.release()

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.clear_all_breaks()  # pdb keeps them for the whole process
            if sys.gettrace() == self.trace_dispatch:
                sys.settrace(None)
            self._terminal.release()


def _handler_frame(frame: types.FrameType) -> types.FrameType:
    """The outermost frame of the user's code that leads to `frame`."""
    while frame.f_back is not None and not is_ours(frame.f_back):
        frame = frame.f_back
    return frame
