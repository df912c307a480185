"""Finds the values that a handler's code names: its globals, closure and defaults, and its helpers' too."""

import functools
import os
import site
import sysconfig
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cudarpc._tensors.walks import ATOMS, contents_of

_MOST_FUNCTIONS = 64
_WRAPPING_PACKAGES = ("cudarpc.", "torch.")
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, staticmethod, classmethod)
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)


def named_by(handler: object, args: Sequence[object]) -> Iterator[object]:
    """Each value once. Of the functions that it names, those of other installed packages are left out."""
    callables, seen = [_unbound(handler)], {id(handler): handler}
    for number, each in enumerate(callables):  # which grows, the nearest first
        if number == _MOST_FUNCTIONS:
            return
        for value in _values_of(each, () if number else args):
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if type(value) is not types.FunctionType:
                yield value  # a bound method or a partial has values of its own
            if type(function := _unbound(value)) is types.FunctionType and _is_helper(function, each):
                callables.append(function)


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
        or not function.__code__.co_filename.startswith(("<frozen", *_LIBRARY_FOLDERS))
    )


def _values_of(handler: Any, args: Sequence[object]) -> list[object]:
    if _package_of(handler).startswith(_WRAPPING_PACKAGES):  # the user's function is an argument or attribute
        attributes = list(vars(handler).values()) if type(handler).__dictoffset__ else []
        return [each for each in [*args, *attributes] if type(each) in _CALLABLES]
    if type(handler) is not types.FunctionType:
        return []
    names = _names_in(handler.__code__)
    values = list(map(handler.__globals__.get, names))  # another thread may be deleting one
    values += [*(handler.__defaults__ or ()), *(handler.__kwdefaults__ or {}).values()]
    for cell in handler.__closure__ or ():
        values += contents_of(cell)
    for space in [value for value in values if _is_namespace(value) and value is not torch]:
        values += map(vars(space).get, names)
    return [value for value in values if type(value) not in ATOMS and not _is_namespace(value)]


def _is_namespace(value: object) -> bool:
    return issubclass(type(value), (type, types.ModuleType))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = [_names_in(each) for each in code.co_consts if type(each) is types.CodeType]
    return frozenset(code.co_names).union(*nested)
