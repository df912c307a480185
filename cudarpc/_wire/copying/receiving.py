"""Gives the functions and classes of a message the receiver's kept copies, in place of those that arrive.

That waits until the outermost of them is whole, because until then a value in a cycle may be half made.
"""

import copy
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from cudarpc._devices.streams import Fence
from cudarpc._native.core import arrive
from cudarpc._tensors import Opaque, StandIn, reachable
from cudarpc._wire.copying import kept, originals, shared_globals
from cudarpc._wire.copying.bytecode import Place
from cudarpc._wire.copying.fingerprints import LOCKS, Surveyor
from cudarpc._wire.copying.functions import Properties, set_properties
from cudarpc._wire.copying.kept import Hold, Kept
from cudarpc._wire.copying.originals import Census, Token
from cudarpc._wire.copying.shared_globals import RECORD, AssigningGlobals, Binding, Namespace, Record

_SMALL = 64 << 10  # bytes of plain data, which stay whether or not they change
_NEVER_COPIED = (types.ModuleType, Opaque, StandIn, *LOCKS)

_wrappers_holds: weakref.WeakKeyDictionary[Any, Hold] = weakref.WeakKeyDictionary()


class SentObject(NamedTuple):
    """An object that can change, as a message brings it."""

    token: Token
    value: Any
    parts: list[Token]
    is_certain: bool
    """False if the sender cannot tell it from an earlier object with the same address and contents."""
    link: int | None
    """For a leaf, the edge that attaches it to the original."""


class SentFunction(NamedTuple):
    """What a message says of a function's variables."""

    values: dict[Place, Any]
    tokens: dict[Place, Token]
    namespace: Namespace | None
    """None for a library's wrapper, which has the library's globals."""
    bindings: list[Binding]
    assigned_globals: list[str]
    shared_cells: dict[int, Token]
    shared_attributes: Token | None


class Arrival:
    """The functions, classes and objects of one message."""

    def __init__(self) -> None:
        self._objects: dict[Token, SentObject] = {}
        self._kept: dict[Token, Kept] = {}
        self._copies: dict[int, Any] = {}
        self._waiting: list[Callable[[Arrival], None]] = []
        self._surveyor = Surveyor(reads_devices=False)

    def when_whole(self, job: Callable[["Arrival"], None]) -> None:
        self._waiting.append(job)

    def settle(self, objects: list[SentObject], census: Census | None) -> None:
        self._objects.update((each.token, each) for each in objects)
        for each in objects:  # outside the lock, since it may take long
            if kept.find(each.token) is None:
                self._surveyor.survey(each.value)
        waiting, self._waiting = self._waiting, []
        with kept.lock:
            for job in waiting:
                job(self)
        if census is not None:
            kept.take_census(census)

    def keep(self, token: Token) -> Kept:
        """The copy of an object of this message, which is the one that has just arrived if there is none."""
        if token not in self._kept:
            sent = self._objects[token]
            # The parts first, so that `value` can be made to hold those that were here already.
            family = [self._objects[each] for each in (*sent.parts, token) if each not in self._kept]
            for each in family:
                self._find(each)
            new = [each for each in family if each.token not in self._kept]
            self._take_new(new)
            for each in family:
                if each.link is not None:
                    arrive(self._kept[each.token].value, each.link)
        return self._kept[token]

    def _find(self, sent: SentObject) -> None:
        found = kept.find(sent.token)
        if found is None:
            return
        if not sent.is_certain and found.has_other_structure(self._surveyor):
            raise RuntimeError(
                f"an earlier call has changed a {type(sent.value).__name__} in this function's closure or "
                "defaults, and it cannot be told whether the caller still means the same one. "
                "Make it a global, or call the same function object each time"
            )
        if found.fence is not None:
            found.fence.order_current_streams()
        self._kept[sent.token] = found
        self._copies[id(sent.value)] = found.value

    def _take_new(self, new: list[SentObject]) -> None:
        def holds_earlier_copy(sent: SentObject) -> bool:
            arrived = (self._objects[part].value for part in sent.parts)
            return any(self._copies.get(id(each), each) is not each for each in arrived)

        # An optimizer that arrives now must train the model that is here already.
        for sent in new:
            if not holds_earlier_copy(sent):
                self._copies[id(sent.value)] = sent.value
        for sent in new:
            value = sent.value
            if self._copies.get(id(value)) is not value:
                self._copies.update(
                    (id(each), each) for each in reachable(value) if issubclass(type(each), _NEVER_COPIED)
                )
                value = copy.deepcopy(value, self._copies)
            self._kept[sent.token] = self._new_copy(sent.token, value)
        for sent in new:
            self._kept[sent.token].parts = [self._kept[part] for part in sent.parts]

    def _new_copy(self, token: Token, value: object) -> Kept:
        survey = self._surveyor.survey(value)
        new = Kept(token, value, survey.fingerprint)
        tensors = [each for each in survey.tensors if isinstance(each, torch.Tensor)]
        if devices := {each.device for each in tensors if not (each.is_cpu or each.is_meta)}:
            new.fence = Fence.after(tensors, tuple(devices))
        # A leaf may get its gradient after the call has ended.
        leaves = [each for each in tensors if each.requires_grad and each.is_leaf]
        kept.unclaimed_leaves.update((id(each), each) for each in leaves if each is value)
        if leaves or (survey.is_plain() and survey.fingerprint.size < _SMALL):
            new.stay()
        return new

    def values(self, sent: dict[Any, Any], tokens: dict[Any, Token]) -> dict[Any, Any]:
        return sent | {key: self.keep(token).value for key, token in tokens.items()}

    def hold(self, tokens: Iterable[Token]) -> Hold | None:
        copies = [each for token in tokens for each in (self._kept[token], *self._kept[token].parts)]
        return Hold(copies) if copies else None


def shared_container(token: Token, empty: object) -> Any:
    """The cell, or the dict of attributes, that all copies of a function share. It is filled later."""
    with kept.lock:
        found = kept.find(token) or Kept(token, empty)
        found.stay()
        return found.value


def fill_function(function: Any, state: tuple[Properties, tuple[Any, ...], Arrival]) -> None:
    properties, fields, arrival = state
    sent = _fill(function, properties, fields)  # unpickling may call it before it has the kept objects
    arrival.when_whole(lambda arrival: _settle_function(function, sent, arrival))


def fill_constant_function(function: Any, state: tuple[Properties, tuple[Any, ...], Census | None]) -> None:
    """For a function none of whose values can change. It has no kept objects to wait for."""
    properties, fields, census = state
    sent = _fill(function, properties, fields)
    with kept.lock:
        _share_globals(function, sent, None)
    if census is not None:
        kept.take_census(census)


def _fill(function: Any, properties: Properties, fields: tuple[Any, ...]) -> SentFunction:
    sent = SentFunction._make(fields)
    set_properties(function, properties)
    _put(function, sent, sent.values)
    return sent


def _put(function: Any, sent: SentFunction, values: dict[Place, Any]) -> None:
    for (kind, key), value in values.items():
        if kind == "global":
            dict.__setitem__(function.__globals__, key, value)
        elif kind == "cell" and key not in sent.shared_cells:
            function.__closure__[key].cell_contents = value
        elif kind == "default":
            function.__defaults__ = (*function.__defaults__[:key], value, *function.__defaults__[key + 1 :])
        elif kind == "keyword":
            function.__kwdefaults__ = {**function.__kwdefaults__, key: value}
        elif kind == "attribute":
            vars(function)[key] = value


def _settle_function(function: Any, sent: SentFunction, arrival: Arrival) -> None:
    values = arrival.values(sent.values, sent.tokens)
    _put(function, sent, {place: values[place] for place in sent.tokens})
    for index in sent.shared_cells:
        cell = function.__closure__[index]
        found = kept.record_of(cell)
        if found is None or found.fingerprint is None:
            if ("cell", index) in values:
                cell.cell_contents = values["cell", index]
            _note_filled(found)
    if sent.shared_attributes is not None:
        own, shared = vars(function), shared_container(sent.shared_attributes, vars(function))
        function.__dict__ = shared
        if shared is own:
            _note_filled(kept.record_of(shared))
        shared.update({name: each for name, each in own.items() if type(each) is types.FunctionType})
    _share_globals(function, sent, arrival.hold(sent.tokens.values()))


def _share_globals(function: Any, sent: SentFunction, hold: Hold | None) -> None:
    if sent.namespace is None:
        if hold is not None:
            _wrappers_holds[function] = hold
        return
    names, record = function.__globals__, Record(sent.namespace)
    record.hold = hold
    dict.__setitem__(names, RECORD, record)
    for binding in sent.bindings:
        shared = record.shared[binding[1]] = shared_globals.shared_global(binding)
        if isinstance(names, AssigningGlobals) and binding[1] in sent.assigned_globals:
            names.watch(shared)
        else:
            shared.add_reader(function)


def _note_filled(container: Kept | None) -> None:
    if container is not None:
        container.fingerprint = Surveyor(reads_devices=False).survey(container.value).fingerprint


def begin(incarnation: bytes) -> None:
    """Name this process's objects after its `incarnation`, now that it has become a worker."""
    originals.origin = incarnation


def forget(origin: bytes) -> None:
    """Drop what came from a worker that is gone."""
    kept.forget(origin)
    shared_globals.forget(origin)


def forget_all() -> None:
    kept.forget_all()
    shared_globals.forget_all()
