"""Device errors: which of them are fatal to the device, and what a failed transfer raises."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cudarpc._base.errors import RpcError, describe

# The values of `cudaError_t` that are sticky: every later CUDA call of the process fails with them.
# They are a kernel's bad access, assertion or timeout, and the hardware's uncorrectable errors.
STICKY = frozenset({214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719})

on_fatal: list[Callable[[], None]] = []
"""Functions that are called once, when the first fatal error is seen."""
_probing = threading.Lock()


class DeviceOutOfMemoryError(RpcError, torch.OutOfMemoryError):
    """A device had no room for the tensors of a message."""


def note_if_fatal(error: BaseException) -> bool:
    """Whether `error` says that the device will never run or return anything again.

    Call it for every device error that is caught, so that `on_fatal` runs early.
    """
    if getattr(error, "error_code", None) not in STICKY:
        return False
    with contextlib.suppress(IndexError):
        while True:
            on_fatal.pop()()
    return True


def watch_for_faults(probe: Callable[[], object]) -> None:
    """Call `probe` whenever torch raises a fatal error, which the user's code may catch and carry on from.

    The error may also be another worker's, so `probe` must ask the device, and pass on what that raises.
    """

    def set_code(error: BaseException, code: int) -> None:
        vars(error)["error_code"] = code
        if code in STICKY and on_fatal and _probing.acquire(blocking=False):
            try:
                probe()
            finally:
                _probing.release()

    kind: Any = torch.AcceleratorError  # torch has no hook, but gives each new one this attribute
    if not hasattr(kind, "error_code"):
        kind.error_code = property(_stored_code, set_code)


def _stored_code(error: BaseException) -> object:
    if "error_code" not in vars(error):
        raise AttributeError("error_code")
    return vars(error)["error_code"]


def transfer_error(error: BaseException, context: str = "") -> RpcError:
    """The error with which a device's `error` fails a call. It names the cause, and keeps its kind."""
    note_if_fatal(error)
    kind = DeviceOutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else RpcError
    return kind(context + (str(error) if isinstance(error, RpcError) else describe(error)))


@contextlib.contextmanager
def as_transfer_error(context: str = "") -> Iterator[None]:
    """Raise a device's error as a failed transfer. During pickling it would be blamed on pickle."""
    try:
        yield
    except RuntimeError as error:
        raise transfer_error(error, context) from error


def never_free(resource: object) -> None:
    """Leak an object whose C++ destructor calls CUDA, which aborts after a fatal error or a fork."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
