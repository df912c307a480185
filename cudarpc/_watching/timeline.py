"""Lays out what the workers recorded as Chrome's trace events. Pure.

Spans on one track must nest, and calls overlap as they please. So each call has a row to itself for as long
as it lasts, the lowest that is free, and the rows are not threads.
"""

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudarpc._watching.events import Event, Memory, unpack
from cudarpc._watching.spans import (
    ANSWER_TRANSFER,
    CALLEE_STAGES,
    REQUEST_TRANSFER,
    SHORTEST,
    Phase,
    Side,
    Span,
    span_of,
)
from cudarpc._watching.tracer import Source

Json = dict[str, Any]
_Key = tuple[bytes, bytes, int]
"""The caller, the callee, and the call's id."""

_VERBS: dict[int, str] = {
    Memory.EVICTED: "evict",
    Memory.OFFLOADED: "offload",
    Memory.RECOMPUTED: "recompute",
    Memory.LOADED: "load",
}
_TICKS_PER_MICROSECOND = 8
"""Eighths are exact in floating point. Rounding would let a phase stick out of its call, and be dropped."""
_ORDER = ("notes", "calls", "handlers")


class _Track(NamedTuple):
    process: int
    title: str
    row: int = 0


class _Rows:
    def __init__(self) -> None:
        self._free: list[int] = []
        self._taken: list[tuple[int, int]] = []

    def take(self, span: Span) -> int:
        """Spans come in the order of their beginnings."""
        while self._taken and self._taken[0][0] < span.begin:
            heapq.heappush(self._free, heapq.heappop(self._taken)[1])
        row = heapq.heappop(self._free) if self._free else len(self._taken) + 1
        heapq.heappush(self._taken, (span.end, row))
        return row


def trace_events(sources: list[Source], names: dict[bytes, str]) -> Iterator[Json]:
    """The first source is the tracer's own process. `names` are the workers', by incarnation."""
    return _Timeline(sources, names).events()


class _Timeline:
    def __init__(self, sources: list[Source], names: dict[bytes, str]) -> None:
        self._sources = dict(enumerate(sources, 1))
        self._names = names
        self._zero = min(_ticks(source, source.span[0]) for source in sources if source.span)
        self._tids: dict[_Track, int] = {}
        self._sides: dict[tuple[_Key, bool], Side] = {}
        self._budgeted: set[_Track] = set()

    def events(self) -> Iterator[Json]:
        for process, source in self._sources.items():
            yield from self._read(process, source)
            yield from self._notes(process, source)
        yield from self._calls()
        yield from self._titles()

    def _read(self, process: int, source: Source) -> Iterator[Json]:
        if source.span is None:
            return
        ours = functools.partial(_ticks, source)
        recorded = (ours(source.span[0]), ours(source.span[1]))
        for batch in source.batches:
            for event in unpack(batch):
                if event.kind >= Memory.RESIZED:
                    yield self._memory(process, source, event)
                    continue
                serving = event.kind in CALLEE_STAGES
                ends = (event.there, event.here) if serving else (event.here, event.there)
                key = ((*ends, event.number), serving)
                if key not in self._sides:
                    self._sides[key] = Side(process, recorded)
                self._sides[key].stages[event.kind] = event._replace(time=ours(event.time))

    def _memory(self, process: int, source: Source, event: Event) -> Json:
        device, _, operator = event.text.partition(" ")
        track, time = _Track(process, device), _ticks(source, event.time)
        if event.kind == Memory.RESIZED:
            sizes = {"resident bytes": event.number}
            if event.amount >= 0 or track in self._budgeted:  # 0 once a budget has been lifted
                self._budgeted.add(track)
                sizes["budget bytes"] = max(0, int(event.amount))
            return {"ph": "C", "name": device, "pid": process, "ts": self._microseconds(time), "args": sizes}
        name, details = f"{_VERBS[event.kind]} {operator}".rstrip(), {"bytes": event.number}
        if event.kind in (Memory.EVICTED, Memory.OFFLOADED):
            return self._at(track, time, ph="i", s="t", cat="remat", name=name, args=details)
        end = _ticks(source, event.time + int(event.amount))
        return self._slice(track, Phase(name, time, end), cat="remat", args=details)

    def _notes(self, process: int, source: Source) -> Iterator[Json]:
        until = _ticks(source, source.span[1]) if source.span else self._zero
        notes: list[tuple[int, str, Json]] = []
        if source.dropped:
            notes.append((until, "max_events reached", {"events dropped": source.dropped}))
        if source.silent:
            notes.append((until, "no answer from here on", {}))
        if source.gone:
            notes.append((_ticks(self._sources[1], source.gone[0]), "gone", {"because": source.gone[1]}))
        for time, name, details in notes:
            yield self._at(_Track(process, "notes"), time, ph="i", s="t", cat="note", name=name, args=details)

    def _calls(self) -> Iterator[Json]:
        spans = {
            (key, serving): span_of(side, self._sides.get((key, not serving)), serving)
            for (key, serving), side in self._sides.items()
        }
        rows: dict[_Track, _Rows] = {}
        tracks: dict[tuple[_Key, bool], _Track] = {}
        for (key, serving), span in sorted(spans.items(), key=lambda item: item[1].begin):
            group = _Track(self._sides[key, serving].process, "handlers" if serving else "calls")
            if group not in rows:
                rows[group] = _Rows()
            tracks[key, serving] = track = group._replace(row=rows[group].take(span))
            other = {
                "caller" if serving else "callee": self._names.get(key[0] if serving else key[1], "unknown")
            }
            whole = Phase(span.name, span.begin, span.end)
            yield self._slice(track, whole, cat="call", args=other | span.details)
            for phase in span.phases:
                yield self._slice(track, phase, cat="phase")
        ids = itertools.count(1)
        for (key, serving), span in spans.items():
            if (receiver := spans.get((key, not serving))) is not None:
                ends = _arrow(span, receiver, serving)
                if ends is not None:
                    arrow = {"cat": "call", "name": "answer" if serving else "request", "id": next(ids)}
                    yield self._at(tracks[key, serving], ends[0], ph="s", **arrow)
                    yield self._at(tracks[key, not serving], ends[1], ph="f", bp="e", **arrow)

    def _titles(self) -> Iterator[Json]:
        for process, source in self._sources.items():
            about: Json = {"ph": "M", "pid": process}
            yield about | {"name": "process_name", "args": {"name": source.name}}
            yield about | {"name": "process_sort_index", "args": {"sort_index": source.rank or 0}}
        for index, track in enumerate(sorted(self._tids, key=_place)):
            about = {"ph": "M", "pid": track.process, "tid": self._tids[track]}
            title = f"{track.title} {track.row}" if track.row else track.title
            yield about | {"name": "thread_name", "args": {"name": title}}
            yield about | {"name": "thread_sort_index", "args": {"sort_index": index}}

    def _slice(self, track: _Track, phase: Phase, **fields: Any) -> Json:
        duration = (phase.end - phase.begin) / _TICKS_PER_MICROSECOND
        return self._at(track, phase.begin, ph="X", name=phase.name, dur=duration, **fields)

    def _at(self, track: _Track, time: int, **fields: Any) -> Json:
        # Perfetto takes a tid to be unique across processes, and one that equals a pid for a main thread.
        tid = self._tids.setdefault(track, len(self._sources) + len(self._tids) + 1)
        return {"pid": track.process, "tid": tid, "ts": self._microseconds(time), **fields}

    def _microseconds(self, time: int) -> float:
        return (time - self._zero) / _TICKS_PER_MICROSECOND


def _ticks(source: Source, nanoseconds: int) -> int:
    """From the clock of `source` to the tracer's."""
    return source.clock.ours(nanoseconds) * _TICKS_PER_MICROSECOND // 1000


def _place(track: _Track) -> tuple[int, str, int]:
    return (_ORDER.index(track.title) if track.title in _ORDER else len(_ORDER), track.title, track.row)


def _arrow(sender: Span, receiver: Span, answering: bool) -> tuple[int, int] | None:
    """A moment in the transfer, and one in the receiver's first phase after it. An arrow binds by those."""
    transfer = ANSWER_TRANSFER if answering else REQUEST_TRANSFER
    tail = next((phase.begin + SHORTEST // 2 for phase in sender.phases if phase.name == transfer), None)
    if tail is None:
        return None
    for phase in receiver.phases:
        head = max(phase.begin + SHORTEST // 2, tail + 1)  # an error in the clocks must not turn it round
        if phase.name in ("queue", "deserialize", "handler") and head < phase.end:
            return tail, head
    return None
