"""The tools of stream safety: a guard that makes streams current, and a fence that orders them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._base.device_sets import Devices, describe
from cudarpc._devices import cupy_arrays
from cudarpc._devices.captures import is_idle, is_nvidia, outside_capture, tolerate
from cudarpc._devices.cuda_runtime import new_stream, synchronize_streams
from cudarpc._devices.discovery import find_device_use
from cudarpc._devices.events import Event, native_stream
from cudarpc._devices.faults import watch_for_faults
from cudarpc._devices.lifetime import keep_for

_TORCHS_POOL = 32
"""How many streams torch hands out in turn, for each device and priority."""

_ours: defaultdict[torch.device, list[torch.Stream]] = defaultdict(list)
_copy_turns: defaultdict[torch.device, "itertools.count[int]"] = defaultdict(itertools.count)


def own_stream(device: torch.device, priority: int = 0) -> torch.Stream:
    """A new stream, which is never freed."""
    _ours[device].append(stream := new_stream(device, priority))
    if is_nvidia(device):
        watch_for_faults(functools.partial(is_idle, stream))
    return stream


def is_own(stream: torch.Stream) -> bool:
    return stream in _ours[stream.device]


def memory_of_own_streams(device: torch.device) -> list[range]:
    """The addresses that torch's allocator keeps for our streams. Only its native one on CUDA can tell."""
    if not is_nvidia(device) or torch.cuda.get_allocator_backend() != "native":
        return []
    handles = set(map(_handle_of, list(_ours[device])))
    return [
        range(each["address"], each["address"] + each["total_size"])
        for each in torch.cuda.memory_snapshot()
        if each["stream"] in handles
    ]


def copy_stream(device: torch.device) -> torch.Stream:
    """A stream for transfers, which no handler gets. They come in turn, so that their number is bounded."""
    return _copy_stream(device, next(_copy_turns[device]) % _TORCHS_POOL)


@functools.cache
def _copy_stream(device: torch.device, _turn: int) -> torch.Stream:
    return own_stream(device, priority=-1)


def wait_for_all_streams(device: torch.device) -> None:
    """Block until torch's streams and ours on `device` have done the work that they have now.

    Unlike synchronising the device, it invalidates no capture. A stream that is being captured is left out.
    """
    if not is_nvidia(device):
        return torch.accelerator.synchronize(device)
    handles = [*_torchs_streams(device), *map(_handle_of, list(_ours[device]))]
    with torch.accelerator.device_index(device.index):
        outside_capture(default_stream(device), functools.partial(synchronize_streams, device, handles))


@functools.cache
def _handle_of(stream: torch.Stream) -> int:
    return int(native_stream(stream).cuda_stream)


@functools.cache
def _torchs_streams(device: torch.device) -> set[int]:
    least, greatest = torch.cuda.Stream.priority_range()  # type: ignore[call-arg]
    priorities = range(greatest, least + 1)
    pools = {torch.Stream(device, priority=each) for each in priorities for _ in range(_TORCHS_POOL)}
    return set(map(_handle_of, [*pools, default_stream(device)]))


def default_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(0, device.index, torch.accelerator.current_stream(device.index).device_type)


def on_default_stream(devices: Devices) -> bool:
    """Whether that is the current stream of any of `devices`."""
    return any(torch.accelerator.current_stream(device.index).stream_id == 0 for device in devices)


class StreamGuard:
    """Makes `streams` and the device `device_index` current on this thread, then restores both.

    CuPy's streams follow. `with stream:` will not do: it keeps what it replaced on the stream object,
    which threads share.
    """

    def __init__(self, streams: Sequence[torch.Stream], device_index: int | None = None) -> None:
        self._streams = streams
        self._device_index = device_index

    def __enter__(self) -> None:
        if self._streams:
            tolerate(self._streams[0].device)
        self._outer_device = torch.accelerator.current_device_index()
        self._outer_streams = [torch.accelerator.current_stream(s.device_index) for s in self._streams]
        self._cupys = cupy_arrays.enter_streams(self._streams, self._outer_device)
        wanted = self._outer_device if self._device_index is None else self._device_index
        _make_current(self._streams, wanted, None if self._cupys else self._outer_device)

    def __exit__(self, *exc_info: object) -> None:
        cupy_arrays.leave_streams(self._cupys)
        _make_current(self._outer_streams, self._outer_device)


def _make_current(streams: Sequence[torch.Stream], device_index: int, current: int | None = None) -> None:
    """`current` is the current device, if it is known."""
    for stream in streams:
        if torch.accelerator.current_stream(stream.device_index) != stream:
            torch.accelerator.set_stream(stream)
            current = stream.device_index
    # Last, because set_stream changes it. `set_device_index` would make a context on a GPU that we
    # merely return to, such as a new thread's device 0.
    if current != device_index:
        _torch.maybe_exchange_device(device_index)


class Fence:
    """Marks the work queued so far on the current streams of `devices`, for `tensors` and CuPy's `arrays`."""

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
            index: Event(torch.accelerator.current_stream(index))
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
            event.hold_back(streams[index])
        for tensor in self._tensors:
            stream = streams.get(tensor.get_device())
            if stream is not None:  # `module.to()` may have moved a parameter since
                keep_for(tensor, stream)
        if self._arrays:
            cupy_arrays.make_safe(self._arrays)

    def is_passed(self) -> bool:
        """Whether the marked work is done. Raises if the device has failed."""
        return all(event.query() for event in self._events.values())

    def make_safe_on_any_stream(self) -> None:
        """Block the host until the marked work is done."""
        for event in self._events.values():
            event.synchronize()
