"""External references: memory that code outside remat can still reach, and so may write at any time.

An asynchronous collective keeps its tensors after its operator has returned, and any custom operator may.
Such a value is *exposed*: it stays where it is, and recipes read copies of it. A reference ends when the
storage's use count shows that its holder has let go. A raw pointer ends, if ever, with the object through
which it was taken.
"""

import time
import weakref
from collections import deque

from cudarpc._base import _torch
from cudarpc.remat._graph.pool import Pool
from cudarpc.remat._graph.values import Value
from cudarpc.remat._storage.memory import Memory

_OWN_REFERENCES = 2  # a buffer's tensor, and its storage object
_POLL_SECONDS = 0.001


class ExternalReferences:
    """The values of one device that are exposed for now. The caller holds the engine's lock."""

    def __init__(self, pool: Pool, memory: Memory) -> None:
        self._pool = pool
        self._memory = memory
        self.values: dict[Value, None] = {}
        self.dead_holders: deque[weakref.ref[object]] = deque()  # they die on any thread
        self._by_holder: dict[weakref.ref[object], Value] = {}

    def add(self, value: Value) -> None:
        """Note that outside code holds `value`, by a tensor of its own that the storage's count shows."""
        if value not in self.values:
            self._expose(value)
            self.values[value] = None

    def add_if_held(self, value: Value) -> None:
        """For a value whose storage was a plain tensor's until now. To move it would part it from them."""
        if _is_in_use(value):
            self.values[value] = None
            value.exposed += 1
            self._pool.residence.update(value)

    def lend(self, value: Value) -> None:
        """Note that outside code holds `value` and may do so for long, so it must stay offloadable."""
        self._keep_offloadable(value)
        self.add(value)

    def expose(self, value: Value, holder: object | None) -> None:
        """For a raw pointer, while `holder` lives, or with None for good."""
        if holder is not None and weakref.ref(holder) in self._by_holder:
            return
        self._keep_offloadable(value)
        self._expose(value)
        if holder is not None:
            self._by_holder[weakref.ref(holder, self.dead_holders.append)] = value

    def collect(self) -> bool:
        """End the references whose holders have let go, and say whether there were any."""
        ended = [value for value in self.values if not _is_in_use(value)]
        for value in ended:
            del self.values[value]
        while self.dead_holders:
            ended.append(self._by_holder.pop(self.dead_holders.popleft()))
        for value in ended:
            self._pool.residence.end_exposure(value)
        return bool(ended)

    def wait_for_one(self, deadline: float) -> bool:
        """Whether a reference has ended by `deadline`. Nothing announces that, so this polls."""
        while not self.collect():
            if not self.values or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _keep_offloadable(self, value: Value) -> None:
        if not value.exposed and self._pool.residence.offloading.applies_to(value):
            self._memory.map_to_file(value)

    def _expose(self, value: Value) -> None:
        must_move = value.data is not None and self._memory.is_borrowed(value)
        value.exposed += 1
        self._pool.residence.update(value)
        if must_move:
            self._memory.relocate(value)


def _is_in_use(value: Value) -> bool:
    if (memory := value.data or value.mapping) is None:
        return False
    own = _OWN_REFERENCES if value.data else 1  # a mapping outlasts the buffer, and has no tensor
    return bool(_torch.storage_use_count(_torch.storage_address(memory.storage)) > own)
