"""Chooses the streams on which handlers, callbacks and collectives run.

Each stream that is used costs memory. Torch's allocator and CuPy's keep freed blocks for each stream, and
cuBLAS keeps a workspace for each pair of a thread and a stream. Yet work that shares a stream waits in line.

- Work that comes one piece at a time takes the first free one of three shared streams, on whichever thread.
- While pieces overlap, each thread prefers a stream of its own, so that it needs only one workspace.
- Either falls back on the other kind. With all four busy the device has plenty to do, and the work queues.
- A thread with its own stream should not end: its cuBLAS handle would pass to a thread with another.
- References keep one stream each. They share three, and more are made only when those are busy.
"""

import math
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._devices.captures import is_idle
from cudarpc._devices.freeing import begin_use, end_use
from cudarpc._devices.streams import StreamGuard, own_stream

_FEW_STREAMS = 3
_RECENT_SECONDS = 1.0
_MOST_STREAMS = 32


class _PoolEntry:
    """A stream of a pool."""

    def __init__(self, stream: torch.Stream) -> None:
        self.stream = stream
        self.owners: weakref.WeakSet[StreamOwner] = weakref.WeakSet()
        """The threads and references that keep this stream for later work."""
        self.users: list[StreamOwner] = []
        """The threads and references that are queuing work on this stream now."""
        self.claimed_at = -math.inf


_Pools = defaultdict[torch.device, list[_PoolEntry]]
_shared_pools: _Pools = defaultdict(list)
_thread_pools: _Pools = defaultdict(list)
_reference_pools: _Pools = defaultdict(list)
_overlap_seen: defaultdict[torch.device, float] = defaultdict(lambda: -math.inf)


class StreamOwner(ABC):
    """A thread or a reference, with the streams that it keeps."""

    def __init__(self) -> None:
        self._kept: _Pools = defaultdict(list)

    @abstractmethod
    def claim(self, device: torch.device) -> _PoolEntry:
        """A stream on `device`, among whose `users` this owner now is."""

    def _claim_free(self, entries: Iterable[_PoolEntry]) -> _PoolEntry | None:
        for entry in entries:
            # Claiming first and checking second needs no lock. At worst, two who come together both move on.
            entry.users.append(self)
            if entry.users.count(self) == len(entry.users) and is_idle(entry.stream):
                return entry
            entry.users.remove(self)
        return None

    def _claim_least_used(self, entries: list[_PoolEntry]) -> _PoolEntry:
        entry = min(entries, key=lambda each: (len(each.users), len(each.owners)))
        entry.users.append(self)
        return entry

    def _claim_new(self, pool: list[_PoolEntry], device: torch.device) -> _PoolEntry:
        if len(pool) >= _MOST_STREAMS:
            return self._claim_free(pool) or self._claim_least_used(pool)
        entry = _PoolEntry(own_stream(device))
        entry.users.append(self)
        pool.append(entry)
        return entry


class _ThreadStreams(StreamOwner):
    """A thread as an owner: it chooses between the shared streams and one of its own."""

    def claim(self, device: torch.device) -> _PoolEntry:
        now = time.monotonic()
        if self._overlaps(device, now):
            _overlap_seen[device] = now
        if now - _overlap_seen[device] < _RECENT_SECONDS:
            entry = self._claim_own(device) or self._claim_shared(device)
        else:
            entry = self._claim_shared(device) or self._claim_own(device)
        entry = entry or self._claim_least_used(self._kept[device] or _shared_pools[device])
        entry.claimed_at = now
        return entry

    def has_own(self) -> bool:
        return any(self._kept.values())

    def _overlaps(self, device: torch.device, now: float) -> bool:
        """A handler that has run for long, such as a training loop, does not count."""
        return any(
            entry.users and self not in entry.users and now - entry.claimed_at < _RECENT_SECONDS
            for pool in (_shared_pools[device], _thread_pools[device])
            for entry in pool
        )

    def _claim_shared(self, device: torch.device) -> _PoolEntry | None:
        pool = _shared_pools[device]
        entry = self._claim_free(pool)
        return self._claim_new(pool, device) if entry is None and len(pool) < _FEW_STREAMS else entry

    def _claim_own(self, device: torch.device) -> _PoolEntry | None:
        kept, pool = self._kept[device], _thread_pools[device]
        if kept:
            return self._claim_free(kept)
        entry = self._claim_free(each for each in pool if not each.owners)
        if entry is None and len(pool) >= _MOST_STREAMS - _FEW_STREAMS:
            return self._claim_free(pool)
        entry = entry or self._claim_new(pool, device)
        entry.owners.add(self)
        kept.append(entry)
        return entry


class ReferenceStreams(StreamOwner):
    """One stream on each device for all the calls on a reference, whichever threads run them."""

    def claim(self, device: torch.device) -> _PoolEntry:
        kept, pool = self._kept[device], _reference_pools[device]
        if not kept:
            few = sorted(pool[:_FEW_STREAMS], key=lambda each: len(each.owners))
            candidates = [*few, *pool[_FEW_STREAMS:]] if len(few) == _FEW_STREAMS else []
            entry = self._claim_free(candidates) or self._claim_new(pool, device)
            entry.owners.add(self)
            entry.users.remove(self)
            kept.append(entry)
        kept[0].users.append(self)  # of two first calls at once, the one that appended first decides
        return kept[0]


class _ThisThread(threading.local):
    """Each thread's owner, and the `PoolStreams` that it is inside."""

    def __init__(self) -> None:
        self.streams = _ThreadStreams()
        self.entered: list[PoolStreams] = []


thread_streams = _ThisThread()


class PoolStreams:
    """Makes a pool stream current on each of `devices`, and the device `device_index`, then restores all.

    The streams are those of `owner`, or else this thread's. Those in `given` are made current as well.
    A `brief` use does not keep others away from them. With `for_user`, the block runs the user's code.
    """

    def __init__(
        self,
        devices: Devices,
        device_index: int | None,
        owner: StreamOwner | None = None,
        given: Sequence[torch.Stream] = (),
        brief: bool = False,
        for_user: bool = False,
    ) -> None:
        self._devices = devices
        self._device_index = device_index
        self._owner = owner or thread_streams.streams
        self._given = given
        self._brief = brief
        self._for_user = for_user
        self._entries: list[_PoolEntry] | None = None
        self._claimed: list[_PoolEntry] = []

    def __enter__(self) -> None:
        if self._entries is None:
            self._entries = [self._owner.claim(device) for device in self._devices]
        else:  # entered again, it gives the same streams
            for entry in self._entries:
                entry.users.append(self._owner)
        self._guard = StreamGuard(
            [*self._given, *(each.stream for each in self._entries)], self._device_index
        )
        self._guard.__enter__()
        self._uses = begin_use(each.stream for each in self._entries) if self._for_user else []
        self._claimed = self._entries
        thread_streams.entered.append(self)
        if self._brief:
            self.release()

    def __exit__(self, *exc_info: object) -> None:
        thread_streams.entered.pop().release()
        end_use(self._uses)
        self._guard.__exit__(*exc_info)

    def release(self) -> None:
        """Let others claim the streams, although they stay current here."""
        claimed, self._claimed = self._claimed, []
        for entry in claimed:
            entry.users.remove(self._owner)


def release_pool_streams() -> None:
    """The user's code has returned. Say so before anyone hears of it, and the next call finds them free."""
    if entered := thread_streams.entered:
        entered[-1].release()


def on_pool_streams(
    devices: Devices, owner: StreamOwner | None = None, for_user: bool = False
) -> AbstractContextManager[None]:
    """`PoolStreams` on `devices`, if there are any, with the first as the current device."""
    return PoolStreams(devices, devices[0].index, owner, for_user=for_user) if devices else nullcontext()


def thread_keeps_streams() -> bool:
    """Whether this thread is one of the few, 29 on each device at most, that should stay while idle."""
    return thread_streams.streams.has_own()


def can_borrow(stream: torch.Stream) -> bool:
    """Whether another thread may queue a little work on `stream`, and would wait for nothing there.

    A stream that the user made will not do: by now it may be capturing a graph, or have been destroyed.
    """
    pools = (each[stream.device] for each in (_shared_pools, _thread_pools, _reference_pools))
    known = stream.stream_id == 0 or any(entry.stream == stream for pool in pools for entry in pool)
    return known and is_idle(stream)
