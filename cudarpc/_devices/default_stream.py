"""Lets a handler read what the program has made on the default stream, such as a model that it has loaded.

Work from before the worker joined is waited for on the device. Later work may be the user's NCCL kernel,
which waits for this very call. So only a handler that can reach the program's tensors waits for it, and on
the host, where the wait can end in an error.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import RpcError
from cudarpc._devices.captures import is_captured, is_idle, is_nvidia
from cudarpc._devices.events import Event
from cudarpc._devices.streams import default_stream

Search = Callable[[torch.device], Iterator[bool]]
"""Says of one object after another whether it is memory of that device which the default stream may write."""

_LONGEST_WAIT = 30.0
"""Seconds. It is below a call's default timeout, so that the caller learns the cause."""
_POLL_SECONDS = 0.0002
_OBJECTS_BETWEEN_POLLS = 256


class DefaultStream:
    """One device's default stream, as the handlers of one worker follow it."""

    def __init__(self, worker: str, device: torch.device) -> None:
        self._worker, self._device, self._stream = worker, device, default_stream(device)
        self._earlier_work: Event | None = None

    def mark_earlier_work(self) -> None:
        with torch.accelerator.device_index(self._device.index):
            self._earlier_work = None if self._is_barred() or is_idle(self._stream) else Event(self._stream)

    def follow(self, search: Search) -> None:
        """Order this thread's current stream after the default stream's work, as far as `search` needs it."""
        is_current = torch.accelerator.current_device_index() == self._device.index
        with torch.accelerator.device_index(None if is_current else self._device.index):
            if not self._is_barred() and is_idle(self._stream):
                self._earlier_work = None
                return
            if (earlier_work := self._earlier_work) is not None:
                earlier_work.hold_back(torch.accelerator.current_stream(self._device.index))
            finished = functools.partial(self._has_finished, [])
            findings = search(self._device)
            while not finished() and (some := list(itertools.islice(findings, _OBJECTS_BETWEEN_POLLS))):
                if any(some):
                    return self._wait(finished)

    def _has_finished(self, mark: list[Event]) -> bool:
        """Whether the work before `mark` is done. An empty one is set as soon as the stream may be used."""
        if not mark and not self._is_barred():
            mark.append(Event(self._stream))
        return bool(mark) and mark[0].ended()

    def _wait(self, finished: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not finished():
            if (waited := time.monotonic() - start) >= _LONGEST_WAIT:
                raise RpcError(
                    f"A call on worker {self._worker!r} can reach tensors that the default stream of "
                    f"{self._device} may be writing, and it is still busy after {_LONGEST_WAIT:g} s. "
                    "If its work waits for this call, as an NCCL collective may, queue that on another "
                    "stream. Otherwise synchronise before the call is made"
                )
            time.sleep(max(_POLL_SECONDS, waited / 16))

    def _is_barred(self) -> bool:
        """Whether to use the stream would invalidate the capture of a blocking stream."""
        return is_nvidia(self._device) and is_captured(0)


class DefaultStreams(dict[torch.device, DefaultStream]):
    """Those of a worker's devices, to which more may be added after it has joined."""

    def __init__(self, worker: str, devices: Devices) -> None:
        self._worker = worker
        for device in devices:
            self[device].mark_earlier_work()

    def __missing__(self, device: torch.device) -> DefaultStream:
        return self.setdefault(device, DefaultStream(self._worker, device))
