"""The backward pass of a step that has a tape. Its gradients may be plain, and the weights' are adopted."""

import functools
import weakref
from typing import Protocol

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import bare_kernels, no_torch_function, not_traced
from cudarpc.remat._operators.handle import Handle, raw_grad
from cudarpc.remat._storage.layout import layout_of


class TapeOfStep(Protocol):
    """What the engine knows of a step that is being recorded or played. The caller holds its lock."""

    weights: list[Handle]

    @property
    def anchor(self) -> weakref.ref[object]:
        """It dies with the step's graph."""

    def is_plain_here(self) -> bool:
        """Whether this thread is in a pass on plain tensors."""

    def wants_plain_results(self) -> bool:
        """Whether even an operator that reads remat tensors should make plain ones now."""

    def forgoes_recipes(self) -> bool: ...

    def lend(self, handle: Handle) -> torch.Tensor | None:
        """A plain tensor to give for an alias of `handle`. This takes the lock itself."""

    def before(self, call: OpCall) -> None:
        """`call` is about to begin in the pool."""

    def begin_backward(self, conditions: object) -> None: ...

    def note_plain_results(self, nbytes: int) -> None:
        """A call that read remat tensors has made plain ones."""

    def finish(self, gradients: set[Value]) -> None:
        """The backward pass is complete, and has given the weights these new remat `gradients`."""

    def end(self) -> None:
        """Hand all that is left of the step to the pool."""


class BackwardPass:
    """One pass. The caller holds the engine's lock."""

    def __init__(self, engine: RematEngine, tape: TapeOfStep) -> None:
        self._engine, self._tape = engine, tape
        self._anchor = tape.anchor()  # the last saved tensor goes before the pass ends
        self._bare = without_gradients(tape.weights)
        self.is_alone = True
        tape.begin_backward((bytes_of(self._bare), _torch.backward_keeps_graph()))
        self._is_plain = tape.is_plain_here()

        @not_traced
        def at_end() -> None:
            with engine.exclusive():
                self.end(completed=True)

        # After the callbacks that hooks queue later, as DDP's do, which expect the gradients that they saw.
        _torch.call_after_backward(functools.partial(_torch.call_after_backward, at_end))
        self.callback = weakref.ref(at_end)
        """Autograd lets go of this without calling it if the pass raises."""

    def end(self, completed: bool) -> None:
        engine = self._engine
        engine.backward = None
        if engine.tape is self._tape and completed:
            gradients = map(raw_grad.__get__, self._bare)
            self._tape.finish({each._cell.value for each in gradients if isinstance(each, Handle)})
        engine.end_tape()
        engine.pool.residence.reserve(0)
        if engine.pool.follower is not None:
            engine.pool.follower.end_step()
        # Another pass may be adding to a gradient at this moment. Then `.grad` moves each when it is read.
        if self._is_plain and self.is_alone:
            with torch.inference_mode(False), no_torch_function(), bare_kernels():
                self._adopt_gradients()

    def _adopt_gradients(self) -> None:
        """Make the weights' new gradients remat tensors where they lie."""
        engine = self._engine
        cells: dict[torch.UntypedStorage, Cell] = {}  # the gradients of joined weights are parts of one
        for weight in self._bare:
            gradient = raw_grad.__get__(weight)
            if type(gradient) is not torch.Tensor or not is_dense(gradient) or not isinstance(weight, Handle):
                continue
            if gradient.requires_grad:  # `create_graph` made it, and only a copy can carry its graph on
                continue
            layout = layout_of(gradient)
            if (storage := gradient.untyped_storage()) not in cells:
                value = engine.pool.add_constant(Value(storage.nbytes()))
                value.gradient, cells[storage] = True, Cell(value, engine)
                engine.memory.adopt(value, gradient.detach(), layout)
            raw_grad.__set__(weight, weight._on(cells[storage], layout))
        gradient = None
        for cell in cells.values():
            engine.external.add_if_held(cell.value)  # by a hook


def follow_backward(engine: RematEngine) -> None:
    """Called for each operator of a backward pass. The first decides whether the pass is plain."""
    if (number := _torch.current_backward_id()) == engine.backward_id:
        return
    engine.backward_id = number
    if engine.backward is not None:
        engine.backward.is_alone = False
    if engine.backward is not None or not _torch.backward_is_complete():
        engine.end_tape()  # two passes at once, or `autograd.grad`, which gives its results to the user
    elif engine.tape is not None:
        engine.backward = BackwardPass(engine, engine.tape)


def without_gradients(weights: list[Handle]) -> list[Handle]:
    return [weight for weight in weights if raw_grad.__get__(weight) is None]


def bytes_of(weights: list[Handle]) -> int:
    return sum(weight._cell.value.nbytes for weight in weights)
