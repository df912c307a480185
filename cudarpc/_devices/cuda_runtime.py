"""The CUDA calls that torch does not offer: new streams, and memory that two processes can copy through.

They go to the runtime that torch has loaded. Torch's own sharing counts references in a file of /dev/shm,
so it keeps the memory for ever if the peer dies. It also maps the memory from the sender's GPU, which
makes a context there.
"""

import _thread
import contextlib
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._devices.captures import is_captured, is_nvidia, tolerate
from cudarpc._devices.discovery import bytes_of
from cudarpc._devices.events import native_stream
from cudarpc._devices.faults import STICKY, note_if_fatal
from cudarpc._native.core import copy_runs, shield_allocator, wait_for_streams

_SLEEPING_EVENT = 3  # cudaEventBlockingSync and cudaEventDisableTiming
_LAZY_PEER_ACCESS = 1  # cudaIpcMemLazyEnablePeerAccess
_NON_BLOCKING = 1  # cudaStreamNonBlocking: it does not take turns with the default stream
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device

_unreleased: list[Callable[[], None]] = []
_spare_events: defaultdict[torch.device, list[list[int]]] = defaultdict(list)
"""A list for each thread that has waited at the same time."""


class _IpcHandle(ctypes.Structure):
    """CUDA's `cudaIpcMemHandle_t`."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def new_stream(device: torch.device, priority: int = 0) -> torch.Stream:
    """A stream that lasts as long as the process, and that torch never hands to the user.

    Torch's own come from a pool of 32, so one of those might be the next that the user captures or blocks.
    """
    if not is_nvidia(device):
        return torch.Stream(device, priority=priority)
    handle = ctypes.c_void_p()
    with torch.accelerator.device_index(device.index):
        try:
            _call(device, "cudaStreamCreateWithPriority", ctypes.byref(handle), _NON_BLOCKING, priority)
        except RuntimeError as error:
            if not note_if_fatal(error):
                raise
            return torch.accelerator.current_stream(device.index)  # calls that need no device still take one
    made: Any = torch.cuda.ExternalStream(handle.value, device)
    return torch.Stream(made.stream_id, made.device_index, made.device_type)


def keep_faults_from_allocator(device: torch.device) -> None:
    """Or threads that allocate as a device fails would crash. Call it on one of our streams of `device`."""
    if torch.cuda.get_allocator_backend() != "native" or is_captured(0):
        return

    def trial(blocks: int) -> None:
        tensors = [torch.empty(1, device=device) for _ in range(blocks)]
        for index in range(blocks):
            tensors[index].record_stream(torch.cuda.default_stream(device))
        tensors.clear()
        torch.empty(1, device=device)

    events = (f"cudaEvent{each}" for each in ("Query", "Record", "CreateWithFlags", "RecordWithFlags"))
    calls = _addresses_of(*events, "cudaStreamIsCapturing")
    with contextlib.suppress(RuntimeError):  # the device is full, or has failed already
        for blocks in (1, 64, 2048):  # it creates an event only when it has no spare one
            if shield_allocator(calls, STICKY, functools.partial(trial, blocks)):
                return


def synchronize_streams(device: torch.device, handles: list[int]) -> None:
    """Block until the streams of `device`, which is current, have done their work, but for captured ones."""
    try:
        events = _spare_events[device].pop()
    except IndexError:
        events = []
    try:
        while len(events) < len(handles):
            event = ctypes.c_void_p()
            _call(device, "cudaEventCreateWithFlags", ctypes.byref(event), _SLEEPING_EVENT)
            events.append(event.value or 0)
        calls = _addresses_of("cudaStreamIsCapturing", "cudaEventRecord", "cudaEventSynchronize")
        if code := wait_for_streams(handles, events, calls):
            note_if_fatal(error := error_of("Waiting for the streams", code))
            raise error
        ctypes.PyDLL(None).cudaGetLastError()  # asking about a capture may have left one
    finally:
        _spare_events[device].append(events)


def queue_copies(device: torch.device, runs: list[tuple[int, int, int]]) -> None:
    """Each is a target's address, a source's and a size. They go on the current stream of `device`."""
    stream = native_stream(torch.accelerator.current_stream(device.index)).cuda_stream
    with torch.accelerator.device_index(device.index):
        if code := copy_runs(runs, _addresses_of("cudaMemcpyAsync")[0], stream):
            note_if_fatal(error := error_of("A copy", code))
            raise error


def export_memory(device: torch.device, size: int) -> tuple[torch.Tensor, bytes]:
    """New memory on `device`, and a handle with which other processes on this host may map it."""
    address, handle = ctypes.c_void_p(), _IpcHandle()
    _call(device, "cudaMalloc", ctypes.byref(address), ctypes.c_size_t(size))
    memory = bytes_of(_torch.storage_at(address.value, device, size))
    _release_with(memory, device, "cudaFree", address)
    _call(device, "cudaIpcGetMemHandle", ctypes.byref(handle), address)
    return memory, bytes(handle)


def import_memory(device: torch.device, handle: bytes, size: int) -> torch.Tensor:
    """Map exported memory for `device`, which must be the same GPU or have peer access to it."""
    address = ctypes.c_void_p()
    opened = _IpcHandle.from_buffer_copy(handle)
    _call(device, "cudaIpcOpenMemHandle", ctypes.byref(address), opened, _LAZY_PEER_ACCESS)
    memory = bytes_of(_torch.storage_at(address.value, device, size))
    _release_with(memory, device, "cudaIpcCloseMemHandle", address)
    return memory


def pin(device: torch.device, block: memoryview) -> torch.Tensor:
    """A tensor on `block`, which stays pinned and alive for as long as the tensor does."""
    memory = torch.frombuffer(block, dtype=torch.uint8)
    address = ctypes.c_void_p(memory.data_ptr())
    _call(device, "cudaHostRegister", address, ctypes.c_size_t(len(block)), _PORTABLE)
    _release_with(memory, device, "cudaHostUnregister", address, block)
    return memory


def _call(device: torch.device, name: str, *arguments: object) -> None:
    """Call a function of the CUDA runtime. This leaves `device` current, so only our own threads may."""
    if not is_nvidia(device):
        raise RuntimeError(f"{device} is not an NVIDIA GPU, and only CUDA's runtime is supported")
    tolerate(device)
    torch.accelerator.set_device_index(device.index)
    if code := getattr(ctypes.CDLL(None), name)(*arguments):
        raise error_of(name, code)


def error_of(what: str, code: int) -> RuntimeError:
    """For a `cudaError_t`, with the attribute `error_code` that torch's own errors have."""
    runtime = ctypes.CDLL(None)
    runtime.cudaGetLastError()  # or torch would blame this thread's next kernel
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    error = RuntimeError(f"{what} failed: {runtime.cudaGetErrorString(code).decode()}")
    vars(error)["error_code"] = code
    return error


def pump_calls() -> list[int]:
    """The addresses of the functions that a `Pump` calls."""
    return _addresses_of("cudaMemcpyAsync", "cudaEventRecord", "cudaEventSynchronize")


@functools.cache
def _addresses_of(*names: str) -> list[int]:
    runtime = ctypes.CDLL(None)
    return [ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in names]


def _release_with(
    memory: torch.Tensor, device: torch.device, name: str, address: ctypes.c_void_p, owner: object = None
) -> None:
    """Releasing may wait for the device, so it gets a thread. A finalizer cannot use `threading`'s locks."""

    def release(_owner: object) -> None:
        runtime = ctypes.CDLL(None)
        runtime.cudaSetDevice(device.index)
        tolerate(device)
        getattr(runtime, name)(address)  # it fails only with the device, or in a forked child

    def start() -> None:
        _unreleased.append(functools.partial(release, owner))
        with contextlib.suppress(RuntimeError):  # the system refuses, so the next one's thread does it
            _thread.start_new_thread(_release_all, ())

    weakref.finalize(memory.untyped_storage(), start).atexit = False


def _release_all() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _unreleased.pop()()
