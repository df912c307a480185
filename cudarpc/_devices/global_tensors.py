"""Calls `record_stream` for a handler on the tensors that it can reach through the values that it names.

Another call or the main thread made them, on another stream. If one were freed while this handler's kernels
still use it, the allocator would give its memory to that stream at once. Torch has no hook for the use or the
release of a tensor, so they are searched for.

A call must not cost more because a value is large. So each gets a glance, which takes in the first levels,
and of a long container the ends and the entries under the call's arguments. A record lasts as long as its
memory, so the whole is searched only now and then, and when the glance finds a new module.
"""

import contextlib
import itertools
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._devices.discovery import recordable, sparse_components
from cudarpc._devices.lifetime import keep_for
from cudarpc._devices.named_values import named_by
from cudarpc._tensors.walks import ATOMS, contents_of, reachable

_GLANCE_OBJECTS, _MOST_OBJECTS = 200, 50_000
_LONG, _END = 64, 4
"""A container of over so many entries is long, and so many are each of its ends."""
_SEARCH_SHARE = 0.005
"""The part of the time for which a large value is searched, on each stream."""
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, deque)
_MAY_BE_EMPTY = frozenset({dict, OrderedDict, set, list, tuple})
"""A module has a dozen empty ones, which would use up a glance."""

_next_search: dict[tuple[int, torch.Stream], float] = {}
"""By the id of a large value."""
_searched_modules: "weakref.WeakValueDictionary[tuple[int, torch.Stream], torch.nn.Module]" = (
    weakref.WeakValueDictionary()
)
named_storages: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
"""Those that have been found."""


def keep_globals_of(handler: object, args: Sequence[object], devices: Devices) -> None:
    """Make it safe to free the tensors that `handler` names, while its work on these devices is queued."""
    if values := list(named_by(handler, args)):
        streams = {device: torch.accelerator.current_stream(device.index) for device in devices}
        keys = [each for each in args if type(each) in ATOMS]
        for value in values:
            for item in _objects_in(value, keys, streams[devices[0]]):
                if type(item) in _PLAIN and item.device in streams:
                    _keep(item, streams[item.device])


def _keep(tensor: torch.Tensor, stream: torch.Stream) -> None:
    with contextlib.suppress(RuntimeError):  # it has no memory of its own, as inside `vmap`
        for part in [tensor] if tensor.layout is torch.strided else sparse_components(tensor):
            keep_for(recordable(part), stream)
            named_storages.add(part.untyped_storage())


def _objects_in(value: object, keys: Sequence[Any], stream: torch.Stream) -> Iterable[Any]:
    """Those of the glance, and those of a search if one is due. That is timed with what the caller does."""
    glance = _Walk(_GLANCE_OBJECTS, keys)
    found = list(reachable(value, glance.contents))
    yield from found
    if glance.whole:
        return
    modules = {(id(each), stream): each for each in found if issubclass(type(each), torch.nn.Module)}
    start, busy_since = time.monotonic(), time.thread_time()
    if start < _next_search.get((id(value), stream), 0) and all(key in _searched_modules for key in modules):
        return
    yield from reachable(value, _Walk(_MOST_OBJECTS, None).contents)
    _searched_modules.update(modules)
    for key, due in list(_next_search.items()):
        if due < start:
            _next_search.pop(key, None)
    _next_search[id(value), stream] = start + (time.thread_time() - busy_since) / _SEARCH_SHARE


class _Walk:
    """Gives at most `budget` objects. With `keys`, it leaves out the other entries of long containers."""

    def __init__(self, budget: int, keys: Sequence[Any] | None) -> None:
        self._budget, self._keys = budget, keys
        self.whole = True

    def contents(self, item: Any) -> list[object]:
        if issubclass(type(item), torch.Tensor):
            return [item.grad] if type(item) in _PLAIN and item.is_leaf else []
        if not self._budget:
            self.whole = False
            return []
        found = [
            each
            for each in itertools.islice(self._entries(item), _MOST_OBJECTS)
            if (kind := type(each)) not in ATOMS and (kind not in _MAY_BE_EMPTY or each)
        ]
        self.whole &= len(found) <= self._budget
        del found[self._budget :]
        self._budget -= len(found)
        return found

    def _entries(self, item: Any) -> Iterable[Any]:
        if self._keys is None or not issubclass(type(item), _CONTAINERS):
            return contents_of(item)
        base = next(each for each in _CONTAINERS if issubclass(type(item), each))  # to run no user's method
        if base.__len__(item) <= _LONG:
            return contents_of(item)
        self.whole, found = False, []
        for key in [*self._keys, *([] if base is dict else range(-_END, _END))]:
            with contextlib.suppress(IndexError, TypeError):
                found.append(dict.get(item, key) if base is dict else base.__getitem__(item, key))
        if base is dict:
            with contextlib.suppress(RuntimeError):  # another thread has changed it
                found += itertools.islice(dict.values(item), _END)
                found += itertools.islice(reversed(dict.values(item)), _END)
        return found
