"""Finds the code that blocks run, so that a worker runs what the caller has patched in, or refuses to."""

import contextlib
import dataclasses
import itertools
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.utils.generic import GeneralInterface

from cudarpc._tensors import ATOMS
from cudarpc._wire.copying.bytecode import goes_by_name

ABSENT: Any = object()
_OURS = ("torch", "transformers", "cudarpc")


@dataclasses.dataclass(frozen=True)
class Name:
    """A name in a module, a class, or a registry of transformers', such as that of attention functions."""

    owner: str
    """Such as "torch.nn.functional:" or "torch.nn.modules.linear:Linear"."""
    name: str

    def __str__(self) -> str:
        return f"{self.owner.rstrip(':').replace(':', '.')}.{self.name}"

    def get(self) -> Any:
        return _contents(pkgutil.resolve_name(self.owner)).get(self.name, ABSENT)

    def set(self, value: Any) -> None:
        owner = pkgutil.resolve_name(self.owner)
        if not isinstance(owner, GeneralInterface):
            delattr(owner, self.name) if value is ABSENT else setattr(owner, self.name, value)
            return
        owner[self.name] = value
        del owner[self.name]  # so that an entry which is put back does not hide a later `register`
        if owner.get(self.name, ABSENT) is not value:
            owner[self.name] = value


class Binding(NamedTuple):
    """What a name means in the caller."""

    name: Name
    origin: tuple[str, str]
    paths: list[str]
    """Where it may be imported from. A copy would not do, since it would not share its variables."""


class Code:
    """On the caller, the names that the `forward` methods of some modules lead to, with their values."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.sources = sources_of(modules)
        self._found: dict[Name, tuple[Any, Any]] = {}
        self._seen: set[object] = set()
        for kind in self.sources[0]:
            for method in ("forward", "__call__"):
                self._visit_method(kind, method)
        self._getters = [_contents(owner).get for owner, _ in self._found.values()]
        self._names = [each.name for each in self._found]
        self._values = [value for _, value in self._found.values()]

    def holds(self) -> bool:
        now = map(operator.call, self._getters, self._names, itertools.repeat(ABSENT))
        return all(map(operator.is_, now, self._values))

    def bindings(self) -> list[Binding]:
        """A script's own definitions are left out, since they are copied with the blocks."""
        return [
            Binding(name, _origin(value), _paths(value))
            for name, (owner, value) in self._found.items()
            if value is not ABSENT and _resolve(*name.owner.split(":")) is owner
        ]

    def _note(self, path: str, owner: Any, name: str) -> Any:
        value = _contents(owner).get(name, ABSENT)
        is_constant = isinstance(owner, type) and type(value) in ATOMS and not name.startswith("_")
        if value is ABSENT or is_constant or callable(value) or isinstance(value, classmethod | property):
            self._found[Name(path, name)] = owner, value
        return value

    def _visit_method(self, kind: type, name: str) -> None:
        bases = [each for each in kind.__mro__ if each not in (torch.nn.Module, object)]
        if name == "__call__" or any(name in vars(each) for each in bases):
            for each in bases:
                self._visit(self._note(f"{each.__module__}:{each.__qualname__}", each, name), kind)

    def _visit(self, function: Any, kind: type | None) -> None:
        """`kind` is the class of its `self`."""
        function = function.fget if isinstance(function, property) else function
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        if type(function) is not types.FunctionType or (function, kind) in self._seen:
            return
        self._seen.add((function, kind))
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is None or (kind is None and module.__name__.partition(".")[0] == "torch"):
            return
        for cell in function.__closure__ or ():  # a decorator's
            with contextlib.suppress(ValueError):  # it is not assigned yet
                self._visit(cell.cell_contents, kind)
        names = set(_names_in(function.__code__))
        for name in names if kind else ():
            self._visit_method(kind, name)  # type: ignore[arg-type]
        pending, seen = [module], {module}
        for module in pending:
            for name in names & vars(module).keys():
                value = self._note(f"{module.__name__}:", module, name)
                self._visit(value, None)
                if isinstance(value, types.ModuleType) and value not in seen:
                    seen.add(value)
                    pending.append(value)
                elif isinstance(value, GeneralInterface):
                    for key in self.sources[1]:
                        self._visit(self._note(f"{module.__name__}:{name}", value, key), None)


def sources_of(modules: Iterable[torch.nn.Module]) -> tuple[set[type], set[str]]:
    """Their classes, and the words in their configurations, by which registries are searched."""
    kinds, configs = set(), dict[int, PreTrainedConfig]()
    for module in modules:
        kinds.add(type(module))
        configs |= {id(each): each for each in vars(module).values() if isinstance(each, PreTrainedConfig)}
    return kinds, {word for each in configs.values() for word in vars(each).values() if type(word) is str}


def patches_for(bindings: Iterable[Binding], own: Callable[[Name], Any], worker: str) -> dict[Name, Any]:
    """On a worker, what must be set for it to run the caller's code. `own` gives a name's value here."""
    patches = {}
    for name, origin, paths in bindings:
        if _resolve(*name.owner.split(":")) is ABSENT or _origin(own(name)) == origin:
            continue
        found = (_resolve(*path.split(":")) for path in paths)
        if (value := next((each for each in found if _origin(each) == origin), ABSENT)) is not ABSENT:
            patches[name] = value
        # Otherwise it is this worker that has been patched, or that has another version of the library.
        elif origin[0].partition(".")[0] not in (name.owner.partition(":")[0].partition(".")[0], *_OURS):
            raise RuntimeError(
                f"{name} has been replaced by {'.'.join(origin)}, which worker {worker!r} cannot import. "
                "Define the patch at the top level of a module, or make the same patch on every worker"
            )
    return patches


def _contents(owner: Any) -> Any:
    return owner if isinstance(owner, GeneralInterface) else vars(owner)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


def _origin(value: Any) -> tuple[str, str]:
    """The module and name under which it was defined, whatever `functools.wraps` has made it say."""
    if type(value) in ATOMS:
        return "", repr(value)
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    if type(value) is types.FunctionType:
        module, name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
    else:
        named = value if isinstance(value, type | types.BuiltinFunctionType) else type(value)
        module, name = named.__module__ or "torch", named.__name__
    return "__main__" if module == "__mp_main__" else module, name


def _paths(value: Any) -> list[str]:
    """A decorator's wrapper is found under the name that it says, and a patch that `wraps` under its own."""
    said = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return [f"{module}:{name}" for module, name in (said, _origin(value)) if _resolve(module, name) is value]


def _resolve(module: Any, name: Any) -> Any:
    try:
        return pkgutil.resolve_name(f"{module}:{name}") if module and goes_by_name(module) else ABSENT
    except (ImportError, AttributeError, ValueError):
        return ABSENT
