"""Lays out what the workers recorded as Chrome's trace events, each a line of JSON. Pure.

Spans on one track must nest, and calls overlap as they please. So each call has a row to itself for as long
as it lasts, the lowest that is free, and the rows are not threads.
"""

import collections
import heapq
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

from cudarpc._observability.events import CLIENT, WORK, MemoryEvent, unpack
from cudarpc._observability.spans import CALLEE_STAGES, SHORTEST, CallSpan, Side, arrow, span_of
from cudarpc._observability.tracer import TraceSource

_Track = tuple[int, str, int]
"""The process, the title, and the row or 0."""

_VERBS: dict[int, str] = {
    MemoryEvent.EVICTED: "evict",
    MemoryEvent.OFFLOADED: "offload",
    MemoryEvent.RECOMPUTED: "recompute",
    MemoryEvent.LOADED: "load",
}
_TICKS = 8
"""In a microsecond. Eighths are exact in floating point, so no phase sticks out of its call by rounding."""
_ORDER = ("notes", "calls", "handlers", "streams and batches")

_json = json.JSONEncoder(separators=(",", ":")).encode  # all ASCII, so nothing in it acts on a terminal


class _Rows:
    """The rows of one track, on which spans must not overlap."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._taken: list[tuple[int, int]] = []

    def take(self, span: CallSpan) -> int:
        """Spans come in the order of their beginnings."""
        while self._taken and self._taken[0][0] < span.begin:
            heapq.heappush(self._free, heapq.heappop(self._taken)[1])
        row = heapq.heappop(self._free) if self._free else len(self._taken) + 1
        heapq.heappush(self._taken, (span.end, row))
        return row


def trace_events(sources: list[TraceSource], names: dict[bytes, str]) -> Iterator[str]:
    """The first source is the tracer's own process. `names` are the workers', by incarnation."""
    return _Timeline(sources, names).events()


class _Timeline:
    """The layout of one trace."""

    def __init__(self, sources: list[TraceSource], names: dict[bytes, str]) -> None:
        self._sources = dict(enumerate(sources, 1))
        self._names = names | {CLIENT: "a gRPC client"}
        self._zero = min(source.clock.ours(source.span[0]) for source in sources if source.span)
        self._tracks: dict[_Track, str] = {}
        """As the fields that put an event there."""
        self._sides: dict[tuple[bytes, bytes, int, bool], Side] = {}
        """By worker, other worker, the call's id, and whether the first is the callee."""
        self._budgeted: set[tuple[int, str]] = set()

    def events(self) -> Iterator[str]:
        for process, source in self._sources.items():
            yield from self._read(process, source)
            yield from self._notes(process, source)
        yield from self._calls()
        yield from self._titles()

    def _read(self, process: int, source: TraceSource) -> Iterator[str]:
        if source.span is None:
            return
        recorded = (self._ticks(source, source.span[0]), self._ticks(source, source.span[1]))
        memory = frozenset(MemoryEvent)
        work = []
        for batch in source.batches:
            for kind, time, number, amount, here, there, text in unpack(batch):
                if kind in memory:
                    yield self._memory(process, kind, time, number, int(amount), text)
                    continue
                if kind == WORK:
                    begin, end = self._ticks(source, time), self._ticks(source, time + int(amount))
                    work.append(
                        CallSpan(process, text, begin, max(end, begin + SHORTEST), (), {"items": number})
                    )
                    continue
                key = (here, there, number, kind in CALLEE_STAGES)
                side = self._sides.get(key) or self._sides.setdefault(key, Side(process, recorded))
                side.times[kind] = self._ticks(source, time)
                if text or amount:
                    side.details[kind] = sys.intern(text) or amount
        rows = _Rows()
        for span in sorted(work, key=lambda span: span.begin):
            track = self._track(process, "streams and batches", rows.take(span))
            yield _slice(track, "work", span.name, span.begin, span.end, span.details)

    def _memory(self, process: int, kind: int, time: int, nbytes: int, amount: int, text: str) -> str:
        device, _, operator = text.partition(" ")
        source = self._sources[process]
        begin = self._ticks(source, time)
        if kind == MemoryEvent.RESIZED:
            sizes = {"resident bytes": nbytes}
            if amount >= 0 or (process, device) in self._budgeted:  # 0 once a budget has been lifted
                self._budgeted.add((process, device))
                sizes["budget bytes"] = max(0, amount)
            return _json({"ph": "C", "name": device, "pid": process, "ts": begin / _TICKS, "args": sizes})
        track, name = self._track(process, device), f"{_VERBS[kind]} {operator}".rstrip()
        if kind in (MemoryEvent.EVICTED, MemoryEvent.OFFLOADED):
            return _instant(track, "remat", name, begin, {"bytes": nbytes})
        return _slice(track, "remat", name, begin, self._ticks(source, time + amount), {"bytes": nbytes})

    def _notes(self, process: int, source: TraceSource) -> Iterator[str]:
        until = self._ticks(source, source.span[1]) if source.span else 0
        notes: list[tuple[str, int, dict[str, Any]]] = []
        if source.dropped:
            notes.append(("max_events reached", until, {"events dropped": source.dropped}))
        if source.silent:
            notes.append(("no answer from here on", until, {}))
        if source.gone:
            notes.append(("gone", self._ticks(self._sources[1], source.gone[0]), {"because": source.gone[1]}))
        for note in notes:
            yield _instant(self._track(process, "notes"), "note", *note)

    def _calls(self) -> Iterator[str]:
        rows: collections.defaultdict[tuple[int, bool], _Rows] = collections.defaultdict(_Rows)
        ids = itertools.count(1)
        half_drawn: dict[int, tuple[CallSpan, str]] = {}
        for span, serving, call in sorted(self._spans(), key=lambda entry: entry[0].begin):
            row = rows[span.process, serving].take(span)
            track = self._track(span.process, "handlers" if serving else "calls", row)
            yield _slice(track, "call", span.name, span.begin, span.end, span.details)
            for name, begin, end in span.phases:
                yield _slice(track, "phase", name, begin, end)
            if call not in half_drawn:
                half_drawn[call] = (span, track)
                continue
            ends = (half_drawn.pop(call), (span, track))
            for (sender, source), (receiver, target) in (ends, ends[::-1]):
                if times := arrow(sender, receiver):
                    fields = f'"cat":"call","name":"message","id":{next(ids)}'
                    yield f'{{"ph":"s",{source},"ts":{times[0] / _TICKS},{fields}}}'
                    yield f'{{"ph":"f","bp":"e",{target},"ts":{times[1] / _TICKS},{fields}}}'

    def _spans(self) -> Iterator[tuple[CallSpan, bool, int]]:
        """With whether it is the callee's, and a number that the two ends of a call share."""
        while self._sides:
            (here, there, call_id, serving), side = self._sides.popitem()
            other = self._sides.pop((there, here, call_id, not serving), None)
            for end, far_end, is_callee, peer in (
                (side, other, serving, there),
                (other, side, not serving, here),
            ):
                if end is not None:
                    span = span_of(end, far_end, is_callee)
                    span.details["caller" if is_callee else "callee"] = self._names.get(peer, "unknown")
                    yield span, is_callee, len(self._sides)

    def _titles(self) -> Iterator[str]:
        for process, source in self._sources.items():
            yield from _title(f'"pid":{process}', "process", source.name, source.rank or 0)
        for index, track in enumerate(sorted(self._tracks, key=_place)):
            _, title, row = track
            yield from _title(self._tracks[track], "thread", f"{title} {row}" if row else title, index)

    def _track(self, process: int, title: str, row: int = 0) -> str:
        if (process, title, row) not in self._tracks:
            # Perfetto takes a tid to be unique across processes, and one equal to a pid for a main thread.
            tid = len(self._sources) + len(self._tracks) + 1
            self._tracks[process, title, row] = f'"pid":{process},"tid":{tid}'
        return self._tracks[process, title, row]

    def _ticks(self, source: TraceSource, nanoseconds: int) -> int:
        """From the clock of `source` to the trace's."""
        return (source.clock.ours(nanoseconds) - self._zero) * _TICKS // 1000


def _slice(track: str, category: str, name: str, begin: int, end: int, details: object = None) -> str:
    rest = f',"args":{_json(details)}' if details else ""
    times = f'"ts":{begin / _TICKS},"dur":{(end - begin) / _TICKS}'
    return f'{{"ph":"X",{track},{times},"cat":"{category}","name":{_json(name)}{rest}}}'


def _instant(track: str, category: str, name: str, time: int, details: object) -> str:
    about = f'"cat":"{category}","name":{_json(name)},"args":{_json(details)}'
    return f'{{"ph":"i","s":"t",{track},"ts":{time / _TICKS},{about}}}'


def _title(owner: str, kind: str, name: str, index: int) -> Iterator[str]:
    yield f'{{"ph":"M",{owner},"name":"{kind}_name","args":{_json({"name": name})}}}'
    yield f'{{"ph":"M",{owner},"name":"{kind}_sort_index","args":{{"sort_index":{index}}}}}'


def _place(track: _Track) -> tuple[int, str, int]:
    _, title, row = track
    return (_ORDER.index(title) if title in _ORDER else len(_ORDER), title, row)
