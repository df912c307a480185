"""Pickles functions and classes that the receiver cannot import, so that they mean the same there.

A function is a new copy in every message. A class is copied once, by cloudpickle, and this corrects what that
changes or refuses.
"""

import dataclasses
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
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from cudarpc._base import _torch
from cudarpc._wire import lazy_annotations, main_module
from cudarpc._wire.copying import classes, functions, kept, originals, receiving
from cudarpc._wire.copying.bytecode import decorators_module, is_importable, uses_of
from cudarpc._wire.copying.fingerprints import LOCKS
from cudarpc._wire.copying.originals import Census, Token
from cudarpc._wire.copying.sending import AttachLeaf, Manifest, ValuesOnly
from cudarpc._wire.copying.shared_globals import AssigningGlobals
from cudarpc._wire.importing import import_module
from cudarpc._wire.main_module import CachedFunction
from cudarpc._wire.tensors import Reduction

_MODULE_NAMES = ("__package__", "__name__", "__path__", "__file__")


class _LateReduction:
    """Runs `action` when the pickler gets to it, and is pickled as what that returns."""

    def __init__(self, action: Callable[[], Reduction]) -> None:
        self.action = action


def _call(function: Callable[..., object], *arguments: object) -> _LateReduction:
    """Unpickles as `function(*arguments)`."""
    return _LateReduction(lambda: (function, arguments))


class Definitions:
    """The functions and classes of one message."""

    def __init__(
        self, peer_definitions: dict[str, bytes], copy_failure: str, attach: AttachLeaf | None, is_sent: bool
    ) -> None:
        """After a `copy_failure`, which says what went wrong, the script's definitions go by name.

        Unless the pickle `is_sent` it has no versions, so that two can be compared for equal values.
        """
        self.copied_main = False
        self._peer_definitions = peer_definitions
        self._copy_failure = copy_failure
        self._owes_census = is_sent
        self._manifest = Manifest(attach) if is_sent else ValuesOnly(None)
        self._arrival = _call(receiving.Arrival)
        self._open: list[bool] = []
        """For each definition that the pickler is inside: whether it is a class."""
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}
        self._locks: set[int] = set()

    def reduce(self, value: Any, pickler: cloudpickle.Pickler) -> Any:
        """For a function, a class, or an instance of one of `DEFINITION_TYPES`."""
        kind = type(value)
        if kind is _LateReduction:
            return value.action()
        if kind is types.CodeType:  # cloudpickle drops the file name, which tracebacks need
            return _code_in_file, (value.co_filename, *pickler.dispatch_table[kind](value))
        if kind in LOCKS:  # only as a variable's value is it the same lock in each call
            is_kept = any(self._open) or id(value) in self._locks
            return (_new_lock, (kind is LOCKS[1],)) if is_kept else NotImplemented
        if kind is object:
            return classes.reduce_sentinel(value, any(self._open))
        if kind in _REDUCERS:
            return _REDUCERS[kind](value)
        named = main_module.is_named(value)
        if named and (self._copy_failure or main_module.peer_has(value, self._peer_definitions)):
            return main_module.reduce_by_name(value, self._copy_failure)
        copy = self._copy(value, pickler)
        if copy is NotImplemented or len(copy) < 6:
            return copy
        has_objects = copy[5] is not receiving.fill_constant_function
        if named:
            self.copied_main = True
            copy = main_module.reduce_by_value(value, copy)
        if not has_objects:
            return copy
        make, arguments, state, _, _, fill = copy
        enter = _LateReduction(functools.partial(self._enter, isinstance(value, type)))
        return (
            make,
            arguments,
            (enter, fill, state, _LateReduction(self._leave)),
            None,
            None,
            _fill_and_settle,
        )

    def _enter(self, is_class: bool) -> Reduction:
        self._open.append(is_class)
        return tuple, ()

    def _leave(self) -> Reduction:
        self._open.pop()
        if self._open:
            return tuple, ()
        return tuple, ((self._arrival, self._manifest.take_objects(), self._census()),)

    def _census(self) -> Census | None:
        """The census, if this message does not have one yet."""
        owed, self._owes_census = self._owes_census, False
        return originals.census() if owed else None

    def _copy(self, definition: Any, pickler: cloudpickle.Pickler) -> Any:
        if type(definition) is CachedFunction:
            return NotImplemented if is_importable(definition) else self._copy_cached(definition)
        if type(definition) is types.FunctionType:
            return NotImplemented if _has_own_name(definition) else self._copy_function(definition)
        module = getattr(definition, "__module__", None)
        if module == "__mp_main__" and module in sys.modules:  # cloudpickle takes it for importable
            cloudpickle.register_pickle_by_value(sys.modules[module])
        reduction = cloudpickle.Pickler.reducer_override(pickler, definition)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        return self._copy_class(definition, reduction)

    def _copy_function(self, function: types.FunctionType) -> Reduction:
        library = decorators_module(function)
        if library == "torch._dynamo.eval_frame":
            return _copy_compiled(function)
        sent = self._manifest.describe_function(function)
        for each in sent.values.values():
            if type(each) in LOCKS:
                self._locks.add(id(each))
        closure = None
        if function.__closure__:
            # Functions that share a variable here share it there.
            cells: list[object] = [
                self._cells.setdefault(id(cell), (cell, types.CellType()))[1] for cell in function.__closure__
            ]
            for index, token in sent.shared_cells.items():
                cells[index] = _call(receiving.shared_container, token, cells[index])
            closure = tuple(cells)
        here, uses = function.__globals__, uses_of(function.__code__)
        names: object = {name: here[name] for name in _MODULE_NAMES if name in here}
        if library:
            names = _call(_globals_of, library)
        elif uses.assigned_globals or "globals" in uses.globals:
            names = _call(AssigningGlobals, names)
        arguments = functions.packed_code(function.__code__), names, closure
        state = functions.properties_of(function, sent.values.values()), tuple(sent)
        make = functions.empty_function
        if not (sent.tokens or sent.shared_cells or sent.shared_attributes):
            census = None if self._open else self._census()
            return make, arguments, (*state, census), None, None, receiving.fill_constant_function
        return make, arguments, (*state, self._arrival), None, None, receiving.fill_function

    def _copy_class(self, cls: type, reduction: Reduction) -> Reduction:
        make, arguments, (attributes, slots), _, _, fill = reduction
        attributes["__qualname__"] = cls.__qualname__
        lazy_annotations.evaluate_in(attributes, cls)
        # An enumeration is made from its values alone, without what its constructor gives each member.
        named = cls.__members__ if issubclass(cls, enum.Enum) else {}
        members = {name: vars(member) for name, member in named.items()}
        attributes = {key: attributes[key] for key in attributes if key not in named}
        described = classes.describe_class(cls, attributes, self._manifest)
        state = fill, attributes, slots, members, *described, self._arrival
        return *classes.reduce_empty_class(cls, make, arguments), state, None, None, classes.fill_class

    def _copy_cached(self, function: Any) -> Reduction:
        left_out = "cache_parameters", "__annotate__"
        attributes = {name: value for name, value in vars(function).items() if name not in left_out}
        arguments = function.__wrapped__, function.cache_parameters()
        state = attributes, self._manifest.token_of_cache(function), self._arrival
        return _cached, (*arguments, state[1]), state, None, None, _fill_cached


def _has_own_name(function: types.FunctionType) -> bool:
    """The name of a class method's function leads to the bound method, which pickle would refuse."""
    return is_importable(function) and (
        operator.attrgetter(function.__qualname__)(sys.modules[function.__module__]) is function
    )


def _fill_and_settle(definition: object, packed: tuple[Any, ...]) -> None:
    _, fill, state, last = packed
    fill(definition, state)
    if last:
        receiving.Arrival.settle(*last)


def _code_in_file(filename: str, make: Any, arguments: tuple[Any, ...]) -> object:
    return make(*arguments).replace(co_filename=filename)


def _new_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def _globals_of(module: str) -> dict[str, Any]:
    return vars(import_module(module))


def _copy_compiled(function: Any) -> Reduction:
    """What `torch.compile` returns holds the compiler's options, which pickle and can be applied again."""
    variables = inspect.getclosurevars(function).nonlocals
    return operator.call, (variables["self"], variables["fn"]), {}, None, None, _set_attributes


def _cached(function: Callable[..., Any], parameters: dict[str, Any], token: Token) -> object:
    """The receiver's own cache lasts until the function, or anything that it uses, changes."""
    found = kept.find(token)
    return functools.lru_cache(**parameters)(function) if found is None else found.value


def _fill_cached(function: object, state: tuple[dict[str, Any], Token, receiving.Arrival]) -> None:
    attributes, token, arrival = state
    if kept.record_of(function) is None:
        _set_attributes(function, attributes)
        arrival.when_whole(lambda _: (kept.find(token) or kept.Kept(token, function)).stay())


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _reduce_cached_property(value: Any) -> Reduction:
    attributes = {name: each for name, each in vars(value).items() if name != "lock"}
    return functools.cached_property, (value.func,), attributes


def _reduce_typing_name(value: Any) -> Any:
    if is_importable(value):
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
DEFINITION_TYPES = frozenset({*_REDUCERS, *LOCKS, _LateReduction, CachedFunction, types.CodeType, object})
"""Besides functions and classes, the types whose instances `Definitions.reduce` must see."""
