"""Which values are in memory: the accounts, and making room. Pure, given a pure backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from cudarpc._tensors.remat_hooks import TraceHook
from cudarpc.remat._graph.errors import BudgetError, OutOfMemoryError
from cudarpc.remat._graph.offloading import STALE_AFTER, Offloading
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._graph.values import OpCall, Value

T = TypeVar("T")

_FIRST_SHARE_TO_FREE = 1 / 8


class Backend(Protocol):
    """The owner of the bytes: real memory, or nothing in a simulation."""

    def replay(self, call: OpCall, outputs: Sequence[Value | None]) -> None:
        """Run `call` again and fill `outputs`. Those that are None are not wanted."""

    def overwrite(self, call: OpCall, output: Value) -> None:
        """Run the in-place `call` again on `output`, which holds the contents that it overwrites."""

    def copy(self, source: Value, target: Value) -> None:
        """Fill `target` with the contents of `source`."""

    def relocate(self, value: Value) -> None:
        """Move the contents of `value` to its new address."""

    def release(self, value: Value) -> None:
        """Give up the memory of `value`."""

    def use_arena(self, nbytes: int) -> None:
        """From now on, addresses refer to a new arena of this size."""

    def back_up(self, value: Value, ahead: bool = False) -> object:
        """Start a copy of `value` outside the budget. `ahead` of its eviction, None if that means waiting."""

    def await_backing(self, value: Value) -> None:
        """Make later work wait for the copy that `back_up` started. `release` does this too."""

    def load(self, value: Value) -> None:
        """Fill `value` from its backing."""

    def read_ahead(self, value: Value) -> bool:
        """Start to bring the backing of `value` closer. True if `stage` would bring it closer still."""

    def stage(self, value: Value | None) -> None:
        """Start to copy the backing of `value` to the device, in place of any other, for `load` to use."""


class Watcher(Protocol):
    """A tracer. It is called under the device's lock, and must neither block nor raise."""

    def resized(self, residence: "Residence") -> None:
        """The resident bytes or the budget have changed."""

    def evicted(self, residence: "Residence", value: Value) -> None:
        """`value` is about to leave. It has been offloaded if it has a backing."""

    def bring_back(self, residence: "Residence", how: Callable[[T], None], what: T) -> None:
        """Call `how(what)`, which replays a call or loads an offloaded value, and may raise."""


class NoRoomError(Exception):
    """Everything evictable is gone, and it was not enough."""


class Residence:
    """The set of resident values, kept within the budget."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.budget: int | None = None
        self.policy: Policy | None = None
        self.values: dict[Value, None] = {}
        self.nbytes = 0
        self.reserved_bytes = 0  # the part of `nbytes` that is kept for the tensors of a plain pass
        self.peak_bytes = 0
        self.evictions = 0
        self.planned_evictions = 0
        self.offloading = Offloading()
        self._staged: tuple[Value, Value] | None = None  # a value on its way in, and the room that it takes
        self._written_ahead: Value | None = None
        self.changed: dict[Value, None] | None = None  # for a profile: those whose `is_fixed` may differ now
        self.clock = 0  # counts calls: real time would make runs differ

    def admit(self, value: Value, expensive: bool = False) -> None:
        """Make room for `value` and count it as resident. The caller fills it."""
        policy = self.policy
        if policy is not None and (policy.arena_bytes or self.nbytes + value.nbytes > (self.budget or 0)):
            self._make_room(value, expensive, policy)
        self.count_in(value)

    def has_room(self, nbytes: int) -> bool:
        return self.budget is None or self.nbytes + nbytes <= self.budget

    def reserve(self, nbytes: int) -> None:
        """Keep `nbytes` for the tensors of a plain pass, in place of what was kept before."""
        growth = nbytes - self.reserved_bytes
        while growth > 0 and self.policy is not None and self.nbytes + growth > (self.budget or 0):
            if not self._evict_some(growth, self.policy, any_constant=True):
                raise NoRoomError
        self.reserved_bytes = nbytes
        self.nbytes += growth
        if self.nbytes > self.peak_bytes:
            self.peak_bytes = self.nbytes
        if TraceHook.watcher is not None:
            TraceHook.watcher.resized(self)

    def count_in(self, value: Value) -> None:
        value.resident = True
        value.last_used = self.clock
        self.values[value] = None
        self.nbytes += value.nbytes
        if self.nbytes > self.peak_bytes:
            self.peak_bytes = self.nbytes
        if TraceHook.watcher is not None:
            TraceHook.watcher.resized(self)
        if value.recipe is not None or self.changed is not None:
            self.update(value)
        elif self.offloading.tracking:
            self.offloading.update(value)

    def release(self, value: Value) -> None:
        value.resident = False
        del self.values[value]
        self.nbytes -= value.nbytes
        if TraceHook.watcher is not None:
            TraceHook.watcher.resized(self)
        self._backend.release(value)
        self.update(value)

    def evict(self, value: Value) -> None:
        self.evictions += 1
        if TraceHook.watcher is not None:
            TraceHook.watcher.evicted(self, value)
        self.release(value)

    def offload(self, value: Value) -> None:
        is_changed = value.backing is None
        if is_changed:
            value.backing = self._backend.back_up(value)  # if this fails, nothing has changed
            self.offloading.writes += 1
        self.offloading.note_offload(value)
        self.evict(value)
        if is_changed or self._written_ahead is value:
            self._write_ahead()

    def before_write(self, value: Value) -> object:
        """Take away the backing of `value`, whose contents are about to change, and return it."""
        self._backend.await_backing(value)
        backing, value.backing = value.backing, None
        return backing

    def retrying(self, action: Callable[..., T], *args: object) -> T:
        """Run `action`. If the device runs out of memory within the budget, evict and run it again."""
        share = _FIRST_SHARE_TO_FREE
        while True:
            try:
                return action(*args)
            except OutOfMemoryError as error:
                if isinstance(error, BudgetError) or not self._free(self.nbytes * share):
                    raise
                share *= 2

    def end_exposure(self, value: Value) -> None:
        value.exposed -= 1
        self.update(value)
        if value.mapping is not None and not value.exposed:
            if self.offloading.may_leave(value):
                self.offload(value)  # at no cost, and it comes back to ordinary memory
            if not value.resident:
                value.mapping = None

    def load(self, value: Value) -> None:
        """Bring an offloaded value back, and start on the one that is likely to follow it."""
        self.unstage(keep_bytes_of=value)
        try:
            self.admit(value, True)
            value.locks += 1
            try:
                self.retrying(self._backend.load, value)
            finally:
                value.locks -= 1
        except BaseException:
            if value.resident:
                self.release(value)
            raise
        finally:
            self._backend.stage(None)
        self.offloading.note_load(value, self.clock)
        if value.recipe is not None:
            value.backing = None
        upcoming = self.offloading.next_after(value)
        if upcoming is not None and self._backend.read_ahead(upcoming):
            self._stage(upcoming)

    def unstage(self, keep_bytes_of: Value | None = None) -> None:
        if self._staged is not None:
            (value, room), self._staged = self._staged, None
            self.release(room)
            if value is not keep_bytes_of:
                self._backend.stage(None)

    def discard_backing(self, value: Value) -> None:
        if self._staged is not None and self._staged[0] is value:
            self.unstage()
        if not value.resident:
            self.offloading.offloaded_bytes -= value.nbytes
        value.backing = None

    def offload_down_to(self, nbytes: int) -> None:
        """Offload until recomputable values are all that stands between the rest and `nbytes`."""
        self.unstage()
        excess = sum(value.nbytes for value in self.values if not value.evictable) - nbytes
        excess += self.reserved_bytes
        while excess > 0 and (victim := self.offloading.choose(self.values, self.clock)):
            self.offload(victim)
            excess -= victim.nbytes

    def _free(self, nbytes: float) -> bool:
        """Evict about `nbytes`, and say whether anything went. That gives nothing back from an arena."""
        before = self.nbytes
        if self.policy is not None and not self.policy.arena_bytes:
            while self.nbytes >= before - nbytes and self._evict_some(0, self.policy, any_constant=True):
                pass
        return self.nbytes < before

    def _write_ahead(self) -> None:
        """Start to back up the next constant to leave, so that its copy runs beside the calls until then."""
        value = self._written_ahead = self.offloading.next_to_write()
        if value is not None and self._is_stale(value):
            value.backing = self._backend.back_up(value, ahead=True)
            self.offloading.writes += value.backing is not None

    def _stage(self, value: Value) -> None:
        """Only into room that costs nothing: free, or held by stale weights that are unchanged."""
        if self.budget is None or (self.policy is not None and self.policy.arena_bytes):
            return  # an arena has taken the whole budget, and a staged copy would lie outside it
        while self.nbytes + value.nbytes > self.budget:
            victim = self.offloading.choose(self.values, self.clock)
            if victim is None or victim.backing is None or not self._is_stale(victim):
                return
            self.offload(victim)
        try:
            self._backend.stage(value)
        except OutOfMemoryError:
            return
        room = Value(value.nbytes)
        room.anchored = True
        self.count_in(room)
        self._staged = value, room

    def _is_stale(self, value: Value) -> bool:
        idle_limit = STALE_AFTER if value.backing is None else 1  # an unchanged one costs no write
        return self.clock - value.last_used > idle_limit and not self.offloading.is_spared(value)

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
        if self.changed is not None:
            self.changed[value] = None
        if self.offloading.tracking:
            self.offloading.update(value)

    def unevictable_bytes(self) -> int:
        fixed = sum(value.nbytes for value in self.values if value.locks or self.is_fixed(value))
        return fixed + self.reserved_bytes

    def is_fixed(self, value: Value) -> bool:
        """Whether `value` has to be in memory even while no call uses it."""
        if value.recipe is not None or not value.resident:
            return value.pinned
        is_staging = self._staged is not None and value is self._staged[1]
        return not (is_staging or self.offloading.can_offload(value))

    def switch(self, budget: int | None, policy: Policy | None) -> None:
        """Adopt a new budget and policy. What cannot be evicted must fit."""
        displaced = [value for value in self.values if value.address is not None]
        for value in displaced:
            value.address = None
        self.budget, self.policy = budget, policy
        if TraceHook.watcher is not None:
            TraceHook.watcher.resized(self)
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
            if self._evict_some(value.nbytes, policy, any_constant=self.nbytes + value.nbytes > self.budget):
                continue
            if self.nbytes + value.nbytes > self.budget:
                raise NoRoomError
            # The bytes are there, but scattered between values that have to stay.
            for moved in policy.compact():
                self._backend.relocate(moved)
            policy.place(value, expensive)  # if alignment took the last bytes, it lives apart
            return

    def _recompute_or_offload(self, victim: Value) -> None:
        offloading = self.offloading
        if offloading.beats_recomputing(victim):
            with contextlib.suppress(OSError):  # with a full disk, it still has its recipe
                victim.backing = self._backend.back_up(victim, ahead=offloading.copies_overlap)
        if victim.backing is not None:
            offloading.writes += 1
            offloading.note_offload(victim)
        self.evict(victim)

    def _evict_some(self, nbytes: int, policy: Policy, *, any_constant: bool) -> bool:
        """A stale constant, what is staged, the policy's victims, or with `any_constant` a fresh one."""
        constant = self.offloading.choose(self.values, self.clock) if self.offloading.active else None
        if constant is not None and self._is_stale(constant):
            self.offload(constant)
        elif self._staged is not None:
            self.unstage()
        elif victims := policy.choose_victims(nbytes, self.clock):
            for victim in victims:
                self._recompute_or_offload(victim)
        elif constant is not None and any_constant:
            self.offload(constant)
        else:
            return False
        return True
