"""Functions and classes of `__main__`, which the receiver may or may not have too.

A receiver that has the same definition uses its own, so that it sees its own globals. Workers list
their definitions when they meet. One that the receiver listed travels as its name alone. Any other
travels by value, and gives way if the receiver has defined it since.

Two definitions are the same if their code is, and so are the values that they were defined with: default
arguments, decorators' arguments and class attributes. Where a script defines a name just once, the source of
those values counts in their place: `device=f"cuda:{rank}"` is one definition, with a value for each rank.
"""

import ast
import collections
import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
import tokenize
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from cudarpc._tensors import ATOMS
from cudarpc._wire.lazy_annotations import CLASS_ATTRIBUTES

MAIN_NAMES = ("__main__", "__mp_main__")  # multiprocessing gives the script the second
CachedFunction = type(functools.cache(len))

_DEFINITIONS = (types.FunctionType, type, CachedFunction)
_WRAPPERS = (types.FunctionType, CachedFunction, staticmethod, classmethod)
_MAX_WRAPPERS = 16  # one may lead back to itself


class _Digest(NamedTuple):
    """A definition's digest, and the objects whose replacement outdates it."""

    value: bytes
    patchable: list[object]


_digests: weakref.WeakKeyDictionary[Any, _Digest] = weakref.WeakKeyDictionary()
_first_seen: dict[str, weakref.ref[Any]] = {}


def definitions() -> dict[str, bytes]:
    """The digest of each top-level function and class that this process's script has defined."""
    return {
        name: digest(value)
        for name, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), _DEFINITIONS) and is_named(value) and value.__qualname__ == name
    }


def is_named(definition: Any) -> bool:
    """Whether another process could find `definition` by its name in `__main__`."""
    in_main = getattr(definition, "__module__", None) in MAIN_NAMES
    return in_main and "<" not in getattr(definition, "__qualname__", "<")


def peer_has(definition: Any, peer_definitions: dict[str, bytes]) -> bool:
    outermost = definition.__qualname__.partition(".")[0]
    return (
        outermost in peer_definitions
        and find(definition.__qualname__) is definition
        and peer_definitions[outermost] == digest(find(outermost))
    )


def reduce_by_name(definition: Any, copy_failure: str = "") -> tuple[Any, ...]:
    return require_own, (definition.__qualname__, digest(definition), copy_failure)


def reduce_by_value(definition: Any, by_value: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap the reduction `by_value` so that the receiver's own definition wins."""
    make, arguments, state, _, _, set_state = by_value
    identity = (definition.__qualname__, digest(definition))
    return _own_or_copy, (*identity, make, arguments), (set_state, state), None, None, _fill_copy


def find(qualname: str, module: str = "__main__") -> Any:
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found.__func__ if type(found) is types.MethodType else found


def _own(qualname: str, wanted: bytes) -> Any:
    found = find(qualname)
    return found if issubclass(type(found), _DEFINITIONS) and digest(found) == wanted else None


def require_own(qualname: str, wanted: bytes, copy_failure: str) -> Any:
    found = _own(qualname, wanted)
    if found is None:
        raise AttributeError(f"__main__ has no {qualname!r} with the sender's code{copy_failure}")
    return found


def _own_or_copy(qualname: str, wanted: bytes, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    found = _own(qualname, wanted)
    return make(*arguments) if found is None else found


def _fill_copy(definition: Any, packed: tuple[Callable[[Any, Any], None], Any]) -> None:
    set_state, state = packed
    if find(getattr(definition, "__qualname__", "")) is not definition:
        set_state(definition, state)


def digest(definition: Any) -> bytes:
    known = _digests.get(definition)
    if known is not None and type(definition) is types.FunctionType and len(known.patchable) == 3:
        code, defaults, keyword_defaults = known.patchable  # every call of a script's function asks
        same = definition.__code__ is code and definition.__defaults__ is defaults
        if same and definition.__kwdefaults__ is keyword_defaults:
            return known.value
    patchable = _patchable_parts(definition)
    if known is None or list(map(id, known.patchable)) != list(map(id, patchable)):
        source = _sole_source(definition) if known is None else None
        parts = [source, *_fingerprint(definition, source is None, set())]
        known = _digests[definition] = _Digest(hashlib.sha256(repr(parts).encode()).digest()[:16], patchable)
    return known.value


def functions_of(definition: Any) -> Iterator[types.FunctionType]:
    """A function or a class's methods, each followed by what it wraps."""
    for member in list(vars(definition).values()) if issubclass(type(definition), type) else [definition]:
        for _ in range(_MAX_WRAPPERS):
            if type(member) is types.FunctionType:
                yield member
            if type(member) not in _WRAPPERS or (member := getattr(member, "__wrapped__", None)) is None:
                break


def _patchable_parts(definition: Any) -> list[object]:
    """The objects that patching a definition replaces."""
    parts: list[object] = []
    for each in functions_of(definition):
        parts += each.__code__, each.__defaults__, each.__kwdefaults__, *(each.__kwdefaults__ or {}).values()
    return parts


def _sole_source(definition: Any) -> str | None:
    """The statement of the script that made `definition`, if nothing else can have made or patched it."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    outermost = getattr(definition, "__qualname__", "").partition(".")[0]
    current = find(outermost)
    if not (isinstance(path, str) and issubclass(type(current), _DEFINITIONS)):
        return None
    if _first_seen.setdefault(outermost, weakref.ref(current))() is not current:
        return None
    made_by_exec = type(current) is types.FunctionType and current.__code__.co_filename == "<string>"
    statement = _sole_statements(path).get(outermost)
    if made_by_exec or statement is None or find(definition.__qualname__) is not definition:
        return None
    written = {
        (node.name, min(each.lineno for each in (node, *node.decorator_list))): node.args
        for node in ast.walk(statement)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    for function in functions_of(definition):
        arguments = written.get((function.__code__.co_name, function.__code__.co_firstlineno))
        if arguments is not None and not _has_defaults_as_written(function, arguments):
            return None
    return ast.dump(statement)


def _has_defaults_as_written(function: types.FunctionType, arguments: ast.arguments) -> bool:
    """As far as the source can tell: their number, and the values of those that are constants."""
    nodes = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for node, value in zip(nodes, values, strict=False):
        with contextlib.suppress(ValueError, TypeError):  # it is computed
            constant = ast.literal_eval(node)
            # A list or the like is state, which each process changes for itself.
            if type(constant) not in (list, dict, set) and repr(constant) != repr(value):
                return False
    return len(nodes) == len(values)


@functools.cache
def _sole_statements(path: str) -> dict[str, ast.AST]:
    found: dict[str, list[ast.AST]] = collections.defaultdict(list)

    def visit(node: ast.AST, in_loop: bool) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[node.name] += [node] * (1 + in_loop)
        elif not isinstance(node, ast.expr):
            for child in ast.iter_child_nodes(node):
                visit(child, in_loop or isinstance(node, ast.For | ast.While))

    with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(path) as source:
        visit(ast.parse(source.read()), False)
    return {name: nodes[0] for name, nodes in found.items() if len(nodes) == 1}


def _closure_of(function: types.FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            values.append(cell.cell_contents)
    return values


def _fingerprint(item: Any, with_values: bool, seen: set[int]) -> Iterator[object]:
    """What makes a definition what it is. Not its file or its line numbers."""
    kind = type(item)
    inner: list[object] = []
    if kind in ATOMS:
        yield from [item] * with_values
    elif id(item) in seen:
        return
    elif issubclass(kind, staticmethod | classmethod | property):
        inner = [item.fget if issubclass(kind, property) else item.__func__]
    elif kind is CachedFunction:
        yield item.cache_parameters()
        inner = [item.__wrapped__]
    elif kind is types.FunctionType:
        yield describe_constant(item.__code__), len(item.__defaults__ or ()), list(item.__kwdefaults__ or ())
        inner = [vars(item).get("__wrapped__"), *_closure_of(item)]  # a decorator's wrapper holds the rest
        inner += [*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values()] * with_values
    elif issubclass(kind, type) and item.__module__ in MAIN_NAMES:
        yield item.__name__, [base.__name__ for base in item.__bases__], getattr(item, "_member_names_", None)
        members = sorted(pair for pair in vars(item).items() if pair[0] not in CLASS_ATTRIBUTES)
        inner = [*item.__bases__, *(each for name, each in members if callable(each) or name[:2] != "__")]
    elif with_values:
        yield _describe_value(item)
    if inner:
        seen.add(id(item))
    for each in inner:
        yield from _fingerprint(each, with_values, seen)


def _describe_value(value: Any) -> object:
    if type(value) in (set, frozenset):  # their order differs from process to process
        return sorted(map(repr, value))
    for dumps in (pickle.dumps, cloudpickle.dumps):  # the second for a lambda inside it, say
        with contextlib.suppress(Exception):
            return hashlib.sha256(dumps(value)).digest()
    return type(value).__name__


def describe_constant(value: object) -> object:
    """Equal for code that does the same, wherever in a file it stands."""
    if isinstance(value, types.CodeType):
        constants = [describe_constant(constant) for constant in value.co_consts]
        counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
        stars = value.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        names = value.co_names, value.co_varnames
        return value.co_code, value.co_exceptiontable, names, counts, stars, constants
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
