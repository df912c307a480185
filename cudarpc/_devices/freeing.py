"""Makes it safe to free a tensor that a handler, a callback or a generator may be using.

The allocator gives freed memory straight back to the stream that allocated it, while the kernels of other
streams may have yet to read it. Nothing says which tensors a handler uses, but it can share only those that
were there when it began, or that another thread has made. When one of those is freed, its memory is kept for
the handler's streams. No stream waits, and temporaries are reused at once.
"""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._devices import cupy_arrays
from cudarpc._devices.captures import is_capturing, is_idle
from cudarpc._devices.discovery import bytes_of, recordable, sparse_components
from cudarpc._devices.lifetime import keep_for, release_retired, retire
from cudarpc._native.core import advance_release_clock, watch_instances, watch_tensors
from cudarpc._tensors import is_wrapper


class _Use:
    """A stream that has, or may get, work of the user's code."""

    __slots__ = ("began", "device", "stream", "thread")

    def __init__(self, stream: torch.Stream, began: int) -> None:
        self.stream, self.device, self.began = stream, stream.device, began
        self.thread: int | None = threading.get_ident()
        """None once the code has returned."""


_uses: set[_Use] = set()
_latest_ended: dict[torch.Stream, _Use] = {}


def begin_use(streams: Iterable[torch.Stream]) -> list[_Use]:
    """The user's code is about to run on this thread, and on `streams`, which must be ours."""
    _watch(cupy_arrays.array_type())
    release_retired()
    now = advance_release_clock()
    _uses.update(uses := [_Use(stream, now) for stream in streams])
    return uses


def begin_again() -> None:
    """After a wait on this thread, so that its code may also use what was made meanwhile."""
    now, thread = advance_release_clock(), threading.get_ident()
    for use in list(_uses):
        if use.thread == thread:
            use.began = now


def end_use(uses: list[_Use]) -> None:
    """Each stream is remembered once, until it is found idle."""
    for use in uses:
        use.thread = None
        earlier, _latest_ended[use.stream] = _latest_ended.get(use.stream), use
        if earlier is not None:
            use.began = max(use.began, earlier.began)
            _uses.discard(earlier)


@functools.cache
def _watch(array_type: type | None) -> None:
    _torch.skip_frames(_on_release, recursive=True)
    watch_tensors(_uses, _on_release)
    if array_type is not None:
        watch_instances(array_type)


def _on_release(owner: Any, birth: int, made_here: bool) -> None:
    if isinstance(owner, torch.UntypedStorage):  # it is being resized
        if not (_streams_using(owner.device, birth, made_here) and owner.nbytes()) or _torch.is_tracing():
            return
        with _torch.DisableTorchDispatch():
            owner = bytes_of(owner)
    is_tensor = isinstance(owner, torch.Tensor)
    if is_wrapper(owner) or _torch.is_tracing() if is_tensor else owner.data is None:
        return  # the tensors inside a wrapper are freed in their turn
    with _torch.DisableTorchDispatch(), contextlib.suppress(RuntimeError):  # no memory, as inside `vmap`
        device = owner.device if is_tensor else cupy_arrays.device_of(owner)
        # A graph's own memory must have no events, or `torch.compile` could not take a checkpoint of it.
        if not (streams := _streams_using(device, birth, made_here)) or is_capturing(device):
            return
        if not is_tensor:
            return retire(owner.data, streams)
        for part in [owner] if owner.layout is torch.strided else sparse_components(owner):
            if not (storage := part.untyped_storage()).resizable():  # torch does not own it
                retire(storage, streams)
            elif storage.nbytes():
                for stream in streams:
                    keep_for(recordable(part), stream)


def _streams_using(device: torch.device, birth: int, made_here: bool) -> set[torch.Stream]:
    streams, thread = set(), threading.get_ident()
    for use in list(_uses):
        if use.device == device and (birth < use.began or (use.thread == thread and not made_here)):
            if use.thread is None and not _is_in_use(use.stream) and is_idle(use.stream):
                _uses.discard(use)
            else:
                streams.add(use.stream)
    return streams


def _is_in_use(stream: torch.Stream) -> bool:
    """Such a stream may be capturing a graph, which a poll would invalidate."""
    return any(use.thread is not None and use.stream == stream for use in list(_uses))


os.register_at_fork(after_in_child=_uses.clear)
atexit.register(_uses.clear)
