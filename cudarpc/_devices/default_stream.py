"""Lets a handler read what the program has made on the default stream, such as a model that it has loaded.

Work from before the worker joined is waited for on the device. Later work is waited for on the host, where
the wait can be given up: it may be the user's NCCL kernel, which waits for this very call. And if the stream
is busy again afterwards, a loop is running beside the handlers, and waiting for it orders nothing. Such
futile waits draw on an allowance, without which every call would take a step of that loop. A tensor that is
new or changed may still be in the making, so it is waited for longer, and even beside such a loop.
"""

import logging
import time

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._devices.captures import is_captured, is_idle, is_nvidia
from cudarpc._devices.events import Event
from cudarpc._devices.streams import default_stream

_LONGEST_WAIT, _LONGEST_WAIT_FOR_NEW = 1.0, 10.0
_ALLOWANCE = 2.0
"""Seconds of futile waits in a row."""
_FUTILE_SHARE = 0.02
"""The allowance grows back at this rate."""
_POLL_SECONDS = 0.0002
_GAVE_UP = (
    "The default stream of %s is still busy after %g s. It may be waiting for a call, so handlers go on "
    "without it. Synchronise it after writing a tensor that they read"
)


class DefaultStream:
    """One device's default stream, as the handlers of one worker follow it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, default_stream(device)
        self._earlier_work: Event | None = None
        self._allowance_whole_at = self._patient_again_at = 0.0

    def mark_earlier_work(self) -> None:
        with torch.accelerator.device_index(self._device.index):
            self._earlier_work = Event(self._stream) if self._has_work() else None

    def follow(self, new_tensors: bool) -> None:
        """Order this thread's current stream after the default stream's work."""
        with torch.accelerator.device_index(self._device.index):
            if not self._has_work():
                self._earlier_work = None
                return
            mark = Event(self._stream)
        if self._earlier_work is not None:
            self._earlier_work.hold_back(torch.accelerator.current_stream(self._device.index))
        start = time.monotonic()
        patient = new_tensors and start >= self._patient_again_at
        if not patient and (self._allowance_whole_at - start) * _FUTILE_SHARE >= _ALLOWANCE:
            return
        longest = _LONGEST_WAIT_FOR_NEW if patient else _LONGEST_WAIT
        while not mark.ended() and (waited := time.monotonic() - start) < longest:
            time.sleep(max(_POLL_SECONDS, waited / 16))
        waited = time.monotonic() - start
        if patient and waited >= longest:
            self._patient_again_at = start + waited / _FUTILE_SHARE
            logging.getLogger("cudarpc").warning(_GAVE_UP, self._device, longest)
        with torch.accelerator.device_index(self._device.index):
            if self._has_work():
                whole_at = max(self._allowance_whole_at, start) + waited / _FUTILE_SHARE
                self._allowance_whole_at = min(whole_at, start + (_ALLOWANCE + _LONGEST_WAIT) / _FUTILE_SHARE)

    def _has_work(self) -> bool:
        return not (is_nvidia(self._device) and is_captured(0)) and not is_idle(self._stream)


class DefaultStreams(dict[torch.device, DefaultStream]):
    """Those of a worker's devices, to which more may be added after it has joined."""

    def __init__(self, devices: Devices) -> None:
        for device in devices:
            self[device].mark_earlier_work()

    def __missing__(self, device: torch.device) -> DefaultStream:
        return self.setdefault(device, DefaultStream(device))
