"""Makes a traceback from another worker show the lines that ran there.

Python shows a frame's line from whatever this machine has under the frame's file name. So the lines travel
with the traceback. Where they differ from ours, the frame gets a name of its own in `linecache`.
"""

import linecache
import sys
import types

from cudarpc._base.tracebacks import MAX_FRAMES, Place, places_of
from cudarpc._wire.sources import evidence
from cudarpc._wire.sources.loaded import digest_of, is_installed, loaded

_LONGEST_SOURCE = 256 << 10

Excerpt = tuple[int, str] | None
"""The number of its first line, and its text."""


def excerpts_of(traceback: types.TracebackType | None) -> list[tuple[Place, Excerpt]]:
    codes = []
    entry = traceback
    while entry is not None:
        codes.append(entry.tb_frame.f_code)
        entry = entry.tb_next
    pairs = zip(places_of(traceback), codes[-MAX_FRAMES:], strict=True)
    return [(place, _excerpt(place, code)) for place, code in pairs]


def source_of(code: types.CodeType) -> str | None:
    """The source that `code` was compiled from, if its file is one of the user's modules."""
    sources = loaded.history.get(code.co_filename)
    if not sources:
        return None
    for source in reversed(sources if len(sources) > 1 else ()):  # a live object keeps its old class
        if code in evidence.nested_code(evidence.compile_source(source, code.co_filename)):
            return source
    return sources[-1]


def script_lines(filename: str) -> list[str]:
    """Of this process's script or cell of that name, whose functions travel without their source."""
    match linecache.cache.get(filename):
        case (_, None, lines, _):  # no file is behind it
            return list(lines)
    is_script = filename == getattr(sys.modules["__main__"], "__file__", None)
    return linecache.getlines(filename) if is_script else []


def _excerpt(place: Place, code: types.CodeType) -> Excerpt:
    filename, _, _, first, last, _, _ = place
    if (source := source_of(code)) is None:
        # Any other file may be unrelated: a copied function has the name of the file where it was written.
        is_own = is_installed(filename) or filename in _named_here
        lines = linecache.getlines(filename) if is_own else []
    elif len(source) <= _LONGEST_SOURCE:
        return 1, source
    else:
        lines = _lines(source)
    return (first, "".join(lines[first - 1 : last])) if len(lines) >= first else None


_named_here: set[str] = set()


def with_own_lines(place: Place, excerpt: Excerpt) -> Place:
    if excerpt is None:
        return place
    filename, (first, text) = place[0], excerpt
    lines = _lines(text)
    linecache.checkcache(filename)
    if linecache.getlines(filename)[first - 1 : first - 1 + len(lines)] == lines:
        return place
    name = f"{filename} (remote {digest_of(f'{first}{text}')[:3].hex()})"
    linecache.cache[name] = (len(text), None, ["\n"] * (first - 1) + lines, name)  # with no time, it is kept
    _named_here.add(name)
    return name, *place[1:]


def _lines(text: str) -> list[str]:
    """`splitlines` would also split at a form feed, which Python's line numbers ignore."""
    return [line + "\n" for line in text.removesuffix("\n").split("\n")]
