"""Finds every public name, and spells it as docs/api.md must."""

import ast
import dataclasses
import enum
import inspect
import sys
import typing
from types import ModuleType

import torch

import cudarpc
from cudarpc.sharding import ShardedTensor

_STATS = cudarpc.WorkerStats | cudarpc.PeerStats | cudarpc.ClientStats | cudarpc.DeviceStats
_NEVER_CALLED = BaseException | enum.Enum | ShardedTensor | cudarpc.CallStream | _STATS


@dataclasses.dataclass(frozen=True)
class Name:
    spelling: str
    documented: object = None
    """What must have a docstring. A plain attribute cannot."""
    ours: bool = True
    """False for a method of every `nn.Module`."""


def public_modules(module=cudarpc):
    yield module
    # That one is not in __all__, so that `import *` needs no transformers.
    for name in [*module.__all__, "huggingface"] if module is cudarpc else module.__all__:
        if isinstance(value := getattr(module, name), ModuleType):
            yield from public_modules(value)


def public_names():
    """Those in each `__all__`, their members, and the members of whatever they return."""
    names, classes = [Name("__version__")], []
    for module in public_modules():
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, ModuleType):
                path = f"{module.__name__}.{name}".removeprefix("cudarpc.")
                names.append(Name(path + _parameters(value), value))
                classes += [value] if isinstance(value, type) else _returned_by(value)
    seen = set()
    for cls in classes:
        if cls not in seen:
            seen.add(cls)
            names += _members(cls)
            classes += [each for hint in _field_hints(cls) for each in _our_classes_in(hint)]
    return names


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "cudarpc"


def _returned_by(function):
    return _our_classes_in(typing.get_type_hints(function).get("return"))


def _field_hints(cls):
    return typing.get_type_hints(cls).values() if dataclasses.is_dataclass(cls) else ()


def _our_classes_in(hint):
    own = [hint] if isinstance(hint, type) and _is_ours(hint) else []
    return own + [each for argument in typing.get_args(hint) for each in _our_classes_in(argument)]


def _parameters(value, skip=0):
    """The signature without annotations, unless users never call it."""
    if isinstance(value, type) and issubclass(value, cudarpc.RpcOptions):
        return "(**options)"
    if isinstance(value, type) and issubclass(value, _NEVER_CALLED):
        return ""
    bare = [
        each.replace(annotation=each.empty, default=_Default(each.default))
        if each.default is not each.empty
        else each.replace(annotation=each.empty)
        for each in list(inspect.signature(value).parameters.values())[skip:]
    ]
    return str(inspect.Signature(bare))


class _Default:
    def __init__(self, value):
        self._text = value.__name__ if isinstance(value, type) else repr(value).replace("'", '"')

    def __repr__(self):
        return self._text


def _members(cls):
    if cls is cudarpc.TensorPipeRpcBackendOptions:
        return
    members = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys([*inspect.get_annotations(base), *_assigned_to_self(base)]) | dict(
            vars(base)
        )
    for name, member in members.items():
        if name.startswith("_"):
            continue
        ours = not (
            issubclass(cls, torch.nn.Module) and (hasattr(torch.nn.Module, name) or name == "training")
        )
        path = f"{cls.__name__}.{name}"
        if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
            parameters = _parameters(getattr(cls, name), skip=inspect.isfunction(member))
            yield Name(path + parameters, getattr(cls, name), ours)
        elif isinstance(member, property):
            yield Name(path, member, ours)
        else:
            yield Name(name if cls is cudarpc.RpcOptions else path, None, ours)


def _assigned_to_self(cls):
    module = ast.parse(inspect.getsource(sys.modules[cls.__module__]))
    return [
        node.attr
        for definition in module.body
        if isinstance(definition, ast.ClassDef) and definition.name == cls.__name__
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    ]
