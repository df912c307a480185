"""The registered memory that two workers show each other, and the reads of it.

A worker that has lost its peer gives that memory to others. But the peer may only have been frozen, and
read on. So the memory comes with a lease: a random word, which its owner wipes when the lane ends. Bytes
count only if the word is still there after they have been read. A ring of device memory has a copy of it
beside its progress, so that one read gets both.
"""

import contextlib
import itertools
import mmap
import secrets
import sys
import time
from collections.abc import Callable, Iterator

import torch

from cudarpc._base.errors import describe
from cudarpc._base.reentry import tracked_lock
from cudarpc._devices.ring_ends import PROGRESS_BYTES
from cudarpc._native.core import RemoteRing
from cudarpc._proto.worker_pb2 import NixlBlock
from cudarpc.agent._transport.nixl import library
from cudarpc.agent._transport.nixl.endpoint import Endpoint, MemoryRange, RegisteredBlock, Task

CPU = torch.device("cpu")
READ_SECONDS = 30.0
"""A slot takes milliseconds. After this long, UCX cannot reach a peer that our own connections can."""

_OVERDUE = -100
_TAKEN_BACK = "it has taken its memory back"
_LEASE_IN_PROGRESS = slice(16, 24)
_WORD = 8
_WORDS = mmap.PAGESIZE // _WORD


class MirroredBlock:
    """A peer's block, and one of ours into whose same places its bytes are read."""

    def __init__(self, offer: NixlBlock, block: RegisteredBlock) -> None:
        self.offer = offer
        self.block = block
        self.source = MemoryRange(offer.segment, offer.device_index, offer.address, offer.size)
        self.met = False


class Channel:
    """One lane's share of the endpoint. It has no memory until the first large message."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = tracked_lock()
        self._closed = False
        self._lent: list[RegisteredBlock] = []
        self._lease = secrets.token_bytes(_WORD)
        self._page: RegisteredBlock | None = None
        """Our lease, and then room for copies of the peer's."""
        self._copies = itertools.cycle(range(1, _WORDS))
        self._progresses: list[memoryview] = []
        self._peer = b""
        self._reading: list[None] = []

    def lend(self, device: torch.device, size: int) -> tuple[torch.Tensor, NixlBlock]:
        """A block, and the offer with which the peer can read it."""
        page, block = self._lease_page(), self._endpoint.take(device, size)
        with self._lock:
            self._require_open()
            self._lent.append(block)
        span = block.span
        return block.memory, NixlBlock(
            metadata=self._endpoint.metadata(page.span, span),
            segment=span.segment,
            device_index=span.device_index,
            address=span.address,
            size=span.size,
            lease_address=page.span.address,
            lease=self._lease,
        )

    def lend_progress(self, offer: NixlBlock) -> memoryview:
        """Memory for the progress of the ring in `offer`, which is told where that is."""
        page, offset = self._endpoint.new_progress()
        offer.metadata.append(self._endpoint.metadata(page.span)[-1])
        offer.progress_address = page.span.address + offset
        progress = page.memory.numpy().data[offset : offset + PROGRESS_BYTES]
        with self._lock:
            self._require_open()
            progress[_LEASE_IN_PROGRESS] = self._lease
            self._progresses.append(progress)
        return progress

    @contextlib.contextmanager
    def reading_ring(
        self, mirror: MirroredBlock, page: RegisteredBlock, failed: Callable[[str], None]
    ) -> Iterator[RemoteRing]:
        """For one move out of the peer's ring. `page` is ours, for its progress."""
        offer = mirror.offer
        theirs = page.span._replace(address=offer.progress_address)
        spans = mirror.block.span, mirror.source, page.span, theirs
        lease = int.from_bytes(offer.lease, sys.byteorder)
        remote = RemoteRing(self._endpoint.agent(), self._peer, *spans, lease, READ_SECONDS)
        with self._lock:
            self._require_open()
            self._reading.append(None)
        try:
            yield remote
        finally:
            if remote.lease_ended:
                failed(_TAKEN_BACK)
            elif status := remote.status:
                failed(_overdue() if status == _OVERDUE else str(library.error_of("transfer", status)))
            if remote.is_under_way():
                self._endpoint.start(self._outlast(remote, mirror, page))
            else:
                self._reading.pop()

    def _outlast(self, remote: RemoteRing, *_memory: object) -> Task:
        while remote.is_under_way():
            yield
        self._reading.pop()

    def mirror(self, offer: NixlBlock, device: torch.device) -> MirroredBlock:
        return MirroredBlock(offer, self._endpoint.take(device, offer.size))

    def read(self, mirror: MirroredBlock, offset: int, size: int, done: Callable[[str | None], None]) -> None:
        """Start to read. On the endpoint's thread, `done` gets None, or else the reason why it failed."""
        self._endpoint.start(self._read(mirror, offset, size, done))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._page is not None:
                _words(self._page, 0)[:] = bytes(_WORD)
            for progress in self._progresses:
                progress[_LEASE_IN_PROGRESS] = bytes(_WORD)
            self._lent, self._page, self._progresses = [], None, []
        self._endpoint.start(self._forget_peer())

    def _lease_page(self) -> RegisteredBlock:
        with self._lock:
            self._require_open()
            if self._page is None:
                self._page = self._endpoint.take(CPU, mmap.PAGESIZE)
                _words(self._page, 0)[:] = self._lease
            return self._page

    def _require_open(self) -> None:
        if self._closed:
            raise ConnectionError("the lane has closed")

    def _read(
        self, mirror: MirroredBlock, offset: int, size: int, done: Callable[[str | None], None]
    ) -> Task:
        deadline, failure = time.monotonic() + READ_SECONDS, None
        overdue = False
        self._reading.append(None)
        try:
            for _ in self._read_under_lease(mirror, offset, size):
                if not overdue and time.monotonic() > deadline:
                    overdue = True
                    done(_overdue())
                yield
        except Exception as error:
            failure = describe(error)
        finally:
            self._reading.pop()
        if not overdue:
            done(failure)

    def _read_under_lease(self, mirror: MirroredBlock, offset: int, size: int) -> Task:
        page, offer, index = self._lease_page(), mirror.offer, next(self._copies)
        if not mirror.met:
            for metadata in offer.metadata:
                self._peer = self._endpoint.meet(metadata)
            mirror.met = True
        source, target = mirror.source.part(offset, size), mirror.block.span.part(offset, size)
        yield from self._endpoint.read(self._peer, source, target)
        _words(page, index)[:] = bytes(_WORD)
        theirs = page.span._replace(address=offer.lease_address, size=_WORD)
        yield from self._endpoint.read(self._peer, theirs, page.span.part(index * _WORD, _WORD))
        if _words(page, index) != offer.lease:
            raise ConnectionError(_TAKEN_BACK)

    def _forget_peer(self) -> Task:
        while self._reading:
            yield
        if self._peer:
            with contextlib.suppress(Exception):  # NIXL forgets by itself a peer whose connection has failed
                self._endpoint.forget(self._peer)


def _overdue() -> str:
    return f"it took over {READ_SECONDS:g} s. Does a firewall block UCX's port?"


def _words(page: RegisteredBlock, index: int) -> memoryview:
    return page.memory.numpy().data[index * _WORD : (index + 1) * _WORD]
