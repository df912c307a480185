"""The link from the user's tensors to a value, which ends the value's life with the last of them."""

import _thread
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

from cudarpc.remat._graph.values import Value
from cudarpc.remat._operators.guards import not_traced

if TYPE_CHECKING:
    from cudarpc.remat._operators.engine import RematEngine


class Cell:
    """One storage as the user sees it. Its views share the cell, and the last of them drops the value."""

    __slots__ = ("__weakref__", "_finalizer", "engine", "value")

    def __init__(self, value: Value, engine: "RematEngine") -> None:
        self.value = value
        self.engine = engine
        self._finalizer = _drop_when_closed(value, engine)
        next(self._finalizer)


class SecondCell(Cell):
    """A cell beside the `own` one that drops the value. Its end shows that one kind of holder has let go."""

    __slots__ = ("own",)

    def __init__(self, own: Cell) -> None:
        self.value, self.engine, self.own = own.value, own.engine, own


@not_traced  # which takes a Python frame, so this module is not compiled
def _drop_when_closed(value: Value, engine: "RematEngine") -> Generator[None, None, None]:
    """Not `__del__`: Ctrl-C can end a function before its first line, but not a suspended `finally`."""
    is_finalizing = sys.is_finalizing  # by then our modules may have lost their globals
    try:
        try:
            yield
        finally:
            engine.drop(value)
    except (AttributeError, TypeError):
        if not is_finalizing():
            raise
    except KeyboardInterrupt:  # Python would ignore it here, so have it raised again a moment later
        _thread.start_new_thread(_thread.interrupt_main, ())
