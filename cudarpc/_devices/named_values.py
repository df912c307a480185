"""Finds the values that a handler's code names: its globals, closure and defaults, and its helpers' too."""

import dis
import functools
import operator
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cudarpc._tensors.walks import ATOMS, contents_of

_MOST_FUNCTIONS = 64
_WRAPPING_PACKAGES = ("cudarpc.", "torch.")
_is_not_none = functools.partial(operator.is_not, None)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, staticmethod, classmethod)
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)

published: dict[int, object] = {}
"""By their ids, the handlers that the program itself keeps. What they hold is as shared as a global."""


def entry_points(handler: object, args: Sequence[object]) -> list[object]:
    """`handler`, and if it is ours or torch's, the user's functions among its arguments and attributes."""
    if not _package_of(function := _unbound(handler)).startswith(_WRAPPING_PACKAGES):
        return [handler]
    given = [each for each in args if type(each) in _CALLABLES or id(each) in published]
    return [handler, *_values_of(function), *given]


def named_by(handler: object, args: Sequence[object]) -> Iterator[object]:
    """Each value once. Of the functions that it names, those of other installed packages are left out."""
    entries = entry_points(handler, args)
    callables, seen = list(map(_unbound, entries)), {id(each): each for each in entries}
    yield from (each for each in entries if id(each) in published and type(each) is not types.FunctionType)
    classes = [
        base for each in entries if type(each) is types.MethodType for base in _bases_of(each.__self__)
    ]
    for number, each in enumerate(callables):  # which grows, the nearest first
        if number == _MOST_FUNCTIONS:
            return
        for value in _values_of(each, classes):
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if type(value) is not types.FunctionType:
                yield value  # a bound method or a partial has values of its own
            if type(function := _unbound(value)) is types.FunctionType and _is_helper(function, each):
                callables.append(function)


class ProgramCode:
    """The functions and classes of the handlers' own packages, and those that are not installed."""

    def __init__(self, handlers: Sequence[object]) -> None:
        self._packages = {_package_of(_unbound(each)).partition(".")[0] for each in handlers}

    def has(self, item: Any) -> bool:
        if type(item) is types.FunctionType:
            module, file = _package_of(item), item.__code__.co_filename
        elif issubclass(type(item), type):
            module = str(item.__module__)
            if module.partition(".")[0] in sys.stdlib_module_names:
                return False
            file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
        else:
            return False
        if f"{module}.".startswith(_WRAPPING_PACKAGES):
            return False
        return module.partition(".")[0] in self._packages or not _is_installed(file)

    def values_in(self, item: Any) -> list[object]:
        """What a function names, or a class's attributes and bases."""
        return _named_in(item) if type(item) is types.FunctionType else [*vars(item).values(), *item.__mro__]


def _is_installed(file: str) -> bool:
    return file.startswith(("<frozen", *_LIBRARY_FOLDERS))


def _bases_of(receiver: object) -> list[type]:
    return [
        each
        for each in type(receiver).__mro__[:-1]
        if not str(each.__module__).startswith(_WRAPPING_PACKAGES)
    ]


def _unbound(value: Any) -> Any:
    while (kind := type(value)) in _CALLABLES[1:]:
        value = value.func if kind is functools.partial else value.__func__
    return value


def _package_of(handler: Any) -> str:
    is_function = type(handler) is types.FunctionType
    return str(handler.__globals__.get("__name__") if is_function else type(handler).__module__)


def _is_helper(function: types.FunctionType, user: Any) -> bool:
    if "__wrapped__" in vars(function) or (theirs := _package_of(user)).startswith(_WRAPPING_PACKAGES):
        return True
    if (package := _package_of(function)).startswith(_WRAPPING_PACKAGES):
        return False
    return (
        package.partition(".")[0] == theirs.partition(".")[0]
        or function is vars(user).get("__wrapped__")
        or not _is_installed(function.__code__.co_filename)
    )


def _values_of(handler: Any, classes: Sequence[type] = ()) -> list[object]:
    if _package_of(handler).startswith(_WRAPPING_PACKAGES):  # the user's function is an attribute
        attributes = list(vars(handler).values()) if type(handler).__dictoffset__ else []
        return [each for each in attributes if type(each) in _CALLABLES]
    if type(handler) is not types.FunctionType:
        return []
    values = _named_in(handler, classes)
    return [value for value in values if type(value) not in ATOMS and not _is_namespace(value)]


def _named_in(handler: types.FunctionType, classes: Sequence[type] = ()) -> list[Any]:
    """`classes` are those in which `self.name` may be found."""
    names = _names_in(handler.__code__)
    values = list(map(handler.__globals__.get, names))  # another thread may be deleting one
    values += [*(handler.__defaults__ or ()), *(handler.__kwdefaults__ or {}).values()]
    for cell in handler.__closure__ or ():
        values += contents_of(cell)
    values += map(sys.modules.get, _imports_in(handler.__code__, handler.__globals__.get("__package__")))
    values += classes
    entered = {id(torch)}
    for value in values:  # which grows, as for `package.module.model`
        if value is not None and _is_namespace(value) and id(value) not in entered:
            entered.add(id(value))
            values += filter(_is_not_none, map(vars(value).get, names))
    return values


def _is_namespace(value: object) -> bool:
    return issubclass(type(value), (type, types.ModuleType))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = [_names_in(each) for each in code.co_consts if type(each) is types.CodeType]
    return frozenset(code.co_names).union(*nested)


@functools.lru_cache(maxsize=1024)
def _imports_in(code: types.CodeType, package: str | None) -> frozenset[str]:
    """The modules that its own `import` statements may mean. Any of them may be relative."""
    parts = (package or "").split(".")
    parents = [".".join(parts[:length]) for length in range(len(parts) + 1)]
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    nested = [_imports_in(each, package) for each in code.co_consts if type(each) is types.CodeType]
    return frozenset(f"{parent}.{name}".strip(".") for parent in parents for name in names).union(*nested)
