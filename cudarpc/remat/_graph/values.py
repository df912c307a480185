"""The record of which call made which value. Pure: sizes and costs, but no tensors.

A value is *held* while some tensor of the user's shows it. A value that is not held is *history*, and
exists only while a recipe reads it. A value without a recipe is a *constant*, and is resident unless it
has been offloaded.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

SMALL_BYTES = 10 * 1024
"""Evicting a value of this size or less costs as much as any other, and frees next to nothing."""

SMALL_SHARE = 1 / 8
"""Small values are evicted last while they are at most this share of the bytes that could be evicted.

Beyond it they compete like the rest, which would otherwise be left with no room and be recomputed on end.
"""

COPY_IN = "a copy in"
"""The name of the call that copies a plain tensor."""

_births = itertools.count()


class Value:
    """One version of the contents of one storage."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.birth = next(_births)
        self.recipe: OpCall | None = None
        self.readers: dict[OpCall, None] = {}  # an ordered set, so that runs repeat exactly
        self.held = False
        self.resident = False
        self.pinned = False
        self.gradient = False  # made by a backward pass
        self.exposed = 0  # how many outside know its address: it must not move, and they may write it
        self.anchored = False  # a weight that did not ask to be offloaded
        self.backing: Any = None  # the backend's copy of a constant, outside the budget
        self.mapping: Any = None  # the backend's, if its memory is its backing, so leaving does not move it
        self.locks = 0
        self.last_used = 0
        self.address: int | None = None  # the policy's: where in the arena, if there
        self.data: Any = None  # the backend's

    @property
    def evictable(self) -> bool:
        return self.resident and self.recipe is not None and not self.locks and not self.pinned


class OpCall:
    """One run of an operation. If it is `replayable`, it lives on as the recipe of its outputs.

    `writes` are the values that it changes. A replayable call either makes `outputs` and writes only
    values that it does not read, or is *in place*: it has no outputs and writes one of its inputs.
    """

    def __init__(
        self,
        name: str,
        inputs: list[Value],
        sizes: Sequence[int] = (),
        writes: Sequence[Value] = (),
        replayable: bool = False,
        expensive: bool = False,
        backward: bool = False,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.sizes = sizes
        self.writes = writes
        self.replayable = replayable
        self.expensive = expensive
        self.backward = backward
        self.cost = 0.0
        self.depth = 0  # of a recipe: the longest chain of recipes that led to it
        self.outputs: list[Value | None] = []  # None where an output is gone or has lost its recipe
        self.overwrites: Value | None = None  # in place: the input whose memory becomes the output
        self.kernel: Any = None  # the backend's


def supersede(value: Value) -> Value:
    """Give the past of `value`, which is about to be written, to a new value. That one has no memory yet.

    So the value that tensors hold keeps its identity, its memory and its pin across writes.
    """
    past = Value(value.nbytes)
    past.birth, past.last_used = value.birth, value.last_used
    past.recipe, past.readers = value.recipe, value.readers
    value.recipe, value.readers, value.birth = None, {}, next(_births)
    if past.recipe is not None:
        past.recipe.outputs[past.recipe.outputs.index(value)] = past
    for reader in past.readers:
        reader.inputs = [past if each is value else each for each in reader.inputs]
    return past


def lock(values: Iterable[Value], now: int) -> None:
    for value in values:
        value.locks += 1
        value.last_used = now


def unlock(values: Iterable[Value]) -> None:
    for value in values:
        value.locks -= 1
