"""Records a step while it runs on remat tensors, and makes the schedule by which the next is played."""

import functools
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.cell import Cell, SecondCell
from cudarpc.remat._operators.dispatch import dispatch, dispatch_plain
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import no_torch_function
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import in_backward_pass
from cudarpc.remat._operators.passes import follow_backward
from cudarpc.remat._operators.template import operands_in
from cudarpc.remat._operators.traits import COMPARISONS, Kind, Operator
from cudarpc.remat._policies.log import LoggedCall, Mark, Moment, StepLog
from cudarpc.remat._policies.schedule import make_schedule
from cudarpc.remat._policies.steps import DRIFT, MAX_CALLS, TOLERANCE
from cudarpc.remat._tapes.instructions import Instruction, number_slots, operands_of
from cudarpc.remat._tapes.known import Function, KnownStep, Recorded, Shapes
from cudarpc.remat._tapes.roomy import outline_of, shapes_of
from cudarpc.remat._tapes.saved import Saved, is_input
from cudarpc.remat._tapes.tape import OperatorTape, Runner

_NO_BUDGET = 1 << 60
_ENTRIES_PER_CALL = 4
_BOOKKEEPING_COST = 1e6  # what a call saves by being on the tape, in the units of its own cost
_UNSEEN = Kind.SET, Kind.RECORD_STREAM, Kind.UNSUPPORTED  # by the pool


class _ProgramCell(SecondCell):
    """The cell of a result as the program has it. Autograd gets the other, so that each can let go alone."""


class StepRecording(OperatorTape):
    """It is the pool's observer."""

    def __init__(
        self,
        cls: type[Handle],
        engine: RematEngine,
        known: KnownStep,
        weights: list[Handle],
        constant_bytes: int,
    ) -> None:
        super().__init__(cls, engine, known, weights)
        self._log = StepLog(constant_bytes)
        self._numbers: dict[Value, int] = {}  # of those that are still held
        self._releases: list[weakref.ref[Cell]] = []
        self._latest: tuple[LoggedCall, OpCall, list[Value]] | None = None  # of the thread in the module
        self._functions: list[tuple[Function, Shapes, list[LoggedCall]]] = []
        self._exits: list[int] = []
        self._outside: list[tuple[str, list[int]]] = []
        self._are_inputs: list[bool] = []
        self._expected: tuple[str, list[int]] | None = None  # of the call that has begun
        self._conditions: object = None
        self._cost_before = engine.pool.replayer.recomputed_cost
        engine.pool.observer = self

    def follows(self, function: Function) -> bool:
        return not (_torch.transforms_are_active() or torch.is_inference_mode_enabled()) and super().follows(
            function
        )

    def call(
        self,
        run: Runner,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        start = len(self._log.entries)
        result = super().call(run, func, types, args, kwargs)
        calls = [each for each in self._log.entries[start:] if isinstance(each, LoggedCall)]
        with no_torch_function():
            self._functions.append((func, shapes_of(result), calls))
        return result

    def ran(self, call: OpCall, outputs: Sequence[Value]) -> None:
        inputs, writes = tuple(map(self._number_of, call.inputs)), tuple(map(self._number_of, call.writes))
        entry = LoggedCall(
            call.name, inputs, writes, tuple(map(self._add, outputs)),
            call.cost, call.replayable, call.expensive, call.backward, self._expected,
        )  # fmt: skip
        self._expected = None
        self._log.entries.append(entry)
        if self.thread == threading.get_ident():
            self._latest = entry, call, [*call.inputs]
        is_late = self.engine.backward is not None and bool(outputs)
        if len(self._log.entries) > _ENTRIES_PER_CALL * MAX_CALLS or (is_late and not call.backward):
            self.end()

    def dropped(self, value: Value) -> None:
        if value in self._numbers or (value.recipe is None and value.resident and not value.readers):
            self._log.entries.append(Mark(Moment.DROP, self._number_of(value)))
            del self._numbers[value]

    def _add(self, value: Value) -> int:
        number = self._numbers[value] = len(self._log.sizes)
        self._log.sizes.append(value.nbytes)
        return number

    def _number_of(self, value: Value) -> int:
        if value not in self._numbers:
            number = self._add(value)
            if value.recipe is None or value.pinned:
                self._log.constants.add(number)
        return self._numbers[value]

    def dispatch(
        self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not types:
            return dispatch_plain(self.cls, self.engine, func, args, kwargs)
        operator = self.engine.operators[func]
        if [*types] != [self.cls] or operator.kind in _UNSEEN:
            self.leave()
            return func(*args, **kwargs)
        self._latest = None
        result = dispatch(self.cls, func, args, kwargs)
        if (
            self._latest is not None
            and self.is_active
            and (operator.makes_tensors or operator.writes or not operator.built_in)
        ):
            with no_torch_function():
                self._describe(operator, [*args, *kwargs.values()], result)
        self._latest = None
        return result

    def _describe(self, operator: Operator, arguments: list[Any], result: Any) -> None:
        """Add to the log's latest call what a tape needs to know of it."""
        assert self._latest is not None
        entry, call, inputs = self._latest
        handles = [each for each in operands_in(arguments) if isinstance(each, Handle)]
        entry.touched = tuple(
            self._numbers[v] for each in handles if (v := each._cell.value) in self._numbers
        )
        if not call.replayable or call.name != operator.name or operator.data_dependent:
            return
        if operator.base_name in COMPARISONS and _may_be_reflected(*arguments[:2]):
            return
        tensors = operands_in(result)  # attention on a GPU also returns numbers, and seeds on the CPU
        new: list[Any] = [tensors[position] for position in call.kernel.results]
        if not (
            all(each._cell.engine is self.engine for each in handles)
            and sum(isinstance(each, Handle) for each in tensors) == max(1, len(new))
            and tuple(self._numbers.get(each._cell.value) for each in new) == entry.outputs
            and (entry.outputs or result is arguments[0])
        ):
            return
        operands = operands_of(operator, arguments, call, inputs, self._number_of)
        if operands is None:
            return
        for operand in operands:
            tensor = operand.among(arguments)
            operand.version = -1 if tensor.is_inference() else _torch.version_of(tensor)
        entry.instruction = Instruction(operator, arguments, operands, call, result)
        entries = self._log.entries
        for handle, number in zip(new, entry.outputs, strict=True):
            handle._cell = _ProgramCell(handle._cell)
            note = functools.partial(_note, entries, Mark(Moment.RELEASE, number))
            self._releases.append(weakref.ref(handle._cell, note))

    def _expect(self, name: str, sizes: list[int]) -> None:
        self._expected = name, sizes
        if self.thread != threading.get_ident():
            self._outside.append(self._expected)

    def _save(self, tensor: torch.Tensor, number: int) -> Saved | None:
        own = tensor._cell if isinstance(tensor, Handle) and tensor._cell.engine is self.engine else None
        self._log.saved.append(None if own is None else self._numbers.get(own.value))
        self._are_inputs.append(is_input(tensor))
        if not isinstance(own, _ProgramCell):
            return Saved(tensor if self._are_inputs[-1] else tensor.detach(), self._anchor, number)
        alias: Any = tensor.detach()
        alias._cell = own.own
        saved = Saved(alias, self._anchor, number)
        saved.source = weakref.ref(tensor) if self._are_inputs[-1] else None
        return saved

    def unpack(self, saved: Saved) -> None:
        is_backward = in_backward_pass()
        with self.engine.exclusive():
            if is_backward:
                follow_backward(self.engine)
            if is_backward and self.engine.backward is not None:
                self._log.entries.append(Mark(Moment.UNPACK, saved.number))
            else:
                self.end()

    def _exit(self) -> bool:
        self._log.entries.append(Mark(Moment.EXIT))
        self._exits.append(len(self._functions))
        return True

    def begin_backward(self, conditions: object) -> None:
        self._conditions = conditions
        self._log.entries.append(Mark(Moment.BACKWARD))
        if self.thread is not None:
            self.end()

    def finish(self, gradients: set[Value]) -> None:
        log, pool = self._log, self.engine.pool
        made = {number for call in log.calls if call.backward for number in call.outputs}
        if any(number in made and value not in gradients for value, number in self._numbers.items()):
            return  # only the weights' gradients can be found, and adopted
        self._is_finished = True
        self.end()
        budget = pool.residence.budget
        schedule = make_schedule(log, _NO_BUDGET if budget is None else math.floor(budget * (1 - DRIFT)))
        online_cost = pool.replayer.recomputed_cost - self._cost_before
        worth = TOLERANCE * online_cost + _BOOKKEEPING_COST * len(log.calls)
        if schedule is None or schedule.recomputed_cost > worth:
            self.known.note_failure(for_long=True)
            return
        number_slots(log, schedule)
        saves = [
            (None if n is None else schedule.slots.get(n), is_in)
            for n, is_in in zip(log.saved, self._are_inputs, strict=True)
        ]
        outline = (
            None
            if schedule.evicted
            else outline_of(self._functions, self._exits, self._outside, log, schedule)
        )
        functions = {function for function, _, _ in self._functions}
        self.known.constant_bytes = log.constant_bytes
        self.known.recorded = Recorded(schedule, outline, functions, saves, self._conditions)

    def _give_back(self, saved: list[Saved]) -> None:
        self.engine.pool.observer = None
        self._releases, self._numbers = [], {}
        for each in saved:
            each.return_to_source()


def _may_be_reflected(left: Any, right: Any) -> bool:
    """Python runs `plain < remat` as `remat > plain`. If only `left` turned plain, the call could change."""
    on_tape = [isinstance(each, Handle) and isinstance(each._cell, _ProgramCell) for each in (left, right)]
    return isinstance(right, torch.Tensor) and on_tape == [True, False]


def _note(entries: list[LoggedCall | Mark], mark: Mark, _: object) -> None:
    entries.append(mark)
