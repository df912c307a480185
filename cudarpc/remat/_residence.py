"""Which values are in memory: the accounts, and making room. Pure, given a pure backend."""

from collections.abc import Sequence
from typing import Protocol

from cudarpc.remat._graph import Call, Value
from cudarpc.remat._policy import Policy


class Backend(Protocol):
    """Whoever owns the bytes."""

    def replay(self, call: Call, outputs: Sequence[Value | None]) -> None:
        """Run `call` again and fill `outputs`. Those that are None are not wanted."""

    def overwrite(self, call: Call, output: Value) -> None:
        """Run the in-place `call` again on `output`, which holds the contents that it overwrites."""

    def copy(self, source: Value, target: Value) -> None:
        """Fill `target` with the contents of `source`."""

    def relocate(self, value: Value) -> None:
        """Move the contents of `value` to its new address."""

    def release(self, value: Value) -> None:
        """Give up the memory of `value`."""

    def use_arena(self, nbytes: int) -> None:
        """From now on, addresses refer to a new arena of this size."""


class NoRoomError(Exception):
    """Everything evictable is gone, and it was not enough."""


class Residence:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.budget: int | None = None
        self.policy: Policy | None = None
        self.values: dict[Value, None] = {}
        self.nbytes = 0
        self.peak_bytes = 0
        self.evictions = 0
        self.clock = 0  # counts calls: real time would make runs differ

    def admit(self, value: Value, expensive: bool = False) -> None:
        """Make room for `value` and count it as resident. The caller fills it."""
        if self.policy is not None:
            self._make_room(value, expensive, self.policy)
        self.count_in(value)

    def count_in(self, value: Value) -> None:
        value.resident = True
        value.last_used = self.clock
        self.values[value] = None
        self.nbytes += value.nbytes
        if self.nbytes > self.peak_bytes:
            self.peak_bytes = self.nbytes
        if value.recipe is not None:
            self.update(value)

    def release(self, value: Value) -> None:
        value.resident = False
        del self.values[value]
        self.nbytes -= value.nbytes
        self._backend.release(value)
        self.update(value)

    def evict(self, value: Value) -> None:
        self.evictions += 1
        self.release(value)

    def hand_over(self, old: Value, new: Value) -> None:
        """Give the memory of `old` to `new`, which an in-place call computes from it."""
        if self.policy is not None:
            self.policy.hand_over(old, new)
        new.data, old.data = old.data, None
        self.release(old)
        self.count_in(new)

    def update(self, value: Value) -> None:
        if self.policy is not None:
            self.policy.update(value)

    def unevictable_bytes(self) -> int:
        return sum(value.nbytes for value in self.values if not value.evictable)

    def switch(self, budget: int | None, policy: Policy | None) -> None:
        """Adopt a new budget and policy. What cannot be evicted must fit."""
        displaced = [value for value in self.values if value.address is not None]
        for value in displaced:
            value.address = None
        self.budget, self.policy = budget, policy
        if budget is not None and policy is not None:
            for value in self.values:
                policy.update(value)
            while self.nbytes > budget:
                for victim in policy.choose_victims(0, self.clock):
                    self.evict(victim)
            for value in self.values:
                policy.place(value, value.recipe is None or value.recipe.expensive)
        self._backend.use_arena(policy.arena_bytes if policy is not None else 0)
        for value in dict.fromkeys([*displaced, *(v for v in self.values if v.address is not None)]):
            if value.resident:
                self._backend.relocate(value)

    def _make_room(self, value: Value, expensive: bool, policy: Policy) -> None:
        assert self.budget is not None
        if value.nbytes > self.budget:
            raise NoRoomError
        while self.nbytes + value.nbytes > self.budget or not policy.place(value, expensive):
            victims = policy.choose_victims(value.nbytes, self.clock)
            for victim in victims:
                self.evict(victim)
            if victims:
                continue
            if self.nbytes + value.nbytes > self.budget:
                raise NoRoomError
            # The bytes are there, but scattered between values that have to stay.
            for moved in policy.compact():
                self._backend.relocate(moved)
            policy.place(value, expensive)  # if alignment took the last bytes, it lives apart
            return
