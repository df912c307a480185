"""The record of an operator's call, with all that it takes to run it again and get the same bits."""

from collections.abc import Iterator
from typing import Any

import torch

from cudarpc.remat._operators.randomness import RngState
from cudarpc.remat._operators.settings import read_settings, require_settings
from cudarpc.remat._operators.template import Scratch, Template, bind, invoke, map_operands, operands_in
from cudarpc.remat._operators.thread_state import restored, thread_state
from cudarpc.remat._operators.traits import COMPARISONS, Operator
from cudarpc.remat._storage.layout import Layout

_default_dtype, _is_grad_enabled = torch.get_default_dtype, torch.is_grad_enabled


class Kernel:
    """An operator with its arguments, its random state and the modes under which it first ran."""

    def __init__(
        self,
        operator: Operator,
        template: Template,
        names: tuple[str, ...],
        layouts: list[Layout],
        draw: RngState | None,
        results: dict[int, Layout],
    ) -> None:
        self.operator = operator
        self.template = template
        self.names = names
        self.layouts = layouts  # of the inputs
        self.draw = draw
        self.results = results  # the outputs, by position among the tensors returned
        # Kernels look at both: an LSTM leaves out its workspace without grad mode.
        self.grad_enabled = _is_grad_enabled()
        self.default_dtype = _default_dtype()
        self.thread_state = thread_state() if operator.device_type == "cpu" else None
        if operator.settings:
            self.settings = read_settings(operator.settings)

    @property
    def takes_out(self) -> bool:
        return self.operator.into is not None

    def run(
        self, operands: Iterator[torch.Tensor], device: torch.device, out: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        if self.thread_state is not None and self.thread_state != thread_state():
            with restored(self.thread_state):
                results = self._run(operands, device, out)
            return results
        return self._run(operands, device, out)

    def _run(
        self, operands: Iterator[torch.Tensor], device: torch.device, out: torch.Tensor | None
    ) -> list[torch.Tensor]:
        if settings := self.operator.settings:
            layouts = [*self.layouts, *self.results.values()]
            require_settings(self.operator.name, settings, self.settings, layouts)
        arguments = bind(self.template, operands)
        if self.operator.batch_norm:
            arguments = [_materialize(item, device) for item in arguments]
        names = self.names
        if _default_dtype() is not self.default_dtype:
            arguments, names = self._in_first_dtype(arguments)
        if out is not None:  # no kernel of this kind looks at grad mode
            return [run_into(self.operator, arguments, names, out)]
        with torch.set_grad_enabled(self.grad_enabled):
            if self.draw is None:
                result = invoke(self.operator.run, arguments, names)
            else:
                result = self.draw.again(arguments, names)
        return operands_in(result)

    def _in_first_dtype(self, arguments: list[Any]) -> tuple[list[Any], tuple[str, ...]]:
        """Spell out what the default dtype decided at first. All threads share it, so it is never set."""
        tensors, result = operands_in(arguments), self.results.get(0)
        if result is None or any(map(_is_fractional, (tensor.dtype for tensor in tensors))):
            return arguments, self.names
        if not tensors and "dtype" in self.operator.positions:
            if "dtype" not in self.names:
                return [*arguments, result.dtype], (*self.names, "dtype")
            arguments[self.names.index("dtype") - len(self.names)] = result.dtype
        elif self.operator.promotes_integers:
            kinds = set(map(type, arguments))
            if _is_fractional(result.dtype):
                common = result.dtype
            elif self.operator.base_name in COMPARISONS and kinds & {float, complex}:
                common = self.default_dtype.to_complex() if complex in kinds else self.default_dtype
            else:
                return arguments, self.names
            arguments = map_operands(lambda tensor: tensor.to(common), arguments)
        return arguments, self.names


def _is_fractional(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def run_into(
    operator: Operator, arguments: list[Any], names: tuple[str, ...], out: torch.Tensor
) -> torch.Tensor:
    assert operator.into is not None
    function, out_name = operator.into
    invoke(function, [*arguments, out], (*names, out_name))
    return out


def _materialize(item: Any, device: torch.device) -> Any:
    if isinstance(item, Scratch):
        return torch.zeros(item.shape, dtype=item.dtype, device=device)
    return item
