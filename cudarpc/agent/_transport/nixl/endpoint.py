"""A worker's NIXL agent, with its pool of registered memory and the thread that reads from peers."""

import contextlib
import ctypes
import functools
import mmap
import os
import queue
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from cudarpc._base import _torch
from cudarpc._base.errors import log_exception
from cudarpc._base.leases import Leases
from cudarpc._base.reentry import service
from cudarpc._base.threads import start_thread
from cudarpc._base.timed_queue import TimedQueue
from cudarpc._devices import cuda_runtime
from cudarpc._devices.discovery import bytes_of
from cudarpc._devices.faults import never_free
from cudarpc._devices.ring_ends import PROGRESS_BYTES
from cudarpc._native.core import NixlAgent, NixlRequest
from cudarpc.agent._transport.nixl import library

SEGMENTS = {"cpu": 0, "cuda": 1}
"""NIXL's number for the memory of each type of device."""

_IN_PROGRESS = 1
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.00005, 0.1

Task = Generator[None, None, None]
"""Work for the thread. It yields whenever it has to wait for NIXL."""


class MemoryRange(NamedTuple):
    """Some registered memory, here or on a peer."""

    segment: int
    device_index: int
    address: int
    size: int

    def part(self, offset: int, size: int) -> "MemoryRange":
        if offset + size > self.size:
            raise ValueError(f"{size} bytes at {offset} of a block of {self.size}")
        return self._replace(address=self.address + offset, size=size)


class RegisteredBlock(NamedTuple):
    """Registered memory. It returns to the pool when `memory` and all its views are gone."""

    memory: torch.Tensor
    span: MemoryRange


class Endpoint:
    """This process's NIXL agent and its registered memory. Whoever makes one must call `stop`.

    Registered memory is not freed before then, since over TCP a late read of it would crash this process.
    """

    def __init__(self, address: str) -> None:
        self._agent: NixlAgent | None
        self._agent, self.listeners = library.start_agent(address)
        self._memory: list[tuple[MemoryRange, object]] = self._agent.memory
        self._progress_pages: list[RegisteredBlock] = []
        self._progress_offset = mmap.PAGESIZE
        self._leases: defaultdict[tuple[torch.device, int], Leases[int]] = defaultdict(Leases)
        self._registering = threading.RLock()
        self._arrivals: TimedQueue[Task | None] = TimedQueue()
        self._thread = start_thread("cudarpc-nixl", self._run)
        _endpoints.add(self)

    def take(self, device: torch.device, size: int) -> RegisteredBlock:
        leases = self._leases[device, size]
        if (number := leases.take()) is None:
            number = self._register(device, size)
        span, owner = self._memory[number]
        holder: Any
        if isinstance(owner, mmap.mmap):
            holder = np.frombuffer(owner, np.uint8)
            memory = torch.from_numpy(holder)
        else:
            memory = bytes_of(_torch.storage_at(span.address, device, size))
            holder = memory.untyped_storage()
            holder.owner = owner  # which must outlive it, even past `stop`
        leases.lend(number, holder)
        return RegisteredBlock(memory, span)

    def new_progress(self) -> tuple[RegisteredBlock, int]:
        """A page, and the offset of zeros for a ring's progress. A peer may write late, so none is reused."""
        with self._registering:
            if self._progress_offset == mmap.PAGESIZE:
                self._progress_pages.append(page := self.take(torch.device("cpu"), mmap.PAGESIZE))
                page.memory.numpy().fill(0)
                self._progress_offset = 0
            self._progress_offset += PROGRESS_BYTES
            return self._progress_pages[-1], self._progress_offset - PROGRESS_BYTES

    def agent(self) -> NixlAgent:
        """Whoever uses its handle keeps it meanwhile."""
        if (agent := self._agent) is None:
            raise ConnectionError("NIXL has been stopped")
        return agent

    def metadata(self, *blocks: MemoryRange) -> list[bytes]:
        """What a peer needs in order to connect, and to reach each of `blocks`, which are whole."""
        agent, found = self.agent(), []
        for block in (None, *blocks):
            data, size = ctypes.c_void_p(), ctypes.c_size_t()
            with _registration(block) as listed:
                library.call(
                    "get_local_partial_md", agent.handle, listed, *map(ctypes.byref, (data, size)), None
                )
            found.append(library.taken(data, size.value))
        return found

    def meet(self, metadata: bytes) -> bytes:
        """Returns the name of the peer's agent."""
        agent, name = self.agent(), ctypes.c_void_p()
        library.call("load_remote_md", agent.handle, metadata, len(metadata), ctypes.byref(name))
        return library.taken(name)

    def forget(self, peer: bytes) -> None:
        agent = self.agent()
        library.call("invalidate_remote_md", agent.handle, peer)

    def read(self, peer: bytes, source: MemoryRange, target: MemoryRange) -> Task:
        """Read a peer's memory. Nothing can stop that, so the caller keeps `target` until it has ended."""
        request = NixlRequest(self.agent(), target, source, peer)
        try:
            while request.status == _IN_PROGRESS:
                yield
                request.poll()
            if request.status:
                raise library.error_of("read", request.status)
        finally:
            del request  # or a traceback would keep the agent

    def start(self, task: Task) -> None:
        self._arrivals.put(task)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()
        self.listeners = []
        self._memory, self._agent = [], None

    def _register(self, device: torch.device, size: int) -> int:
        owner: Any
        if device.type == "cpu":
            owner = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            address = np.frombuffer(owner, np.uint8).ctypes.data
        else:  # not from torch's allocator, whose expandable segments a network card cannot map
            owner, _ = cuda_runtime.export_memory(device, size)
            address = owner.data_ptr()
        span = MemoryRange(SEGMENTS[device.type], device.index or 0, address, size)
        agent = self.agent()
        with _registration(span) as listed:
            library.call("register_mem", agent.handle, listed, None)
        with self._registering:
            agent.memory.append((span, owner))
            return len(agent.memory) - 1

    def _run(self) -> None:
        service.serving = True
        tasks: list[Task] = []
        last_news = time.monotonic()
        while True:
            # NIXL tells of no completion. The longer a read has taken, the less often it is looked at.
            pause = min(_POLL_SECONDS + (time.monotonic() - last_news) / 16, _LONGEST_POLL_SECONDS)
            try:
                task = self._arrivals.get(timeout=pause if tasks else None)
            except queue.Empty:
                pass
            else:
                if task is None:
                    break
                tasks.append(task)
                last_news = time.monotonic()
                del task
            count, tasks = len(tasks), list(filter(_step, tasks))
            if len(tasks) < count:
                last_news = time.monotonic()
        while tasks:
            _guarded(tasks.pop().close)


@contextlib.contextmanager
def _registration(block: MemoryRange | None) -> Iterator[Any]:
    with library.made("reg_dlist", block.segment if block else SEGMENTS["cpu"]) as listed:
        if block:
            library.call("reg_dlist_add_desc", listed, block.address, block.size, block.device_index, None, 0)
        yield listed


def _step(task: Task) -> bool:
    """Run `task` to its next wait. False if it has ended."""
    return _guarded(functools.partial(next, task, False)) is None


def _guarded(action: Callable[[], object]) -> object:
    try:
        return action()
    except Exception:
        log_exception("A NIXL transfer failed")
        return False


_endpoints: weakref.WeakSet[Endpoint] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    """Freeing an agent waits for its threads, which a child does not have."""
    placeholder = os.open(os.devnull, os.O_RDWR)
    for endpoint in list(_endpoints):
        never_free(endpoint._agent)
        while endpoint.listeners:
            os.dup2(placeholder, endpoint.listeners.pop(), inheritable=False)
    os.close(placeholder)


os.register_at_fork(after_in_child=_after_fork_in_child)
