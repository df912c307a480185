"""Says, for one message, which version of each variable and object its functions and classes take along."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from cudarpc._native.core import OWN_LEAF
from cudarpc._wire.copying import kept, originals
from cudarpc._wire.copying.bytecode import decorators_module, uses_of
from cudarpc._wire.copying.fingerprints import can_change
from cudarpc._wire.copying.originals import Token
from cudarpc._wire.copying.receiving import SentFunction, SentObject
from cudarpc._wire.copying.shared_globals import RECORD
from cudarpc._wire.copying.states import States, namespace_of

AttachLeaf = Callable[[torch.Tensor], int]


class Manifest:
    """The objects that can change among the variables of one message's functions and classes.

    An object's *owner* is the function or class among whose variables it has been found.
    """

    def __init__(self, attach: AttachLeaf | None) -> None:
        self._attach = attach
        self._states = States()
        self._tokens: dict[int, Token] = {}
        self._unsent: list[SentObject] = []
        self._named: set[int] = set()
        """The ids of the values that variables have. Inside another value they keep their identity."""
        self._unscanned: list[dict[str, Any]] = []
        self._scanned: set[int] = set()

    def take_objects(self) -> list[SentObject]:
        objects, self._unsent = self._unsent, []
        return objects

    def describe_function(self, function: types.FunctionType) -> SentFunction:
        states, uses, names = self._states, uses_of(function.__code__), function.__globals__
        if clashes := uses.assigned_globals & uses.class_body_globals:
            raise TypeError(
                f"{function.__qualname__}() assigns the global {min(clashes)!r}, and has a class whose body "
                "uses that name. Put the function in a module that the workers can import"
            )
        values = states.variables_of(function)
        self._named.update(map(id, values.values()))
        namespace = None
        if not decorators_module(function):
            namespace = names[RECORD].namespace if RECORD in names else namespace_of(names)
            self._unscanned.append(names)
        tokens = self.tokens_of(values, function)
        shared = states.shared_cells(function), states.shared_attributes(function)
        return SentFunction(
            values, tokens, namespace, states.bindings(function), sorted(uses.assigned_globals), *shared
        )

    def contents_of(self, value: object) -> object:
        """A state that differs once anything that `value` leads to has changed."""
        return self._states.survey(value).fingerprint, self._states.of_functions_in(value)

    def tokens_of(self, variables: dict[Any, Any], owner: object) -> dict[Any, Token]:
        """Add to the message those of a function's or a class's `variables` that can change."""
        return {
            key: self._token_of(value, owner, is_global=isinstance(owner, type) or key[0] == "global")
            for key, value in variables.items()
            if can_change(value)
        }

    def _token_of(self, value: Any, owner: object, *, is_global: bool) -> Token:
        if id(value) in self._tokens:
            return self._tokens[id(value)]
        states, is_certain = self._states, True
        if (token := states.token_as_received(value)) is None:
            original = states.original_of(value, owner)
            state = states.of(value, owner), states.of_functions_in(value)
            token = originals.origin, original.serial, original.version.of(state)
            is_certain = bool(
                original.is_exact or is_global or kept.record_of(value) or original.last_owner()
            )
            original.last_owner = weakref.ref(owner)
        self._tokens[id(value)] = token
        parts = [self._token_of(part, owner, is_global=is_global) for part in self._parts_of(value)]
        self._unsent.append(SentObject(token, value, parts, is_certain, self._link(value)))
        return token

    def token_of_cache(self, function: Any) -> Token:
        if (received := kept.record_of(function)) is not None:
            return received.token
        original = self._states.original_of(function, function)
        return originals.origin, original.serial, original.version.of(self.contents_of(function))

    def _parts_of(self, value: object) -> list[object]:
        survey = self._states.survey(value)
        while self._unscanned:
            names = self._unscanned.pop()
            if id(names) not in self._scanned:
                self._scanned.add(id(names))
                self._named.update(map(id, list(names.values())))
        named = [each for key, (_, each) in survey.objects.items() if key in self._named and can_change(each)]
        return list({id(each): each for each in (*survey.tensors, *named) if each is not value}.values())

    def _link(self, value: Any) -> int | None:
        """The receiver may use a leaf from an earlier message, whose gradient must come back all the same."""
        is_leaf = issubclass(type(value), torch.Tensor) and value.requires_grad and value.is_leaf
        edge = self._attach(value) if self._attach and is_leaf else OWN_LEAF
        return edge if edge > OWN_LEAF else None


class ValuesOnly(Manifest):
    """A manifest for a pickle that is only compared with others, and so must not differ by its versions."""

    def describe_function(self, function: types.FunctionType) -> SentFunction:
        return SentFunction(self._states.variables_of(function), {}, None, [], [], {}, None)

    def tokens_of(self, variables: dict[Any, Any], owner: object) -> dict[Any, Token]:
        return {}
