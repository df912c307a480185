"""Stream helpers for tests, kept apart from the product's so that neither vouches for itself."""

import contextlib
import sys
from unittest import mock

import torch


@contextlib.contextmanager
def on(*streams):
    """Make `streams` current on their devices, and leave the current device as it is."""
    previous = [torch.accelerator.current_stream(stream.device) for stream in streams]
    _set_streams(streams)
    try:
        yield
    finally:
        _set_streams(previous)


def _set_streams(streams):
    index = torch.accelerator.current_device_index()
    for stream in streams:
        torch.accelerator.set_stream(stream)
    torch.accelerator.set_device_index(index)


def current_streams():
    """The current stream of every device."""
    return [torch.accelerator.current_stream(index) for index in range(torch.accelerator.device_count())]


def event_on(stream):
    event = torch.Event(stream.device)
    event.record(stream)
    return event


@contextlib.contextmanager
def new_stream_for_each_callback():
    """Within it, callbacks take torch's next stream, as torch's do, so none is ordered by sharing one.

    Nor do they get the protection of shared tensors, which torch's lack, and which would hide a mistake.
    """
    pool = sys.modules["cudarpc._devices.stream_pool"]  # a mutated copy, if there is one
    future = sys.modules["cudarpc.futures._future"].CUDAFuture
    with (
        mock.patch.object(pool._ThreadStreams, "claim", lambda self, device: self._claim_new([], device)),
        mock.patch.object(pool, "begin_use", lambda _streams: []),
        mock.patch.object(future, "_follow_default_streams", lambda *_args, **_kwargs: None),
    ):
        yield
