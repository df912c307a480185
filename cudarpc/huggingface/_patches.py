"""Finds the code that blocks run, so that a worker runs what the caller has patched in, or refuses to."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, cache_utils
from transformers.utils.generic import GeneralInterface

from cudarpc._tensors import ATOMS
from cudarpc._wire.copying.bytecode import goes_by_name
from cudarpc.huggingface._random import is_python_draw
from cudarpc.huggingface._variables import describe, is_users_variable

ABSENT: Any = object()
_OURS = ("torch", "transformers", "cudarpc")
_KEEP_VALUES = ("cudarpc.", "torch._dynamo.", "torch._compile.")  # their wrappers change no result
_CACHES = [
    each
    for each in vars(cache_utils).values()
    if isinstance(each, type) and each.__module__ == cache_utils.__name__
]
_OPERATORS = {f"__{name}__" for name in operator.__all__}

Origin = tuple[tuple[str, str], ...]
"""The module and name under which a value was defined, and then those of what it wraps."""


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
    origin: Origin
    paths: list[str]
    """Where it may be imported from. A copy would not do, since it would not share its variables."""
    is_data: bool = False
    """Whether it is a global variable of one of the user's modules."""


class Code:
    """On the caller, the names that the `forward` methods of some modules lead to, with their values."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.sources = sources_of(modules)
        self._found: dict[Name, tuple[Any, Any]] = {}
        self._seen: set[object] = set()
        self._used = set(_OPERATORS)
        self._variables: dict[Name, tuple[types.ModuleType, str]] = {}
        for kind in self.sources[0]:
            for method in ("forward", "__call__"):
                self._visit_method(kind, method)
        self._visit(self._note("torch.nn:Module", torch.nn.Module, "__call__"), None)
        for function in self.sources[2]:
            self._visit(function, None)
        # What the blocks are given has methods too.
        for kind, name in itertools.product(_CACHES, self._used - _OPERATORS):
            self._visit_method(kind, name)
        for name in [each for each in self._used if callable(getattr(torch.Tensor, each, None))]:
            self._visit(self._note("torch:Tensor", torch.Tensor, name), None)
        self._getters = [_contents(owner).get for owner, _ in self._found.values()]
        self._names = [each.name for each in self._found]
        self._values = [value for _, value in self._found.values()]
        self.names_python_generators = any(
            name.owner in ("random:", "numpy.random:") or is_python_draw(value)
            for name, (_, value) in self._found.items()
        )

    def holds(self) -> bool:
        now = map(operator.call, self._getters, self._names, itertools.repeat(ABSENT))
        return all(map(operator.is_, now, self._values)) and all(
            describe(vars(module).get(each.name)) == then for each, (module, then) in self._variables.items()
        )

    def bindings(self) -> list[Binding]:
        """A script's own definitions are left out, since they are copied with the blocks."""
        return [
            Binding(name, _origin(value), _paths(value))
            for name, (owner, value) in self._found.items()
            if value is not ABSENT and _resolve(*name.owner.split(":")) is owner
        ] + [Binding(name, (("", value),), [], True) for name, (_, value) in self._variables.items()]

    def _note(self, path: str, owner: Any, name: str) -> Any:
        value = _contents(owner).get(name, ABSENT)
        is_constant = isinstance(owner, type) and type(value) in ATOMS and not name.startswith("_")
        if value is ABSENT or is_constant or callable(value) or isinstance(value, classmethod | property):
            self._found[Name(path, name)] = owner, value
        elif is_users_variable(owner, name) and (description := describe(value)):
            self._variables[Name(path, name)] = owner, description
        return value

    def _visit_method(self, kind: type, name: str) -> None:
        bases = [each for each in kind.__mro__ if each not in (torch.nn.Module, object)]
        if name == "__call__" or any(name in vars(each) for each in bases):
            for each in bases:
                self._visit(self._note(f"{each.__module__}:{each.__qualname__}", each, name), kind)

    def _visit(self, function: Any, kind: type | None) -> None:
        """`kind` is the class of its `self`."""
        if isinstance(function, type) and issubclass(function, torch.autograd.Function):
            if function not in self._seen:
                self._seen.add(function)
                for name in ("forward", "setup_context", "backward"):
                    self._visit_method(function, name)
            return
        if isinstance(function, torch.nn.Module):  # which the `kernels` library makes of a function
            function = type(function).forward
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
        self._used |= names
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


def sources_of(modules: Iterable[torch.nn.Module]) -> tuple[set[type], set[str], set[Any]]:
    """Their classes, their configurations' words, by which registries are searched, and their functions."""
    kinds, configs, functions = set(), dict[int, PreTrainedConfig](), set()
    for module in modules:
        kinds.add(type(module))
        configs |= {id(each): each for each in vars(module).values() if isinstance(each, PreTrainedConfig)}
        for each in vars(module).values():
            while isinstance(each, functools.partial | types.MethodType):
                each = each.func if isinstance(each, functools.partial) else each.__func__
            if type(each) is types.FunctionType:
                functions.add(each)
    words = {word for each in configs.values() for word in vars(each).values() if type(word) is str}
    return kinds, words, functions


def patches_for(bindings: Iterable[Binding], own: Callable[[Name], Any], worker: str) -> dict[Name, Any]:
    """On a worker, what must be set for it to run the caller's code. `own` gives a name's value here."""
    patches = {}
    for name, origin, paths, _ in bindings:
        if _resolve(*name.owner.split(":")) is ABSENT or (here := _origin(own(name))) == origin:
            continue
        if not origin[0][0]:
            raise RuntimeError(
                f"{name} has another value on worker {worker!r}, where the blocks read it. Set it on every "
                "worker too, or make it an attribute of the module that uses it"
            )
        found = (_resolve(*path.split(":")) for path in paths)
        if (value := next((each for each in found if _origin(each) == origin), ABSENT)) is not ABSENT:
            patches[name] = value
        elif _is_patch(name, origin, here):
            by = " around ".join(map(".".join, origin))
            raise RuntimeError(
                f"{name} has been replaced by {by}, which worker {worker!r} cannot import. "
                "Define the patch at the top level of a module, or make the same patch on every worker"
            )
    return patches


def _is_patch(name: Name, origin: Origin, here: Origin) -> bool:
    """If not, it is this worker that has been patched, or that has another version of the library."""
    libraries = name.owner.partition(":")[0].partition(".")[0], *_OURS
    if any(module.partition(".")[0] not in libraries for module, _ in origin):
        return True
    return origin[-len(here) :] == here or any(defined.endswith("()") for _, defined in origin)


def _contents(owner: Any) -> Any:
    return owner if isinstance(owner, GeneralInterface) else vars(owner)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


def _origin(value: Any) -> Origin:
    if description := describe(value):
        return (("", description),)
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    if isinstance(value, torch.nn.Module):
        return _definition(value), *map(_definition, _functions_around(type(value).forward))
    layers = [value]
    while type(layers[-1]) is types.FunctionType and "__wrapped__" in vars(layers[-1]):
        if (inner := vars(layers[-1])["__wrapped__"]) in layers:
            break
        layers.append(inner)
    *wrappers, innermost = map(_definition, layers)
    return *(each for each in wrappers if not f"{each[0]}.".startswith(_KEEP_VALUES)), innermost


def _functions_around(function: Any) -> Iterator[types.FunctionType]:
    """Those in its closure, as a decorator's wrapper has what it wraps."""
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            if type(cell.cell_contents) is types.FunctionType:
                yield cell.cell_contents


def _definition(value: Any) -> tuple[str, str]:
    """The module and name under which it was defined, whatever `functools.wraps` has made it say."""
    if type(value) is types.FunctionType:
        module, name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
    else:
        named = value if isinstance(value, type | types.BuiltinFunctionType) else type(value)
        module, name = named.__module__ or "torch", named.__name__
        if isinstance(value, torch.nn.Module):
            name += "()"
    return "__main__" if module == "__mp_main__" else module, name


def _paths(value: Any) -> list[str]:
    """A decorator's wrapper is found under the name that it says, and a patch that `wraps` under its own."""
    said = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return [
        f"{module}:{name}" for module, name in (said, _definition(value)) if _resolve(module, name) is value
    ]


def _resolve(module: Any, name: Any) -> Any:
    try:
        return pkgutil.resolve_name(f"{module}:{name}") if module and goes_by_name(module) else ABSENT
    except (ImportError, AttributeError, ValueError):
        return ABSENT
