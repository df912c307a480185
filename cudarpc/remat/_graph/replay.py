"""Brings evicted values back. Pure, given a pure backend."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from cudarpc._tensors.remat_hooks import TraceHook
from cudarpc.remat._graph.liveness import bytes_of, walk_back
from cudarpc.remat._graph.residence import Backend, NoRoomError, Residence
from cudarpc.remat._graph.values import OpCall, Value, lock, unlock

T = TypeVar("T")

# With too little room, inputs evict each other and the number of replays is exponential.
_REPLAYS_PER_CALL = 3  # before the calls are replayed in order instead
_MOST_REPLAYS_PER_CALL = 16  # if there is no room for that


class ReplayError(NoRoomError):
    """A replay of `call` found no room, or the replays went round in circles."""

    def __init__(self, call: OpCall, *, thrashing: bool) -> None:
        self.call = call
        self.thrashing = thrashing


class _Frame:
    """A frame of the replay stack, which gathers `inputs` in order to compute `target`."""

    __slots__ = ("inputs", "locked", "missing", "target")

    def __init__(self, target: Value | None, inputs: Sequence[Value]) -> None:
        self.target = target
        self.inputs = inputs
        self.missing: list[Value] = []
        self.locked = False

    def next_missing(self, now: int) -> Value | None:
        if not self.locked:
            # The missing ones too: one that turns up on the way to another must stay.
            lock(self.inputs, now)
            self.locked = True
            # The deepest is taken first: it often depends on the others, and needs the room that they take.
            self.missing = sorted((each for each in self.inputs if not each.resident), key=_depth)
        while self.missing:
            value = self.missing.pop()
            if not value.resident:
                return value
        return None

    def let_go(self) -> None:
        if self.locked:
            unlock(self.inputs)
            self.locked = False


def _depth(value: Value) -> tuple[int, int]:
    return (-1 if value.recipe is None else value.recipe.depth), value.birth


class Replayer:
    """The part of a pool that recomputes evicted values and loads offloaded ones."""

    def __init__(self, residence: Residence, backend: Backend) -> None:
        self._residence = residence
        self._backend = backend
        self.recomputations = 0
        self.recomputed_cost = 0.0

    def bring_in(self, values: Sequence[Value]) -> None:
        """Make all of `values` resident at once."""
        replayed: dict[OpCall, None] = {}
        try:
            try:
                self._depth_first(values, replayed, _REPLAYS_PER_CALL)
            except ReplayError as failure:
                if not self._in_order(values, replayed):
                    if not failure.thrashing:
                        raise
                    self._depth_first(values, replayed, _MOST_REPLAYS_PER_CALL)
        finally:
            lock(values, self._residence.clock)
            self._free_spent(replayed)
            unlock(values)

    def _depth_first(self, values: Sequence[Value], replayed: dict[OpCall, None], most_repeats: int) -> None:
        """Recompute only what is missing when it is needed, and leave it to the policy what stays."""
        stack = [_Frame(None, values)]  # chains are far longer than Python's own stack
        first = self.recomputations
        try:
            while stack:
                missing = stack[-1].next_missing(self._residence.clock)
                if missing is not None:
                    if missing.recipe is None or missing.backing is not None:
                        self._somehow(self._load, missing, stack[:-1])
                    else:
                        stack.append(_Frame(missing, missing.recipe.inputs))
                    continue
                frame = stack.pop()
                frame.let_go()
                if frame.target is not None and not frame.target.resident:
                    call = frame.target.recipe
                    assert call is not None
                    replayed[call] = None
                    if self.recomputations - first > most_repeats * len(replayed):
                        raise ReplayError(call, thrashing=True)
                    self._somehow(self._replay, call, stack)
        finally:
            for frame in stack:
                frame.let_go()

    def _in_order(self, values: Sequence[Value], replayed: dict[OpCall, None]) -> bool:
        """Run each call that leads to `values` once, as the program did. False if that does not fit."""
        residence = self._residence
        room = (residence.budget or 0) - residence.unevictable_bytes()
        if bytes_of(values, residence.is_fixed) > room:
            return False
        for from_scratch in (False, True):
            steps = list(walk_back(values, residence.is_fixed, from_scratch=from_scratch))
            if all(step.nbytes <= room for step in steps):
                break
        else:
            return False
        for step in steps if from_scratch else ():
            for output in step.call.outputs:
                if output is not None and output.evictable:
                    residence.evict(output)
        # Each reader holds what is made for it from the start. Offloaded constants come only for its turn.
        readers = [(None, values), *((step.call, step.call.inputs) for step in steps)]
        waiting = [(call, inputs, [each for each in inputs if each.recipe]) for call, inputs in readers]
        for _, _, held in waiting:
            lock(held, residence.clock)
        try:
            while waiting:
                call, inputs, held = waiting[-1]
                self._depth_first(inputs, replayed, _MOST_REPLAYS_PER_CALL)
                unlock(held)
                waiting.pop()
                if call is not None:
                    replayed[call] = None
                    self._somehow(self._replay, call, [])
        finally:
            for _, _, held in waiting:
                unlock(held)
        return True

    def _somehow(self, bring_back: Callable[[T], None], what: T, waiting: list[_Frame]) -> None:
        """For want of room, give up what the waiting frames have gathered, the last to run first."""
        holders = (frame for frame in waiting if frame.locked and any(map(self._would_help, frame.inputs)))
        while True:
            try:
                if (watcher := TraceHook.watcher) is not None:
                    return watcher.bring_back(self._residence, bring_back, what)
                return bring_back(what)
            except ReplayError:
                if (frame := next(holders, None)) is None:
                    raise
                frame.let_go()

    def _would_help(self, value: Value) -> bool:
        return value.resident and (value.recipe is not None or self._residence.offloading.active)

    def _load(self, value: Value) -> None:
        try:
            self._residence.load(value)
        except NoRoomError:
            raise ReplayError(OpCall("an offloaded tensor", [value]), thrashing=False) from None

    def _replay(self, call: OpCall) -> None:
        residence = self._residence
        residence.clock += 1
        wanted = [None if output is None or output.resident else output for output in call.outputs]
        for output in wanted:
            if output is not None and output.backing is not None:  # it comes back with the others
                residence.discard_backing(output)
        claimed: list[Value] = []
        lock(call.inputs, residence.clock)
        try:
            if call.overwrites is not None:
                assert wanted[0] is not None
                self._claim_in_place(call, call.overwrites, wanted[0], claimed)
                self._backend.overwrite(call, wanted[0])
            else:
                # The kernel makes all of its outputs, wanted or not.
                for output, nbytes in zip(wanted, call.sizes, strict=True):
                    self._claim(output or Value(nbytes), call, claimed)
                residence.retrying(self._backend.replay, call, wanted)
        except NoRoomError:
            wanted = []
            raise ReplayError(call, thrashing=False) from None
        except BaseException:
            wanted = []
            raise
        finally:
            unlock(call.inputs)
            unlock(claimed)
            for value in claimed:
                if value not in wanted:
                    residence.release(value)
        self.recomputations += 1
        self.recomputed_cost += call.cost

    def _claim(self, output: Value, call: OpCall, claimed: list[Value]) -> None:
        self._residence.admit(output, call.expensive)
        output.locks += 1
        claimed.append(output)

    def _claim_in_place(self, call: OpCall, old: Value, output: Value, claimed: list[Value]) -> None:
        if old.locks == call.inputs.count(old):
            self._residence.hand_over(old, output)
            output.locks += 1
            claimed.append(output)
        else:  # a call further up the stack has yet to read it
            self._claim(output, call, claimed)
            self._residence.retrying(self._backend.copy, old, output)

    def _free_spent(self, replayed: Iterable[OpCall]) -> None:
        """Free what was recomputed only on the way, unless another evicted tensor is made from it."""
        for call in replayed:
            for value in call.outputs:
                if value is not None and not value.held and value.evictable:
                    made = (output for reader in value.readers for output in reader.outputs if output)
                    if not any(output.held and not output.resident for output in made):
                        self._residence.release(value)
