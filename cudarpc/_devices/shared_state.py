"""Tries to show that some code shares no device memory with the rest of its process.

The search follows every object and function that the code can reach. What it cannot see into counts as
shared: compiled code, an import, `globals()` and the like. A tensor's version proves nothing, since `.data`,
a graph's replay and NCCL all leave it alone.
"""

import asyncio
import contextlib
import contextvars
import enum
import functools
import gc
import logging
import types
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._devices import cupy_arrays
from cudarpc._devices.discovery import find_device_use
from cudarpc._devices.named_values import FINDING_BUILT_INS, UNKNOWN, finds_objects, is_known, named_by
from cudarpc._devices.streams import memory_of_own_streams
from cudarpc._tensors.walks import ATOMS, Opaque, contents_of

_HEAP_TYPE = 1 << 9
_ENDS = (Opaque, logging.Logger, asyncio.AbstractEventLoop, contextvars.Context)
"""Through these the whole program is reachable. A reference's value is searched when it is asked for."""
_SUSPENDED = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_CODE: tuple[Any, ...] = (Callable, Iterator, AsyncIterator, Coroutine)
_WITHOUT_MEMORY = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    *(torch.Generator, torch.Stream, torch.Event),
)


class Reach(enum.IntEnum):
    """How the code comes by an object, which decides whether the object's tensors are shared."""

    SENT = 0
    """It is an argument, and so a new copy."""
    HELD = 1
    """It belongs to a reference or a generator. Memory that our streams have allocated is their own."""
    NAMED = 2
    """It is a global, or the program has it too."""


class Sharing:
    """How the program may come by a value that handlers get. It counts for as long as this object lives."""

    has_it = False
    maker: "weakref.ref[types.FunctionType] | None" = None
    """The handler that made it, and may have put it in a global too."""


_sharings: "weakref.WeakValueDictionary[int, Sharing]" = weakref.WeakValueDictionary()
_own_storages: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
running_function: contextvars.ContextVar[Any] = contextvars.ContextVar("function", default=None)
"""A weak reference to the handler, if it is a plain function."""


def sharing_of(value: object) -> Sharing:
    """Keep `value` for as long as the result."""
    return _sharings.setdefault(id(value), Sharing())


def is_our_code(function: Any) -> bool:
    while type(function) in (functools.partial, types.MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    return _is_ours(
        _module_of(function) if type(function) is types.FunctionType else type(function).__module__
    )


def search(root: object, reach: Reach, args: Sequence[object], device: torch.device) -> Iterator[object]:
    """For each object in turn: None, or the object if it is or may lead to shared memory of `device`."""
    owns = functools.cache(functools.partial(memory_of_own_streams, device))
    pending = deque([(root, reach), *((each, Reach.SENT) for each in args)])
    seen: dict[int, tuple[object, Reach]] = {}
    while pending:
        item, reach = pending.popleft()
        if type(item) in ATOMS or (id(item) in seen and seen[id(item)][1] >= reach):
            continue
        if (sharing := _sharings.get(id(item))) is not None:
            reach = Reach.NAMED if sharing.has_it else reach
            pending.append((sharing.maker and sharing.maker(), Reach.NAMED))
        seen[id(item)] = item, reach
        held, named = ((), ()) if item is UNKNOWN else _leads(item, reach)
        pending.extend((each, reach) for each in held)
        pending.extend((each, Reach.NAMED) for each in named)
        is_shared = reach is not Reach.SENT and _is_on(device, item)
        yield (
            item
            if item is UNKNOWN or (is_shared and not (reach is Reach.HELD and _is_own(item, owns)))
            else None
        )


def _leads(item: Any, reach: Reach) -> tuple[Iterable[object], Iterable[object]]:
    """What `item` holds, and the code and the globals to which it leads."""
    kind = type(item)
    if kind is types.FunctionType:
        return _leads_of_function(item, reach)
    if issubclass(kind, type):
        return (), _leads_of_class(item)
    if issubclass(kind, types.ModuleType):
        return (), _leads_of_module(item)
    if kind is types.BuiltinFunctionType:
        if item.__module__ is None or not (item.__self__ is None or type(item.__self__) is types.ModuleType):
            return (item.__self__,), ()  # a method, or one of pybind11's, whose record is unknown
        is_plain = is_known(item.__module__) and not finds_objects(item.__module__)
        return (), () if is_plain and item not in FINDING_BUILT_INS else (UNKNOWN,)
    if issubclass(kind, _ENDS):
        return (), ()
    if issubclass(kind, _SUSPENDED):
        return gc.get_referents(item), ()
    if issubclass(kind, weakref.ref):
        return (), (weakref.ref.__call__(item),)
    if issubclass(kind, (torch.Tensor, cupy_arrays.array_type() or torch.Tensor)):
        return contents_of(item), (kind,)
    if _is_ours(kind.__module__):
        inside = [*gc.get_referents(item), *(vars(item).values() if kind.__dictoffset__ else ())]
        return inside if reach is Reach.NAMED else _code_in(inside), ()
    if _hides_memory(kind) or (issubclass(kind, torch.nn.Module) and _torch.has_global_module_hooks()):
        return (), (UNKNOWN,)
    return contents_of(item) if issubclass(kind, np.ndarray) else gc.get_referents(item), (kind,)


def _leads_of_function(function: types.FunctionType, reach: Reach) -> tuple[Iterable[object], list[object]]:
    module = _module_of(function)
    cells = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    own = [*cells, function.__defaults__, function.__kwdefaults__, *vars(function).values()]
    if _is_ours(module):
        return own if reach is Reach.NAMED else _code_in(own), []
    if is_known(module):
        return own, [UNKNOWN] if finds_objects(module) else []
    return (), [*own, *named_by(function)]


def _leads_of_class(kind: type) -> list[object]:
    bases = [each for each in kind.__mro__[1:] if not (is_known(each.__module__) or _is_compiled(each))]
    if is_known(kind.__module__):
        return [*bases]
    return [UNKNOWN] if _is_compiled(kind) else [*vars(kind).values(), *bases, type(kind)]


def _leads_of_module(module: types.ModuleType) -> list[object]:
    """It is used as a value, so any of its names may be computed."""
    name = vars(module).get("__name__")
    return [] if is_known(name) and name != "builtins" and not finds_objects(name) else [UNKNOWN]


def _code_in(values: Iterable[object]) -> list[object]:
    """Our own code orders its device work. But it may run the user's."""
    return [each for each in values if issubclass(type(each), _CODE)]


def _hides_memory(kind: type) -> bool:
    """Whether an instance may have tensors that the garbage collector does not see, as a graph does."""
    if issubclass(kind, (*weakref.ProxyTypes, types.FrameType)):
        return True
    modules = [str(each.__module__) for each in kind.__mro__ if _is_compiled(each)]
    return not issubclass(kind, _WITHOUT_MEMORY) and any(
        not is_known(each) or each.startswith(("torch", "cupy", "_ctypes")) for each in modules
    )


def _is_compiled(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def _module_of(function: types.FunctionType) -> object:
    return function.__globals__.get("__name__")  # `functools.wraps` changes `__module__`


def _is_ours(module: object) -> bool:
    return str(module).startswith("cudarpc.")


def _is_on(device: torch.device, item: Any) -> bool:
    if issubclass(type(item), (torch.Tensor, torch.UntypedStorage)):
        return bool(item.device == device)
    return issubclass(type(item), cupy_arrays.array_type() or ()) and cupy_arrays.device_of(item) == device


def _is_own(item: object, owns: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # it has no memory of its own, as inside `vmap`
        storages = [each.untyped_storage() for each in find_device_use(item).tensors]
        for storage in storages:
            if storage not in _own_storages:
                if storage.nbytes() and not any(storage.data_ptr() in each for each in owns()):
                    return False
                _own_storages.add(storage)
        return bool(storages)
    return False
