"""The driver's side of the debugger: gives its console to one stopped handler at a time."""

import signal
import threading
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from cudarpc._base import interrupts
from cudarpc._base.errors import RpcError
from cudarpc._base.text import as_text
from cudarpc._worker.worker import Worker
from cudarpc.agent import Peer, WorkerCall, running_call
from cudarpc.futures._blocking import this_thread
from cudarpc.launchers._console import Console

_POLL_SECONDS = 0.05


class _Stop(NamedTuple):
    """A stopped handler's worker, and how many Ctrl-Cs had come before it stopped."""

    peer: Peer
    interrupts: int


class Debugging:
    """The stopped handlers of a cluster. The first of them has the console."""

    current: ClassVar["Debugging | None"] = None

    def __init__(self, worker: Worker, console: Console, flush_output: Callable[[], None]) -> None:
        self._worker = worker
        self._console = console
        self._flush_output = flush_output
        self._stops: dict[str, _Stop] = {}
        self._changed = threading.Condition()
        self._announcing = threading.Lock()
        self._is_paused = False
        worker.agent.changes.listen(self._on_change)
        Debugging.current = self

    def close(self) -> None:
        if Debugging.current is self:
            Debugging.current = None
        self._remove(list(self._stops))

    def ask(self, call: WorkerCall, session: str, text: str, prompt: str) -> str | None:
        self._console.require_input()
        with self._changed:
            stop = self._stops.setdefault(session, _Stop(call.peer, interrupts.arrivals[signal.SIGINT]))
        if slot := this_thread.slot:  # or those that wait would leave none for the one that has the console
            slot.give_back()

        def is_wanted() -> bool:
            is_interrupted = interrupts.arrivals[signal.SIGINT] != stop.interrupts
            return session in self._stops and not (is_interrupted or call.cancelled)

        line = None
        try:
            self._announce()
            with self._changed:
                while is_wanted() and next(iter(self._stops)) != session:
                    self._changed.wait(_POLL_SECONDS)
            if is_wanted():
                self._show(text)
                line = self._console.read(as_text(prompt.encode()), is_wanted)
            return line
        finally:
            if line is None:
                self._remove([session])

    def leave(self, session: str, text: str) -> None:
        if text:
            self._show(text)
        self._remove([session])

    def _show(self, text: str) -> None:
        self._flush_output()  # what the handler has printed comes first
        self._console.write(as_text(text.encode()))

    def _remove(self, sessions: list[str]) -> None:
        with self._changed:
            for session in sessions:
                self._stops.pop(session, None)
            self._changed.notify_all()
        self._announce()

    def _announce(self) -> None:
        with self._announcing:
            if self._is_paused != bool(self._stops):
                self._is_paused = not self._is_paused
                self._worker.observability.announce_pause(self._is_paused)

    def _on_change(self, peer: Peer, alive: bool) -> None:
        sessions = [session for session, stop in self._stops.copy().items() if stop.peer is peer]
        if sessions and not alive:
            executor = self._worker.agent.executor
            executor.submit(executor.callbacks, lambda: self._remove(sessions))


def ask(session: str, text: str, prompt: str) -> str | None:
    """Show `text` when it is the session's turn, and return the next command. None ends the session."""
    call = running_call.get()
    if Debugging.current is None or not isinstance(call, WorkerCall):
        raise RpcError("breakpoint() has no driver to attach to: the cluster is starting or has been closed")
    return Debugging.current.ask(call, session, text, prompt)


def leave(session: str, text: str) -> None:
    """The handler goes on, so the console is free."""
    if Debugging.current is not None:
        Debugging.current.leave(session, text)
