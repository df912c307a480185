"""The locks that let one NCCL operation at a time run on each GPU of this process, over all groups.

NCCL's kernels wait for their peers on the GPU. Its manual ("Using multiple NCCL communicators concurrently")
warns that they can deadlock unless every GPU runs the operations of all communicators in one order.

So an operation holds the lock of each member's GPU from before its launch until all have finished. Members
who have to wait take their locks one after another, in order of their names, so no cycle of waits can form.
They may keep the locks for their next operation, if all have it ready and nobody waits for one of them.
"""

import threading
from collections import Counter

import torch

_changed = threading.Condition()
_holders: dict[torch.device, "GpuLocks"] = {}
_waiting: Counter[torch.device] = Counter()


def is_awaited(device: torch.device) -> bool:
    return _waiting[device] > 0


class GpuLocks:
    """One group's hold on the locks."""

    _closed = False

    def acquire(self, device: torch.device) -> None:
        with _changed:
            _waiting[device] += 1
            try:
                _changed.wait_for(lambda: self.try_acquire(device))
            finally:
                _waiting[device] -= 1

    def try_acquire(self, device: torch.device) -> bool:
        with _changed:
            if self._closed:
                raise RuntimeError("The group has ended")
            if free := device not in _holders:
                _holders[device] = self
            return free

    def close(self) -> None:
        """Let go of all. A thread may stay in NCCL for ever, if a member died while it was connecting."""
        with _changed:
            self._closed = True
            self.release(*_holders)

    def release(self, *devices: torch.device) -> None:
        with _changed:
            for device in devices:
                if _holders.get(device) is self:
                    del _holders[device]
            _changed.notify_all()
