"""A worker's NIXL agent, with its pool of registered memory and the thread that reads from peers."""

import functools
import mmap
import os
import queue
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator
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
from cudarpc.agent._transport.nixl import library

SEGMENTS = {"cpu": "DRAM_SEG", "cuda": "VRAM_SEG"}
"""NIXL's name for the memory of each type of device."""

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.00005, 0.1

Task = Generator[None, None, None]
"""Work for the thread. It yields whenever it has to wait for NIXL."""


class MemoryRange(NamedTuple):
    """Some registered memory, here or on a peer."""

    segment: str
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
        self._bindings = library.load()
        self._agent, self.listeners = library.start_agent(self._bindings, address)
        self._memory: list[tuple[MemoryRange, object]] = []
        self._leases: defaultdict[tuple[torch.device, int], Leases[int]] = defaultdict(Leases)
        self._registering = threading.Lock()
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

    def metadata(self, span: MemoryRange) -> bytes:
        """What a peer needs in order to read `span`, which is a whole block."""
        return self._agent.getLocalPartialMD(self._registration(span), True)  # type: ignore[no-any-return]

    def meet(self, metadata: bytes) -> str:
        """Returns the name of the peer's agent."""
        return self._agent.loadRemoteMD(metadata).decode()  # type: ignore[no-any-return]

    def forget(self, peer: str) -> None:
        self._agent.invalidateRemoteMD(peer)

    def read(self, peer: str, source: MemoryRange, target: MemoryRange) -> Task:
        """Read a peer's memory. Nothing can stop that, so the caller keeps `target` until it has ended."""
        bindings = self._bindings
        ours, theirs = (
            bindings.nixlXferDList(
                getattr(bindings, span.segment), [(span.address, span.size, span.device_index)]
            )
            for span in (target, source)
        )
        request = self._agent.createXferReq(bindings.NIXL_READ, ours, theirs, peer)
        try:
            status = self._agent.postXferReq(request)
            while status == bindings.NIXL_IN_PROG:
                yield
                status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)

    def start(self, task: Task) -> None:
        self._arrivals.put(task)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()
        self.listeners = []
        self._agent = None  # first, so that nothing touches the memory any more
        self._memory = []

    def _register(self, device: torch.device, size: int) -> int:
        owner: Any
        if device.type == "cpu":
            owner = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            address = np.frombuffer(owner, np.uint8).ctypes.data
        else:  # not from torch's allocator, whose expandable segments a network card cannot map
            owner, _ = cuda_runtime.export_memory(device, size)
            address = owner.data_ptr()
        span = MemoryRange(SEGMENTS[device.type], device.index or 0, address, size)
        self._agent.registerMem(self._registration(span))
        with self._registering:
            self._memory.append((span, owner))
            return len(self._memory) - 1

    def _registration(self, span: MemoryRange) -> Any:
        entry = (span.address, span.size, span.device_index, "")
        return self._bindings.nixlRegDList(getattr(self._bindings, span.segment), [entry])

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
