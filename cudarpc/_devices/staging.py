"""Moves device bytes to and from the host through a fixed ring of pinned slots.

One thread in each direction keeps several copies in flight, so copying overlaps sending. It only ever
polls events, and starts a transfer only when its bytes are ready. So a busy stream holds no slot and
delays no other message, and nothing can deadlock over slots.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch

from cudarpc._devices.bounds import Devices
from cudarpc._devices.streams import StreamGuard, record_event

SLOT_BYTES = 2 << 20
SLOTS = 8
_SHORTEST_POLL, _LONGEST_POLL = 0.00002, 0.001


def _record_on(device: torch.device) -> torch.Event | None:
    return None if device.type == "cpu" else record_event(torch.accelerator.current_stream(device))


def _flat_bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class Outbound:
    """A snapshot of dense tensors, taken on the current streams so that later writes do not reach it.

    `emit` gets their bytes in pieces (one empty piece if there are none), or an error's text. Nothing
    is emitted before the work now queued on those streams, and on those of `also_after`, has finished.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        also_after: Devices,
        emit: Callable[[memoryview | str], None],
        wanted: Callable[[], bool],
    ) -> None:
        self.emit = emit
        self.wanted = wanted
        self.failed = False
        self.pieces: deque[torch.Tensor] = deque()
        runs = groupby((tensor for tensor in tensors if tensor.numel()), lambda tensor: tensor.device)
        for _, run in runs:
            self.pieces.extend(torch.cat([_flat_bytes(tensor) for tensor in run]).split(SLOT_BYTES))
        devices = {*also_after, *(piece.device for piece in self.pieces)}
        self._events = [event for event in map(_record_on, devices) if event is not None]

    def ready(self) -> bool:
        while self._events and self._events[-1].query():
            self._events.pop()
        return not self._events


class Inbound:
    """Tensors of bytes, to be filled end to end. `landed` gets them, or an error's text, once.

    It is called with the streams current on which they were allocated and filled.
    """

    def __init__(
        self, layout: Sequence[tuple[torch.device, int]], landed: Callable[[list[torch.Tensor] | str], None]
    ) -> None:
        self.layout = layout
        self.landed = landed
        self.unreceived = sum(size for _, size in layout)
        self.tensors: list[torch.Tensor] | None = None
        self.unfilled: deque[torch.Tensor] = deque()
        self.failed = False


class _Pump(ABC):
    """A thread, started on first use, with a copy stream current on each device."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._arrivals: deque[Any] = deque()
        self._free_slots: list[torch.Tensor] = []
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._working = False

    def busy(self) -> bool:
        return bool(self._arrivals) or self._working

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join(5)

    def _enqueue(self, item: object) -> None:
        with self._lock:
            if self._stopped:
                return
            self._arrivals.append(item)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="cudarpc-staging", daemon=True)
                self._thread.start()
        self._wake.set()

    def _run(self) -> None:
        # High-priority streams come from a pool of their own, so no handler's kernels queue on these.
        streams = [torch.Stream(device, priority=-1) for device in self._devices]
        with StreamGuard(streams, streams[0].device_index) if streams else nullcontext():
            pause = _SHORTEST_POLL
            while not self._stopped:
                self._wake.clear()
                self._working = True
                if self._step():
                    pause = _SHORTEST_POLL
                    continue
                self._working = self._has_work()
                self._wake.wait(pause if self._working else None)
                pause = min(2 * pause, _LONGEST_POLL)
            for stream in streams:
                stream.synchronize()  # copies in flight still use the slots and the snapshots

    def _take_slot(self) -> torch.Tensor:
        if self._free_slots:
            return self._free_slots.pop()
        return torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=bool(self._devices))

    @abstractmethod
    def _step(self) -> bool:
        """Do what can be done without waiting, and say whether that was anything."""

    @abstractmethod
    def _has_work(self) -> bool: ...


class StagingSender(_Pump):
    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        self._waiting: list[Outbound] = []
        self._ready: deque[Outbound] = deque()
        # The piece is kept because its memory must not be reused before the copy has read it.
        self._copying: deque[tuple[Outbound, torch.Tensor, torch.Tensor, torch.Event | None]] = deque()

    def add(self, transfer: Outbound) -> None:
        self._enqueue(transfer)

    def _has_work(self) -> bool:
        return bool(self._waiting or self._ready or self._copying)

    def _step(self) -> bool:
        while self._arrivals:
            self._waiting.append(self._arrivals.popleft())
        progressed = False
        if len(self._ready) < SLOTS:
            waiting, self._waiting = self._waiting, []
            for transfer in waiting:
                _guarded(transfer, self._admit)
        while self._ready and len(self._copying) < SLOTS:
            _guarded(self._ready.popleft(), self._start_copy)
            progressed = True
        if self._copying:
            progressed |= self._finish_copy()
        return progressed

    def _admit(self, transfer: Outbound) -> None:
        if not transfer.ready():
            if transfer.wanted():
                self._waiting.append(transfer)
        elif transfer.pieces:
            self._ready.append(transfer)
        else:
            transfer.emit(memoryview(b""))

    def _start_copy(self, transfer: Outbound) -> None:
        if transfer.failed or not transfer.wanted():
            return
        piece, slot = transfer.pieces.popleft(), self._take_slot()
        slot[: len(piece)].copy_(piece, non_blocking=True)
        self._copying.append((transfer, piece, slot, _record_on(piece.device)))
        if transfer.pieces:
            self._ready.append(transfer)  # to the back, so a small message is not stuck behind a large one

    def _finish_copy(self) -> bool:
        transfer, piece, slot, copied = self._copying[0]

        def emit_if_copied(_transfer: Outbound) -> None:
            if copied is None or copied.query():
                self._copying.popleft()
                self._free_slots.append(slot)
                if not transfer.failed:
                    transfer.emit(slot.numpy().data[: len(piece)])

        before = len(self._copying)
        if not _guarded(transfer, emit_if_copied) and len(self._copying) == before:
            self._copying.popleft()
        return len(self._copying) < before


def _guarded(transfer: Outbound, step: Callable[[Outbound], None]) -> bool:
    """A device error fails its transfer and not the thread."""
    try:
        step(transfer)
    except Exception as error:
        if not transfer.failed:
            transfer.failed = True
            transfer.emit(f"{type(error).__name__}: {error}")
        return False
    return True


class StagingReceiver(_Pump):
    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        self._copying: deque[tuple[torch.Tensor, list[torch.Event]]] = deque()

    def add(self, transfer: Inbound, content: bytes | bytearray | memoryview | str) -> bool:
        """Take the next bytes, or an error's text. Says whether that was the end."""
        transfer.unreceived = 0 if isinstance(content, str) else transfer.unreceived - len(content)
        self._enqueue((transfer, content))
        return transfer.unreceived <= 0

    def _has_work(self) -> bool:
        return bool(self._arrivals)

    def _step(self) -> bool:
        if not self._arrivals:
            return False
        try:
            if not self._reclaim_slots():
                return False
        except Exception:  # the device has failed, and the copy below will say how
            self._copying.clear()
        transfer, content = self._arrivals.popleft()
        if transfer.failed:
            return True
        try:
            outcome = content if isinstance(content, str) else self._fill(transfer, content)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        if outcome is not None:
            transfer.failed = isinstance(outcome, str)
            transfer.tensors, transfer.unfilled = None, deque()
            transfer.landed(outcome)
        return True

    def _reclaim_slots(self) -> bool:
        """Whether a slot can be had."""
        while self._copying and all(event.query() for event in self._copying[0][1]):
            self._free_slots.append(self._copying.popleft()[0])
        return len(self._copying) < SLOTS

    def _fill(self, transfer: Inbound, data: bytes | bytearray | memoryview) -> list[torch.Tensor] | None:
        if transfer.tensors is None:
            transfer.tensors = [
                torch.empty(size, dtype=torch.uint8, device=where) for where, size in transfer.layout
            ]
            transfer.unfilled.extend(tensor for tensor in transfer.tensors if len(tensor))
        if data:
            slot = self._take_slot()
            np.copyto(slot.numpy()[: len(data)], np.frombuffer(data, np.uint8))
            devices = set()
            for target, source in _pair_up(transfer.unfilled, slot[: len(data)]):
                target.copy_(source, non_blocking=True)
                devices.add(target.device)
            self._copying.append((slot, [event for event in map(_record_on, devices) if event is not None]))
        return None if transfer.unfilled else transfer.tensors


def _pair_up(
    unfilled: deque[torch.Tensor], source: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    while len(source):
        target = unfilled.popleft()
        count = min(len(target), len(source))
        if count < len(target):
            unfilled.appendleft(target[count:])
        yield target[:count], source[:count]
        source = source[count:]
