"""Turns one stream of a worker into lines. It has no I/O and no clock."""

import re

from cudarpc._base.text import as_text

_LONGEST_LINE = 64 << 10
_UNFINISHED_SECONDS = 1.0
_REDRAW_SECONDS = 5.0
# A bar that is below others moves the cursor up after each redraw, and down again before the next.
_CURSOR_MOVES = re.compile(rb"(?:\x1b\[A){1,32}\n{0,32}(?=\r|\Z)")


class Lines:
    """A line that is redrawn after a carriage return, as a progress bar is, shows only now and then."""

    def __init__(self) -> None:
        self._pending = b""
        self._due: float | None = None
        self._shown: str | None = None
        """The latest state of the pending line that has been shown."""

    def feed(self, data: bytes, now: float) -> list[str]:
        text = self._pending + data
        moves = _CURSOR_MOVES.findall(text[max(0, text.rfind(b"\r")) :]) if b"\r" in text else []
        *finished, pending = (_CURSOR_MOVES.sub(b"", text) if b"\r" in text else text).split(b"\n")
        pending += b"".join(moves)  # more of them may follow
        lines = []
        for line in map(_last_state, finished):
            if line != self._shown:
                lines.append(line)
            self._shown = self._due = None
        self._pending = pending[max(0, pending.rstrip(b"\r").rfind(b"\r")) :]
        if self._pending and self._due is None:
            self._due = now + (_UNFINISHED_SECONDS if self._shown is None else _REDRAW_SECONDS)
        return lines + (self.finish() if len(self._pending) > _LONGEST_LINE else [])

    def overdue(self, now: float) -> list[str]:
        """The unfinished line, if it has waited long enough for its end."""
        if self._due is None or now < self._due:
            return []
        if b"\r" not in self._pending:
            return self.finish()
        shown, self._shown, self._due = self._shown, _last_state(self._pending), None
        return [self._shown] if self._shown and self._shown != shown else []

    def finish(self) -> list[str]:
        line, shown = _last_state(self._pending), self._shown
        self._pending, self._due, self._shown = b"", None, ""  # the newline that follows is no new line
        return [line] if line and line != shown else []

    @property
    def is_waiting(self) -> bool:
        return self._due is not None


def _last_state(line: bytes) -> str:
    if b"\r" in line:
        line = _CURSOR_MOVES.sub(b"", line).rstrip(b"\r").rpartition(b"\r")[2]
    return as_text(line)
