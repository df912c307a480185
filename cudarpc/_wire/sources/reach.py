"""Finds the modules whose code a call may run: those of the objects in it, and all that they import.

It runs only while two workers disagree on some module, so that calls which have nothing to do with it go on.
"""

import ast
import dis
import functools
import importlib.util
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from cudarpc._tensors import contents_of, reachable
from cudarpc._wire.copying.bytecode import uses_of
from cudarpc._wire.main_module import MAIN_NAMES, functions_of
from cudarpc._wire.objects import ENCODED, Reference
from cudarpc._wire.sources import evidence
from cudarpc._wire.sources.loaded import is_installed, loaded, namespace_of

_MOST_OBJECTS = 50_000  # a call, or one module's globals, with more than these may reach any module
_DYNAMIC_IMPORTS = {"import_module", "__import__"}
_WAYS_TO_FILES = {"__file__", "__path__", "__spec__", "__loader__", "getfile", "getsourcefile", "get_data"}
_FILE_FINDERS = ("importlib.resources", "importlib_resources", "pkg_resources")


class Imports(NamedTuple):
    """The import statements of one source. Each is a module's full name, and a name taken from it or ""."""

    at_load: list[tuple[str, str]]
    in_functions: list[tuple[str, str]]
    are_dynamic: bool
    find_files: bool
    """Whether the source asks where a module lies, or for the files beside one."""


@functools.lru_cache(maxsize=4096)
def imports_of(source: str, package: str) -> Imports:
    at_load: list[tuple[str, str]] = []
    in_functions: list[tuple[str, str]] = []
    names: set[str] = set()
    pending: list[tuple[ast.AST, list[tuple[str, str]]]] = [(evidence.parse(source), at_load)]
    for node, found in pending:
        match node:
            case ast.Import(aliases):
                found += [(alias.name, "") for alias in aliases]
            case ast.ImportFrom(module, aliases, level) if level <= len(package and package.split(".")):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                found += [(base, alias.name) for alias in aliases]
            case ast.Name(name) | ast.Attribute(_, name):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                found = in_functions
        pending += [(child, found) for child in ast.iter_child_nodes(node)]
    finds_files = bool(names & _WAYS_TO_FILES) or any(
        f"{base}.{member}".startswith(_FILE_FINDERS) for base, member in at_load + in_functions
    )
    return Imports(at_load, in_functions, bool(names & _DYNAMIC_IMPORTS), finds_files)


def first_reached(value: object, wanted: Collection[str]) -> str | None:
    """One of the modules `wanted` whose code may run when `value` is used, if there is any."""
    pending = list(dict.fromkeys(_modules_in(value)))
    seen = set(pending)
    for name in pending:
        if name in wanted:
            return name
        if name == "*":
            return next(iter(wanted))
        further = [each for each in _used_by(name, loaded.version) if each not in seen]
        seen.update(further)
        pending += further
    return None


@functools.lru_cache(maxsize=4096)
def _used_by(name: str, _version: int) -> frozenset[str]:
    """ "*" stands for any module."""
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in ("cudarpc", *MAIN_NAMES):
        return frozenset()
    namespace = namespace_of(module) if isinstance(module, types.ModuleType) else {}
    if is_installed(namespace.get("__file__") or "") and name not in loaded.claimed:
        return frozenset()
    # The globals show what a registry holds, and the submodules that a package has as attributes.
    used = set(_modules_in([value for key, value in namespace.copy().items() if key != "__builtins__"]))
    if (record := loaded.find(name)) and record.source is not None:
        imports = imports_of(record.source, namespace.get("__package__") or "")
        for base, member in imports.at_load + imports.in_functions:
            used |= {base, f"{base}.{member}"}
        used.update("*" * imports.are_dynamic)
    return frozenset(used)


def _modules_in(value: object) -> Iterator[str]:
    for count, item in enumerate(reachable(value, _contents)):
        kind = type(item)
        if count == _MOST_OBJECTS or item is ENCODED:
            yield "*"
            return
        if issubclass(kind, types.ModuleType):
            yield namespace_of(item).get("__name__", "")
        elif kind is types.FunctionType:
            yield item.__globals__.get("__name__", "")
            if _is_apart_from_modules(item):
                yield from _imported_by(item.__code__)
        elif issubclass(kind, type) and type(name := vars(item).get("__module__")) is str:
            yield name


def _contents(item: Any) -> Iterable[object]:
    kind = type(item)
    if issubclass(kind, type):
        in_script = vars(item).get("__module__") in MAIN_NAMES
        return [*item.__bases__, *(functions_of(item) if in_script else ())]
    if issubclass(kind, Reference):
        return [item._value_here()]
    contents = [kind, *contents_of(item)]
    if kind is types.FunctionType and _is_apart_from_modules(item):
        contents += [item.__globals__.get(name) for name in uses_of(item.__code__).globals]
    return contents


def _is_apart_from_modules(function: types.FunctionType) -> bool:
    """Whether it is the script's, or a copy, so that no module's imports speak for it."""
    name = function.__globals__.get("__name__", "")
    return name in MAIN_NAMES or getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__


def _imported_by(code: types.CodeType) -> Iterator[str]:
    for each in (code, *evidence.nested_code(code)):
        for instruction in dis.get_instructions(each):
            if instruction.opname == "IMPORT_NAME":
                yield instruction.argval
        if _DYNAMIC_IMPORTS.intersection(each.co_names):
            yield "*"
