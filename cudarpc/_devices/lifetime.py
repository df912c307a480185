"""Keeps device memory from being reused while a stream may still use it.

That is `record_stream`, with its two gaps closed. It does nothing on memory that torch does not own. And
it makes the allocator record an event when the memory is freed, inside a C++ destructor, where an error
aborts the process. After a device-side assert, and in a forked child, every CUDA call is an error.
"""

import atexit
import contextlib
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable

import torch

from cudarpc._base import _torch
from cudarpc._devices.captures import is_captured, is_idle, is_nvidia, outside_capture, tolerate
from cudarpc._devices.events import Event, native_stream
from cudarpc._devices.faults import never_free, on_fatal
from cudarpc._native.core import finalize_uninterrupted

_guarded: dict[int, "weakref.ref[torch.UntypedStorage]"] = {}
"""The CUDA storages that have had `record_stream`, by the address of their C++ object."""
_foreign_users: "weakref.WeakKeyDictionary[torch.UntypedStorage, set[torch.Stream]]" = (
    weakref.WeakKeyDictionary()
)
_retired: deque[tuple[object, list[Event]]] = deque()
"""Memory that has been let go of, and the events after which it may be reused."""
_cache_is_off = False


def keep_for(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Once `tensor` is freed, its memory is not reused before the work then queued on `stream` is done."""
    tolerate(stream.device)
    tensor.record_stream(stream)
    storage = tensor.untyped_storage()
    if not storage.resizable():
        _keep_foreign_for(storage, stream)
    elif tensor.is_cuda:
        _guard_free(storage)


def retire(memory: object, streams: Iterable[torch.Stream]) -> None:
    """Hold `memory`, which is not torch's, until `release_retired` finds the streams' present work done."""
    if events := [Event(stream) for stream in streams if _has_work(stream)]:
        _retired.append((memory, events))


def _has_work(stream: torch.Stream) -> bool:
    captured = is_nvidia(stream.device) and is_captured(native_stream(stream).cuda_stream)
    return not (captured or is_idle(stream))


def release_retired() -> None:
    """Takes no lock, because memory may be freed at any point of any thread."""
    for _ in range(len(_retired)):
        with contextlib.suppress(IndexError, RuntimeError):  # another thread was first, or the device failed
            entry = _retired.popleft()
            if not all(event.query() for event in entry[1]):
                _retired.append(entry)


def wait_when_freed(owner: object, synchronize: Callable[..., object], *args: object) -> None:
    """Freeing `owner` blocks the host in `synchronize(*args)`."""
    weakref.finalize(owner, _unless_failed, synchronize, *args).atexit = False


def _unless_failed(synchronize: Callable[..., object], *args: object) -> None:
    with contextlib.suppress(RuntimeError):  # the device has failed, or this is a forked child
        synchronize(*args)


def _keep_foreign_for(storage: torch.UntypedStorage, stream: torch.Stream) -> None:
    users = _foreign_users.setdefault(storage, set())
    if stream not in users:
        users.add(stream)
        wait_when_freed(storage, outside_capture, stream, stream.synchronize)


class _Guard(weakref.ref[torch.UntypedStorage]):
    """A weak reference to a storage, and the address of the C++ object, which outlives it by a moment."""

    __slots__ = ("address",)
    address: int


def _guard_free(storage: torch.UntypedStorage) -> None:
    address = _torch.storage_address(storage)
    if address not in _guarded:
        guard = _Guard(storage, functools.partial(finalize_uninterrupted, _free))
        guard.address = address
        _guarded.setdefault(address, guard)
        if _cache_is_off:
            never_free(storage)


def _free(guard: _Guard) -> None:
    """Free the memory just before its destructor would, here where an error can be caught."""
    del _guarded[guard.address]
    with contextlib.suppress(RuntimeError):
        # The count guards against a torch that lets the Python object go before the last tensor.
        if _torch.storage_use_count(guard.address) == 1 and _torch.owns_cuda_memory(guard.address):
            _torch.free_cuda_memory(guard.address)


def _keep_all() -> None:
    """Leak every guarded storage: after a fork the allocator may be locked, and at exit the guards gone."""
    for guard in list(_guarded.values()):
        never_free(guard())


def _bypass_allocator() -> None:
    """After a fatal error, the allocator raises once as it polls such an event, and crashes the next time.

    With its cache off, every allocation raises CUDA's error instead.
    """
    global _cache_is_off
    _cache_is_off = True
    _keep_all()  # `_free` works only with the cache on
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # another allocator is in use
            torch.cuda.memory.caching_allocator_enable(False)


on_fatal.append(_bypass_allocator)
os.register_at_fork(after_in_child=_keep_all)
atexit.register(_keep_all)
