"""Keeps cudarpc from invalidating a CUDA graph that the user is capturing.

CUDA prohibits polling, waiting and allocating on every thread during a capture in the global mode, which is
torch's default. A thread can opt out by changing its own mode. Polling or waiting for a stream that is being
captured, or for its whole device, invalidates the capture in every mode.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from cudarpc._devices.faults import STICKY, note_if_fatal

_T = TypeVar("_T")

_THREAD_LOCAL, _RELAXED = 1, 2  # of `cudaStreamCaptureMode`

_runtime = ctypes.PyDLL(None)  # these calls are too short to give up the GIL
_exchange_mode: Any = getattr(_runtime, "cudaThreadExchangeStreamCaptureMode", None)


class _CaptureMode(threading.local):
    """Whether this thread's mode has been set."""

    tolerant = False


_this_thread = _CaptureMode()


def is_nvidia(device: torch.device) -> bool:
    """Whether CUDA's runtime can be called for `device`. ROCm's devices are also named "cuda"."""
    return _exchange_mode is not None and device.type == "cuda" and not torch.version.hip


def tolerate(device: torch.device) -> None:
    """From now on, this thread ignores other threads' captures. CUDA still checks those of its own."""
    if not _this_thread.tolerant and is_nvidia(device):
        # Setting the mode makes a context on the current device. It fails only with the device.
        with contextlib.suppress(RuntimeError), torch.accelerator.device_index(device.index):
            _exchange_mode(ctypes.byref(mode := ctypes.c_int(_THREAD_LOCAL)))
            if mode.value == _RELAXED:
                _exchange_mode(ctypes.byref(mode))
            _this_thread.tolerant = True


def outside_capture(stream: torch.Stream, poll_or_wait: Callable[[], _T]) -> _T:
    """Poll or wait for work on `stream`, even on a thread that is capturing another stream."""
    if not _this_thread.tolerant:
        tolerate(stream.device)
        if not _this_thread.tolerant:
            return poll_or_wait()
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    _exchange_mode(mode)
    try:
        return poll_or_wait()
    finally:
        _exchange_mode(mode)


def is_idle(stream: torch.Stream) -> bool:
    """Whether `stream` has no work left. True if the device has failed: its next user will say how."""
    try:
        return outside_capture(stream, stream.query)
    except RuntimeError as error:
        note_if_fatal(error)
        return True


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's current stream on `device` is being captured."""
    handle = torch.cuda.current_stream(device).cuda_stream if is_nvidia(device) else 0
    return handle != 0 and is_captured(handle)


def is_captured(handle: int) -> bool:
    """Whether the stream with this handle is being captured, or cannot be used because another is.

    The second happens to the current device's default stream while a blocking stream is captured.
    """
    status = ctypes.c_int()
    if error := _runtime.cudaStreamIsCapturing(ctypes.c_void_p(handle), ctypes.byref(status)):
        _runtime.cudaGetLastError()  # or torch would blame this thread's next kernel
    return bool(status.value or (error and error not in STICKY))
