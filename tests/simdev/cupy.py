"""A small CuPy for the simulated device. `install()` makes it the module `cupy`.

Its signatures are CuPy 14's, and so is the behaviour that matters for streams:

- Each thread has a current stream and a stack of entered streams for each device, apart from torch's.
- The null stream belongs to whichever device is current. One from `from_external` belongs to the device
  that was current when it was made.
- Entering and leaving a `Device` both select a device, which makes a context on it.
- Memory returns to the stream that allocated it as soon as its last `MemoryPointer` is gone.
"""

import contextlib
import sys
import threading
import types

import numpy as np
import torch

from . import _device_module

contexts = set()
"""The devices that CuPy has selected."""


def install() -> None:
    from cudarpc._devices import cupy_arrays

    cupy_arrays.DEVICE_TYPE = "sim"
    sys.modules["cupy"] = sys.modules[__name__]


class Device:
    def __init__(self, device=None):
        self.id = _device_module.current_device() if device is None else int(device)

    def __enter__(self):
        _thread.outer_devices.append(_device_module.current_device())
        _select(self.id)
        return self

    def __exit__(self, *args):
        _select(_thread.outer_devices.pop())


def _select(index):
    contexts.add(index)
    torch.accelerator.set_device_index(index)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.device_id = -1 if null else _device_module.current_device()
        self.ptr = 0 if null else _device_module.Stream(self.device_id).__cuda_stream__()[1]

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        stream.device_id = _device_module.current_device()
        _version, stream.ptr = obj.__cuda_stream__()
        return stream

    def use(self):
        _thread.current[self._device()] = self
        return self

    def __enter__(self):
        _thread.entered[self._device()].append(self)
        _thread.entered_devices.append(self._device())
        return self.use()

    def __exit__(self, *args):
        stack = _thread.entered[_thread.entered_devices.pop()]
        stack.pop()
        _thread.current[Device().id if stack[-1].device_id == -1 else stack[-1].device_id] = stack[-1]

    def _device(self):
        if self.device_id not in (-1, Device().id):
            raise RuntimeError("The stream is on another device than the current one")
        return Device().id


class _ThreadState(threading.local):
    def __init__(self):
        self.current = [Stream(null=True)] * _device_module.device_count()
        self.entered = [[stream] for stream in self.current]
        self.entered_devices = []
        self.outer_devices = []


_thread = _ThreadState()


def get_current_stream(device_id=-1):
    return _thread.current[Device().id if device_id == -1 else device_id]


@contextlib.contextmanager
def _launching(*arrays):
    """Torch runs our kernels, so lend it our stream."""
    index, handle = Device().id, get_current_stream().ptr
    if any(array.device.id != index for array in arrays):
        raise ValueError("The array is on another device than the current one")
    outer = torch.accelerator.current_stream(index)
    ours = _device_module.ExternalStream(handle, index) if handle else _device_module.default_stream(index)
    torch.accelerator.set_stream(ours)
    try:
        yield
    finally:
        torch.accelerator.set_stream(outer)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        assert (ptr, size, device_id) == (owner.data_ptr(), owner.nbytes, owner.device.index)
        self._owner = owner


class MemoryPointer:
    def __init__(self, mem, offset):
        assert offset == 0
        self.mem = mem


class ndarray:
    base = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        assert strides is None
        self.dtype = np.dtype(dtype)
        if memptr is None:
            with _launching():
                flat = torch.empty(int(np.prod(shape)) * self.dtype.itemsize, dtype=torch.uint8, device="sim")
            memptr = MemoryPointer(UnownedMemory(flat.data_ptr(), flat.nbytes, flat, flat.device.index), 0)
        self.data = memptr
        flat = memptr.mem._owner.view(getattr(torch, self.dtype.name))
        self._view = flat.view(shape) if order == "C" else _transposed(flat.view(shape[::-1]))

    shape = property(lambda self: tuple(self._view.shape))
    nbytes = property(lambda self: self._view.nbytes)
    device = property(lambda self: Device(self._view.device.index))
    T = property(lambda self: self._viewed_as(_transposed(self._view)))

    @property
    def flags(self):
        c, f = self._view.is_contiguous(), _transposed(self._view).is_contiguous()
        return types.SimpleNamespace(c_contiguous=c, f_contiguous=f)

    def __getitem__(self, key):
        return self._viewed_as(self._view[key])

    def _viewed_as(self, view):
        array = ndarray.__new__(ndarray)
        vars(array).update(vars(self), _view=view, base=self if self.base is None else self.base)
        return array

    def __add__(self, number):
        result = ndarray(self.shape, self.dtype)
        with _launching(self):
            torch.add(self._view, number, out=result._view)
        return result

    def fill(self, value):
        with _launching(self):
            self._view.fill_(value)

    def get(self):
        with Device(self.device.id), _launching():
            return self._view.cpu().numpy()

    def __reduce__(self):
        raise AssertionError("CuPy would copy through the host here, and block")


def _transposed(tensor):
    return tensor.permute(tuple(reversed(range(tensor.dim()))))


def asarray(a):
    array = ndarray(a.shape, a.dtype)
    with _launching():
        array._view.copy_(torch.from_numpy(a))
    return array


def copyto(dst, src, casting="same_kind", where=None):
    with _launching(dst, src):
        dst._view.copy_(src._view)


cuda = types.SimpleNamespace(
    Device=Device,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    get_current_stream=get_current_stream,
)
