"""Functions and classes of `__main__`, which the receiver may or may not have too.

A receiver that has the same definition uses its own, so that it sees its own globals. Workers list
their definitions when they meet. One that the receiver listed travels as its name alone. Any other
travels by value, and gives way if the receiver has defined it since.
"""

import contextlib
import dis
import functools
import hashlib
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

MAIN_NAMES = ("__main__", "__mp_main__")  # multiprocessing gives the script the second

_log = logging.getLogger("cudarpc")
_digests: weakref.WeakKeyDictionary[Any, tuple[list[types.CodeType], bytes]] = weakref.WeakKeyDictionary()


def definitions() -> dict[str, bytes]:
    """The digest of each top-level function and class that this process's script has defined."""
    return {
        name: digest(value)
        for name, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), types.FunctionType | type)
        and value.__module__ in MAIN_NAMES
        and value.__qualname__ == name
    }


def is_named(definition: Any) -> bool:
    """Whether another process could find `definition` by its name in `__main__`."""
    return definition.__module__ in MAIN_NAMES and "<" not in definition.__qualname__


def peer_has(definition: Any, peer_definitions: dict[str, bytes]) -> bool:
    outermost = definition.__qualname__.partition(".")[0]
    return (
        outermost in peer_definitions
        and _find(definition.__qualname__) is definition
        and peer_definitions[outermost] == digest(_find(outermost))
    )


def reduce_by_name(definition: Any, excuse: str = "") -> tuple[Any, ...]:
    return require_own, (definition.__qualname__, digest(definition), excuse)


def reduce_by_value(definition: Any, by_value: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap cloudpickle's reduction `by_value` so that the receiver's own definition wins."""
    make, arguments, state, _, _, set_state = by_value
    if isinstance(definition, types.FunctionType):
        _warn_of_lost_writes(definition.__code__)
    identity = (definition.__qualname__, digest(definition))
    return _own_or_copy, (*identity, make, arguments), (set_state, state), None, None, _fill_copy


@functools.lru_cache(maxsize=1024)
def _warn_of_lost_writes(code: types.CodeType) -> None:
    written = sorted({op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL"})
    if written:
        _log.warning(
            "%s() assigns the global %s and is sent by value. A worker that has not defined it runs each "
            "call on a fresh copy of the globals. To keep state there, use an RRef or an importable module.",
            code.co_qualname,
            ", ".join(written),
        )


def _find(qualname: str) -> Any:
    found: Any = sys.modules["__main__"]
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found)


def _own(qualname: str, wanted: bytes) -> Any:
    found = _find(qualname)
    return found if isinstance(found, types.FunctionType | type) and digest(found) == wanted else None


def require_own(qualname: str, wanted: bytes, excuse: str) -> Any:
    found = _own(qualname, wanted)
    if found is None:
        raise AttributeError(f"__main__ has no {qualname!r} with the sender's code{excuse}")
    return found


def _own_or_copy(qualname: str, wanted: bytes, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    found = _own(qualname, wanted)
    return make(*arguments) if found is None else found


def _fill_copy(definition: Any, packed: tuple[Callable[[Any, Any], None], Any]) -> None:
    set_state, state = packed
    if _find(definition.__qualname__) is not definition:
        set_state(definition, state)


def digest(definition: Any) -> bytes:
    members = vars(definition).values() if isinstance(definition, type) else (definition,)
    code = [member.__code__ for member in members if isinstance(member, types.FunctionType)]
    known = _digests.get(definition)
    if known is None or known[0] != code:  # it may have been patched since
        fingerprint = repr(list(_fingerprint(definition, set()))).encode()
        known = _digests[definition] = code, hashlib.sha256(fingerprint).digest()[:16]
    return known[1]


def _fingerprint(item: Any, seen: set[int]) -> Iterator[object]:
    """What makes the code what it is. Not its file, its line numbers, or state that changes as it runs."""
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, staticmethod | classmethod):
        yield from _fingerprint(item.__func__, seen)
    elif isinstance(item, property):
        yield from _fingerprint(item.fget, seen)
    elif isinstance(item, types.FunctionType):
        yield _describe_constant(item.__code__)
        yield from _fingerprint(item.__dict__.get("__wrapped__"), seen)
        for cell in item.__closure__ or ():  # a decorator's wrapper is only as good as what it wraps
            with contextlib.suppress(ValueError):  # the cell is empty
                if isinstance(cell.cell_contents, types.FunctionType):
                    yield from _fingerprint(cell.cell_contents, seen)
    elif isinstance(item, type) and item.__module__ in MAIN_NAMES:
        yield item.__name__, [base.__name__ for base in item.__bases__], getattr(item, "_member_names_", None)
        for member in (*item.__bases__, *(member for _, member in sorted(vars(item).items()))):
            yield from _fingerprint(member, seen)


def _describe_constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        constants = [_describe_constant(constant) for constant in value.co_consts]
        return value.co_code, value.co_names, value.co_varnames, value.co_argcount, constants
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
