"""Estimates what a whole training step needs, for the advice of an error that came in the middle of one.

Room for the call that failed would only move the failure on by a gradient or two. So the advice also counts
the gradients and the optimizer's state that are still to come, and the backward pass of the graph. Pure.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cudarpc.remat._graph.liveness import bytes_of, walk_back
from cudarpc.remat._graph.residence import Residence
from cudarpc.remat._graph.values import OpCall, Value

_STATES_PER_WEIGHT = 2  # as in Adam
_TEMPORARIES_PER_WEIGHT = 2
_MARGIN = 1.02


class Training(NamedTuple):
    """What the modules on a device say of the step that is under way."""

    weights: Sequence[Value]
    """Those that will get gradients. It is empty if there is no step."""
    has_stepped: bool
    """Whether an optimizer has finished a step, and so has all its state."""
    updates_together: bool
    """Whether optimizers update all weights in one call, which takes a temporary for each."""


class StepNeed(NamedTuple):
    """The budget that a training step is expected to need."""

    nbytes: int
    state_bytes: int
    """The part of it that is for an optimizer that has yet to make its state."""


class Forecast:
    """The estimate for one device."""

    def __init__(self, residence: Residence) -> None:
        self._residence = residence
        self.training: Callable[[], Training] = lambda: Training((), False, False)
        self.passes_bytes: int | None = None
        """What the first step's passes took, noted in case its graph is gone when the optimizer fails."""

    def note_first_backward(self) -> None:
        self.passes_bytes = self._passes(self.training().weights)

    def step_need(self) -> StepNeed:
        residence, (weights, has_stepped, together) = self._residence, self.training()
        if not weights:
            return StepNeed(0, 0)
        staying = [value for value in weights if not residence.offloading.applies_to(value)]
        largest, gradients = max(value.nbytes for value in weights), sum(value.nbytes for value in staying)
        fixed = {value for value in residence.values if residence.is_fixed(value) and not value.gradient}
        state = 0
        if not has_stepped:
            missing = Counter(value.nbytes for value in staying * _STATES_PER_WEIGHT)
            missing -= Counter(value.nbytes for value in fixed.difference(weights) if value.held)
            state = sum(missing.elements())
        update = max(_TEMPORARIES_PER_WEIGHT * largest, gradients * together)
        update += gradients or largest
        passes = max(self._passes(weights), self.passes_bytes or 0)
        nbytes = sum(value.nbytes for value in fixed) + state + max(passes, update)
        return StepNeed(int(nbytes * _MARGIN), state)

    def _passes(self, weights: Iterable[Value]) -> int:
        """The most that a backward pass takes, with the gradients of the weights."""
        residence, without_gradient = self._residence, set(weights)
        last = _deepest_reader(without_gradient)
        if last is None:
            return 0
        results = [value for value in last.outputs if value is not None]
        gradients, in_flight, needs = 0, bytes_of(results, residence.is_fixed), []
        for call, nbytes, live in walk_back(results, residence.is_fixed):
            new = without_gradient.intersection(call.inputs)
            without_gradient -= new
            needs.append((gradients + in_flight + sum(value.nbytes for value in new), nbytes))
            gradients += sum(value.nbytes for value in new if residence.is_fixed(value))
            in_flight = sum(value.nbytes for value in live)  # each has a gradient on its way
        most = replay = 0
        for held, nbytes in reversed(needs):
            replay = max(replay, nbytes)
            most = max(most, held + replay)
        return max(most, gradients + replay)  # the loss may be recomputed at the end


def _deepest_reader(values: Iterable[Value]) -> OpCall | None:
    calls = [call for value in values for call in value.readers]
    seen = set(calls)
    for call in calls:
        readers = [each for out in call.outputs if out for each in out.readers if each not in seen]
        seen.update(readers)
        calls += readers
    return max(calls, key=lambda call: call.depth, default=None)
