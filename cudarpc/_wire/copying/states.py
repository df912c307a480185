"""Brings the sender's versions of variables and objects up to date, for one message."""

import builtins
import gc
import inspect
import sys
import types
import weakref
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS
from cudarpc._wire.copying import kept, originals
from cudarpc._wire.copying.bytecode import Place, decorators_module, uses_of, variables_of
from cudarpc._wire.copying.fingerprints import Survey, Surveyor, can_change, exactly, serial_of
from cudarpc._wire.copying.originals import IsAlive, Original, Token, Version, while_alive
from cudarpc._wire.copying.shared_globals import RECORD, Binding, Namespace, Record
from cudarpc._wire.main_module import CachedFunction

_SHORT = 256  # a longer string is hashed, so as not to keep it

_globals: dict[tuple[int, str], "_Global"] = {}
_attribute_targets: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions whose attributes some copied code may set."""


def namespace_of(names: dict[str, Any]) -> Namespace:
    module = sys.modules.get(names.get("__name__", ""))
    return originals.origin, serial_of(module) if getattr(module, "__dict__", None) is names else id(names)


class _Global:
    """The version of one global.

    A notebook's cell that is run again may give a global the constant that it had, which leaves no trace. So
    it also counts as changed when a function or class that assigns it has been defined again.
    """

    def __init__(self) -> None:
        self._version = Version()
        self._assigners: dict[str, int | None] = {}

    def note_assigner(self, function: types.FunctionType) -> None:
        name = function.__code__.co_qualname.partition(".")[0]
        self._assigners.setdefault(name, _definition_of(name, function.__globals__))

    def version(self, state: object, global_name: str, names: dict[str, Any]) -> int:
        if not self._assigners:
            return self._version.of(state)
        now = {name: _definition_of(name, names) or known for name, known in self._assigners.copy().items()}
        is_redefined = any(self._assigners[name] not in (None, serial) for name, serial in now.items())
        self._assigners.update(now)
        is_constant = global_name in names and not can_change(names[global_name])
        return self._version.of(state, renew=is_redefined and is_constant)


def _definition_of(name: str, names: dict[str, Any]) -> int | None:
    """A `def` that runs many times, as in a loop, is one definition."""
    found = names.get(name)
    if type(found) is types.FunctionType or type(found) is CachedFunction:
        found = inspect.unwrap(found)
        return serial_of(getattr(found, "__code__", found))
    return serial_of(found) if isinstance(found, type) else None


class States:
    """A *state* is a value that differs once its subject has changed, even if that has been changed back."""

    def __init__(self) -> None:
        self.survey = Surveyor(reads_devices=True).survey
        self._as_received = Surveyor(reads_devices=False)
        self._variables: dict[Any, dict[Place, Any]] = {}
        self._bindings: dict[Any, list[Binding]] = {}
        self._states: dict[int, object] = {}

    def variables_of(self, function: types.FunctionType) -> dict[Place, Any]:
        if function not in self._variables:
            values = self._variables[function] = variables_of(function)
            if uses_of(function.__code__).sets_attributes:
                _attribute_targets.update(
                    each for each in values.values() if type(each) is types.FunctionType
                )
        return self._variables[function]

    def of(self, value: Any, owner: object) -> object:
        """The state of a variable of `owner` that has `value`. Functions in it count only by identity."""
        kind = type(value)
        if kind in ATOMS and not ((kind is str or kind is bytes) and len(value) > _SHORT):
            return exactly(value)
        if kind is types.ModuleType or kind is types.FunctionType:
            return serial_of(value)
        if not can_change(value):
            return self.survey(value).fingerprint
        if id(value) not in self._states:
            self._states[id(value)] = self.token_as_received(value) or self._of_object(value, owner)
        return self._states[id(value)]

    def _of_object(self, value: object, owner: object) -> object:
        survey, original = self.survey(value), self.original_of(value, owner)
        self._states[id(value)] = original.serial  # a tensor's attribute may lead back to it
        tensors = [self.of(each, owner) for each in survey.tensors if each is not value]
        return original.serial, original.contents.of((survey.fingerprint, tensors, _writes_to(value)))

    def of_functions_in(self, value: object) -> object:
        """The state of all the functions that `value` leads to."""
        states: list[object] = []
        functions = list(self.survey(value).functions)
        seen = set(map(id, functions))
        for function in functions:  # which grows meanwhile
            if type(function) is CachedFunction:
                values = [function.__wrapped__]
            else:
                values = list(self.variables_of(function).values())
                states += serial_of(function.__code__), self.bindings(function), self.shared_cells(function)
            for each in values:
                states.append(self.of(each, function))
                found = () if type(each) in ATOMS else self.survey(each).functions
                functions += [new for new in found if id(new) not in seen]
                seen.update(map(id, found))
        return states

    def token_as_received(self, value: object) -> Token | None:
        """A copy that is sent on keeps the token that it came with, unless it has changed here."""
        received = kept.record_of(value)
        return None if received is None or received.has_changed(self._as_received) else received.token

    def original_of(self, value: Any, owner: object) -> Original:
        survey, received = self.survey(value), kept.record_of(value)

        def while_a_member_lives() -> IsAlive:
            if received is None and survey.tensors:
                return self.original_of(survey.tensors[0], owner).is_alive
            members = (received, *survey.references, *survey.functions, owner)
            return while_alive(next(filter(_allows_weak_reference, members)))

        may_hold = received is None and survey.is_plain() and not _holds_itself(value, survey)
        return originals.original_of(value, may_hold, while_a_member_lives)

    def bindings(self, function: types.FunctionType) -> list[Binding]:
        """The versions of the globals that it uses."""
        if function not in self._bindings:
            if not uses_of(function.__code__).globals or decorators_module(function):
                self._bindings[function] = []
            elif RECORD in function.__globals__:
                self._bindings[function] = self._bindings_of_copy(function, function.__globals__[RECORD])
            else:
                self._bindings[function] = self._own_bindings(function)
        return self._bindings[function]

    def _own_bindings(self, function: types.FunctionType) -> list[Binding]:
        names, uses, values = function.__globals__, uses_of(function.__code__), self.variables_of(function)
        namespace, bindings = namespace_of(names), []
        for name in uses.globals:
            place, key = ("global", name), (namespace[1], name)
            if (
                place in values
                or name in uses.assigned_globals
                or key in _globals
                or name not in vars(builtins)
            ):
                known = _globals.get(key) or _globals.setdefault(key, _Global())
                if name in uses.assigned_globals:
                    known.note_assigner(function)
                state = self.of(values[place], function) if place in values else None
                bindings.append((namespace, name, known.version(state, name, names)))
        return bindings

    def _bindings_of_copy(self, function: types.FunctionType, record: Record) -> list[Binding]:
        """A copy that is sent on keeps the versions that it came with, but for globals assigned here."""
        bindings = []
        for name in uses_of(function.__code__).globals:
            if (shared := record.shared.get(name)) and shared.is_assigned:
                number = shared.version.of(self._at(function, ("global", name)))
                bindings.append(((originals.origin, -shared.serial), name, number))
            elif shared:
                bindings.append(shared.binding)
        return bindings

    def _at(self, function: types.FunctionType, place: Place) -> object:
        values = self.variables_of(function)
        return self.of(values[place], function) if place in values else None

    def shared_cells(self, function: types.FunctionType) -> dict[int, Token]:
        """The tokens of the cells that this function, or one sent before, assigns with `nonlocal`."""
        code = function.__code__
        return {
            index: self._token_of_container(cell, self._at(function, ("cell", index)), None)
            for index, cell in enumerate(function.__closure__ or ())
            if code.co_freevars[index] in uses_of(code).assigned_cells
            or originals.is_held(cell)
            or kept.record_of(cell)
        }

    def shared_attributes(self, function: types.FunctionType) -> Token | None:
        """The token of its `__dict__`, if the receiver may set attributes in that."""
        if function not in _attribute_targets and kept.record_of(vars(function)) is None:
            return None
        state = {name: self.of(value, function) for name, value in vars(function).items()}
        return self._token_of_container(vars(function), state, function)

    def _token_of_container(self, container: object, state: object, owner: object) -> Token:
        if token := self.token_as_received(container):
            return token
        owner = kept.record_of(container) or owner
        original = originals.original_of(container, owner is None, lambda: while_alive(owner))
        return originals.origin, original.serial, original.version.of(state)


def _writes_to(value: Any) -> object:
    """Torch's count misses some writes. But it shows a reset to the same values, which a checksum cannot."""
    if not issubclass(type(value), torch.Tensor):
        return None
    with _torch.DisableTorchFunctionSubclass():
        return None if value.is_inference() else _torch.version_of(value)


def _allows_weak_reference(value: object) -> bool:
    return bool(type(value).__weakrefoffset__) and not issubclass(type(value), torch.Tensor)


def _holds_itself(value: object, survey: Survey) -> bool:
    """Its count of references would then never show that it has been dropped."""
    if type(value).__weakrefoffset__:
        return False
    return id(value) in map(id, gc.get_referents(*(each for _, each in survey.objects.values())))
