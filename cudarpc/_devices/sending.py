"""Device bytes on their way out: from a snapshot, through slots, to whoever sends them."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from cudarpc._devices.bounds import Devices
from cudarpc._devices.discovery import flat_bytes
from cudarpc._devices.events import record_event
from cudarpc._devices.pump import Pump
from cudarpc._devices.slots import Lent, Outbox, PinnedRing, Ring
from cudarpc._errors import describe

Emit = Callable[[memoryview | Lent | str], None]


class Outbound:
    """A snapshot of dense tensors, taken on the current streams so that later writes do not reach it.

    `emit` gets their bytes in pieces (one empty piece if there are none), or an error's text. Nothing
    is emitted before the work now queued on those streams, and on those of `also_after`, has finished.
    Bytes on a device that has one of `outboxes` go through that.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        also_after: Devices,
        outboxes: Mapping[torch.device, Outbox],
        emit: Emit,
        wanted: Callable[[], bool],
    ) -> None:
        self.outboxes = outboxes
        self.emit = emit
        self._wanted = wanted
        self._failed = False
        runs = groupby((tensor for tensor in tensors if tensor.numel()), lambda tensor: tensor.device)
        self.unsent = deque(torch.cat([flat_bytes(tensor) for tensor in run]) for _, run in runs)
        written = {run.device for run in self.unsent if not run.is_cpu}
        streams = map(torch.accelerator.current_stream, written.union(also_after))
        self._events = [
            record_event(stream) for stream in streams if stream.device in written or _busy(stream)
        ]

    def ready(self) -> bool:
        while self._events and self._events[-1].query():
            self._events.pop()
        return not self._events

    def wanted(self) -> bool:
        return not self._failed and self._wanted()

    def next_piece(self, most: int) -> torch.Tensor:
        run = self.unsent.popleft()
        if len(run) <= most:
            return run
        self.unsent.appendleft(run[most:])
        return run[:most]

    def fail(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            self.emit(describe(error))


def _busy(stream: torch.Stream) -> bool:
    return not stream.query()


class _Copy(NamedTuple):
    transfer: Outbound
    piece: torch.Tensor  # its memory must not be reused before the copy has read it
    ring: Ring
    slot: int
    done: torch.Event | None


class Sender(Pump[Outbound]):
    """A device error fails its transfer and not the thread."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = PinnedRing()
        self._waiting: list[Outbound] = []
        self._next_sweep = 0.0
        self._ready: dict[Ring, deque[Outbound]] = {}
        self._copying: deque[_Copy] = deque()

    def add(self, transfer: Outbound) -> None:
        self._enqueue(transfer)

    def _has_work(self) -> bool:
        return bool(self._waiting or self._ready or self._copying)

    def _forget_work(self) -> None:
        self._waiting.clear()
        self._ready.clear()
        self._copying.clear()

    def _step(self) -> bool:
        progressed = bool(self._arrivals)
        while self._arrivals:
            self._admit(self._arrivals.popleft())
        if self._waiting and (start := time.monotonic()) >= self._next_sweep:
            waiting, self._waiting = self._waiting, []
            for transfer in waiting:
                self._admit(transfer)
            now = time.monotonic()
            self._next_sweep = now + 3 * (now - start)  # thousands may wait, and must not starve the rest
        for ring, line in list(self._ready.items()):
            while line and (ring.has_free() or not line[0].wanted()):
                self._start_copy(line.popleft(), ring)
                progressed = True
            if not line:
                del self._ready[ring]
        return self._finish_copy() or progressed

    def _admit(self, transfer: Outbound) -> None:
        try:
            if not transfer.ready():
                if transfer.wanted():
                    self._waiting.append(transfer)
            elif transfer.unsent:
                self._get_in_line(transfer)
            else:
                transfer.emit(memoryview(b""))
        except Exception as error:
            transfer.fail(error)

    def _get_in_line(self, transfer: Outbound) -> None:
        ring = transfer.outboxes.get(transfer.unsent[0].device, self._pinned)
        self._ready.setdefault(ring, deque()).append(transfer)

    def _start_copy(self, transfer: Outbound, ring: Ring) -> None:
        if not transfer.wanted():
            return
        piece, slot, done = transfer.next_piece(ring.slot_bytes), ring.take(), None
        try:
            if not piece.is_cpu:
                stream = self._use_stream(piece.device)
                ring.memory(slot)[: len(piece)].copy_(piece, non_blocking=True)
                done = record_event(stream)
        except Exception as error:
            transfer.fail(error)
        self._copying.append(_Copy(transfer, piece, ring, slot, done))
        if transfer.unsent:
            self._get_in_line(transfer)  # at the back, so a small message is not stuck behind a large one

    def _finish_copy(self) -> bool:
        if not self._copying:
            return False
        transfer, piece, ring, slot, done = self._copying[0]
        lent = False
        try:
            if done is not None and not done.query():
                return False
            if not transfer.wanted():
                pass
            elif isinstance(ring, Outbox):
                transfer.emit(Lent(ring.id, slot, len(piece)))
                lent = True
            else:
                transfer.emit((piece if piece.is_cpu else ring.memory(slot)).numpy().data[: len(piece)])
        except Exception as error:
            transfer.fail(error)
        self._copying.popleft()
        if not lent:
            ring.give_back(slot)
        return True
