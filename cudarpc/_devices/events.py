"""Device events, taken from a pool.

Pooling saves creating and destroying an event, which takes more CUDA calls than recording it. It is also
safer: destroying a `torch.Event` makes a context on GPU 0 in a new thread, and warns in a forked child.
"""

import functools
from collections import defaultdict
from typing import Any

import torch

from cudarpc._base.leases import Leases
from cudarpc._base.stored_error import StoredError
from cudarpc._devices.captures import outside_capture, tolerate
from cudarpc._devices.faults import never_free, note_if_fatal

_pools: defaultdict[tuple[int, bool], Leases[Any]] = defaultdict(Leases)
"""The reusable events, by device index and by whether they are blocking."""


class Event:
    """Marks the work that is queued on `stream` now.

    The host sleeps, and does not spin, while it waits for a `blocking` one. After a fatal device error
    there is nothing left to order, so only asking whether the work is done raises that error.
    """

    _fault: StoredError | None = None
    _finished = False

    def __init__(self, stream: torch.Stream, blocking: bool = False) -> None:
        self.stream = stream
        tolerate(device := stream.device)
        blocking = blocking and device.type == "cuda"  # `torch.Event` ignores the flag
        pool = _pools[stream.device_index, blocking]
        if (event := pool.take()) is None:
            event = torch.cuda.Event(blocking=True) if blocking else torch.Event(device)
            never_free(event)
        self._event: torch.Event = event
        self._token = pool.token(event)  # a wait that is queued already is not affected by the next record
        try:
            event.record(native_stream(stream) if blocking else stream)
        except RuntimeError as error:
            if not note_if_fatal(error):
                raise
            self._fault = StoredError(error)

    def hold_back(self, stream: torch.Stream) -> None:
        """Make the later work of `stream` wait for this event, which must not be a blocking one."""
        try:
            self._recorded().wait(stream)
        except RuntimeError as error:
            if not note_if_fatal(error):
                raise

    def query(self) -> bool:
        self._finished = self._finished or outside_capture(self.stream, self._recorded().query)
        return self._finished

    def ended(self) -> bool:
        """Whether the work is done, or has failed. The device's next operation will then say how."""
        try:
            return self.query()
        except RuntimeError as error:
            note_if_fatal(error)
            return True

    def synchronize(self) -> None:
        outside_capture(self.stream, self._recorded().synchronize)

    def handle(self) -> int:
        """The back end's own name for the event, unless it is a blocking one. Valid while this lives."""
        return self._recorded().event_id

    def _recorded(self) -> torch.Event:
        if self._fault is not None:
            raise self._fault.copy()
        return self._event


@functools.lru_cache(maxsize=256)
def native_stream(stream: torch.Stream) -> Any:
    """`stream` as its back end's own class, such as `torch.cuda.Stream`, which tells its handle."""
    return torch.get_device_module(stream.device.type).Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
