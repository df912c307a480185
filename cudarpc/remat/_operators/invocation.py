"""One call from the dispatcher: its arguments, what it writes, and whether it can leave a recipe."""

from collections.abc import Sequence
from typing import Any

import torch

from cudarpc._base import _torch
from cudarpc._tensors import ATOMS
from cudarpc.remat._graph.values import Value
from cudarpc.remat._operators.engine import RematEngine
from cudarpc.remat._operators.generators import default_generator
from cudarpc.remat._operators.handle import Handle
from cudarpc.remat._operators.template import Template, TensorList, operands_in
from cudarpc.remat._operators.traits import Operator

_backward_pass = _torch.current_backward_id
_is_grad_enabled = torch.is_grad_enabled


def in_backward_pass() -> bool:
    """Whether results are gradients now. Evicting one would mean replaying the backward pass so far.

    A second derivative runs with grad mode on, and its intermediates are activations like any other.
    """
    return not _is_grad_enabled() and _backward_pass() != -1


class OperatorInvocation:
    """One call from the dispatcher. `arguments` ends with those that have `names`."""

    def __init__(self, arguments: Sequence[Any], names: tuple[str, ...]) -> None:
        self.names = names
        self.set_arguments(arguments)

    def set_arguments(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self.handles: list[Handle] = []
        self.plain: list[torch.Tensor] = []
        self.template = split(arguments, self.handles, self.plain)
        self.values: list[Value] = [handle._cell.value for handle in self.handles]
        self.layouts = [handle._layout for handle in self.handles]

    def index_of(self, name: str) -> int | None:
        """Where the argument called `name` is, if it was given."""
        first = len(self.arguments) - len(self.names)
        if name in self.names:
            return first + self.names.index(name)
        position = self.operator.positions.get(name, first)
        return position if position < first else None

    def get(self, name: str, default: Any) -> Any:
        index = self.index_of(name)
        return default if index is None else self.arguments[index]

    def assess(self, operator: Operator, engine: RematEngine) -> None:
        """Work out what the call writes, and whether it can leave a recipe."""
        self.operator, self.engine = operator, engine
        self.backward = in_backward_pass()
        replayable = operator.repeatable and not self.backward and engine.keeps_recipes()
        if replayable and (tape := engine.tape) is not None and tape.forgoes_recipes():
            replayable = False

        self.written: Sequence[int] = ()
        self.targets: Sequence[torch.Tensor] = ()
        writes = operator.writes
        if operator.batch_norm and not operator.may_resize:
            writes = ("running_mean", "running_var") if self.get("training", True) else ()
        elif operator.batch_norm and self.get("training", True):
            writes = ("running_mean", "running_var", *writes)
        if writes:
            self.written = [index for name in writes if (index := self.index_of(name)) is not None]
            self.targets = operands_in([self.arguments[index] for index in self.written])
            if replayable and not operator.batch_norm:
                # What is written over a constant is a constant: parameters, buffers, optimizer state.
                target = self.arguments[self.written[0]] if operator.in_place else None
                replayable = isinstance(target, Handle) and target._cell.value.recipe is not None

        self.random = self.reads_exposed = False
        if replayable:
            for value in self.values:
                if value.gradient:  # a recipe would keep it past the end of the step
                    replayable = False
                if value.exposed:
                    self.reads_exposed = True
            if operator.random:
                first = len(self.arguments) - len(self.names)
                named = dict(zip(self.names, self.arguments[first:], strict=True))
                self.random = operator.draws(self.arguments[:first], named)
                if self.random and not (operator.with_generator and default_generator(engine.device)):
                    replayable = False  # to rewind the shared generator would disturb other threads
        self.replayable = replayable


def split(arguments: Sequence[Any], handles: list[Handle], plain: list[torch.Tensor]) -> Template:
    """The template of `arguments`. Its tensors are added to `handles` and `plain`, in order."""
    template = []
    for argument in arguments:
        if type(argument) in ATOMS:  # `isinstance(..., Tensor)` is slow to say no
            pass
        elif isinstance(argument, Handle):
            handles.append(argument)
            argument = argument._layout
        elif type(argument) is list:
            if argument and type(argument[0]) not in (int, bool):
                argument = TensorList(split(argument, handles, plain))
        elif isinstance(argument, torch.Tensor):
            plain.append(argument)
        template.append(argument)
    return template
