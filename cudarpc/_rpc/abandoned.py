"""Keeps a forward or a backward that its caller has given up on from changing a model later.

A thread cannot be stopped in the middle of such work. So whatever next uses the same weights waits for it to
end, and finds them as if the work had failed before its caller heard of it.

A cancellation arrives before its sender's later requests, so those always see the work as abandoned.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Self

import torch

from cudarpc._base.current import current_worker
from cudarpc._base.errors import CallCancelledError, RpcTimeoutError
from cudarpc.agent import running_call
from cudarpc.futures._blocking import block

Touched = Callable[[], Iterable[object]]
"""Lists some tensors and modules. It is called only while some work is abandoned."""

_running: set["ModelWork"] = set()


class ModelWork:
    """A block of a handler that may change what `touched` lists, or its gradients."""

    def __init__(self, touched: Touched) -> None:
        self._touched = touched
        self._call = running_call.get()
        self._busy = threading.Lock()

    def is_abandoned(self) -> bool:
        return self._call is not None and self._call.cancelled

    def require_wanted(self) -> None:
        if self.is_abandoned():
            raise CallCancelledError("The caller has given up on this forward or backward")

    def wait(self, timeout: float | None) -> bool:
        """Block until the work has ended. False after `timeout` seconds."""
        if has_ended := block(self._busy.acquire, timeout):
            self._busy.release()
        return has_ended

    def __enter__(self) -> Self:
        wait_for_abandoned(self._touched)
        self._busy.acquire()
        _running.add(self)
        try:
            self.require_wanted()  # only now, so that it either ends here or is waited for
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.is_abandoned():  # no reply will order later work after its kernels
                for device in current_worker().agent.devices.bounds:
                    torch.accelerator.current_stream(device).synchronize()
        finally:
            _running.discard(self)
            self._busy.release()


def wait_for_abandoned(touched: Touched) -> None:
    """Call this before using weights, buffers or gradients on behalf of another worker."""
    call = running_call.get()
    for work in tuple(_running):
        if work._call is call or not work.is_abandoned():
            continue
        if set(map(id, work._touched())).isdisjoint(map(id, touched())):
            continue
        agent = current_worker().agent
        if not work.wait(agent.options.rpc_timeout or None):
            raise RpcTimeoutError(
                f"Worker {agent.roster.me.name!r} is still running a forward or a backward of this model, "
                "or its optimizer's step, that timed out or was cancelled, so the model cannot be used yet"
            )
        if call is not None and call.cancelled:
            raise CallCancelledError("The caller gave up while this call waited for its model")
