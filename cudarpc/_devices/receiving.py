"""Device bytes on their way in: from the chunks that arrive, through slots, into buffers on the devices."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from cudarpc._base.errors import RpcError
from cudarpc._base.threads import ThreadRefusedError
from cudarpc._devices import slots
from cudarpc._devices.captures import tolerate
from cudarpc._devices.copy_thread import CopyThread
from cudarpc._devices.discovery import span
from cudarpc._devices.events import Event
from cudarpc._devices.faults import transfer_error
from cudarpc._devices.ring_ends import ReceivingEnd, take_bytes
from cudarpc._devices.slots import pinned_ring
from cudarpc._devices.unpacking import (
    DevicesAndSizes,
    OnDevices,
    OnHost,
    Pack,
    Received,
    allocate,
    not_reached,
)


class InRing(NamedTuple):
    """Bytes that come through a shared ring. They must be taken out of it, come what may."""

    ring: ReceivingEnd
    size: int

    def discard(self) -> None:
        self.ring.submit(self.let_pass)

    def let_pass(self) -> None:
        """On the ring's thread."""
        with contextlib.suppress(RpcError):  # its sender has failed too
            self.ring.receive(self.size, [], None)


Chunk = bytes | bytearray | memoryview | InRing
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
        self.in_rings: list[None] = []
        """An item for each chunk that a ring's thread has yet to copy."""
        self.all_begun = self.over = False
        self._ended = [ended]

    def allocate(self) -> None:
        self.packs = allocate(self.layout)
        self.unfilled.extend(buffer for buffer, _ in self.packs if len(buffer))

    def end_if_whole(self) -> None:
        if self.all_begun and not self.in_rings:
            self.end(OnDevices(self.worker, self.packs, [*self.last_copies.values()]))

    def end(self, outcome: Received | Exception) -> None:
        """From any thread. The first outcome counts."""
        try:
            ended = self._ended.pop()
        except IndexError:
            return
        self.over, self.packs, self.unfilled, self.last_copies = True, [], deque(), {}
        ended(
            transfer_error(outcome, not_reached(self.worker)) if isinstance(outcome, Exception) else outcome
        )


class _CopyFromSlot(NamedTuple):
    """A chunk on its way out of a slot."""

    slot: int
    done: list[Event]


class Receiver(CopyThread[tuple[IncomingTransfer, Chunk | RpcError]]):
    """The thread that copies incoming transfers. A device error fails its transfer and not the thread."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = pinned_ring()
        self._copying: deque[_CopyFromSlot] = deque()

    def add(self, transfer: IncomingTransfer, chunk: Chunk | RpcError) -> bool:
        """Take what came next for `transfer`, or the error that ends it. Says whether that was its end."""
        if isinstance(chunk, RpcError):
            transfer.unreceived = 0
        elif isinstance(chunk, InRing):
            transfer.unreceived -= chunk.size
            if stream := self._stream_for_whole(transfer, chunk):
                chunk.ring.submit(functools.partial(_receive_whole, transfer, chunk, stream))
                return True
        elif len(chunk) == transfer.size <= slots.SMALL_SLOT_BYTES and not transfer.over:
            transfer.end(OnHost(transfer.worker, transfer.layout, chunk))
            return True
        else:
            transfer.unreceived -= len(chunk)
        try:
            self._enqueue((transfer, chunk))
        except ThreadRefusedError as error:
            if isinstance(chunk, InRing):
                chunk.discard()
            transfer.end(chunk if isinstance(chunk, RpcError) else error)
        return transfer.unreceived <= 0

    def discard(self, chunk: InRing) -> None:
        """Drop the bytes of a transfer that has failed, after those that came before them."""
        unwanted = IncomingTransfer("", (), lambda _: None)
        unwanted.over = True
        self.add(unwanted, chunk)

    def _stream_for_whole(self, transfer: IncomingTransfer, chunk: InRing) -> torch.Stream | None:
        """If `chunk` is all of `transfer` and overtakes nothing, it need not pass through this thread.

        Beside a busy Python thread, each thread on the way waits a switch interval for the GIL.
        """
        if chunk.size != transfer.size or len(transfer.devices) != 1 or transfer.over or self.busy():
            return None
        return self._streams.get(next(iter(transfer.devices)))

    def _has_work(self) -> bool:
        return bool(self._arrivals)

    def _awaited(self) -> Iterator[Event]:
        if self._copying:
            yield from self._copying[0].done

    def _forget_work(self) -> None:
        self._copying.clear()

    def _step(self) -> bool:
        if not self._arrivals or not (self._pinned.has_free() or self._reclaim()):
            return False
        transfer, chunk = self._arrivals.popleft()
        if isinstance(chunk, RpcError):
            transfer.end(chunk)
            return True
        try:
            if not transfer.over:
                self._take(transfer, chunk)
                transfer.all_begun = not transfer.unfilled
                transfer.end_if_whole()
            elif isinstance(chunk, InRing):
                chunk.discard()
        except Exception as error:
            transfer.end(error)
        return True

    def _take(self, transfer: IncomingTransfer, chunk: Chunk) -> None:
        if isinstance(chunk, InRing):
            try:
                self._allocate(transfer)
                runs = take_bytes(transfer.unfilled, chunk.size)
                stream = self._streams[runs[0].device]  # which they were allocated on
            except Exception:
                chunk.discard()
                raise
            transfer.in_rings.append(None)
            chunk.ring.submit(functools.partial(_receive_through, transfer, chunk, runs, stream))
            return
        self._allocate(transfer)
        if not transfer.devices:
            self._fill(transfer, torch.frombuffer(chunk, dtype=torch.uint8), [])
            return
        self._copying.append(copy := _CopyFromSlot(self._pinned.take(), []))
        source = self._pinned.memory(copy.slot)[: len(chunk)]
        np.copyto(source.numpy(), np.frombuffer(chunk, np.uint8))
        self._fill(transfer, source, copy.done)

    def _allocate(self, transfer: IncomingTransfer) -> None:
        if not transfer.packs:
            for device in transfer.devices:
                self._use_stream(device)
            transfer.allocate()

    def _fill(self, transfer: IncomingTransfer, source: torch.Tensor, done: list[Event]) -> None:
        written, start = set(), 0
        for target in take_bytes(transfer.unfilled, len(source)):
            target.copy_(span(source, start, len(target)), non_blocking=True)
            written.add(target.device)
            start += len(target)
        for device in written & transfer.devices:
            transfer.last_copies[device] = event = Event(self._streams[device])
            done.append(event)

    def _reclaim(self) -> bool:
        """Give back the slots whose copies have ended, and say whether there were any."""
        while self._copying and all(event.ended() for event in self._copying[0].done):
            self._pinned.give_back(self._copying.popleft().slot)
        return self._pinned.has_free()


def _receive_whole(transfer: IncomingTransfer, chunk: InRing, stream: torch.Stream) -> None:
    """On the ring's thread."""
    try:
        tolerate(stream.device)
        torch.accelerator.set_stream(stream)
        transfer.allocate()
    except Exception as error:
        transfer.end(error)
        chunk.let_pass()
    else:
        transfer.in_rings.append(None)
        transfer.all_begun = True
        _receive_through(transfer, chunk, list(transfer.unfilled), stream)


def _receive_through(
    transfer: IncomingTransfer, chunk: InRing, runs: list[torch.Tensor], stream: torch.Stream
) -> None:
    """On the ring's thread."""
    try:
        chunk.ring.receive(chunk.size, runs, stream)
    except Exception as error:
        transfer.end(error)
    else:
        transfer.in_rings.pop()
        transfer.end_if_whole()
