"""Sends a call's function as a name where the callee can look it up, which is quicker than a pickle.

A name is "module:qualname". For `__main__` it ends in ":digest", as main_module.py explains. Both ends
look the function up for every call, so one that is patched or redefined takes effect at once.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from cudarpc._wire import main_module
from cudarpc._wire.importing import import_module
from cudarpc._wire.sources.loaded import loaded

_NAMEABLE = (types.FunctionType, types.BuiltinFunctionType)
_REMEMBERED = 1024
_sent_by_value = cloudpickle.list_registry_pickle_by_value


class _Named(NamedTuple):
    """A function's name, and what must still hold for that name to be used again."""

    name: str
    module: str
    attribute: Callable[[object], object]
    digest: bytes | None
    """For a function of `__main__`."""
    modules_by_value: set[str]
    code: types.CodeType | None


class FunctionNames:
    """The names by which one peer knows our functions."""

    def __init__(self, main_definitions: dict[str, bytes]) -> None:
        self._main_definitions = main_definitions
        self._named: dict[object, _Named] = {}

    def of(self, function: Any) -> str | None:
        if type(function) not in _NAMEABLE:
            return None
        try:
            name, module, attribute, digest, modules_by_value, code = self._named[function]
            if (
                attribute(sys.modules[module]) is function
                and (digest is None or main_module.digest(function) is digest)
                and _sent_by_value() == modules_by_value
                and (code is None or function.__code__ is code)  # type: ignore[attr-defined]
            ):
                return name
        except (KeyError, AttributeError, TypeError):
            pass
        return self._name(function)

    def _name(self, function: Any) -> str | None:
        module = function.__module__
        qualname = function.__qualname__ if type(function) is types.FunctionType else function.__name__
        if not isinstance(module, str) or not f"{module}.{qualname}".replace(".", "_").isidentifier():
            return None
        modules_by_value, digest = _sent_by_value(), None
        if module in main_module.MAIN_NAMES:
            if not main_module.peer_has(function, self._main_definitions):
                return None
            digest = main_module.digest(function)
            module, name = "__main__", f"__main__:{qualname}:{digest.hex()}"
        elif any(f"{module}.".startswith(f"{package}.") for package in modules_by_value):
            return None
        else:
            name = f"{module}:{qualname}"
        attribute = operator.attrgetter(qualname)
        try:
            if attribute(sys.modules[module]) is not function:
                return None
        except (KeyError, AttributeError):
            return None
        if len(self._named) >= _REMEMBERED:
            self._named.clear()
        if (code := getattr(function, "__code__", None)) is not None:
            loaded.notice(function)
        self._named[function] = _Named(name, module, attribute, digest, modules_by_value, code)
        return name


def function_named(name: str) -> Any:
    """Look up a function by the name that its caller sent. This may import a module, and so run user code."""
    return _finder(name)()


@functools.lru_cache(maxsize=_REMEMBERED)
def _finder(name: str) -> Callable[[], Any]:
    module, qualname, *digest = name.split(":")
    attribute = operator.attrgetter(qualname)
    if not digest:
        import_module(module)
        return lambda: attribute(sys.modules.get(module) or import_module(module))
    wanted = bytes.fromhex(digest[0])
    return lambda: main_module.require_own(qualname, wanted, "")
