"""The life of values on one device, from the call that makes one to the moment that nobody needs it.

Pure, given a pure backend, so a recorded trace runs through the very code that real tensors do.
The caller runs each operation between `begin` and `commit`, or `abort` if it fails.
"""

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from cudarpc.remat._graph.demand import Demand
from cudarpc.remat._graph.errors import BudgetError, budget_error
from cudarpc.remat._graph.forecast import Forecast
from cudarpc.remat._graph.history import RecipeHistory
from cudarpc.remat._graph.liveness import PeakCache, bytes_of
from cudarpc.remat._graph.policy import Policy
from cudarpc.remat._graph.replay import Replayer, ReplayError
from cudarpc.remat._graph.residence import Backend, NoRoomError, Residence
from cudarpc.remat._graph.values import OpCall, Value, lock, supersede, unlock


class Observer(Protocol):
    """A listener to the calls and drops of a pool."""

    def ran(self, call: OpCall, outputs: Sequence[Value]) -> None: ...

    def dropped(self, value: Value) -> None: ...


@runtime_checkable
class Follower(Observer, Protocol):
    """An observer that recognises repeated steps."""

    upcoming: OpCall | None

    def skip_step(self) -> None:
        """Take no record of the step that is under way, since most of its calls do not come to the pool."""

    def end_step(self) -> None: ...


class Pool:
    """All values of one device, with their recipes."""

    def __init__(self, backend: Backend, name: str) -> None:
        self.name = name
        self.residence = Residence(backend)
        self.replayer = Replayer(self.residence, backend)
        self.history = RecipeHistory()
        self.forecast = Forecast(self.residence)
        self.observer: Observer | None = None
        self.demand: Demand | None = None
        self.follower: Follower | None = None
        self._backend = backend

    def begin(self, call: OpCall) -> list[Value]:
        """Bring in and lock what `call` uses, and return its outputs, for which there is now room."""
        self.residence.clock += 1
        self.residence.offloading.scanning = not (call.replayable or call.backward or call.writes)
        if self.follower is not None:
            self.follower.upcoming = call
        overwritten = call.writes and _read_constants(call.writes)
        if self.history.review_is_due(overwritten, self.residence.budget):
            self._review_history(overwritten, out_of_room=False)
        try:
            return self._prepare(call)
        except BudgetError:
            if not self._review_history(_read_constants(call.writes), out_of_room=True):
                raise
        return self._prepare(call)

    def write_is_trivial(self, target: Value, inputs: Sequence[Value]) -> bool:
        """Whether a write with nothing to allocate may skip `begin` and `commit`. If so, it is noted."""
        if target.recipe is not None or target.readers or target.locks or self.observer is not None:
            return False
        for value in inputs:
            if not value.resident:
                return False
        self.residence.clock += 1
        if target.backing is not None:
            self.residence.before_write(target)
        for value in inputs:
            value.last_used = self.residence.clock
        return True

    def correct(self, call: OpCall, outputs: list[Value], sizes: Sequence[int]) -> None:
        """Replace `outputs`, because their sizes turned out not to be those that were reserved."""
        self._cancel(outputs)
        call.sizes = sizes
        self._reserve(call, outputs)

    def grow(self, value: Value, nbytes: int) -> None:
        """Account for a written storage that the kernel has enlarged. The caller fills it again."""
        self.residence.release(value)
        value.nbytes = nbytes
        self._admit_anyway(value)

    def add_constant(self, value: Value) -> Value:
        """Count a new `value` whose memory was a plain tensor's until now. The caller fills it."""
        value.held = True
        self._admit_anyway(value)
        return value

    def add_recipe(self, call: OpCall, outputs: list[Value]) -> None:
        """For a replayable `call` that ran outside the pool. Nothing comes into memory for it."""
        for value in call.writes:
            self._retire_recipe(call, value)
        for value in outputs:
            value.held = True
        self._keep_recipe(call, outputs)

    def borrow(self, value: Value) -> None:
        """Bring `value` in, and lock it until the caller unlocks it."""
        call = OpCall("a plan", [value])
        try:
            self._fetch(call.inputs)
        except ReplayError as failure:
            raise self._no_room(call, failure) from None

    def _admit_anyway(self, value: Value) -> None:
        try:
            self.residence.admit(value)
        except (NoRoomError, OSError):  # its memory is there already, and cannot be taken back
            self.residence.count_in(value)

    def commit(self, call: OpCall, outputs: list[Value]) -> None:
        if self.observer is not None:
            self.observer.ran(call, outputs)
            if self.demand is not None:
                self.demand.ran(call, outputs)
        if self.follower is not None:
            self.follower.ran(call, outputs)
        unlock(call.inputs)
        if call.writes:
            unlock(call.writes)
        for value in outputs:
            value.locks -= 1
            value.held = True
            value.gradient = call.backward
        if call.backward:
            self.history.note_backward()
            if self.forecast.passes_bytes is None and self.residence.budget is not None:
                self.forecast.note_first_backward()
        self._keep_recipe(call, outputs)

    def _keep_recipe(self, call: OpCall, outputs: list[Value]) -> None:
        if call.overwrites is not None:
            (written,) = call.writes
            call.inputs = [call.overwrites if each is written else each for each in call.inputs]
            self._record(call, [written])
        elif call.replayable and outputs:
            self._record(call, outputs)

    def abort(self, call: OpCall, outputs: list[Value]) -> None:
        """The kernel failed. It may have written in part, so what it writes stays without a recipe."""
        unlock(call.inputs)
        unlock(call.writes)
        self._cancel(outputs)
        self.forgo_recipe(call)

    def forgo_recipe(self, call: OpCall) -> None:
        """`call`, which has begun, turns out not to be replayable."""
        past, call.overwrites, call.replayable = call.overwrites, None, False
        if past is not None and not past.readers:
            self._forget(past)

    def add_offloaded(self, nbytes: int, backing: object) -> Value:
        """A new constant that is only in `backing` so far."""
        value = Value(nbytes)
        value.held, value.backing = True, backing
        self.residence.offloading.offloaded_bytes += nbytes
        return value

    def drop(self, value: Value) -> None:
        """The user's last tensor on `value` is gone."""
        if self.observer is not None:
            self.observer.dropped(value)
        if self.follower is not None:
            self.follower.dropped(value)
        value.held = value.pinned = value.anchored = False
        if self.residence.offloading.weights:
            self.residence.offloading.remove_weight(value)
        if not value.readers:
            self._forget(value)
            return
        self.history.add(value)
        if value.resident and value.recipe is not None:
            self.residence.release(value)
        elif value.resident:
            self.residence.update(value)  # it is no longer pinned or anchored

    def set_pinned(self, value: Value, pinned: bool) -> None:
        if pinned:
            call = OpCall("pin", [value])
            self.commit(call, self.begin(call))
        value.pinned = pinned
        self.residence.update(value)

    def set_budget(self, budget: int | None, policy: Policy | None) -> None:
        if budget is not None:
            self.require(0, budget, "a new budget")
        self.residence.offload_down_to(self.residence.nbytes if budget is None else budget)
        self.follower = policy if isinstance(policy, Follower) else None
        self.forecast.passes_bytes = None
        self.residence.switch(budget, policy)
        for value in self.history.values:
            self.residence.update(value)

    def require(self, nbytes: int, budget: int, what: str) -> None:
        """Raise unless `nbytes` more that cannot be evicted would fit in `budget`."""
        if self.residence.unevictable_bytes() + nbytes > budget:
            self._review_history((), out_of_room=True)
        if (pinned := self.residence.unevictable_bytes()) + nbytes > budget:
            problem = f"No room on {self.name} for {what}"
            raise budget_error(problem, needed=nbytes, pinned=pinned, budget=budget)

    def _prepare(self, call: OpCall) -> list[Value]:
        operands = [*call.inputs, *call.writes] if call.writes else call.inputs
        try:
            self._fetch(operands)
        except ReplayError as failure:
            raise self._no_room(call, failure) from None
        outputs: list[Value] = []
        try:
            for value in call.writes:
                if value.recipe is None and value.readers:
                    self._copy_on_write(call, value)
            self._reserve(call, outputs)
        except BaseException:
            self._cancel(outputs)
            unlock(operands)
            raise
        for value in call.writes:
            if value.backing is not None:
                self.residence.before_write(value)
            if value.recipe is not None:
                self._retire_recipe(call, value)
        return outputs

    def _reserve(self, call: OpCall, outputs: list[Value]) -> None:
        # What cannot be evicted belongs with the expensive values, where it breaks up no cheap run.
        expensive = call.expensive or not call.replayable
        for nbytes in call.sizes:
            value = Value(nbytes)
            try:
                self.residence.admit(value, expensive)
            except NoRoomError:
                self._cancel(outputs)
                raise self._no_room(call) from None
            value.locks = 1
            outputs.append(value)

    def _cancel(self, outputs: list[Value]) -> None:
        while outputs:
            self.residence.release(outputs.pop())

    def _copy_on_write(self, call: OpCall, value: Value) -> None:
        """Keep the contents of a constant for the recipes that read it."""
        if value.backing is not None and value.mapping is None:  # that is a copy already
            past = supersede(value)
            past.backing = self.residence.before_write(value)
            self.residence.offloading.offloaded_bytes += past.nbytes
            self.history.add(past)
            return
        room = Value(value.nbytes)
        try:
            self.residence.admit(room, True)
        except NoRoomError:
            raise self._no_room(call) from None
        room.locks = 1
        try:
            self.residence.retrying(self._backend.copy, value, room)
        except BaseException:
            self.residence.release(room)
            raise
        past = supersede(value)
        self.residence.hand_over(room, past)
        self.history.add(past)

    def _retire_recipe(self, call: OpCall, value: Value) -> None:
        """The contents of `value` are about to change: its recipe now describes an evicted past."""
        past = supersede(value)
        self.residence.update(value)
        if call.replayable and value in call.inputs:
            call.overwrites = past
        elif not past.readers:
            self._forget(past)
            return
        self.history.add(past)
        self.residence.update(past)

    def _record(self, call: OpCall, outputs: list[Value]) -> None:
        call.outputs += outputs
        call.writes = ()
        for value in call.inputs:
            value.readers[call] = None
            if value.recipe is not None and value.recipe.depth >= call.depth:
                call.depth = value.recipe.depth + 1
        for value in outputs:
            value.recipe = call
            self.residence.update(value)

    def _forget(self, value: Value) -> None:
        """Free `value`, which nothing refers to, and all the history that only it needed."""
        stack = [value]
        while stack:
            value = stack.pop()
            if value in self.history.values:
                self.history.remove(value)
            stack += self._cut(value)
            if value.backing is not None:
                self.residence.discard_backing(value)
            if value.resident:
                self.residence.release(value)
            else:
                self.residence.update(value)

    def _cut(self, value: Value) -> list[Value]:
        """Take away the recipe of `value`. Returns the history that this leaves unread."""
        call, value.recipe = value.recipe, None
        if call is None:
            return []
        call.outputs[call.outputs.index(value)] = None
        if any(call.outputs):
            return []
        unread = []
        for each in call.inputs:
            if call in each.readers:
                del each.readers[call]
                if not each.held and not each.readers:
                    unread.append(each)
        call.inputs, call.overwrites = [], None  # or a long chain would be freed by recursion
        return unread

    def _review_history(self, overwritten: Collection[Value], *, out_of_room: bool) -> bool:
        """Cut off the history that is not worth keeping, and say whether there was any."""
        any_cut = False
        for dependants in self.history.worth_cutting(overwritten, out_of_room=out_of_room):
            try:
                self._fetch(dependants)
            except ReplayError:
                continue
            unlock(dependants)
            for value in dependants:
                for unread in self._cut(value):
                    self._forget(unread)
                self.residence.update(value)
                any_cut = True
        self.history.note_review(overwritten)
        return any_cut

    def _fetch(self, values: Sequence[Value]) -> None:
        """Make `values` resident and lock them. On an error, none is locked."""
        if self.demand is not None:
            self.demand.fetching(values)
        for value in values:
            if not value.resident:
                self.replayer.bring_in(values)
                break
        lock(values, self.residence.clock)

    def _no_room(self, call: OpCall, failure: ReplayError | None = None) -> BudgetError:
        """Its advice holds whatever is evicted: it has room to recompute all that `call` reads."""
        if failure is None:
            problem = f"No room on {self.name} for {call.name}"
        elif failure.thrashing:
            problem = f"Recomputing {failure.call.name} for {call.name} thrashes on {self.name}"
        else:
            problem = f"No room on {self.name} to recompute {failure.call.name} for {call.name}"
        residence, operands = self.residence, {*call.inputs, *call.writes}
        is_fixed = residence.is_fixed
        made = sum(call.sizes) + sum(value.nbytes for value in _read_constants(call.writes))
        needed = max(PeakCache(is_fixed).peak(operands), bytes_of(operands, is_fixed) + made)
        needed += sum(value.nbytes for value in operands if is_fixed(value))
        pinned = sum(value.nbytes for value in residence.values if is_fixed(value) and value not in operands)
        pinned += residence.reserved_bytes
        assert residence.budget is not None
        step = self.forecast.step_need()
        return budget_error(problem, needed=needed, pinned=pinned, budget=residence.budget, step=step)


def _read_constants(writes: Sequence[Value]) -> Sequence[Value]:
    """The values in `writes` whose present contents a recipe needs, and no recipe can bring back."""
    return [value for value in writes if value.recipe is None and value.readers]
