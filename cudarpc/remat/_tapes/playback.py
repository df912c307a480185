"""Plays a recorded step on plain tensors.

Each operator is checked against the record, and the schedule says what to free and recompute around it. No
value depends on the schedule being right: the tape keeps this step's own arguments, and sees for itself that
freed memory is gone. At the first surprise it hands the step over to the pool, which carries on under DTR.
"""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._graph.errors import OutOfMemoryError
from cudarpc.remat._graph.residence import NoRoomError
from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.dispatch import dispatch, dispatch_plain
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.guards import bare_kernels, no_torch_function, sharing_versions
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.invocation import in_backward_pass
from cudarpc.remat._operators.kernel import Kernel, run_into
from cudarpc.remat._operators.passes import follow_backward
from cudarpc.remat._operators.randomness import RngState
from cudarpc.remat._operators.snapshots import snapshot
from cudarpc.remat._operators.template import invoke, map_operands, operands_in, replace_tensors
from cudarpc.remat._operators.traits import Kind, Operator
from cudarpc.remat._policies.log import Moment
from cudarpc.remat._policies.schedule import TapeEvent
from cudarpc.remat._storage.layout import Layout, layout_of
from cudarpc.remat._tapes.instructions import Instruction, Operand, Role
from cudarpc.remat._tapes.known import Function, KnownStep, Recorded
from cudarpc.remat._tapes.registers import Registers, has_results
from cudarpc.remat._tapes.saved import Saved
from cudarpc.remat._tapes.saved import is_input as _is_input
from cudarpc.remat._tapes.survivors import count_survivor
from cudarpc.remat._tapes.tape import OperatorTape, Tape
from cudarpc.remat._tapes.warm_gradients import make_gradient

_Tensor, _version_of, _reference_to = torch.Tensor, _torch.tensor_version, weakref.ref
_COPY, _SCALAR, _SHAPE = Role.COPY, Role.SCALAR, Role.SHAPE  # looking a member up is slow
_backward_id = _torch.current_backward_id
_UNPACK = Moment.UNPACK
_END = TapeEvent(Moment.DROP)  # nothing asks for an event of this kind

_WORTH_WARM_PAGES = 4 << 20
"""Under a CPU budget, torch's own allocations fault their pages in. From this many bytes of gradients in one
node, that costs more than to bring its operators to the tape."""


class Playback(OperatorTape):
    """The pool sees the tape's tensors and the plain gradients only as reserved bytes."""

    def __init__(
        self,
        cls: type[Handle],
        engine: RematEngine,
        known: KnownStep,
        weights: list[Handle],
        recorded: Recorded,
    ) -> None:
        OperatorTape.__init__(self, cls, engine, known, weights)
        self._schedule, self._conditions = recorded.schedule, recorded.conditions
        self._functions, self._saves = recorded.functions, recorded.saves
        self._escaping, self._evicted = recorded.schedule.escaping, recorded.schedule.evicted
        self._operators = engine.operators.by_id
        self._registers = Registers(engine, recorded.schedule.registers)
        self._events = iter(recorded.schedule.events)
        self._event, self._next = _END, next(self._events)
        self._other_calls = self._unpacks = self._checked_slots = self._checked_saves = 0  # so far
        self._allowance = 0  # for the gradients that the pool sees, until the next event
        self._stream = engine.memory.stream
        self._bare, self._sharing = bare_kernels(), sharing_versions()  # making one costs more than its use
        self._spare_guard: Any = None  # any thread may unpack
        self._wholes: dict[int, weakref.ref[torch.Tensor]] = {}  # by slot; their layouts need no check
        if engine.memory.heap is not None:
            engine.memory.heap.expect_plain_tensors()
        if engine.pool.follower is not None:
            engine.pool.follower.skip_step()

    def is_plain_here(self) -> bool:
        if (number := _backward_id()) != -1:
            return self.is_active and number == self._backward_id
        return self.is_active and self.thread == threading.get_ident()

    def follows(self, function: Function) -> bool:
        return function in self._functions and OperatorTape.follows(self, function)

    def _advance(self, kind: Moment | None) -> bool:
        """Do all that the next event asks for, if it is of this `kind`, or else end."""
        event, engine = self._next, self.engine
        if (
            event.kind is not kind
            or event.expected_calls != self._other_calls
            or engine.memory.stream != self._stream
        ):
            self.end()
            return False
        residence = engine.pool.residence
        try:
            if event.replays:
                residence.reserve(event.replay_bytes)
            if event.actions and not self._registers.perform(event.actions):
                self.end()
                return False
            residence.reserve(event.reserved_bytes)
        except (NoRoomError, OutOfMemoryError):
            self.end()
            return False
        except BaseException:
            self.end()
            raise
        if event.evictions or event.replays:
            residence.evictions += event.evictions
            residence.planned_evictions += event.evictions
            engine.pool.replayer.recomputations += event.replays
        if event.made_bytes:
            self._registers.note_allocation(event.made_bytes)
        self._event, self._next, self._allowance = event, next(self._events, _END), event.made_bytes
        return True

    def dispatch(
        self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        engine = self.engine
        if types and (len(types) > 1 or types[0] is not self.cls):
            self.leave()
            return func(*args, **kwargs)
        instruction = self._next.instruction
        operator = self._operators.get(id(func)) or engine.operators[func]
        result, has_run = None, False  # an operator may return nothing
        with no_torch_function():
            if instruction is not None and instruction.operator is operator:
                arguments, names = ([*args, *kwargs.values()], tuple(kwargs)) if kwargs else ([*args], ())
                with self._bare:
                    result = self._play(instruction, arguments, names)
            elif operator.is_view:
                result = dispatch(self.cls, func, args, kwargs) if types else operator.run(*args, **kwargs)
            elif self._backward_id >= 0 and types:
                result, has_run = dispatch(self.cls, func, args, kwargs), True
            elif self._backward_id >= 0:
                result, has_run = make_gradient(engine, operator, args, kwargs), True
        if has_run or result is not None:
            return result
        with no_torch_function():
            if operator.kind is Kind.RESHAPE_IN_PLACE:
                self._wholes.clear()
            elif self.is_active and not _only_reads(operator) and self._has_slot([*args, *kwargs.values()]):
                self.leave()
        if types:
            return dispatch(self.cls, func, args, kwargs)
        return dispatch_plain(self.cls, engine, func, args, kwargs)

    def _has_slot(self, arguments: list[Any]) -> bool:
        plain = [each for each in operands_in(arguments) if not isinstance(each, Handle) and is_dense(each)]
        return any(each.untyped_storage() in self._registers.storages for each in plain)

    def _play(self, instruction: Instruction, arguments: list[Any], names: tuple[str, ...]) -> Any:
        """The result, or None if this is not the call that was recorded or if the tape has ended."""
        if names != instruction.names or not instruction.takes(arguments):
            return None
        template, layouts, handles = [*arguments], [], []
        inputs: list[Value | int] = []
        for operand in instruction.operands:
            tensor = operand.among(arguments)
            if operand.slot >= 0 and type(tensor) is _Tensor:  # most are
                if not self._is_slot(tensor, operand):
                    return None
                inputs.append(operand.slot)
                layouts.append(operand.layout)
            elif not isinstance(tensor, _Tensor):
                return None
            elif operand.role is _SCALAR or operand.role is _SHAPE:
                if not is_dense(tensor) or not _is_alike(layout_of(tensor), operand.layout):
                    return None
                if operand.role is _SCALAR:
                    if isinstance(tensor, Handle):
                        return None
                    template[operand.index] = tensor.clone()
            elif (handle := self._handle_for(operand, tensor)) is None:
                return None
            else:
                handles.append((operand, handle))
                if operand.role is not Role.STATISTIC:
                    inputs.append(handle._cell.value if operand.slot < 0 else operand.slot)
                    layouts.append(handle._layout)
        for index, stand_in in instruction.stand_ins:
            template[index] = stand_in
        draw = RngState(instruction.operator, self.engine.device) if instruction.draws else None
        kernel = Kernel(instruction.operator, template, names, layouts, draw, instruction.results)
        if (
            kernel.default_dtype is not instruction.default_dtype
            or kernel.grad_enabled is not instruction.grad_enabled
        ):
            return None
        self.engine.acquire()
        try:
            if not (
                self.is_active and (not handles or self._unwrap(arguments, handles)) and self._advance(None)
            ):
                return None
            if instruction.reads_shape:
                arguments[0] = template[0]
            result = self._run(instruction, kernel, inputs, arguments)
        except OutOfMemoryError:  # the pool may have more to evict
            self.end()
            if instruction.target >= 0:
                raise
            return None
        except BaseException:
            self.end()
            raise
        finally:
            self.engine.release()
        return result

    def _is_slot(self, tensor: torch.Tensor, operand: Operand) -> bool:
        reference = self._wholes.get(operand.slot)
        try:
            if not (operand.is_whole and reference is not None and reference() is tensor):
                storage = self._registers.storages[operand.slot]
                if tensor.untyped_storage() is not storage or not operand.has_layout_of(tensor):
                    return False
            return bool(_version_of(tensor) == operand.version)  # TorchScript could have written it unseen
        except RuntimeError:  # as a sparse tensor does
            return False

    def _handle_for(self, operand: Operand, tensor: torch.Tensor) -> Handle | None:
        """The remat tensor that a recipe can read for `operand`, if `tensor` is as it was recorded."""
        if tensor.requires_grad != operand.requires_grad:
            return None
        if isinstance(tensor, Handle) and tensor._cell.engine is not self.engine:
            return None
        is_copied = not isinstance(tensor, Handle) or (
            tensor._cell.value.exposed > 0 and operand.role is not Role.STATISTIC
        )
        if is_copied != (operand.role is _COPY):
            return None
        handle = snapshot(self.cls, self.engine, tensor) if is_copied else tensor
        if not isinstance(handle, Handle) or not _is_alike(handle._layout, operand.layout):
            return None
        values = self._registers.values
        if operand.slot >= 0 and (
            operand.slot >= len(values) or handle._cell.value is not values[operand.slot]
        ):
            return None
        return handle

    def _unwrap(self, arguments: list[Any], handles: list[tuple[Operand, Handle]]) -> bool:
        """Put real tensors in place of `handles`."""
        engine = self.engine
        for operand, handle in handles:
            value = handle._cell.value
            if operand.role is Role.STATISTIC:
                if not engine.pool.write_is_trivial(value, [value]):
                    self.end()
                    return False
            elif operand.slot < 0:
                self._registers.borrow(handle._cell)
            real = engine.memory.view(value, handle._layout)
            if operand.inner < 0:
                arguments[operand.index] = real
            else:
                tensors = arguments[operand.index] = [*arguments[operand.index]]
                tensors[operand.inner] = real
        return True

    def _run(
        self, instruction: Instruction, kernel: Kernel, inputs: list[Value | int], arguments: list[Any]
    ) -> Any:
        operator, registers = instruction.operator, self._registers
        out = registers.warm(instruction.sizes[0], instruction.results[0]) if instruction.has_out else None
        if out is not None:
            result = run_into(operator, arguments, instruction.names, out)
        elif kernel.draw is not None:
            result = kernel.draw.first(arguments, instruction.names)
        elif instruction.names:
            result = invoke(operator.run, arguments, instruction.names)
        else:
            result = operator.run(*arguments)
        if instruction.target >= 0:
            registers.played.append((instruction, kernel, inputs, Value(0).birth))
            return result
        tensors = [result] if instruction.returns_one else operands_in(result)
        # With an `out=` kernel, the signature settles the layout of its one result, which is no alias.
        if not instruction.has_out and (
            not has_results(instruction, tensors) or _has_alias(tensors, arguments)
        ):
            return self._give_up_on(result, arguments)
        registers.played.append((instruction, kernel, inputs, 0))
        for slot, position, layout, nbytes in instruction.outputs:
            tensor = tensors[position]
            registers.storages[slot] = tensor.untyped_storage()
            registers.values.append(Value(nbytes))
            if slot in self._escaping:
                tensors[position] = self.cls._on(registers.let_escape(slot, tensor, layout), layout)
                continue
            self._wholes[slot] = _reference_to(tensor)
            if out is None:
                registers.note_allocation(nbytes)
        return tensors[0] if instruction.returns_one else replace_tensors(result, iter(tensors))

    def _give_up_on(self, result: Any, arguments: list[Any]) -> Any:
        """For results that are not as they were recorded. They are plain already, and stay so."""
        result = map_operands(
            lambda each: each.clone() if is_dense(each) and _has_alias([each], arguments) else each, result
        )
        self.end()
        for tensor in filter(is_dense, operands_in(result)):
            count_survivor(self.engine, tensor.untyped_storage())
        return result

    def before(self, call: OpCall) -> None:
        for value in call.writes:
            if value.locks:  # the tape reads it, or could make it again
                self.end()
                return
        Tape.before(self, call)

    def _expect(self, name: str, sizes: list[int]) -> None:
        number = self._other_calls
        if number < self._next.expected_calls and self._schedule.others[number] == (name, sizes):
            self._other_calls += 1
        else:
            self.end()

    def _save(self, tensor: torch.Tensor, number: int) -> Saved | None:
        registers, saves = self._registers, self._saves
        slot, is_input = saves[number] if number < len(saves) else (-1, False)
        if slot is None:
            is_input = is_input and _is_input(tensor)
            return Saved(tensor if is_input else tensor.detach(), self._anchor, number)
        if type(tensor) is _Tensor:
            is_expected = (
                slot >= 0
                and tensor.layout is torch.strided
                and tensor.untyped_storage() is registers.storages[slot]
            )
        else:
            is_expected = (
                isinstance(tensor, Handle) and [tensor._cell.value] == registers.values[slot : slot + 1]
            )
        if not is_expected:
            self.leave()
            return None
        with self._sharing:
            saved = Saved(tensor.detach(), self._anchor, number)
        saved.slot, saved.source = slot, weakref.ref(tensor) if is_input else None
        if isinstance(tensor, Handle):
            saved.tensor, saved.layout = None, tensor._layout
        elif slot in self._evicted:
            registers.empty_out(saved)
        return saved

    def _exit(self) -> bool:
        """No plain activation may be left with the program, which could write it unseen."""
        if not self._advance(Moment.EXIT):
            return False
        holders = self._registers.held_by_others(self._live_saved(self._checked_saves), self._checked_slots)
        self._checked_slots, self._checked_saves = len(self._registers.values), len(self._saved)
        return not holders

    def begin_backward(self, conditions: object) -> None:
        if conditions != self._conditions or self.thread is not None:
            self.end()
        elif self._advance(Moment.BACKWARD):
            self._backward_id = _backward_id()

    def note_plain_results(self, nbytes: int) -> None:
        self._allowance -= nbytes
        if self._allowance < 0:
            self.end()

    def unpack(self, saved: Saved) -> torch.Tensor | None:
        engine, unpacks, is_backward = self.engine, self._schedule.unpacks, in_backward_pass()
        number, begins_event = unpacks[self._unpacks] if self._unpacks < len(unpacks) else (-1, False)
        guard, self._spare_guard = self._spare_guard or bare_kernels(), None
        with guard:
            engine.acquire()
            try:
                if is_backward and engine.backward_id != _backward_id():
                    follow_backward(engine)
                if not (is_backward and number == saved.number and self.is_plain_here()):
                    self.end()
                    return None
                self._unpacks += 1
                if begins_event and not self._advance(_UNPACK):
                    return None
                tensor = self._plain_form(saved)
            finally:
                engine.release()
        self._spare_guard = guard
        is_large = self._allowance >= _WORTH_WARM_PAGES and engine.memory.heap is not None
        if is_large and not _torch.dispatch_mode_count():
            _torch.push_dispatch_mode(saved.anchor)  # autograd puts the thread's state back after each node
        return tensor

    def _plain_form(self, saved: Saved) -> torch.Tensor:
        tensor = saved.tensor
        if tensor is None:
            return self._registers.view(saved.slot, saved.layout)  # type: ignore[arg-type]
        if type(tensor) is self.cls and (value := tensor._cell.value) in self._registers.borrowed:
            return self.engine.memory.view(value, tensor._layout)
        return tensor

    def finish(self, gradients: set[Value]) -> None:
        if self._next is _END:
            self._is_finished = True
            self.known.note_success()

    def _forget_memory(self, _: object) -> None:
        self._registers.clear()

    def _give_back(self, saved: list[Saved]) -> None:
        residence = self.engine.pool.residence
        gradients = self._event.gradient_bytes if self.engine.backward is not None else 0
        residence.reserve(min(gradients, residence.reserved_bytes))
        self._next = _END
        self._registers.hand_over(self.cls, saved)


def _only_reads(operator: Operator) -> bool:
    return operator.built_in and operator.computes and not (operator.makes_tensors or operator.writes)


def _is_alike(layout: Layout, recorded: Layout) -> bool:
    """A batch may be any slice of its data."""
    return layout == recorded or layout._replace(offset=recorded.offset) == recorded


def _has_alias(results: list[torch.Tensor], arguments: list[Any]) -> bool:
    """A schema may not admit to one."""
    taken = [each.untyped_storage() for each in operands_in(arguments)]
    for each in results:
        if (storage := each.untyped_storage()) in taken:
            return True
        taken.append(storage)
    return False
