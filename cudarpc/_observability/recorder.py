"""Listens to this process's calls and remat while any trace wants it, and is unhooked otherwise."""

import collections
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from cudarpc._observability.events import CLIENT, WORK, MemoryEvent, pack
from cudarpc._serving.counters import ClientCounters
from cudarpc._tensors.remat_hooks import TraceHook, engines
from cudarpc.agent import Agent, CallEvent, Peer, Spans

if TYPE_CHECKING:
    from cudarpc.remat._graph.residence import Residence
    from cudarpc.remat._graph.values import Value

_T = TypeVar("_T")
_BATCH_EVENTS = 4096


class Recording:
    """One trace's share of this process's events. It keeps the first `limit`."""

    def __init__(self, limit: int) -> None:
        self.began_at = time.monotonic_ns()
        self._full_at: int | None = None
        self._limit = limit
        self._count = 0
        self._events: collections.deque[bytes] = collections.deque()

    def add(self, event: bytes) -> None:
        self._count = count = self._count + 1
        if count <= self._limit:
            self._events.append(event)
        elif self._full_at is None:
            self._full_at = time.monotonic_ns()

    def dropped(self) -> int:
        return max(0, self._count - self._limit)

    def until(self) -> int:
        """The time up to which nothing has been missed."""
        return self._full_at or time.monotonic_ns()

    def take(self) -> Iterator[bytes]:
        """The events so far, in batches. For one thread at a time."""
        left = len(self._events)
        while left:
            count = min(left, _BATCH_EVENTS)
            left -= count
            yield b"".join([self._events.popleft() for _ in range(count)])


class TraceRecorder:
    """The trace recorder of this process, which feeds every recording that is under way."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._recordings: tuple[Recording, ...] = ()
        self._agent: Agent | None = None
        self._clients: ClientCounters | None = None
        self._me = b""
        self._devices: dict[Residence, str] = {}

    def start(self, limit: int) -> Recording:
        recording = Recording(limit)
        for engine in engines.copy().values():
            recording.add(_sizes(engine.pool.residence, engine.name))
        with self._lock:
            self._recordings += (recording,)
            self._hook()
        return recording

    def stop(self, recording: Recording) -> None:
        with self._lock:
            self._recordings = tuple(each for each in self._recordings if each is not recording)
            self._hook()

    def attach(self, agent: Agent, clients: ClientCounters) -> None:
        with self._lock:
            self._agent, self._clients, self._me = agent, clients, agent.roster.me.incarnation
            self._hook()

    def detach(self, agent: Agent, clients: ClientCounters) -> None:
        with self._lock:
            agent.caller.probe = agent.callee.probe = clients.probe = None
            if self._agent is agent:
                self._agent = self._clients = None

    def after_fork_in_child(self) -> None:
        self._lock, self._recordings = threading.RLock(), ()
        self._hook()
        self._agent = self._clients = None

    def _hook(self) -> None:
        TraceHook.watcher = self if self._recordings else None
        Spans.record = self._record_work if self._recordings else None
        if self._agent is not None:
            self._agent.caller.probe = self._agent.callee.probe = self._probe if self._recordings else None
        if self._clients is not None:
            self._clients.probe = self._record if self._recordings else None

    def _add(self, event: bytes) -> None:
        for recording in self._recordings:
            recording.add(event)

    def _probe(self, stage: CallEvent, peer: Peer, call_id: int, detail: Any) -> None:
        self._record(stage, call_id, detail, peer.incarnation)

    def _record(self, stage: CallEvent, call_id: int, detail: Any, there: bytes = CLIENT) -> None:
        now = time.monotonic_ns()
        amount, text = (detail, "") if type(detail) is int else (0, _text_of(detail))
        self._add(pack(stage, now, call_id, amount, self._me, there, text))

    def _record_work(self, name: str, began: int, items: int) -> None:
        self._add(pack(WORK, began, items, time.monotonic_ns() - began, b"", b"", name))

    def resized(self, residence: "Residence") -> None:
        self._add(_sizes(residence, self._device(residence)))

    def evicted(self, residence: "Residence", value: "Value") -> None:
        kind = MemoryEvent.EVICTED if value.backing is None else MemoryEvent.OFFLOADED
        text = f"{self._device(residence)} {value.recipe.name if value.recipe else ''}"
        self._add(pack(kind, time.monotonic_ns(), value.nbytes, 0, b"", b"", text))

    def bring_back(self, residence: "Residence", how: Callable[[_T], None], what: _T) -> None:
        from cudarpc.remat._graph.values import OpCall, Value  # remat is loaded, since it is calling

        began = time.monotonic_ns()
        how(what)
        took = time.monotonic_ns() - began
        device = self._device(residence)
        if isinstance(what, OpCall):
            nbytes = sum(value.nbytes for value in what.outputs if value is not None)
            self._add(pack(MemoryEvent.RECOMPUTED, began, nbytes, took, b"", b"", f"{device} {what.name}"))
        elif isinstance(what, Value):
            self._add(pack(MemoryEvent.LOADED, began, what.nbytes, took, b"", b"", device))

    def _device(self, residence: "Residence") -> str:
        if residence not in self._devices:
            self._devices = {engine.pool.residence: engine.name for engine in engines.copy().values()}
        return self._devices.get(residence, "simulated")


def _sizes(residence: "Residence", device: str) -> bytes:
    budget = residence.budget
    amount = -1 if budget is None else budget
    return pack(MemoryEvent.RESIZED, time.monotonic_ns(), residence.nbytes, amount, b"", b"", device)


def _text_of(detail: object) -> str:
    """Runs none of the user's code, as an exception's `__str__` would."""
    if detail is None:
        return ""
    if type(detail) is str:
        return detail
    kind = type(detail)
    if issubclass(kind, BaseException):
        arguments = vars(BaseException)["args"].__get__(detail)
        if message := next((each for each in arguments if type(each) is str), ""):
            return f"{kind.__name__}: {message[:1000]}"
    return kind.__name__


recorder = TraceRecorder()
