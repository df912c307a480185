"""Plays a step that fits twice in the budget, for which remat needs to know only its size.

Its operators run on plain tensors and never come to remat. Only the functions that its modules call are
checked, by their order and the shapes of their results. So there are no recipes: if the step leaves its tape,
what it has made by then stays in memory, and the other half of the room is for the rest.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._graph.residence import NoRoomError
from cudarpc.remat._graph.values import COPY_IN, Value
from cudarpc.remat._operators.cell import Cell
from cudarpc.remat._operators.dispatch import dispatch, dispatch_plain
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import no_torch_function
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.template import operands_in
from cudarpc.remat._policies.log import LoggedCall, Moment, StepLog
from cudarpc.remat._policies.schedule import TapeSchedule
from cudarpc.remat._tapes.aliases import note_alias
from cudarpc.remat._tapes.hooks import GraphHook
from cudarpc.remat._tapes.known import Function, FunctionCall, KnownStep, Outline, Results, Shapes
from cudarpc.remat._tapes.survivors import count_survivor, note_survivor, take_room
from cudarpc.remat._tapes.tape import Runner, Tape

HEADROOM = 2

_Tensor, _alias = torch.Tensor, _torch.function_of(torch.ops.aten.alias.default)
_PLAIN, _REMAT = Results.PLAIN, Results.REMAT  # looking a member up is slow


class RoomyStep(Tape):
    """The pool sees its activations and gradients only as reserved bytes."""

    def __init__(
        self,
        cls: type[Handle],
        engine: RematEngine,
        known: KnownStep,
        weights: list[Handle],
        outline: Outline,
        conditions: object,
    ) -> None:
        Tape.__init__(self, cls, engine, known, weights)
        self._outline, self._calls, self._conditions = outline, outline.calls, conditions
        self._position = self._exits = self._outside = 0  # how many have been
        self._allowance = outline.gradient_bytes
        self._running: Results | None = None  # of the function that is running
        self._lending: Handle | None = None
        self._lent: dict[Value, Cell] = {}
        self._activations: list[weakref.ref[torch.Tensor]] = []  # that outlived their module
        self._detached: list[weakref.ref[torch.UntypedStorage]] = []  # such an alias may outlive its tensor
        self._keeps_graph = True  # until a backward pass says otherwise
        engine.pool.residence.reserve(outline.activation_bytes)
        if engine.pool.follower is not None:
            engine.pool.follower.skip_step()

    def is_plain_here(self) -> bool:
        if (number := _torch.current_backward_id()) != -1:
            return self.is_active and number == self._backward_id
        return self.is_active and self.thread == threading.get_ident()

    def wants_plain_results(self) -> bool:
        return Tape.wants_plain_results(self) or (self._running is _PLAIN and self.is_plain_here())

    def forgoes_recipes(self) -> bool:
        """A recipe would have to copy the plain activations that it reads."""
        return self.thread == threading.get_ident()

    def follows(self, function: Function) -> bool:
        return (
            self.is_active
            and self._position < len(self._calls)
            and self._calls[self._position][0] is function
            and not (_torch.dispatch_mode_count() or _torch.transforms_are_active())
        )

    def call(
        self,
        run: Runner,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        _, shapes, results, lends = self._calls[self._position]
        self._position, self._running = self._position + 1, results
        try:
            if results is _REMAT:
                result = self._call_for_remat_results(run, func, types, args, kwargs)
            elif results is _PLAIN and self.cls not in types:
                result = func(*args, **kwargs)
            elif lends and not torch.is_autocast_enabled(
                self.engine.device_type
            ):  # whose cache skips aliases
                named = {name: self._alias_of(each) for name, each in kwargs.items()}
                result = run(func, types, [self._alias_of(each) for each in args], named)
            else:
                result = run(func, types, args, kwargs)
        finally:
            self._running = None
        if not _has_shapes(result, shapes):
            self._give_up_on(result, args)
        return result

    def _call_for_remat_results(self, run: Runner, *arguments: Any) -> Any:
        _torch.push_dispatch_mode(self._anchor)
        try:
            result = run(*arguments)
        finally:
            _torch.pop_dispatch_mode(None)
        return result

    def dispatch(
        self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not types:
            return dispatch_plain(self.cls, self.engine, func, args, kwargs, always=True)
        return dispatch(self.cls, func, args, kwargs) if [*types] == [self.cls] else func(*args, **kwargs)

    def _alias_of(self, item: Any) -> Any:
        """Autograd takes it for a view, so gradients and the check for writes reach the remat tensor."""
        if type(item) is not self.cls or item._cell.engine is not self.engine:
            return item
        with no_torch_function():
            self._lending = item
            try:
                alias = _alias(item)
            finally:
                self._lending = None
        note_alias(alias, item)
        return alias

    def lend(self, handle: Handle) -> torch.Tensor | None:
        """The real tensor behind `handle`, if it was asked for, and no recipe would mind a write to it."""
        if handle is not self._lending:
            return None
        engine, cell = self.engine, handle._cell
        engine.acquire()
        try:
            value = cell.value
            if not self.is_active or value.recipe is not None or value.readers:
                return None
            if value not in self._lent:
                self._lent[value] = cell
                value.exposed += 1
            real: torch.Tensor = _alias(engine.memory.view(value, handle._layout))
        finally:
            engine.release()
        return real

    def note_detached(self, tensor: torch.Tensor) -> None:
        if tensor.grad_fn is None or _torch.is_transformed(tensor):
            return
        if is_dense(tensor) and tensor.device == self.engine.device:
            self._detached.append(weakref.ref(tensor.untyped_storage()))

    def _give_up_on(self, result: Any, args: Sequence[Any]) -> None:
        """`result` gave the change away. It is plain already, so it needs room too."""
        self.note(result)
        with self.engine.exclusive() as pool:
            self.end()
            new = _plain_storages(result, self.engine) - _plain_storages(args, self.engine)
            if pool.residence.budget is not None:
                nbytes = sum(storage.nbytes() for storage in new)
                pool.require(nbytes, pool.residence.budget, "a result that earlier steps did not have")
            for storage in new:
                count_survivor(self.engine, storage)

    def _expect(self, name: str, sizes: list[int]) -> None:
        if self.thread != threading.get_ident():
            self._outside += 1
            if self._outline.outside[self._outside - 1 : self._outside] != [(name, sizes)]:
                self.end()

    def _exit(self) -> bool:
        self._exits += 1
        return self._outline.exits[self._exits - 1 : self._exits] == [self._position]

    def _left_behind(self, output: Any) -> list[torch.Tensor]:
        """Those that autograd has saved cannot be told from those that the program has kept."""
        device, left_behind, nodes = self.engine.device, [], []
        for each in self._live_results():
            if type(each) is _Tensor and (node := each.grad_fn) is not None and each.device == device:
                left_behind.append(each)
                self._activations.append(weakref.ref(each))
                nodes.append(node)
        outputs = [each for each in _torch.pytree.tree_leaves(output) if isinstance(each, _Tensor)]
        assert self._anchor is not None
        # The tensors in an object of the user's own class cannot be found.
        for node in [each.grad_fn for each in outputs if each.grad_fn is not None] or nodes:
            node.register_prehook(GraphHook(self._anchor, self._after_backward))
        return left_behind + Tape._left_behind(self, output) if not self.is_active else left_behind

    def begin_backward(self, conditions: object) -> None:
        outline = self._outline
        is_whole = (self._exits, self._outside) == (len(outline.exits), len(outline.outside))
        if conditions != self._conditions or self.thread is not None or not is_whole:
            self.end()
            return
        try:
            self.engine.pool.residence.reserve(outline.peak_bytes)
        except NoRoomError:
            self.end()
            return
        self._backward_id, self._keeps_graph = _torch.current_backward_id(), _torch.backward_keeps_graph()

    def note_plain_results(self, nbytes: int) -> None:
        if self._backward_id >= 0:
            self._allowance -= nbytes
            if self._allowance < 0:
                self.end()

    def finish(self, gradients: set[Value]) -> None:
        if self._keeps_graph or not self._has_survivors():
            self._is_finished = True
            self.known.note_success()

    def _has_survivors(self) -> bool:
        references: list[weakref.ref[Any]] = [*self._activations, *self._detached]
        return any(reference() is not None for reference in references)

    def _hand_over(self) -> None:
        engine, anchor = self.engine, self.anchor()
        for value in self._lent:
            value.exposed -= 1
            engine.external.add_if_held(value)
        self._lent = {}
        for each in self._live_results():
            if is_dense(each) and each.grad_fn is not None and each.device == engine.device:
                note_survivor(engine, each.untyped_storage())
        engine.pool.residence.reserve(0)
        if self._is_finished and not self._keeps_graph:
            return
        if anchor is not None:  # the graph has the room, which its gradients will need too
            anchor.room = take_room(
                engine, self._outline.activation_bytes if self._is_finished else self._outline.peak_bytes
            )
        if anchor is None or (engine.backward is None and not self._keeps_graph):
            self._count_survivors()

    def _after_backward(self) -> None:
        """A pass through the modules' graph has ended, and has freed what they saved."""
        with self.engine.exclusive():
            if not self.is_active:
                self._count_survivors()

    def _count_survivors(self) -> None:
        if (anchor := self.anchor()) is not None:
            anchor.room = None
        for reference in self._activations:
            if (each := reference()) is not None and is_dense(each):
                count_survivor(self.engine, each.untyped_storage())
        for detached in self._detached:
            if (storage := detached()) is not None:
                count_survivor(self.engine, storage)
        self._activations, self._detached = [], []


def outline_of(
    functions: list[tuple[Function, Shapes, list[LoggedCall]]],
    exits: list[int],
    outside: list[tuple[str, list[int]]],
    log: StepLog,
    schedule: TapeSchedule,
) -> Outline:
    """For a `schedule` that evicts nothing. `functions` have the calls that each of them made."""
    calls, reads = [], Counter(number for call in log.calls if not call.backward for number in call.inputs)
    for function, shapes, logged in functions:
        made = [call for call in logged if (call.outputs or call.writes) and call.name != COPY_IN]
        is_plain = all(
            call in schedule.taped and schedule.escaping.isdisjoint(call.instruction.slots) for call in made
        )
        results = Results.NONE if not logged else Results.PLAIN if is_plain and made else Results.REMAT
        operands = [each for call in made for each in call.instruction.operands] if results is _PLAIN else []
        remat = [each for each in operands if each.slot < 0 or each.slot in schedule.escaping]
        uses = Counter(each.number for each in operands if each.requires_grad)
        counts = [*uses.values(), *(reads[each.number] for each in remat if each.requires_grad)]
        calls.append(
            FunctionCall(function, shapes, results, results is _PLAIN and max(counts, default=1) == 1)
        )
    events = schedule.events
    forward = [each.reserved_bytes for each in events if each.kind in (None, Moment.EXIT)]
    peak = max(each.reserved_bytes for each in events)
    return Outline(calls, exits, outside, max(forward), peak, sum(each.made_bytes for each in events))


def shapes_of(result: Any) -> Shapes:
    """A nested tensor has none."""
    if isinstance(result, Handle):
        return [result._layout[:2]]
    if isinstance(result, _Tensor):
        return [(result.dtype, () if result.is_nested else result.shape)]
    if isinstance(result, (tuple, list)) and type(result) is not torch.Size:
        return [shape for each in result for shape in shapes_of(each)]
    return []


def _has_shapes(result: Any, shapes: Shapes) -> bool:
    if type(result) is not _Tensor or len(shapes) != 1 or result.is_nested:
        with no_torch_function():
            found = shapes_of(result)
        return found == shapes
    dtype, shape = shapes[0]
    return result.dtype is dtype and result.shape == shape


def _plain_storages(value: Any, engine: RematEngine) -> set[torch.UntypedStorage]:
    plain = [each for each in operands_in(value) if not isinstance(each, Handle) and is_dense(each)]
    return {each.untyped_storage() for each in plain if each.device == engine.device}
