"""The two tools of stream safety: a guard that makes streams current, and a fence that orders them."""

import weakref
from collections.abc import Iterable, Sequence

import torch

from cudarpc._devices.bounds import Devices, describe
from cudarpc._devices.discovery import find_device_use


def pool_streams(devices: Devices) -> list[torch.Stream]:
    """One stream from torch's pool for each device. The pool wraps round, so none is exclusive."""
    return [torch.Stream(device) for device in devices]


def record_event(stream: torch.Stream) -> torch.Event:
    event = torch.Event(stream.device)
    event.record(stream)
    return event


class StreamGuard:
    """Makes `streams` and the device `device_index` current on this thread, then restores both.

    `with stream:` will not do: it keeps what it replaced on the stream object, which threads share.
    """

    def __init__(self, streams: Sequence[torch.Stream], device_index: int | None = None) -> None:
        self._streams = streams
        self._device_index = device_index

    def __enter__(self) -> None:
        self._outer_device = torch.accelerator.current_device_index()
        self._outer_streams = [torch.accelerator.current_stream(s.device_index) for s in self._streams]
        _make_current(self._streams, self._outer_device if self._device_index is None else self._device_index)

    def __exit__(self, *exc_info: object) -> None:
        _make_current(self._outer_streams, self._outer_device)


def _make_current(streams: Sequence[torch.Stream], device_index: int) -> None:
    for stream in streams:
        torch.accelerator.set_stream(stream)
    torch.accelerator.set_device_index(device_index)  # last, because set_stream changes it


class Fence:
    """Marks the work queued so far on the current streams of `devices`, which produces `tensors`."""

    _guards_frees = False

    def __init__(self, devices: Iterable[torch.device], tensors: Sequence[torch.Tensor] = ()) -> None:
        self.device_index = torch.accelerator.current_device_index()
        self._tensors = tensors
        self._events = {
            index: record_event(torch.accelerator.current_stream(index))
            for index in sorted(device.index for device in devices)
        }

    @classmethod
    def after(cls, value: object, bounds: Devices) -> "Fence":
        """A fence for everything in `value`, which must lie within `bounds`."""
        use = find_device_use(value)
        if not use.devices.issubset(bounds):
            raise ValueError(
                f"The value has tensors on {describe(sorted(use.devices, key=str))}, "
                f"but the future is bounded by devices={describe(bounds)}"
            )
        return cls(use.devices, use.tensors)

    def order_current_streams(self) -> None:
        """Make the tensors safe to use on this thread's current streams. The host does not wait."""
        streams = {index: torch.accelerator.current_stream(index) for index in self._events}
        for index, event in self._events.items():
            event.wait(streams[index])
        for tensor in self._tensors:
            stream = streams.get(tensor.get_device())
            if stream is not None:  # `module.to()` may have moved a parameter since
                tensor.record_stream(stream)

    def make_safe_on_any_stream(self) -> None:
        """The slow way, for streams that we never see: the host waits now, and again at each free."""
        for event in self._events.values():
            event.synchronize()
        if not self._guards_frees:
            self._guards_frees = True
            for tensor in self._tensors:
                guard = weakref.finalize(
                    tensor.untyped_storage(), torch.accelerator.synchronize, tensor.device
                )
                guard.atexit = False
