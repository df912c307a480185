"""Finds the globals that a function's code names, or says that they cannot be known."""

import builtins
import dis
import functools
import os
import sys
import types

UNKNOWN = object()
"""Stands for whatever some code may reach by a way that cannot be followed."""

_KNOWN_PACKAGES = frozenset({"cudarpc", "cupy", "numpy", "torch"})
_PYTHONS_FOLDERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.join(sys.base_exec_prefix, sys.platlibdir, ""),
)
_OPERATOR_MODULES = ("torch.ops", "torch._ops")  # a custom operator may be the program's function
_FINDING_PACKAGES = frozenset(
    {
        "_ctypes",
        "_pickle",
        "ctypes",
        "gc",
        "importlib",
        "inspect",
        "pickle",
        "pkgutil",
        "pydoc",
        "runpy",
        "sys",
    }
)
FINDING_BUILT_INS = (globals, eval, exec, __import__)
_FINDING_ATTRIBUTES = frozenset(
    {"__builtins__", "__globals__", "__subclasses__", "f_back", "f_globals", "f_locals"}
    # Programs keep state on what these return.
    | {"current_process", "current_thread", "get_event_loop", "get_running_loop", "main_thread"}
)


def is_known(module: object) -> bool:
    """Whether the code of the module with this name keeps none of the program's tensors."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _KNOWN_PACKAGES
    file = getattr(sys.modules.get(package), "__file__", None)  # the program may have its own `code.py`
    return file is None or file.startswith(_PYTHONS_FOLDERS)


def finds_objects(module: object) -> bool:
    """Whether its functions can come by objects that they were not given."""
    return str(module).startswith(_OPERATOR_MODULES) or str(module).partition(".")[0] in _FINDING_PACKAGES


def named_by(function: types.FunctionType) -> list[object]:
    """For `package.module.model`, that is the model. A module is given only if it is used as a value."""
    paths = _paths_in(function.__code__)
    if paths is None:
        return [UNKNOWN]
    values = []
    for first, *attributes in paths:
        value = function.__globals__.get(first, vars(builtins).get(first))
        for name in attributes:
            if not issubclass(type(value), types.ModuleType) or name not in vars(value):
                break
            value = vars(value)[name]
        values.append(value)
    return values


@functools.lru_cache(maxsize=4096)
def _paths_in(code: types.CodeType) -> frozenset[tuple[str, ...]] | None:
    """Each global's name, with the attributes that are taken of it in a row. None if there may be more."""
    if not _FINDING_ATTRIBUTES.isdisjoint(code.co_names):
        return None
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    paths: list[list[str]] = []
    path: list[str] = []
    for number, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            paths.append(path := [step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(step.argval)
        else:
            path = []
        if step.opname == "IMPORT_NAME":
            is_relative = steps[number - 2].argval != 0
            if is_relative or not is_known(step.argval) or finds_objects(step.argval):
                return None
    found = frozenset(map(tuple, paths))
    for nested in code.co_consts:
        if type(nested) is types.CodeType:
            if (inner := _paths_in(nested)) is None:
                return None
            found |= inner
    return found
