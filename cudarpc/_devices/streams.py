"""The two tools of stream safety: a guard that makes streams current, and a fence that orders them."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from cudarpc._devices import cupy_arrays
from cudarpc._devices.bounds import Devices, describe
from cudarpc._devices.discovery import find_device_use
from cudarpc._devices.events import record_event

_POOL_SIZE = 32


def pool_streams(devices: Devices) -> list[torch.Stream]:
    """One stream from torch's pool for each device. The pool wraps round, so none is exclusive."""
    return [torch.Stream(device) for device in devices]


def idle_stream(device: torch.device) -> torch.Stream:
    """A pool stream with nothing queued if there is one, so that one slow call does not hold up others."""
    for _ in range(_POOL_SIZE):
        stream = torch.Stream(device)
        try:
            if stream.query():
                break
        except RuntimeError:  # the device has failed, and whatever uses the stream will say how
            break
    return stream


def copy_stream(device: torch.device) -> torch.Stream:
    """High-priority streams come from a pool of their own, so no handler's kernels queue on this one."""
    return torch.Stream(device, priority=-1)


class StreamGuard:
    """Makes `streams` and the device `device_index` current on this thread, then restores both.

    CuPy's streams follow. `with stream:` will not do: it keeps what it replaced on the stream object,
    which threads share.
    """

    _cupy: AbstractContextManager[None] | None = None

    def __init__(self, streams: Sequence[torch.Stream], device_index: int | None = None) -> None:
        self._streams = streams
        self._device_index = device_index

    def __enter__(self) -> None:
        self._outer_device = torch.accelerator.current_device_index()
        self._outer_streams = [torch.accelerator.current_stream(s.device_index) for s in self._streams]
        if cupy_arrays.follows(self._streams):
            self._cupy = cupy_arrays.made_current(self._streams)
            self._cupy.__enter__()
        _make_current(self._streams, self._outer_device if self._device_index is None else self._device_index)

    def __exit__(self, *exc_info: object) -> None:
        if self._cupy is not None:
            self._cupy.__exit__(None, None, None)
        _make_current(self._outer_streams, self._outer_device)


def on_idle_streams(devices: Devices) -> AbstractContextManager[None]:
    """Makes an idle stream current on each of `devices`, and the first of them the current device."""
    if not devices:
        return nullcontext()
    return StreamGuard([idle_stream(device) for device in devices], devices[0].index)


def _make_current(streams: Sequence[torch.Stream], device_index: int) -> None:
    for stream in streams:
        torch.accelerator.set_stream(stream)
    # Last, because set_stream changes it. `set_device_index` would make a context on a GPU that we
    # merely return to, such as a new thread's device 0.
    torch._C._accelerator_maybeExchangeDevice(device_index)


class Fence:
    """Marks the work queued so far on the current streams of `devices`, for `tensors` and CuPy's `arrays`."""

    _guards_frees = False

    def __init__(
        self,
        devices: Iterable[torch.device],
        tensors: Sequence[torch.Tensor] = (),
        arrays: Sequence[Any] = (),
    ) -> None:
        self.device_index = torch.accelerator.current_device_index()
        self._tensors = tensors
        self._arrays = arrays
        for array_device in {array.device.id for array in arrays}:
            cupy_arrays.torch_waits_for_cupy(array_device)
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
        return cls(use.devices, use.tensors, use.arrays)

    @classmethod
    def after_error(cls, error: BaseException, bounds: Devices) -> "Fence | None":
        """A fence for the tensors that `error` carries, if any. It never raises, which would lose `error`."""
        try:
            fence = cls.after(error, bounds)
        except Exception:
            return None
        return fence if fence._events else None

    def order_current_streams(self) -> None:
        """Make the tensors safe to use on this thread's current streams. The host does not wait."""
        streams = {index: torch.accelerator.current_stream(index) for index in self._events}
        for index, event in self._events.items():
            event.wait(streams[index])
        for tensor in self._tensors:
            stream = streams.get(tensor.get_device())
            if stream is not None:  # `module.to()` may have moved a parameter since
                tensor.record_stream(stream)
                if not tensor.untyped_storage().resizable():
                    _outlast(tensor, stream)
        if self._arrays:
            cupy_arrays.make_safe(self._arrays)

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
            for array in self._arrays:
                owner = cupy_arrays.owner_of(array)
                weakref.finalize(owner, torch.accelerator.synchronize, array.device.id).atexit = False


_foreign_users: "weakref.WeakKeyDictionary[torch.UntypedStorage, set[torch.Stream]]" = (
    weakref.WeakKeyDictionary()
)


def _outlast(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """`record_stream` does nothing on memory that torch does not own, so freeing that waits for `stream`."""
    storage = tensor.untyped_storage()
    users = _foreign_users.setdefault(storage, set())
    if stream not in users:
        users.add(stream)
        weakref.finalize(storage, stream.synchronize).atexit = False
