"""Finds the variables that a function uses."""

import dis
import functools
import inspect
import sys
import types
from typing import Any, NamedTuple

import cloudpickle

from cudarpc._wire import main_module

Place = tuple[str, Any]
"""A function's variable: "global", "keyword" or "attribute" and a name; "cell" or "default" and an index."""


class Uses(NamedTuple):
    """What some code does with names, together with the functions and classes inside it."""

    globals: tuple[str, ...]
    assigned_globals: frozenset[str]
    class_body_globals: frozenset[str]
    assigned_cells: frozenset[str]
    sets_attributes: bool


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType) -> Uses:
    operations = list(dis.get_instructions(code))
    inner = [uses_of(each) for each in code.co_consts if type(each) is types.CodeType]

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(each.argval for each in operations if each.opname in opnames)

    assigned = names("STORE_GLOBAL", "DELETE_GLOBAL").union(*(each.assigned_globals for each in inner))
    in_body = frozenset() if code.co_flags & inspect.CO_OPTIMIZED else names("LOAD_NAME")
    used = names("LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS").union(assigned, in_body)
    if "globals" in used:  # as in `if "model" not in globals()`
        used |= {each for each in code.co_consts if type(each) is str and each.isidentifier()}
    cells = names("STORE_DEREF", "DELETE_DEREF").union(*(each.assigned_cells for each in inner))
    return Uses(
        tuple(sorted(used.union(*(each.globals for each in inner)))),
        assigned,
        in_body.union(*(each.class_body_globals for each in inner)),
        cells.intersection(code.co_freevars),
        bool(names("STORE_ATTR", "DELETE_ATTR") or used & {"setattr", "delattr"})
        or any(each.sets_attributes for each in inner),
    )


def variables_of(function: types.FunctionType) -> dict[Place, Any]:
    """The values that travel with a copy of `function`."""
    found: dict[Place, Any] = {}
    if (used := uses_of(function.__code__).globals) and not decorators_module(function):
        here = function.__globals__
        found = {("global", name): here[name] for name in used if name in here}
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            found["cell", index] = cell.cell_contents
        except ValueError:  # it is empty
            continue
    for index, value in enumerate(function.__defaults__ or ()):
        found["default", index] = value
    for name, value in (function.__kwdefaults__ or {}).items():
        found["keyword", name] = value
    for name, value in vars(function).items():
        found["attribute", name] = value
    return found


def goes_by_name(module: str) -> bool:
    return module not in main_module.MAIN_NAMES and not any(
        f"{module}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value()
    )


def is_importable(value: Any) -> bool:
    module = value.__module__ or ""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return goes_by_name(module) and main_module.find(name, module) is value


def decorators_module(function: Any) -> str | None:
    """The library whose decorator made this wrapper of a user's function. Its globals are not copied."""
    if type(function) is not types.FunctionType or "__wrapped__" not in vars(function):
        return None
    name: str = function.__globals__.get("__name__", "")
    is_module = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name if is_module and name != function.__module__ and goes_by_name(name) else None
