"""Device bytes on their way out: from a snapshot, through slots, to whoever sends them."""

import functools
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import describe
from cudarpc._devices import snapshot
from cudarpc._devices.captures import outside_capture
from cudarpc._devices.copy_thread import CopyThread
from cudarpc._devices.discovery import span
from cudarpc._devices.events import Event
from cudarpc._devices.faults import note_if_fatal
from cudarpc._devices.ring_ends import RingPiece, SendingEnd, take_bytes
from cudarpc._devices.slots import pinned_ring

Emit = Callable[[memoryview | RingPiece | str], None]
RingFor = Callable[[torch.device, int], SendingEnd | None]
"""The ring that the receiver shares, if any, for so many bytes on a device."""

_numbers = itertools.count()


class OutgoingTransfer:
    """The bytes of dense tensors, as they are in the order of the current streams.

    `emit` gets them in chunks (one empty chunk if there are none), or an error's text. Nothing is emitted
    before the work now queued on those streams, and on those of `also_after`, has finished. Bytes that
    have no shared ring are staged, in this process's own pinned memory.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        also_after: Devices,
        ring_for: RingFor,
        emit: Emit,
        wanted: Callable[[], bool],
    ) -> None:
        self.ring_for = ring_for
        self.emit = emit
        self.number = next(_numbers)
        self._wanted = wanted
        self._failed = False
        self._size = sum(tensor.nbytes for tensor in tensors)
        self._small = snapshot.in_small_slot(tensors, self._size)
        self.unsent = deque(() if self._small else snapshot.on_device(tensors))
        self.staged: deque[torch.Tensor] = deque()
        """The bytes that are in line for staging. Those still `unsent` come after them."""
        written = {tensor.device for tensor in tensors if tensor.numel() and not tensor.is_cpu}
        streams = [torch.accelerator.current_stream(device.index) for device in written.union(also_after)]
        self._events = [
            Event(stream, blocking=True) for stream in streams if stream.device in written or _busy(stream)
        ]
        self.devices = [event.stream.device for event in self._events]
        if self._small:
            self._small.copies += self._events

    def unfinished(self) -> Event | None:
        """An event that has to be done before anything is emitted, if there still is one."""
        while self._events and self._events[-1].query():
            self._events.pop()
        return self._events[-1] if self._events else None

    def wanted(self) -> bool:
        return not self._failed and self._wanted()

    def emit_whole(self) -> None:
        """Emit a ready transfer as one chunk. It has nothing `unsent`, so any bytes are on the host."""
        slot, self._small = self._small, None
        self.emit(slot.memory.numpy().data[: self._size] if slot else memoryview(b""))

    def route(self) -> tuple[SendingEnd, list[torch.Tensor]] | None:
        """Take the next bytes off `unsent`. They are returned with their ring, or else are `staged`."""
        while self.unsent:
            device = self.unsent[0].device
            size = sum(map(len, itertools.takewhile(lambda run: run.device == device, self.unsent)))  # noqa: B023
            if ring := self.ring_for(device, size):
                return None if self.staged else (ring, take_bytes(self.unsent, size))
            self.staged += take_bytes(self.unsent, size)
        return None

    def fail(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            note_if_fatal(error)
            self.emit(describe(error))


def _busy(stream: torch.Stream) -> bool:
    return not outside_capture(stream, stream.query)


class _CopyIntoSlot(NamedTuple):
    """A chunk on its way into a slot."""

    transfer: OutgoingTransfer
    chunk: torch.Tensor  # its memory must not be reused before the copy has read it
    slot: int
    done: Event | None
    is_last_staged: bool


class _Waiter(NamedTuple):
    """A transfer whose bytes are not ready. Those on one stream become so in order of `number`."""

    number: int
    transfer: OutgoingTransfer
    event: Event


class Sender(CopyThread[OutgoingTransfer]):
    """The thread that copies outgoing transfers. A device error fails its transfer and not the thread."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = pinned_ring()
        self._waiting: dict[torch.Stream, list[_Waiter]] = {}
        """A heap for each stream. Thousands may wait, and only the first of each is polled."""
        self._ready: deque[OutgoingTransfer] = deque()
        self._copying: deque[_CopyIntoSlot] = deque()
        self._review_due = False

    def add(self, transfer: OutgoingTransfer) -> None:
        """Send `transfer`. A small one that is ready goes at once, from this thread."""
        try:
            at_once = not transfer.unsent and transfer.unfinished() is None
            if not at_once:
                self._enqueue(transfer)
        except RuntimeError as error:  # the device has failed, or the system refuses the thread
            transfer.fail(error)
            return
        if at_once:
            transfer.emit_whole()

    def drop_unwanted(self) -> None:
        self._review_due = True
        self.wake()

    def _has_work(self) -> bool:
        return bool(self._waiting or self._ready or self._copying)

    def _awaited(self) -> Iterator[Event]:
        yield from (heap[0].event for heap in self._waiting.values())
        if self._copying and (done := self._copying[0].done):
            yield done

    def _forget_work(self) -> None:
        self._waiting.clear()
        self._ready.clear()
        self._copying.clear()

    def _step(self) -> bool:
        if self._review_due:
            self._review_due = False
            self._arrivals.extend(waiter.transfer for heap in self._waiting.values() for waiter in heap)
            self._waiting.clear()
        for stream, heap in list(self._waiting.items()):
            while heap and heap[0].event.ended():
                self._arrivals.append(heapq.heappop(heap).transfer)
            if not heap:
                del self._waiting[stream]
        progressed = bool(self._arrivals)
        while self._arrivals:
            self._admit(self._arrivals.popleft())
        while self._ready and (self._pinned.has_free() or not self._ready[0].wanted()):
            self._start_copy(self._ready.popleft())
            progressed = True
        return self._finish_copy() or progressed

    def _admit(self, transfer: OutgoingTransfer) -> None:
        try:
            for device in transfer.devices:
                self._use_stream(device)  # before any poll, which on a new thread would start CUDA on GPU 0
            if not transfer.wanted():
                pass
            elif event := transfer.unfinished():
                heap = self._waiting.setdefault(event.stream, [])
                heapq.heappush(heap, _Waiter(transfer.number, transfer, event))
            elif not transfer.unsent:
                transfer.emit_whole()
            elif routed := transfer.route():
                routed[0].submit(functools.partial(self._send_through, transfer, *routed))
            else:
                self._ready.append(transfer)
        except Exception as error:
            transfer.fail(error)

    def _send_through(self, transfer: OutgoingTransfer, ring: SendingEnd, runs: list[torch.Tensor]) -> None:
        """On the ring's thread."""
        try:
            if not ring.usable:
                ring.await_answer()
                transfer.unsent.extendleft(reversed(runs))
            elif transfer.wanted():
                ring.send(runs, self._streams[runs[0].device], transfer.emit)
            if transfer.unsent:
                self._enqueue(transfer)
        except Exception as error:
            transfer.fail(error)

    def _start_copy(self, transfer: OutgoingTransfer) -> None:
        if not transfer.wanted():
            return
        (chunk,) = take_bytes(transfer.staged, min(len(transfer.staged[0]), self._pinned.slot_bytes))
        slot, done = self._pinned.take(), None
        try:
            if not chunk.is_cpu:
                span(self._pinned.memory(slot), 0, len(chunk)).copy_(chunk, non_blocking=True)
                done = Event(self._streams[chunk.device])
        except Exception as error:
            transfer.fail(error)
        self._copying.append(_CopyIntoSlot(transfer, chunk, slot, done, not transfer.staged))
        if transfer.staged:
            self._ready.append(transfer)  # at the back, so a small message is not stuck behind a large one

    def _finish_copy(self) -> bool:
        if not self._copying:
            return False
        transfer, chunk, slot, done, is_last_staged = self._copying[0]
        try:
            if done is not None and not done.query():
                return False
            if transfer.wanted():
                transfer.emit(
                    (chunk if chunk.is_cpu else self._pinned.memory(slot)).numpy().data[: len(chunk)]
                )
        except Exception as error:
            transfer.fail(error)
        self._copying.popleft()
        self._pinned.give_back(slot)
        if is_last_staged and transfer.unsent:
            self._arrivals.append(transfer)
        return True
