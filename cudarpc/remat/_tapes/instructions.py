"""One operator of a recorded step: what its arguments must look like, and what it makes."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudarpc.remat._graph.values import OpCall, Value
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.kernel import Kernel
from cudarpc.remat._operators.template import operands_in
from cudarpc.remat._operators.traits import Kind, Operator
from cudarpc.remat._policies.log import StepLog
from cudarpc.remat._policies.schedule import TapeSchedule
from cudarpc.remat._storage.layout import Layout, layout_of

_NUMBERS = (int, float, bool, complex)


class Role(enum.Enum):
    """What an operator takes from a tensor."""

    VALUE = enum.auto()
    COPY = enum.auto()  # anyone may write it, so the operator reads a snapshot
    SCALAR = enum.auto()  # the same, for a plain tensor with no dimensions
    SHAPE = enum.auto()
    STATISTIC = enum.auto()  # a batch norm writes it, and its replay does not


class Operand:
    """A tensor among the arguments, at `index`, and at `inner` unless that is -1."""

    def __init__(self, index: int, inner: int, role: Role, layout: Layout, requires_grad: bool) -> None:
        self.index, self.inner, self.role, self.layout = index, inner, role, layout
        self.requires_grad = requires_grad
        self.version = self.number = self.slot = -1  # the number is that of its value in the log
        self.is_whole = False  # whether it has the layout in which its slot was made
        self._dtype, self._shape, self._strides, self._offset, self._conjugate, self._negative = layout

    def among(self, arguments: list[Any]) -> Any:
        return arguments[self.index] if self.inner < 0 else arguments[self.index][self.inner]

    def has_layout_of(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.dtype is self._dtype
            and tensor.shape == self._shape
            and tensor.stride() == self._strides
            and tensor.storage_offset() == self._offset
            and (self._dtype.is_complex and tensor.is_conj()) == self._conjugate
            and tensor.is_neg() == self._negative
        )


class Instruction:
    """It holds no tensor's memory."""

    def __init__(
        self, operator: Operator, arguments: list[Any], operands: list[Operand], call: OpCall, result: Any
    ) -> None:
        kernel: Kernel = call.kernel
        self.operator, self.names, self.operands = operator, kernel.names, operands
        self.default_dtype, self.grad_enabled = kernel.default_dtype, kernel.grad_enabled
        self.has_out, self.reads_shape = operator.into is not None, operator.kind is Kind.SHAPE_ONLY
        self.draws = kernel.draw is not None
        self.results, self.sizes = kernel.results, [*call.sizes]
        self.cost, self.expensive = call.cost, call.expensive
        self.returns_one = isinstance(result, torch.Tensor)
        self.slots: list[int] = []  # of its outputs
        self.outputs: list[tuple[int, int, Layout, int]] = []  # each one's slot, position, layout and bytes
        self.target = -1  # in place: the slot that it writes
        places = {operand.index for operand in operands}
        self.stand_ins = [
            (index, kernel.template[index])
            for index in sorted(places - {each.index for each in operands if each.role is Role.SCALAR})
        ]
        """What a recipe has in place of the tensors."""
        self._count = len(arguments)
        self._lists = [(at, _pattern(arguments[at])) for at in places if type(arguments[at]) is list]
        free = (torch.Generator, *_NUMBERS) if operator.ignores_numbers else (torch.Generator,)
        others = [(index, item) for index, item in enumerate(arguments) if index not in places]
        self._kinds = [(index, type(item)) for index, item in others]
        self._options = [
            (index, item) for index, item in others if item is not None and type(item) not in free
        ]

    def takes(self, arguments: list[Any]) -> bool:
        """Whether all but the tensors are as they were. A number that cannot change a size may differ."""
        if len(arguments) != self._count:
            return False
        for index, kind in self._kinds:
            if type(arguments[index]) is not kind:
                return False
        for index, option in self._options:
            if arguments[index] != option:
                return False
        return not self._lists or [(at, _pattern(arguments[at])) for at, _ in self._lists] == self._lists


def _pattern(tensors: Sequence[Any]) -> list[bool]:
    return [each is None for each in tensors]


def operands_of(
    operator: Operator,
    arguments: list[Any],
    call: OpCall,
    inputs: list[Value],
    number_of: Callable[[Value], int],
) -> list[Operand] | None:
    """For a replayable `call` that has read `inputs`. None if a tape could not do the same."""
    kernel: Kernel = call.kernel
    tensors = operands_in(arguments)
    plain = [id(each) for each in tensors if not isinstance(each, Handle)]
    if len(set(plain)) < len(plain):  # they had one snapshot
        return None
    operands, remaining = [], [*zip(inputs, kernel.layouts, strict=True)][::-1]
    for index, argument in enumerate(arguments):
        for inner, tensor in enumerate(argument) if type(argument) is list else [(-1, argument)]:
            if not isinstance(tensor, torch.Tensor):
                continue
            stand_in = kernel.template[index] if inner < 0 else kernel.template[index][inner]
            layout, number = layout_of(tensor), -1
            if type(stand_in) is Layout:
                value, layout = remaining.pop()
                number = number_of(value)
                role = Role.VALUE if isinstance(tensor, Handle) and tensor._cell.value is value else Role.COPY
            elif inner >= 0:
                return None
            elif not isinstance(tensor, Handle):
                if tensor.dim() or not isinstance(stand_in, torch.Tensor):
                    return None
                role = Role.SCALAR
            elif operator.kind is Kind.SHAPE_ONLY and not index:
                role = Role.SHAPE
            elif operator.batch_norm:
                role = Role.STATISTIC
            else:
                return None
            operands.append(Operand(index, inner, role, layout, tensor.requires_grad))
            operands[-1].number = number
    return operands


def number_slots(log: StepLog, schedule: TapeSchedule) -> None:
    """Tell the instructions that are in `schedule` which slots they read and make."""
    slots, layouts = schedule.slots, dict[int, Layout]()
    for call in log.calls:
        if call in schedule.taped:
            instruction: Instruction = call.instruction
            instruction.slots = [slots[number] for number in call.outputs]
            each_output = zip(instruction.slots, instruction.results.items(), instruction.sizes, strict=True)
            instruction.outputs = [(slot, *result, nbytes) for slot, result, nbytes in each_output]
            instruction.target = -1 if call.outputs else slots[call.writes[0]]
            for operand in instruction.operands:
                operand.slot = slots.get(operand.number, -1)
                operand.is_whole = layouts.get(operand.slot) == operand.layout
            layouts.update(zip(instruction.slots, instruction.results.values(), strict=True))
