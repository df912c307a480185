"""Takes a function apart, and makes one from the parts. Its variables travel beside them.

cloudpickle would collect the variables a second time, and would search all of `sys.modules` for each package
that the function uses, which for torch takes as long as ten calls.
"""

import builtins
import functools
import marshal
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from cudarpc._base.annotations import annotations_of

Properties = tuple[tuple[Any, ...], dict[str, Any], list[Any]]
"""A function's name and the like, its annotations, and the submodules that it uses."""

_PROPERTIES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_properties_of = operator.attrgetter(*_PROPERTIES)


def packed_code(code: types.CodeType) -> bytes | types.CodeType:
    """Workers have the same minor version of Python, so they can read each other's marshalled code."""
    return _marshalled(code, code.co_filename, code.co_qualname)


@functools.lru_cache(maxsize=1024)
def _marshalled(code: types.CodeType, *_ignored_by_equality: str) -> bytes | types.CodeType:
    try:
        return marshal.dumps(code)
    except ValueError:  # a library has put an object among its constants
        return code


def empty_function(code: bytes | types.CodeType, names: dict[str, Any], closure: Any) -> types.FunctionType:
    names["__builtins__"] = vars(builtins)
    return types.FunctionType(
        marshal.loads(code) if isinstance(code, bytes) else code, names, None, None, closure
    )


def properties_of(function: types.FunctionType, variables: Iterable[object]) -> Properties:
    """The receiver imports the submodules as it unpickles them, so that `xml.dom` works given `xml`."""
    submodules: list[Any] = []
    for each in variables:
        if issubclass(type(each), types.ModuleType) and vars(each).get("__package__"):
            submodules += _submodules(vars(each)["__name__"], function.__code__.co_names)
    return _properties_of(function), annotations_of(function), submodules


def _submodules(package: str, names: tuple[str, ...]) -> Iterator[types.ModuleType]:
    for name in names:
        if (module := sys.modules.get(f"{package}.{name}")) is not None:
            yield module
            yield from _submodules(f"{package}.{name}", names)


def set_properties(function: types.FunctionType, properties: Properties) -> None:
    values, function.__annotations__, _ = properties
    for name, value in zip(_PROPERTIES, values, strict=True):
        setattr(function, name, value)
