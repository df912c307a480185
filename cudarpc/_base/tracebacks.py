"""Tracebacks that say where an exception has been, and hold no variables.

A real frame keeps its locals alive, and those of all its callers. The frames made here have only a place in a
file, which is all that `traceback`, pdb, pytest and IPython need in order to show the source.
"""

import functools
import itertools
import types
from collections.abc import Iterator

# Errors gather frames at every worker that they pass, and a RecursionError starts with a thousand.
MAX_FRAMES = 100

Place = tuple[str, str, int, int, int, int, int]
"""A file, a function and its first line; then an expression's first and last line, and its first and last
column, which are -1 if they are not known."""

_LONG_ENTRY = 0x80 | 14 << 3  # in CPython's table of locations, for one code unit


def places_of(traceback: types.TracebackType | None) -> list[Place]:
    """Where in the source the innermost `MAX_FRAMES` frames of a traceback are."""
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return list(map(_place_of, entries[-MAX_FRAMES:]))


def traceback_through(places: list[Place]) -> types.TracebackType | None:
    """Each frame is a generator's that never ran. Any other kind would keep its caller's alive."""
    linked = None
    for place in reversed(places):
        frame = types.FunctionType(_code_at(place), {})().gi_frame
        # The offset must be that of a real instruction. IPython searches backwards from it without end.
        linked = types.TracebackType(linked, frame, 0, place[3])
    return linked


def _place_of(entry: types.TracebackType) -> Place:
    code = entry.tb_frame.f_code
    line = max(entry.tb_lineno or code.co_firstlineno, 1)
    function = code.co_filename, code.co_name, max(code.co_firstlineno, 1)
    positions = itertools.islice(code.co_positions(), max(entry.tb_lasti, 0) // 2, None)
    first, last, start, end = next(positions, (None,) * 4)
    if first != line or last is None or last < line or start is None or end is None:
        return *function, line, line, -1, -1
    return *function, line, last, start, end


@functools.lru_cache(maxsize=1024)
def _code_at(place: Place) -> types.CodeType:
    """Code whose every instruction is at `place`, since some tools ask the frame and some the traceback."""
    filename, name, first_line, line, last_line, start, end = place
    code, step = _never_run.__code__, line - first_line
    extent = _varint(last_line - line) + _varint(start + 1) + _varint(end + 1)
    first = bytes([_LONG_ENTRY]) + _varint(abs(step) << 1 | (step < 0)) + extent
    table = first + (bytes([_LONG_ENTRY, 0]) + extent) * (len(code.co_code) // 2 - 1)
    return code.replace(
        co_filename=filename, co_name=name, co_qualname=name, co_firstlineno=first_line, co_linetable=table
    )


def _varint(number: int) -> bytes:
    """Six bits to a byte, lowest first. The seventh says that more follow."""
    return bytes([number]) if number < 64 else bytes([64 | number & 63]) + _varint(number >> 6)


def _never_run() -> Iterator[None]:
    yield
