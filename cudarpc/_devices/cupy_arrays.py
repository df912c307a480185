"""Support for CuPy: its arrays, and its current streams, which are not torch's. Only this file calls it."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from cudarpc._base.device_sets import Devices
from cudarpc._devices.events import Event, native_stream
from cudarpc._devices.lifetime import release_retired, retire

DEVICE_TYPE = "cuda"

_DEFAULT_STREAM_HANDLES = (0, 1)  # the null stream, and cudaStreamLegacy
_log = logging.getLogger("cudarpc")


def load(devices: Devices) -> None:
    """Import CuPy if it is installed, or a handler that imported it would find it on the wrong streams."""
    if devices and devices[0].type == DEVICE_TYPE and "cupy" not in sys.modules:
        try:
            if importlib.util.find_spec("cupy"):
                importlib.import_module("cupy")
        except Exception as error:
            _log.info("CuPy is installed, but cannot be imported: %s", error)


def array_type() -> type | None:
    """`cupy.ndarray`, or None while there can be no such array."""
    return getattr(sys.modules.get("cupy"), "ndarray", None)


def device_of(array: Any) -> torch.device:
    return torch.device(DEVICE_TYPE, array.device.id)


def owner_of(array: Any) -> Any:
    """The array that lives for as long as any view of this memory does."""
    return array if array.base is None else array.base


def _follows(streams: Sequence[torch.Stream]) -> bool:
    """Whether CuPy is in use, on the kind of device that `streams` are on."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not streams or streams[0].device.type != DEVICE_TYPE:
        return False
    if getattr(cupy.__spec__, "_initializing", False):  # another thread is still importing it
        return False
    return _works()


@functools.cache
def _works() -> bool:
    """A build for another CUDA version imports and then fails. It must not take torch's calls with it."""
    try:
        sys.modules["cupy"].cuda.get_current_stream(0)
    except Exception as error:
        _log.warning("CuPy does not work here, so its streams are left alone: %s", error)
        return False
    return True


_Entered = list[tuple[int, Any, Any]]
"""For each device: its index, the stream that was entered, and the one that was current before."""


def enter_streams(streams: Sequence[torch.Stream], current: int) -> _Entered:
    """Make torch's `streams` CuPy's current ones on this thread, if CuPy is in use.

    It changes the device from `current`, as `leave_streams` does. `with cupy.cuda.Device` would return to a
    new thread's device 0, and so make a context there.
    """
    entered: _Entered = []
    for stream in streams if _follows(streams) else ():
        cuda, index, native = sys.modules["cupy"].cuda, stream.device_index, native_stream(stream)
        outer = cuda.get_current_stream(index)
        if outer.ptr != native.__cuda_stream__()[1]:
            if index != current:
                torch.accelerator.set_device_index(current := index)  # a wrapped stream belongs to this one
            # Entered and not just `use`d, because a user's own `with stream:` returns to the last entered.
            entered.append((index, _wrap(cuda, native).__enter__(), outer))
    return entered


def leave_streams(entered: _Entered) -> None:
    for index, wrapped, outer in reversed(entered):
        torch.accelerator.set_device_index(index)
        wrapped.__exit__(None, None, None)
        if sys.modules["cupy"].cuda.get_current_stream(index) is not outer:
            outer.use()


def _wrap(cuda: Any, native: Any) -> Any:
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(native)
    return cuda.ExternalStream(native.__cuda_stream__()[1])  # CuPy 13 may be there for another package


def _current_stream(index: int) -> tuple[torch.Stream, object]:
    """CuPy's current stream as torch sees it, and the object that keeps it alive."""
    own = sys.modules["cupy"].cuda.get_current_stream(index)
    module = torch.get_device_module(DEVICE_TYPE)
    if own.ptr in _DEFAULT_STREAM_HANDLES:  # for a null handle, ExternalStream hands out a pool stream
        return module.default_stream(index), own
    return module.ExternalStream(own.ptr, index), own


def torch_waits_for_cupy(index: int) -> None:
    Event(_current_stream(index)[0]).hold_back(torch.accelerator.current_stream(index))


def cupy_waits_for_torch(index: int) -> None:
    Event(torch.accelerator.current_stream(index)).hold_back(_current_stream(index)[0])


def to_bytes(array: Any) -> tuple[torch.Tensor, str]:
    """A copy of `array` that is ready on torch's current stream, and its order, "C" or "F".

    CuPy makes the copy, on its own stream, so any strides and any dtype will do.
    """
    cupy, device = sys.modules["cupy"], device_of(array)
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = torch.empty(array.nbytes, dtype=torch.uint8, device=device)
    cupy_waits_for_torch(device.index)  # the memory's last owner may still be at work there
    with torch.accelerator.device_index(device.index):
        cupy.copyto(over_bytes(flat, array.dtype, array.shape, order), array)
    torch_waits_for_cupy(device.index)
    return flat, order


def over_bytes(flat: torch.Tensor, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    """An array on the memory of `flat`: CuPy's, or NumPy's if a device map has put it on the CPU."""
    if flat.is_cpu:
        return flat.numpy().view(dtype).reshape(shape, order=order)
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(
            f"it has a CuPy array, which needs `pip install cudarpc[cuda12]` or [cuda13] here ({error})"
        ) from None
    memory = cupy.cuda.UnownedMemory(flat.data_ptr(), flat.nbytes, flat, flat.device.index)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), order=order)


_Streams = dict[tuple[int, int], tuple[torch.Stream, object]]
_users: dict[int, _Streams] = {}
"""By the id of a live array, the streams that may be using it."""


def make_safe(arrays: Sequence[Any]) -> None:
    """For arrays that are safe on torch's current streams: make them so on CuPy's, even if freed.

    CuPy has no `record_stream`. So a freed array's memory is held until its users' work has finished.
    """
    release_retired()
    using: dict[int, _Streams] = {}
    for index in {array.device.id for array in arrays}:
        cupy_waits_for_torch(index)
        both = (_current_stream(index), (torch.accelerator.current_stream(index), None))
        using[index] = {(index, stream.stream_id): (stream, owner) for stream, owner in both}
    for array in arrays:
        owner = owner_of(array)
        fresh: _Streams = {}
        streams = _users.setdefault(id(owner), fresh)
        if streams is fresh:
            weakref.finalize(owner, _retire, id(owner), owner.data).atexit = False
        streams.update(using[array.device.id])


def _retire(key: int, memory: object) -> None:
    with contextlib.suppress(RuntimeError):  # this is a forked child
        retire(memory, [stream for stream, _ in _users[key].values()])
    del _users[key]  # only now, since it keeps CuPy's streams alive
