"""Lets the user's code read what the program has made on the default stream, such as a model that it loaded.

That stream's work may be an NCCL kernel which waits for this very call. So code that is shown to share no
memory with the program goes on at once. The rest waits on the host, where the wait can end in an error.
"""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._base.errors import RpcError
from cudarpc._devices.captures import is_captured, is_idle, is_nvidia
from cudarpc._devices.events import Event
from cudarpc._devices.freeing import begin_again
from cudarpc._devices.shared_state import Reach, search
from cudarpc._devices.streams import default_stream

_LONGEST_WAIT = 30.0
"""Seconds. It is below a call's default timeout, so that the caller learns the cause."""
_POLL_SECONDS = 0.0002
_OBJECTS_BETWEEN_POLLS = 256
_ENOUGH_OBJECTS = 4096
"""A search that has found something, or that holds up a thread of the user's, ends after so many."""
_MOST_ROUNDS = 4
"""A training loop may replace its tensors at every step, and never leave the stream idle."""

_stream_of = functools.cache(default_stream)


def pauses_for_default_streams(
    devices: Devices, code: object, reach: Reach, args: Sequence[object] = ()
) -> Iterator[float]:
    """The seconds to sleep, one after another, before `code` may run. Usually there are none."""
    for device in devices:
        start = time.monotonic()
        earlier: dict[int, object] = {}
        for _ in range(_MOST_ROUNDS):  # the program may replace a global during the wait
            if _is_free(device):
                break
            work = _PendingWork(device)
            shared = _shared_objects(search(code, reach, args, device), work)
            if shared.keys() <= earlier.keys():
                break
            earlier = shared
            while not work.has_finished():
                if (waited := time.monotonic() - start) >= _LONGEST_WAIT:
                    raise RpcError(
                        "A handler or callback may reach tensors that the default stream of "
                        f"{device} may be writing, and it is still busy after {_LONGEST_WAIT:g} s. "
                        "If its work waits for this call, as an NCCL collective may, queue that on another "
                        "stream. Otherwise synchronise before the call is made"
                    )
                yield max(_POLL_SECONDS, waited / 16)
            begin_again()


def follow_default_streams(devices: Devices, code: object, reach: Reach) -> None:
    """For a thread that must not block: the current streams wait in its place."""
    for device in devices:
        if not _is_free(device) and (mark := _PendingWork(device).mark()) is not None:
            found = list(itertools.islice(search(code, reach, (), device), _ENOUGH_OBJECTS))
            if len(found) == _ENOUGH_OBJECTS or any(each is not None for each in found):
                mark.hold_back(torch.accelerator.current_stream(device.index))


def _shared_objects(findings: Iterator[object], work: "_PendingWork") -> dict[int, object]:
    shared: dict[int, object] = {}
    count = 0
    while not work.has_finished() and (some := list(itertools.islice(findings, _OBJECTS_BETWEEN_POLLS))):
        shared.update((id(each), each) for each in some if each is not None)
        if (count := count + len(some)) >= _ENOUGH_OBJECTS and shared:
            break
    return shared


class _PendingWork:
    """What a default stream has now, or as soon as it may be used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mark: Event | None = None

    def mark(self) -> Event | None:
        if self._mark is None:
            with torch.accelerator.device_index(self._device.index):
                self._mark = None if _is_barred(self._device) else Event(_stream_of(self._device))
        return self._mark

    def has_finished(self) -> bool:
        return (mark := self.mark()) is not None and mark.ended()


def _is_free(device: torch.device) -> bool:
    is_current = torch.accelerator.current_device_index() == device.index
    with torch.accelerator.device_index(None if is_current else device.index):
        return not _is_barred(device) and is_idle(_stream_of(device))


def _is_barred(device: torch.device) -> bool:
    """Whether to use the current device's default stream would invalidate the capture of a blocking one."""
    return is_nvidia(device) and is_captured(0)
