"""Folds a line that several workers print at about the same time. It has no I/O and no clock.

The first to print a line is shown at once. The others are collected, and shown together a moment later. Each
worker's lines stay in order, and one that a single worker repeats is shown each time.
"""

import collections

_HOLD_SECONDS = 0.5
_REMEMBER_SECONDS = 5.0
_MOST_REMEMBERED = 4096
_MOST_NAMES = 4

Line = tuple[str, bool]
"""Its text, and whether it went to standard error."""


class Folding:
    """Its methods return the lines to show now, each marked with its workers."""

    def __init__(self) -> None:
        self._recent: collections.OrderedDict[Line, tuple[float, set[str]]] = collections.OrderedDict()
        self._held: dict[Line, list[str]] = {}
        self._latest_held: dict[str, int] = {}
        """By worker, the place in `_held` of its last line there."""
        self._places: dict[Line, int] = {}
        self._due = 0.0

    def add(self, worker: str, line: Line, now: float) -> list[Line]:
        since, workers = self._recent.get(line, (now, set()))
        if not workers or worker in workers or now > since + _REMEMBER_SECONDS:
            self._recent.pop(line, None)
            self._recent[line] = now, {worker}
            if len(self._recent) > _MOST_REMEMBERED:
                self._recent.popitem(last=False)
            return [*(self.finish() if worker in self._latest_held else ()), _marked([worker], line)]
        workers.add(worker)
        is_out_of_order = self._places.get(line, len(self._places)) <= self._latest_held.get(worker, -1)
        shown = self.finish() if is_out_of_order or len(self._held) >= _MOST_REMEMBERED else []
        if not self._held:
            self._due = now + _HOLD_SECONDS
        self._held.setdefault(line, []).append(worker)
        self._latest_held[worker] = self._places.setdefault(line, len(self._places))
        return shown

    def overdue(self, now: float) -> list[Line]:
        return self.finish() if now >= self._due else []

    def finish(self) -> list[Line]:
        held, self._held, self._latest_held, self._places = self._held, {}, {}, {}
        return [_marked(workers, line) for line, workers in held.items()]

    @property
    def is_waiting(self) -> bool:
        return bool(self._held)


def _marked(workers: list[str], line: Line) -> Line:
    named = workers if len(workers) <= _MOST_NAMES else workers[: _MOST_NAMES - 1]
    more = f" and {len(workers) - len(named)} more" if len(named) < len(workers) else ""
    return f"[{', '.join(named)}{more}] {line[0]}", line[1]
