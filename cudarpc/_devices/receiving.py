"""Device bytes on their way in: from the chunks that arrive, through slots, into buffers on the devices."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from cudarpc._base.errors import RpcError
from cudarpc._base.threads import ThreadRefusedError
from cudarpc._devices import slots
from cudarpc._devices.copy_thread import CopyThread
from cudarpc._devices.discovery import span
from cudarpc._devices.events import Event
from cudarpc._devices.faults import transfer_error
from cudarpc._devices.slots import BorrowedSlot, pinned_ring
from cudarpc._devices.unpacking import (
    DevicesAndSizes,
    OnDevices,
    OnHost,
    Pack,
    Received,
    allocate,
    not_reached,
)

Chunk = bytes | bytearray | memoryview | BorrowedSlot
"""The next bytes of a transfer."""


class IncomingTransfer:
    """The bytes of the tensors in `layout`, as they reach `worker`. `ended` gets the outcome, once."""

    def __init__(
        self, worker: str, layout: DevicesAndSizes, ended: Callable[[Received | RpcError], None]
    ) -> None:
        self.worker = worker
        self.layout = layout
        self.size = self.unreceived = sum(size for _, size in layout)
        self.devices = {device for device, _ in layout if device.type != "cpu"}
        self.packs: list[Pack] = []
        self.unfilled: deque[torch.Tensor] = deque()
        self.last_copies: dict[torch.device, Event] = {}
        self.over = False
        self._ended = ended

    def end(self, outcome: Received | Exception) -> None:
        self.over, self.packs, self.unfilled, self.last_copies = True, [], deque(), {}
        failed = isinstance(outcome, Exception)
        self._ended(transfer_error(outcome, not_reached(self.worker)) if failed else outcome)  # type: ignore[arg-type]


class _CopyFromSlot(NamedTuple):
    """A chunk on its way out of a slot."""

    source: torch.Tensor  # a borrowed slot stays mapped while this lives
    give_back: Callable[[], None]
    done: list[Event]


class Receiver(CopyThread[tuple[IncomingTransfer, Chunk | RpcError]]):
    """The thread that copies incoming transfers. A device error fails its transfer and not the thread."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = pinned_ring()
        self._from_pinned: deque[_CopyFromSlot] = deque()
        self._from_borrowed: deque[_CopyFromSlot] = deque()

    def add(self, transfer: IncomingTransfer, chunk: Chunk | RpcError) -> bool:
        """Take what came next for `transfer`, or the error that ends it. Says whether that was its end."""
        if isinstance(chunk, RpcError):
            transfer.unreceived = 0
        elif isinstance(chunk, BorrowedSlot):
            transfer.unreceived -= len(chunk.data)
        elif len(chunk) == transfer.size <= slots.SMALL_SLOT_BYTES and not transfer.over:
            transfer.end(OnHost(transfer.worker, transfer.layout, chunk))
            return True
        else:
            transfer.unreceived -= len(chunk)
        try:
            self._enqueue((transfer, chunk))
        except ThreadRefusedError as error:
            if isinstance(chunk, BorrowedSlot):
                chunk.give_back()
            if not transfer.over:
                transfer.end(chunk if isinstance(chunk, RpcError) else error)
        return transfer.unreceived <= 0

    def _has_work(self) -> bool:
        return bool(self._arrivals or self._from_borrowed)

    def _awaited(self) -> Iterator[Event]:
        for copies in (self._from_borrowed, self._from_pinned if self._arrivals else ()):
            if copies:
                yield from copies[0].done

    def _forget_work(self) -> None:
        self._from_pinned.clear()
        self._from_borrowed.clear()

    def _step(self) -> bool:
        progressed = _reclaim(self._from_borrowed)
        if not self._arrivals or not (self._pinned.has_free() or _reclaim(self._from_pinned)):
            return progressed
        transfer, chunk = self._arrivals.popleft()
        if transfer.over:
            if isinstance(chunk, BorrowedSlot):
                chunk.give_back()
        elif isinstance(chunk, RpcError):
            transfer.end(chunk)
        else:
            try:
                self._take(transfer, chunk)
            except Exception as error:
                transfer.end(error)
            else:
                if not transfer.unfilled:
                    transfer.end(OnDevices(transfer.worker, transfer.packs, [*transfer.last_copies.values()]))
        return True

    def _take(self, transfer: IncomingTransfer, chunk: Chunk) -> None:
        if isinstance(chunk, BorrowedSlot):
            self._from_borrowed.append(copy := _CopyFromSlot(chunk.data, chunk.give_back, []))
            self._allocate(transfer)
            self._fill(transfer, copy.source, copy.done)
            return
        self._allocate(transfer)
        if not transfer.devices:
            self._fill(transfer, torch.frombuffer(chunk, dtype=torch.uint8), [])
            return
        slot = self._pinned.take()
        give_back = functools.partial(self._pinned.give_back, slot)
        try:
            source = self._pinned.memory(slot)[: len(chunk)]
        except Exception:
            give_back()
            raise
        self._from_pinned.append(copy := _CopyFromSlot(source, give_back, []))
        np.copyto(source.numpy(), np.frombuffer(chunk, np.uint8))
        self._fill(transfer, source, copy.done)

    def _allocate(self, transfer: IncomingTransfer) -> None:
        if not transfer.packs:
            for device in transfer.devices:
                self._use_stream(device)
            transfer.packs = allocate(transfer.layout)
            transfer.unfilled.extend(buffer for buffer, _ in transfer.packs if len(buffer))

    def _fill(self, transfer: IncomingTransfer, source: torch.Tensor, done: list[Event]) -> None:
        written, start = set(), 0
        while start < len(source):
            target = transfer.unfilled.popleft()
            count = min(len(target), len(source) - start)
            if count < len(target):
                transfer.unfilled.appendleft(span(target, count, len(target) - count))
            span(target, 0, count).copy_(span(source, start, count), non_blocking=True)
            written.add(target.device)
            start += count
        for device in written & transfer.devices:
            transfer.last_copies[device] = event = Event(self._streams[device])
            done.append(event)


def _reclaim(copies: deque[_CopyFromSlot]) -> bool:
    """Give back the slots whose copies have ended, and say whether there were any."""
    before = len(copies)
    while copies and all(event.ended() for event in copies[0].done):
        copies.popleft().give_back()
    return len(copies) < before
