"""An emulator of CUDA's runtime and driver, on which torch's CUDA build and CuPy run with no GPU.

    python -m tests.emulator script.py
    python -m tests.emulator -m pytest tests/cuda

Their allocators, streams, events, graphs, IPC, autograd threads and NCCL process group run as shipped. The
functions here read and control the emulator of this process. docs/contributing.md says what it cannot show.

Work runs as late as CUDA's rules allow: only when the host waits for it, or polls it. So a missing wait
gives wrong bytes, and between two streams of one process it is also reported as a race. Work takes no time,
but for `torch.cuda._sleep` and a `Gate`.

    driver/          the library that stands for CUDA, cuBLAS, cuDNN, NCCL and NVML. Start at queues.h
    operators.cpp    queues the CPU's kernel for each of torch's CUDA operators
    _cupy.py         points CuPy at the driver, and gives values to `fill`, `+`, `copyto` and `get`
    _imports.py      loads those two when torch and CuPy are imported
    _build.py        compiles into `$XDG_CACHE_HOME/cudarpc-emulator`
"""

import collections
import contextlib
import ctypes
import os

from . import _imports

OUT_OF_MEMORY, DEVICE_ASSERT, NOT_SUPPORTED = 2, 710, 801
"""Some values of `cudaError_t`."""

RACE_PREFIX = "emulator: RACE"
"""Each race also goes to standard error, on a line that starts with this."""

SETTINGS = {
    "gpus": "How many there are: 2 by default.",
    "memory_mib": "What one process can allocate on each: 4096 by default.",
    "sm": "The architecture: 80 by default. With 90, torch sizes cuBLAS's workspaces as for an H100.",
    "peer_access": "Whether one GPU can read another's memory: true by default.",
    "copy_seconds": "How long each copy keeps its stream busy: 0 by default.",
    "largest_work_mib": "Larger copies and kernels are counted but not run, to measure host time.",
    "cudnn": "Let torch use cuDNN, for float32 RNNs in one direction and batch norm. See `stand_ins`.",
    "fused_attention": "Let torch use flash and memory-efficient attention. See `stand_ins`.",
    "trace": "Print the Python stack that makes each context and each race.",
}


def active():
    """Whether this process runs on the emulator."""
    return "CUDARPC_EMULATOR" in os.environ


def environment(**settings):
    """The variables that give a process these `SETTINGS`. `sm=90` is `CUDARPC_EMULATOR_SM=90`."""
    if unknown := settings.keys() - SETTINGS.keys():
        raise TypeError(f"the emulator has no setting {unknown.pop()!r}, only {', '.join(SETTINGS)}")
    return {f"CUDARPC_EMULATOR_{name.upper()}": str(float(value)) for name, value in settings.items()}


def configure(**settings):
    """Choose `SETTINGS` for this process and its children. Torch reads the first four as CUDA starts."""
    os.environ.update(environment(**settings))
    _imports.apply_settings()


class Counts(collections.Counter):
    """How often each thing happened, on any thread.

    The keys are the runtime's and NCCL's functions, such as "cudaEventRecord"; "kernel" and, for its first
    launch, "kernel load"; and copies between "device", "pinned" and "pageable" memory, as in "copy
    pinned>device" and "copy pinned>device bytes".
    """

    @property
    def calls(self):
        """Of the runtime and the driver, launches included."""
        return self["kernel"] + sum(count for name, count in self.items() if name.startswith("cu"))

    @property
    def copies(self):
        return sum(count for name, count in self.items() if name.startswith("copy") and "bytes" not in name)


def counts():
    return Counts({name: int(count) for name, count in _table("counts")})


@contextlib.contextmanager
def counting():
    """Gives a `Counts` that, after the block, holds what happened in it."""
    before, during = counts(), Counts()
    yield during
    during.update(counts() - before)


def started():
    """Whether the driver has started, after which a forked child cannot use it."""
    return bool(_call("started"))


def contexts():
    """The index of each GPU that has a context, with the call that made it."""
    return {int(device): call for device, call in _table("contexts")}


def races():
    """The races seen since the last call, one line each."""
    return _call("take_races", returns=ctypes.c_char_p).decode().splitlines()


def stand_ins():
    """The operators that the CPU could not run, and why. Their results were a digest of their inputs."""
    return dict(_table("stand_ins"))


def host_waits():
    """How often the calling thread did something that blocks while the device is busy."""
    return _call("host_waits")


def device_bytes(device):
    """What `cudaMalloc` now holds on the GPU with this index, for torch and CuPy together."""
    return _call("device_bytes", ctypes.c_long(device))


def pinned_bytes():
    """What is now pinned, by allocation or by registration."""
    return _call("pinned_bytes")


def fail(error=DEVICE_ASSERT):
    """Fail every later call that needs a device, as after a kernel's fault. A bad index does this too."""
    _call("fail", error)


def refuse(call, error, times=1):
    """Make the next calls of one of the runtime's functions, such as "cudaHostRegister", return `error`."""
    _call("refuse", call.encode(), error, times)


def fail_nccl(error=6):
    """Give every communicator this asynchronous error, by default `ncclRemoteError`."""
    _call("fail_nccl", error)


def hang_nccl_aborts(hang=True):
    """Keep `ncclCommAbort` from returning, until this is called with False."""
    _call("hang_nccl_aborts", hang)


def shortened_nixl_ranges(add):
    """For the address of `nixl_capi_xfer_dlist_add_desc`, that of one which takes only the first 4 KiB."""
    return _call("shortened_nixl_ranges", ctypes.c_void_p(add))


class Gate:
    """Stands for a kernel on a `torch.cuda.Stream` that runs until `open()`, or the end of a `with` block.

    It gives way after `patience` seconds, since nothing can interrupt a host wait. `open()` then raises.
    """

    def __init__(self, stream, patience=60.0):
        handle = ctypes.c_void_p(stream.cuda_stream)
        self._id = _call("close_gate", handle, stream.device_index, ctypes.c_double(patience))

    def open(self):
        assert _call("open_gate", ctypes.c_long(self._id)), "the gate was not opened in time"

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.open()


def _call(name, *arguments, returns=ctypes.c_long):
    if not active():
        raise RuntimeError("this process is not on the emulator: start it with `python -m tests.emulator`")
    function = getattr(ctypes.CDLL(None), f"emulator_{name}")
    function.restype = returns
    return function(*arguments)


def _table(name):
    return [line.split("\t", 1) for line in _call(name, returns=ctypes.c_char_p).decode().splitlines()]
