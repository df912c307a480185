"""Making, waiting for and closing one of torch's NCCL backends, so that its errors raise and nothing polls.

From torch 2.16, `ProcessGroupNCCL` is another implementation, which is also named `ProcessGroupNCCL2`.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cudarpc._base import _torch
from cudarpc._devices.events import Event
from cudarpc._devices.streams import StreamGuard

_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"
_SLOW_SECONDS = 1.0

Later = Callable[[float, Callable[[], None]], Callable[[], object]]
"""Runs a job on a new thread after so many seconds. It returns a function that cancels that."""

_environment_lock = threading.Lock()


def new_backend(store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """Make an NCCL back end, which connects to the other members at its first operation."""
    nccl: Any = dist.ProcessGroupNCCL
    options = _torch.with_settings(nccl.Options(), timeout=timeout)
    options.config.blocking = 0  # NCCL's manual ("Fault Tolerance") promises an abort of no other kind
    with _without_watchdog():
        if not _is_rewritten():
            return nccl(store, rank, size, options)
        options.lazy_init = True  # or it would wait for the others here, under the lock
        return nccl(store, rank, size, options, device)  # or it would guess the GPU from the rank


def wait(work: Any, device: torch.device, later: Later) -> None:
    """Block until `work` has finished on `device`. Raise if it has failed."""

    def abort_on_error() -> None:
        """After a network error the kernel may never end. `work.wait` notices, but polls each millisecond."""
        with contextlib.suppress(RuntimeError), StreamGuard([done.stream], device.index):
            work.wait()

    work.block_current_stream()
    done = Event(torch.accelerator.current_stream(device.index), blocking=True)
    cancel = later(_SLOW_SECONDS, abort_on_error)
    try:
        done.synchronize()
    finally:
        cancel()
    work.wait()  # a kernel also ends when it has been aborted


def close(backend: Any) -> None:
    """End its operations, also those that wait for a member."""
    backend.abort()
    if _is_rewritten():
        backend.shutdown()  # or it warns of a leak


def _is_rewritten() -> bool:
    return dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """A backend that is made in here raises its errors in `wait`. Only this variable asks for that.

    Otherwise a thread of torch's would end the process when a member dies.
    """
    with _environment_lock:
        unset = _NO_WATCHDOG not in os.environ
        os.environ.setdefault(_NO_WATCHDOG, "1")
        try:
            yield
        finally:
            if unset:
                del os.environ[_NO_WATCHDOG]
