"""Globals that copied functions assign on the receiver.

Each copy has a dict of globals to itself, so that its call sees the values that it came with. An assignment
must still reach the other copies, and Python has no hook for one. But it drops the value that it replaces. So
in the dict of a function that may assign a global there stands a `_Tripwire`, whose finalizer passes it on.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

from cudarpc._wire.copying import kept
from cudarpc._wire.copying.fingerprints import numbers
from cudarpc._wire.copying.originals import Version

Namespace = tuple[bytes, int]
"""The globals of one module of one sender: its origin, and a number."""
Binding = tuple[Namespace, str, int]
"""One version of one global."""

RECORD = "__cudarpc__"
"""The global under which a copy has its `Record`."""
UNBOUND = object()

_globals: "weakref.WeakValueDictionary[Binding, SharedGlobal]" = weakref.WeakValueDictionary()
_assigned: dict[tuple[Namespace, str], "SharedGlobal"] = {}
_unassigned: deque["SharedGlobal"] = deque(maxlen=256)
"""The latest, which hold no value. The next call probably needs them, and making one again is slow."""


class SharedGlobal:
    """One version of one of the sender's globals, as all the copies that came with it see it."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.is_assigned = False
        self.value: object = UNBOUND
        self.readers: dict[int, weakref.ref[Any]] = {}
        # Once it has been assigned, it is this process's own when a function takes it further.
        self.serial, self.version = next(numbers), Version()

    def assign(self, value: object) -> None:
        _unassigned.clear()
        self.value, self.is_assigned = value, True
        namespace, name, _ = binding = self.binding
        if _assigned.get((namespace, name), self).binding <= binding and not kept.is_forgotten(namespace[0]):
            _assigned[namespace, name] = self
        for reader in self.readers.copy().values():
            if (function := reader()) is not None:
                self._show(function.__globals__)

    def add_reader(self, function: Any) -> None:
        readers, key = self.readers, next(numbers)
        readers[key] = weakref.ref(function, lambda _: readers.pop(key, None))
        if self.is_assigned:
            self._show(function.__globals__)

    def _show(self, names: dict[str, Any]) -> None:
        shown = None
        while shown is None or shown[0] is not self.value:  # another thread may assign it meanwhile
            shown = (self.value,)
            if shown[0] is UNBOUND:
                dict.pop(names, self.binding[1], None)
            else:
                dict.__setitem__(names, self.binding[1], shown[0])


def shared_global(binding: Binding) -> SharedGlobal:
    earlier = _assigned.get(binding[:2])
    if earlier is not None and earlier.binding < binding:
        _assigned.pop(binding[:2], None)
    if (shared := _globals.get(binding)) is None:
        _unassigned.append(new := SharedGlobal(binding))  # before another thread can assign it
        shared = _globals.setdefault(binding, new)
    return shared


def forget(origin: bytes) -> None:
    for key in list(_assigned):
        if key[0][0] == origin:
            _assigned.pop(key, None)


def forget_all() -> None:
    _assigned.clear()


class Record:
    """What a copy of a function keeps among its globals, where the functions that it makes keep it too."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.shared: dict[str, SharedGlobal] = {}
        self.hold: kept.Hold | None = None


class _Tripwire:
    """Stands for a global's value in an `AssigningGlobals`, and tells it when Python has replaced this."""

    def __init__(self, names: "AssigningGlobals", shared: SharedGlobal, sent: object) -> None:
        self.names = weakref.ref(names)
        self.shared = shared
        self.sent = sent

    def __del__(self) -> None:
        if (names := self.names()) is not None:
            names.pass_on(self.shared)


class AssigningGlobals(dict[str, Any]):
    """The globals of a copy that may assign some. Python reads through these methods, but writes past."""

    def watch(self, shared: SharedGlobal) -> None:
        name = shared.binding[1]
        super().__setitem__(name, _Tripwire(self, shared, super().get(name, UNBOUND)))

    def pass_on(self, shared: SharedGlobal) -> None:
        name = shared.binding[1]
        if type(super().get(name)) is not _Tripwire:
            if type(value := super().pop(name, UNBOUND)) is not _Tripwire:
                shared.assign(value)
            # If another thread has assigned it meanwhile, this one is dropped, and so passes that on.
            super().setdefault(name, _Tripwire(self, shared, UNBOUND))

    def __getitem__(self, name: str) -> Any:
        value = super().get(name, UNBOUND)
        if type(value) is _Tripwire:
            value = value.shared.value if value.shared.is_assigned else value.sent
        elif value is UNBOUND and (shared := self._shared(name)):
            value = shared.value
        if value is UNBOUND:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        record = super().get(RECORD)
        if record is None or name == "__builtins__":
            super().__setitem__(name, value)
        else:
            (self._shared(name) or shared_global((record.namespace, name, 0))).assign(value)

    def __delitem__(self, name: str) -> None:
        self[name]
        self[name] = UNBOUND

    def __contains__(self, name: Any) -> bool:
        with contextlib.suppress(KeyError):
            return self[name] is not UNBOUND
        return False

    def _shared(self, name: str) -> SharedGlobal | None:
        record: Record | None = super().get(RECORD)
        if record is None:
            return None
        return record.shared.get(name) or _assigned.get((record.namespace, name))

    def pop(self, name: str, *default: Any) -> Any:
        value = self.get(name, *default) if default else self[name]
        self[name] = UNBOUND
        return value

    get: Any = Mapping.get
    setdefault: Any = MutableMapping.setdefault
    update: Any = MutableMapping.update
