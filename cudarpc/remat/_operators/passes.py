"""The passes of a repeated step that run on plain tensors.

Of tensors that will not be evicted, remat needs only the total size, and the step's plan has that. It is so
for gradients, and for all activations if the step fits twice in the budget. An operator on such tensors
alone never comes to remat. One that reads a remat tensor does, and is checked against the plan. From the
first that is not in the plan, results are remat tensors again. So is what outlived the recorded step.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import MethodWrapperType
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS, is_dense
from cudarpc.remat._graph.residence import NoRoomError
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import bare_kernels, no_torch_function, not_traced
from cudarpc.remat._operators.handle import Handle, PlainActivation, raw_grad
from cudarpc.remat._policies.records import Function, PlainForward, Shapes, StepRecord
from cudarpc.remat._policies.steps import Steps
from cudarpc.remat._storage.layout import Layout, layout_of


class WatchedForward:
    """Notes the functions of torch's that one call of a module runs, so that a later one can be plain."""

    is_plain = False

    def __init__(self, step: StepRecord) -> None:
        self._step = step
        self._start = self._function_start = len(step.calls)

    def needs_remat(self, function: Callable[..., Any]) -> bool:
        self._function_start = len(self._step.calls)
        return False

    def note(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        if shapes := _shapes_of(function, result):
            self._step.functions.append(
                Function(function, shapes, self._function_start, len(self._step.calls))
            )

    def exit(self, output: Any, completed: bool, escaped: type[PlainActivation]) -> None:
        step = self._step
        step.scopes.append((self._start, len(step.calls), len(step.functions)))
        returned = [each._cell.value for each in _tensors_in(output) if isinstance(each, Handle)]
        step.returned.update(step.numbers.get(value, -1) for value in returned)


class ForwardPass:
    """The module calls of a step whose activations are plain. Its room is reserved while their graph lives.

    Operators on plain tensors are not seen, so the functions that run them are checked instead.
    """

    def __init__(self, engine: RematEngine, steps: Steps, plan: PlainForward) -> None:
        self._engine, self._steps, self.plan = engine, steps, plan
        self._functions = self._scopes = 0  # how many have run
        self.is_plain = False  # whether a module is running, and within the plan
        self._thread = 0
        self.reached = False  # by a backward pass
        self._made: list[TensorWeakRef] = []  # the plain results in the module that is running
        self._activations: list[TensorWeakRef] = []  # those that outlived their module
        self.snapshots: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Layout, Cell]]
        self.snapshots = weakref.WeakKeyDictionary()

        @not_traced
        def note_reached(gradients: object) -> None:
            self.reached = True

        self._hook: Callable[[object], None] | None = note_reached  # until the graph has it
        self.hook = weakref.ref(note_reached)

    def enter(self) -> None:
        self._hook = self.hook()
        self._thread = threading.get_ident()
        if self.is_plain or self._scopes >= len(self.plan.exits):  # another thread's, or one too many
            self._steps.leave_plan()
        self.is_plain = self._steps.follows(self.plan)

    def is_running_here(self) -> bool:
        return self.is_plain and self._thread == threading.get_ident() and self._steps.follows(self.plan)

    def needs_remat(self, function: Callable[..., Any]) -> bool:
        """Whether the results of `function` must be remat tensors even if its arguments are plain."""
        self.is_plain = self._steps.follows(self.plan)
        if self.is_plain:
            return self.plan.escaping.get(self._functions) is function
        return type(function) is not MethodWrapperType

    def note(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        for each in result if isinstance(result, tuple | list) else (result,):
            if type(each) is torch.Tensor and not (args and each is args[0]):
                self._made.append(TensorWeakRef(each))
        if self.is_plain and (shapes := _shapes_of(function, result)):
            self._functions += 1
            if self.plan.functions[self._functions - 1 : self._functions] != [(function, shapes)]:
                self._leave(result, args)

    def exit(self, output: Any, completed: bool, escaped: type[PlainActivation]) -> None:
        """The caller or a hook may have taken plain activations that the plan did not expect them to.

        A copy would no longer be their alias, so each takes the class `escaped` where it is.
        """
        if self.is_plain and not (completed and self._functions == self.plan.exits[self._scopes]):
            self._leave()
        self._scopes += 1
        hook, self.is_plain = self._hook, False
        made, self._made, inner = self._made, [], []
        with no_torch_function():
            for reference in made:
                each = reference()
                if each is None or type(each) is not torch.Tensor or each.grad_fn is None:
                    continue
                if is_dense(each) and each.device == self._engine.device:
                    each.__class__ = escaped
                    self._activations.append(reference)
                    inner.append(each.grad_fn)
        # The tensors in an object of the user's own class cannot be found.
        nodes = [each.grad_fn for each in _tensors_in(output) if each.grad_fn is not None] or inner
        if hook is not None:
            for node in nodes:
                node.register_prehook(hook)
        if nodes or not self._steps.follows(self.plan):
            self._hook = None

    def end(self) -> None:
        """Its activations are gone. The caller holds the engine's lock."""
        self._engine.forward = self._hook = None
        if self._steps.follows(self.plan):
            self._steps.leave_plan()
        if self._engine.backward is None:
            self._engine.pool.residence.reserve(0)
        self.count(self.survivors())

    def survivors(self) -> list[torch.Tensor]:
        return [each for reference in self._activations if (each := reference()) is not None]

    def count(self, survivors: list[torch.Tensor]) -> None:
        """Have activations that outlive the pass count for as long as they live. The caller has the lock."""
        cells: dict[torch.UntypedStorage, Cell] = {}
        with torch.inference_mode(False), no_torch_function(), bare_kernels():
            for each in survivors:
                cell = _adopt(self._engine, each, cells)
                self._engine.external.add_if_held(cell.value)
                weakref.finalize(each, id, cell)  # which keeps the cell until then

    def _leave(self, unplanned: Any = None, args: Sequence[Any] = ()) -> None:
        """`unplanned` is the result that gave the change away. It is plain already, so it needs room too."""
        self.is_plain, plan = False, self.plan
        new = _plain_storages(unplanned, self._engine) - _plain_storages(args, self._engine)
        nbytes = sum(storage.nbytes() for storage in new)
        with self._engine.exclusive() as pool:
            self._steps.leave_plan()
            if pool.residence.budget is not None:
                pool.require(nbytes, pool.residence.budget, "a result that earlier steps did not have")
            pool.residence.reserve(pool.residence.reserved_bytes + nbytes)
        with_gradient = plan.peak_bytes + 2 * nbytes
        self.plan = plan._replace(activation_bytes=plan.activation_bytes + nbytes, peak_bytes=with_gradient)


def enter_module(engine: RematEngine, module: object, arguments: Any) -> WatchedForward | ForwardPass | None:
    """For the outermost call of a remat module, with grad mode on. None if the call is of no interest."""
    if _torch.current_backward_id() != -1 or _torch.transforms_are_active():
        return None
    with engine.exclusive() as pool:
        steps = pool.follower
        if engine.forward is None and isinstance(steps, Steps) and _may_be_plain(engine):
            if (step := steps.watch_forward()) is None:
                return None
            if step.signature is not None or (plan := _plan_for(engine, steps, module, arguments)) is None:
                return WatchedForward(step)
            pool.residence.reserve(plan.activation_bytes)
            engine.forward = ForwardPass(engine, steps, plan)
        if engine.forward is not None:
            engine.forward.enter()
        return engine.forward


def _plan_for(engine: RematEngine, steps: Steps, module: object, arguments: Any) -> PlainForward | None:
    inputs = [(each.shape, each.dtype, each.requires_grad) for each in _tensors_in(arguments)]
    return steps.begin_forward((id(module), inputs, _bytes_of(_without_gradients(engine))))


class BackwardPass:
    """A pass that is plain, or is watched so that the next can be. The caller holds the engine's lock."""

    def __init__(self, engine: RematEngine, steps: Steps | None) -> None:
        self._engine, self._steps = engine, steps
        self.is_alone = True
        self._bare = _without_gradients(engine)
        self._keeps_graph = _torch.backward_keeps_graph()
        conditions: Hashable = _bytes_of(self._bare), self._keeps_graph
        self.is_plain = steps is not None and steps.begin_backward(conditions)
        if engine.forward is not None and not self.is_plain:  # its part of the graph makes plain gradients
            with contextlib.suppress(NoRoomError):
                engine.pool.residence.reserve(engine.forward.plan.peak_bytes)

        @not_traced
        def at_end() -> None:
            with engine.exclusive():
                self.end(completed=True)

        # After the callbacks that hooks queue later, as DDP's do, which expect the gradients that they saw.
        _torch.call_after_backward(functools.partial(_torch.call_after_backward, at_end))
        self.callback = weakref.ref(at_end)
        """Autograd lets go of this without calling it if the pass raises."""

    def end(self, completed: bool) -> None:
        engine, forward = self._engine, self._engine.forward
        engine.backward = None
        ends_forward = forward is not None and completed and forward.reached and not self._keeps_graph
        survivors = forward.survivors() if forward is not None and ends_forward else []
        if self._steps is not None:
            if survivors or not completed:
                self._steps.leave_plan()
            gradients = map(raw_grad.__get__, self._bare)
            self._steps.end_backward({each._cell.value for each in gradients if isinstance(each, Handle)})
        if ends_forward:
            engine.forward = None
        residence = engine.pool.residence
        residence.reserve(
            min(residence.reserved_bytes, engine.forward.plan.activation_bytes if engine.forward else 0)
        )
        if forward is not None:
            forward.count(survivors)
        # Another pass may be adding to a gradient at this moment. Then `.grad` moves each when it is read.
        if (self.is_plain or forward is not None) and self.is_alone:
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
            raw_grad.__set__(weight, weight._on(_adopt(engine, gradient, cells), layout_of(gradient)))
        gradient = None
        for cell in cells.values():
            engine.external.add_if_held(cell.value)  # by a hook


def _adopt(engine: RematEngine, tensor: torch.Tensor, cells: dict[torch.UntypedStorage, Cell]) -> Cell:
    """The cell of the very storage of a plain `tensor`, which is added to `cells` unless it is there."""
    if (storage := tensor.untyped_storage()) not in cells:
        cells[storage] = Cell(engine.pool.add_gradient(storage.nbytes()), engine)
        engine.memory.adopt(cells[storage].value, tensor.detach(), layout_of(tensor))
    return cells[storage]


def _plain_storages(value: Any, engine: RematEngine) -> set[torch.UntypedStorage]:
    plain = [
        each for each in _tensors_in(value) if type(each) is torch.Tensor or isinstance(each, PlainActivation)
    ]
    with no_torch_function():
        return {each.untyped_storage() for each in plain if is_dense(each) and each.device == engine.device}


def follow_backward(engine: RematEngine) -> None:
    """Called for each operator of a backward pass. The first decides whether the pass is plain."""
    if (number := _torch.current_backward_id()) == engine.backward_id:
        return
    engine.backward_id, steps = number, engine.pool.follower
    if engine.backward is not None:
        engine.backward.is_alone = False
    if not isinstance(steps, Steps):
        steps = None
    elif engine.backward is not None or not (_torch.backward_is_complete() and _may_be_plain(engine)):
        steps.leave_plan()  # two passes at once, or `autograd.grad`, which gives its results to the user
        steps = None
    elif (engine.forward is not None and not steps.follows(engine.forward.plan)) or not steps.repeats():
        steps = None
    if engine.backward is None and (steps is not None or engine.forward is not None):
        engine.backward = BackwardPass(engine, steps)


def _may_be_plain(engine: RematEngine) -> bool:
    """A profile must see every tensor, and offloading must be able to move any."""
    return engine.pool.observer is None and not engine.pool.residence.offloading.active


def _without_gradients(engine: RematEngine) -> list[Handle]:
    return [weight for weight in engine.weights() if raw_grad.__get__(weight) is None]


def _bytes_of(weights: list[Handle]) -> int:
    return sum(weight._cell.value.nbytes for weight in weights)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Nested ones have no shape."""
    leaves = _torch.pytree.tree_leaves(value)
    with no_torch_function():
        return [each for each in leaves if isinstance(each, torch.Tensor) and not each.is_nested]


def _shapes_of(function: Callable[..., Any], result: Any) -> Shapes:
    """Of the tensors in `result`. An attribute has none, since a remat tensor may answer it unseen."""
    if type(function) is MethodWrapperType:
        return []
    if isinstance(result, Handle):
        return [result._layout[:2]]
    if isinstance(result, torch.Tensor):
        return [(result.dtype, () if result.is_nested else result.shape)]
    if isinstance(result, tuple | list) and type(result) is not torch.Size:
        return [shape for each in result if type(each) not in ATOMS for shape in _shapes_of(function, each)]
    return []
