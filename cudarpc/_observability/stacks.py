"""`cudarpc.stacks`, and how its result prints."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Iterable
from typing import Any

from cudarpc._base.current import current_worker
from cudarpc._base.errors import RpcTimeoutError
from cudarpc._base.text import as_text
from cudarpc._proto.observability_pb2 import RunningHandler
from cudarpc._rpc.api import To
from cudarpc._rpc.refs.requests import seconds_of
from cudarpc._wire.sources.lines import script_lines

_FRAME_WITHOUT_LINE = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class HandlerStack:
    """What one running handler is doing."""

    worker: str
    function: str
    caller: str | None
    """None for a gRPC client, a batch or a callback."""
    age: float | None
    """Seconds since it started. None for a batch or a callback."""
    stack: str
    """As in a traceback. It is empty if the function has returned a future."""

    def __str__(self) -> str:
        caller = "" if self.caller is None else f", called by {self.caller}"
        age = "" if self.age is None else f", running for {self.age:.1f} s"
        stack = self.stack or "  It is waiting for a future, or within cudarpc.\n"
        return as_text(f"{self.worker}: {self.function}(){caller}{age}\n{stack}".encode()).rstrip()


class Stacks(list[HandlerStack]):
    """A list that prints as text. `silent` names the workers that did not answer."""

    def __init__(self, handlers: Iterable[HandlerStack] = (), silent: Iterable[str] = ()) -> None:
        super().__init__(handlers)
        self.silent = list(silent)

    def __repr__(self) -> str:
        why = "It is frozen or cut off, or one long operation holds its GIL."
        parts = [*map(str, self), *(f"{name}: no answer. {why}" for name in self.silent)]
        return "\n\n".join(parts) or "No handler is running."

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))  # or IPython would show it as any list


def handler_stacks(worker: str, handlers: Iterable[RunningHandler]) -> list[HandlerStack]:
    return [
        HandlerStack(worker, each.function, each.caller or None, each.age or None, _with_lines(each.stack))
        for each in handlers
    ]


def _with_lines(stack: str) -> str:
    """A worker on another host has no source for the functions of this process's cells or script."""

    def complete(frame: re.Match[str]) -> str:
        number = int(frame[2])
        lines = script_lines(frame[1])[number - 1 : number]
        return frame[0] + "".join(f"    {line.strip()}\n" for line in lines)

    return _FRAME_WITHOUT_LINE.sub(complete, stack)


def stacks(worker: To | None = None, timeout: float | None = -1) -> Stacks:
    """What each running handler of a worker, by default of every worker, is doing. The list prints as text.

    It is not a call, so it is answered when all of a worker's handlers are stuck.
    """
    current = current_worker()
    seconds = seconds_of(timeout, current.agent.options.rpc_timeout)
    collector, roster = current.observability.stats_collector, current.agent.roster
    if worker is not None:
        peer = roster.find(worker)
        return Stacks(handler_stacks(peer.name, collector.of(peer, seconds, stacks=True).handlers))
    found, deadline = Stacks(), time.monotonic() + seconds
    with contextlib.ExitStack() as asking:
        peers = sorted(roster.peers.values(), key=lambda peer: peer.info.id)
        for peer, answer in [
            (each, asking.enter_context(collector.asking(each, stacks=True))) for each in peers
        ]:
            try:
                if stats := answer.wait(max(1e-6, deadline - time.monotonic()) if seconds else None):
                    found += handler_stacks(peer.name, stats.handlers)
            except RpcTimeoutError:
                found.silent.append(peer.name)
    return found
