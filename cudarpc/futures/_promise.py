"""The promise: the producing side of a `CUDAFuture`, by which the rest of cudarpc completes one."""

from typing import Generic, TypeVar

from cudarpc._base.device_sets import Devices
from cudarpc._base.interrupts import uninterrupted
from cudarpc._native.core import PromiseBase
from cudarpc.futures._failure import Failure
from cudarpc.futures._future import CUDAFuture

T = TypeVar("T")


class Promise(PromiseBase, Generic[T]):
    """The right to complete `future`. Only the first outcome counts, and each method says if its own did.

    The `set_` methods run the user's callbacks at once. A thread that must run no user code uses a `settle_`
    method, which only wakes the waiters, and on True has another thread call `run_callbacks`.

    An exception that is `seen` is not logged when the future is freed without anybody having looked at it.
    """

    __slots__ = ()
    future_type = CUDAFuture
    future: CUDAFuture[T]

    def set_result(self, result: T) -> bool:
        return uninterrupted(self.future._try_set_result, result)

    def set_exception(self, error: BaseException, *, seen: bool = False) -> bool:
        return uninterrupted(lambda: self.future._try_set_exception(error, seen=seen))

    def settle_exception(self, error: BaseException, *, seen: bool = False) -> bool:
        return self.future._settle(None, Failure(error, seen=seen), None)

    def set_devices(self, devices: Devices) -> None:
        """Replace the bounding set, before completion."""
        self.future._devices = devices
