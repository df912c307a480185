"""Pickles functions and classes that the receiver cannot import, so that they mean the same there.

cloudpickle does the copying, and this corrects what it changes or refuses. A function is a new copy, with new
globals, in every message. A class is copied once, and what it reaches is *resident*: its attributes and its
methods' globals stay on the receiver, and versions.py decides which of them a later message replaces.
"""

import dataclasses
import dis
import enum
import functools
import inspect
import io
import operator
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch

from cudarpc._base import _torch
from cudarpc._wire import lazy_annotations, main_module, resident
from cudarpc._wire.importing import import_module
from cudarpc._wire.main_module import CachedFunction
from cudarpc._wire.tensors import Reduction


class _Step:
    """Runs `action` when the pickler gets to it, and is pickled as what that returns."""

    def __init__(self, action: Callable[[], Reduction]) -> None:
        self.action = action


class Definitions:
    """The functions and classes of one message."""

    def __init__(self, peer_definitions: dict[str, bytes], excuse: str) -> None:
        """With an `excuse`, which says why copying failed, the script's definitions go by name."""
        self.copied_main = False
        self._peer_definitions = peer_definitions
        self._excuse = excuse
        self._classes: list[bool] = []
        """For each class that the pickler is inside: whether it replaces an earlier one of its name."""
        self._residents: dict[types.FunctionType, _Step] = {}
        self._cells: dict[tuple[int, bool], tuple[types.CellType, types.CellType]] = {}

    def reduce(self, value: Any, pickler: cloudpickle.Pickler) -> Any:
        """For a function, a class, or an instance of one of `DEFINITION_TYPES`."""
        kind = type(value)
        if kind is _Step:
            return value.action()
        if kind is types.CodeType:  # cloudpickle drops the file name, which tracebacks need
            return _code_in_file, (value.co_filename, *pickler.dispatch_table[kind](value))
        if kind in _LOCKS:  # a new lock in each call would guard nothing
            return (_new_lock, (kind is _LOCKS[1],)) if self._classes else NotImplemented
        if kind is object:
            return resident.reduce_sentinel(value, bool(self._classes))
        if kind in _REDUCERS:
            return _REDUCERS[kind](value)
        module = getattr(value, "__module__", None)
        if module == "__mp_main__" and module in sys.modules:  # cloudpickle takes it for importable
            cloudpickle.register_pickle_by_value(sys.modules[module])
        named = main_module.is_named(value)
        if named and (self._excuse or main_module.peer_has(value, self._peer_definitions)):
            return main_module.reduce_by_name(value, self._excuse)
        copy = self._copy(value, pickler)
        if not named or copy is NotImplemented:
            return copy
        self.copied_main = True
        if kind is types.FunctionType and not self._classes:
            main_module.warn_of_lost_writes(value.__code__)
        return main_module.reduce_by_value(value, copy)

    def _copy(self, definition: Any, pickler: cloudpickle.Pickler) -> Any:
        if type(definition) is CachedFunction:
            return _copy_cached(definition)
        reduction = lazy_annotations.reduce_definition(definition, pickler)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        if _decorators_module(definition) == "torch._dynamo.eval_frame":
            return _copy_compiled(definition)
        if isinstance(definition, type):
            return self._copy_class(definition, reduction, pickler)
        return self._copy_function(definition, reduction, pickler)

    def _copy_function(self, function: Any, reduction: Reduction, pickler: cloudpickle.Pickler) -> Reduction:
        make, (code, namespace, name, defaults, closure), (attributes, slots), _, _, fill = reduction
        used = slots["__globals__"]
        used |= {
            key: function.__globals__[key] for key in _class_body_names(code) & function.__globals__.keys()
        }
        if closure:
            closure = tuple(map(self._shared_cell, function.__closure__, closure))
        if library := _decorators_module(function):
            namespace, slots["__globals__"] = _Step(lambda: (_globals_of, (library,))), {}
        if library or not self._classes:
            return make, (code, namespace, name, defaults, closure), (attributes, slots), None, None, fill
        namespace, versions = resident.namespace_of(function, used, self._classes[-1])
        slots["__globals__"] = {}
        state = fill, (attributes, slots), self._as_residents(used, pickler), versions
        return make, (code, namespace, name, defaults, closure), state, None, None, resident.fill_function

    def _shared_cell(self, cell: types.CellType, empty: types.CellType) -> types.CellType:
        """Functions that share a variable here share it there."""
        return self._cells.setdefault((id(cell), bool(self._classes)), (cell, empty))[1]

    def _copy_class(self, cls: type, reduction: Reduction, pickler: cloudpickle.Pickler) -> Reduction:
        make, arguments, (attributes, slots), _, _, fill = reduction
        attributes["__qualname__"] = cls.__qualname__
        versions, replaces = resident.versions_of_class(cls, attributes)

        def enter() -> Reduction:
            self._classes.append(replaces)
            return tuple, ()

        def leave() -> Reduction:
            self._classes.pop()
            return tuple, ()

        # An enumeration is made from its values alone, without what its constructor gives each member.
        named = cls.__members__ if issubclass(cls, enum.Enum) else {}
        members = {name: vars(member) for name, member in named.items()}
        attributes = self._as_residents(
            {key: attributes[key] for key in attributes if key not in named}, pickler
        )
        state = _Step(enter), fill, attributes, slots, members, versions, _Step(leave)
        return *resident.reduce_empty_class(cls, make, arguments), state, None, None, resident.fill_class

    def _as_residents(self, values: dict[str, Any], pickler: cloudpickle.Pickler) -> dict[str, Any]:
        """Pickle would give a class the passing copy of a function that the message also holds elsewhere."""

        def stand_in(function: types.FunctionType) -> object:
            if _is_importable(function):
                return function
            return self._residents.setdefault(function, _Step(lambda: self.reduce(function, pickler)))

        return {
            key: stand_in(each) if type(each) is types.FunctionType else each for key, each in values.items()
        }


def _code_in_file(filename: str, make: Any, arguments: tuple[Any, ...]) -> object:
    return make(*arguments).replace(co_filename=filename)


@functools.lru_cache(maxsize=1024)
def _class_body_names(code: types.CodeType) -> frozenset[str]:
    """The globals that classes inside a function may read. cloudpickle sees only those that functions do."""

    def names(code: types.CodeType) -> Iterator[str]:
        yield from (op.argval for op in dis.get_instructions(code) if op.opname in _CLASS_BODY_LOADS)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from names(constant)

    return frozenset(names(code))


def _new_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def _goes_by_name(module: str) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    return module not in main_module.MAIN_NAMES and not any(
        f"{module}.".startswith(f"{each}.") for each in by_value
    )


def _is_importable(value: Any) -> bool:
    module = value.__module__ or ""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return _goes_by_name(module) and main_module.find(name, module) is value


def _decorators_module(function: Any) -> str | None:
    """The library whose decorator made this wrapper of a user's function. Its globals are not copied."""
    if type(function) is not types.FunctionType or "__wrapped__" not in vars(function):
        return None
    name: str = function.__globals__.get("__name__", "")
    is_module = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name if is_module and name != function.__module__ and _goes_by_name(name) else None


def _globals_of(module: str) -> dict[str, Any]:
    return vars(import_module(module))


def _copy_compiled(function: Any) -> Reduction:
    """What `torch.compile` returns holds the compiler's options, which pickle and can be applied again."""
    variables = inspect.getclosurevars(function).nonlocals
    return operator.call, (variables["self"], variables["fn"]), {}, None, None, _set_attributes


def _copy_cached(function: Any) -> Any:
    """The copy's cache is empty."""
    if _is_importable(function):
        return NotImplemented
    attributes = {
        name: value
        for name, value in vars(function).items()
        if name not in ("cache_parameters", "__annotate__")
    }
    return (
        _cached,
        (function.__wrapped__, function.cache_parameters()),
        attributes,
        None,
        None,
        _set_attributes,
    )


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _reduce_cached_property(value: Any) -> Reduction:
    attributes = {name: each for name, each in vars(value).items() if name != "lock"}
    return functools.cached_property, (value.func,), attributes


def _reduce_typing_name(value: Any) -> Any:
    if _is_importable(value):
        return NotImplemented
    if hasattr(value, "__supertype__"):
        return typing.NewType, (value.__qualname__, value.__supertype__), {"__module__": value.__module__}
    return type(value), (value.__name__,)


def _reduce_script_function(function: Any) -> Reduction:
    return functools.partial, (_run_script_function, function.save_to_buffer())


def _run_script_function(saved: bytes, /, *args: object, **kwargs: object) -> object:
    """A scripted function arrives as a call of this, since what torch loads could not be sent on."""
    return _script_module(saved)(*args, **kwargs)


@functools.lru_cache(maxsize=64)
def _script_module(saved: bytes) -> Any:
    return _torch.load_script(io.BytesIO(saved))


_CLASS_BODY_LOADS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")  # the second is in annotations
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
    type(dataclasses.KW_ONLY): lambda _: (getattr, (dataclasses, "KW_ONLY")),
    **lazy_annotations.REDUCERS,
    functools.partialmethod: lambda value: (functools.partialmethod, (value.func,), vars(value)),
    functools.cached_property: _reduce_cached_property,
    weakref.WeakKeyDictionary: lambda value: (weakref.WeakKeyDictionary, (), None, None, iter(value.items())),
    weakref.WeakValueDictionary: lambda value: (type(value), (), None, None, iter(value.items())),
    typing.NewType: _reduce_typing_name,
    typing.ParamSpec: _reduce_typing_name,
    typing.TypeVarTuple: _reduce_typing_name,
    torch.jit.ScriptFunction: _reduce_script_function,
}
DEFINITION_TYPES = frozenset({*_REDUCERS, *_LOCKS, _Step, CachedFunction, types.CodeType, object})
"""Besides functions and classes, the types whose instances `Definitions.reduce` must see."""
