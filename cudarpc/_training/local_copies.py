"""Keeps a tensor of this process equal to a worker's, where one process would have them share their memory.

That is so after `stand_in.data = tensor` or `stand_in.grad = tensor`, and for the copy behind a stand-in's
pointer. Writes to the local tensor are sent before the worker's is next used, and the worker's are fetched
after a stand-in or an optimizer has written. This ends once the program has let go of the local tensor.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import StandIn, checksum, is_wrapper, plain
from cudarpc._training import tensor_owner
from cudarpc._training.operator_queue import finish_queues, live_queues

_lock = threading.RLock()
_all: "weakref.WeakSet[LocalCopy]" = weakref.WeakSet()
"""The stand-ins for the worker's memory keep them alive."""


class LocalCopy:
    """`call(function, *args)` runs `function(worker's tensor, *args)` there, and the two are equal now.

    Without `follows`, the worker's writes are not fetched. A `holder` ends the copy when it is freed, for a
    tensor that has no storage whose users could be counted.
    """

    def __init__(
        self, local: torch.Tensor, call: Callable[..., Any], follows: bool = True, holder: object = None
    ) -> None:
        self._local, self._call, self._follows = local.detach(), call, follows
        self._holder = None if holder is None else weakref.ref(holder)
        self._here, self._there = self._state(), call(checksum)
        self.has_ended = False
        with _lock:
            _end_unused()
            _all.add(self)

    def send(self) -> None:
        if self.has_ended or (now := self._state()) == self._here:
            return
        there = self._call(tensor_owner.write_unless_changed, plain(self._local, "cpu"), self._there)
        if there is None:
            self.end()
            raise RuntimeError(
                "A tensor that shares its values with a weight or a gradient on another worker, through "
                ".data, .grad or a pointer, was written here after that worker had written its own. "
                "The write here is lost. Write through the weight or its .grad instead"
            )
        self._here, self._there = now, there

    def fetch(self) -> None:
        if self._follows and not self.has_ended and (there := self._call(checksum)) != self._there:
            self.take(self._call(tensor_owner.read), there)

    def take(self, values: torch.Tensor, there: int) -> None:
        with torch.inference_mode(self._local.is_inference()), torch.no_grad():
            self._local.data.copy_(values)  # `.data`, since the other views of a buffer share its count
        self._here, self._there = self._state(), there

    def end(self) -> None:
        _all.discard(self)
        self.has_ended = True
        del self._local, self._call

    def storage(self) -> int | None:
        """None if the users of its memory cannot be counted, as those of a NumPy array's cannot."""
        if is_wrapper(self._local) or not (storage := self._local.untyped_storage()).resizable():
            return None
        return _torch.storage_address(storage)  # type: ignore[no-any-return]

    def is_in_use(self, copies: Counter[int | None]) -> bool:
        """`copies` says how many of us each storage has. Its Python object is one more user."""
        if self._holder is not None:
            return self._holder() is not None
        return (storage := self.storage()) is None or _torch.storage_use_count(storage) > copies[storage] + 1

    def _state(self) -> tuple[int, int]:
        """The count of writes shows one that changed nothing here, but would have on the worker."""
        local = self._local
        is_counted = not (local.is_inference() or isinstance(local, StandIn))
        return _torch.version_of(local) if is_counted else 0, checksum(local)


def send_local_writes(copies: Iterable[LocalCopy] | None = None) -> None:
    """Call this before a worker uses its tensors. The default is all copies, and all queued operators."""
    if _all:
        with _lock:
            if copies is None:
                _end_unused()
            for each in list(_all if copies is None else copies):
                each.send()
    if copies is None:
        for queue in live_queues():
            queue.give_up_lease()
        finish_queues()


def fetch_remote_writes(copies: Iterable[LocalCopy] | None = None) -> None:
    """Call this after a worker may have written its tensors."""
    if _all:
        with _lock:
            for each in list(_all if copies is None else copies):
                each.fetch()


def _end_unused() -> None:
    copies = Counter(each.storage() for each in _all)
    for each in [each for each in _all if not each.is_in_use(copies)]:
        each.send()
        each.end()
