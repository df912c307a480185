"""Device bytes on their way in: from the pieces that arrive, through slots, into new tensors."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from cudarpc._devices.events import record_event
from cudarpc._devices.pump import Pump
from cudarpc._devices.slots import Borrowed, PinnedRing
from cudarpc._errors import describe

Content = bytes | bytearray | memoryview | Borrowed | str
"""The next bytes of a transfer, or the text of the error that ends it."""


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
        self.devices = {device for device, _ in layout if device.type != "cpu"}
        self.tensors: list[torch.Tensor] = []
        self.unfilled: deque[torch.Tensor] = deque()
        self.ended = False

    def end(self, outcome: list[torch.Tensor] | str) -> None:
        self.ended, self.tensors, self.unfilled = True, [], deque()
        self.landed(outcome)


class _Copy(NamedTuple):
    source: torch.Tensor  # a borrowed slot stays mapped while this lives
    give_back: Callable[[], None]
    done: list[torch.Event]


class Receiver(Pump[tuple[Inbound, Content]]):
    """A device error, such as a lack of memory, fails its transfer and not the thread."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = PinnedRing()
        self._from_pinned: deque[_Copy] = deque()
        self._from_borrowed: deque[_Copy] = deque()

    def add(self, transfer: Inbound, content: Content) -> bool:
        """Take what came next for `transfer`, and say whether that was its end."""
        if isinstance(content, str):
            transfer.unreceived = 0
        else:
            transfer.unreceived -= len(content.data if isinstance(content, Borrowed) else content)
        self._enqueue((transfer, content))
        return transfer.unreceived <= 0

    def _has_work(self) -> bool:
        return bool(self._arrivals or self._from_borrowed)

    def _forget_work(self) -> None:
        self._from_pinned.clear()
        self._from_borrowed.clear()

    def _step(self) -> bool:
        progressed = _reclaim(self._from_borrowed)
        if not self._arrivals or not (self._pinned.has_free() or _reclaim(self._from_pinned)):
            return progressed
        transfer, content = self._arrivals.popleft()
        if transfer.ended:
            if isinstance(content, Borrowed):
                content.give_back()
        elif isinstance(content, str):
            transfer.end(content)
        else:
            try:
                self._take(transfer, content)
            except Exception as error:
                transfer.end(describe(error))
            else:
                if not transfer.unfilled:
                    transfer.end(transfer.tensors)
        return True

    def _take(self, transfer: Inbound, content: bytes | bytearray | memoryview | Borrowed) -> None:
        if isinstance(content, Borrowed):
            self._from_borrowed.append(copy := _Copy(content.data, content.give_back, []))
            self._allocate(transfer)
            if not content.data.is_cpu:
                self._use_stream(content.data.device)  # a copy between devices runs on the source's stream
            self._fill(transfer, copy.source, copy.done)
            return
        self._allocate(transfer)
        if not content:
            return
        if not transfer.devices:
            self._fill(transfer, torch.frombuffer(content, dtype=torch.uint8), [])
            return
        slot = self._pinned.take()
        give_back = functools.partial(self._pinned.give_back, slot)
        try:
            source = self._pinned.memory(slot)[: len(content)]
        except Exception:
            give_back()
            raise
        self._from_pinned.append(copy := _Copy(source, give_back, []))
        np.copyto(source.numpy(), np.frombuffer(content, np.uint8))
        self._fill(transfer, source, copy.done)

    def _allocate(self, transfer: Inbound) -> None:
        if not transfer.tensors:
            for device in transfer.devices:
                self._use_stream(device)
            transfer.tensors = [
                torch.empty(size, dtype=torch.uint8, device=device) for device, size in transfer.layout
            ]
            transfer.unfilled.extend(tensor for tensor in transfer.tensors if len(tensor))

    def _fill(self, transfer: Inbound, source: torch.Tensor, done: list[torch.Event]) -> None:
        written = set()
        while len(source):
            target = transfer.unfilled.popleft()
            count = min(len(target), len(source))
            if count < len(target):
                transfer.unfilled.appendleft(target[count:])
            target[:count].copy_(source[:count], non_blocking=True)
            written.add(target.device)
            source = source[count:]
        done.extend(record_event(self._streams[device]) for device in written & transfer.devices)


def _reclaim(copies: deque[_Copy]) -> bool:
    """Give back the slots whose copies have finished, and say whether there were any."""
    before = len(copies)
    while copies and _finished(copies[0].done):
        copies.popleft().give_back()
    return len(copies) < before


def _finished(events: list[torch.Event]) -> bool:
    try:
        return all(event.query() for event in events)
    except RuntimeError:  # the device has failed, and its next copy will say how
        return True
