"""Estimates of what a call will allocate and what it costs, made before it runs and cached by signature.

Costs are analytic, in units of one byte of memory traffic. Measured ones would make runs differ.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc._base import _torch
from cudarpc._tensors import is_dense
from cudarpc.remat._operators.template import Template, TensorList, invoke, operands_in
from cudarpc.remat._operators.traits import Operator
from cudarpc.remat._storage.layout import Layout, layout_of

_CACHE_ENTRIES = 8192
_NUMBERS = frozenset({int, float, bool, complex})
_OPTIONS = frozenset({type(None), str, torch.dtype, torch.memory_format, torch.layout, torch.device})

_LAUNCH_COST = 100_000.0
_GRAPH_SLOWNESS = 16  # about that of a matrix product


class _Rates(NamedTuple):
    """The costs of work on one kind of device."""

    multiply_add: float
    random_number: float
    offloaded_byte: float
    """Out and in again: to a file from the CPU, and over PCIe from an accelerator."""
    slowness: Mapping[str, float]
    """By a part of their names, kernels that take this many times as long as their memory traffic."""


_ACCELERATOR_RATES = _Rates(0.25, 50.0, 160.0, {})
_CPU_RATES = _Rates(  # fitted to one core's times on the benchmark's models
    0.5, 150.0, 24.0, {"batch_norm": 6, "layer_norm": 3, "softmax": 7, "tanh": 7, "max_pool": 20}
)

_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
"""The position of the left factor."""


def rates_of(device_type: str) -> _Rates:
    return _CPU_RATES if device_type == "cpu" else _ACCELERATOR_RATES


def load_meta_kernels() -> None:
    """Torch imports its compiler on the first meta call. In the middle of a step that would stall other
    threads on the engine's lock, and leave the caller's frames, tensors and all, in a reference cycle."""
    _torch.import_compiler()


class Estimate:
    """What is known of the calls of one signature."""

    def __init__(self, operator: Operator) -> None:
        self.sizes: Sequence[int] | None = None  # of the outputs
        self.written_spans: list[int] = []  # the storage that each resizable argument will need
        self.results: dict[int, Layout] = {}  # of a real run: meta kernels may choose other strides
        self.cost: float | None = None
        name = operator.base_name
        self.expensive = name in _MATRIX_PRODUCTS or any(
            part in name for part in ("convolution", "attention", "rnn")
        )


class Estimates:
    """The cache of one device's estimates."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cache: dict[Hashable, Estimate] = {}

    def lookup(self, operator: Operator, template: Template, names: tuple[str, ...]) -> Estimate:
        # A learning rate changes at every step, and must not make every step a new signature.
        parts = _signature(template, operator.ignores_numbers)
        key = (operator, names, torch.get_default_dtype(), torch.is_grad_enabled(), parts)
        try:
            estimate = self._cache.get(key)
        except TypeError:  # a custom operator can take anything
            return Estimate(operator)
        if estimate is None:
            if len(self._cache) >= _CACHE_ENTRIES:
                del self._cache[next(iter(self._cache))]
            estimate = self._cache[key] = Estimate(operator)
        return estimate

    def predict(
        self,
        estimate: Estimate,
        operator: Operator,
        template: Template,
        names: tuple[str, ...],
        written: Sequence[int],
    ) -> None:
        """Fill in the sizes by running the call on meta tensors. `written` are indices into `template`."""
        estimate.sizes = []
        if not (operator.makes_tensors or operator.may_resize) or not operator.declares_writes:
            return
        if any(type(item) is torch.device and item != self._device for item in template):
            return  # the result goes to another device
        try:
            arguments = [_on_meta(item) for item in template]
            targets = operands_in([arguments[index] for index in written])
            results = operands_in(invoke(operator.run, arguments, names))
        except Exception:  # the size depends on the data, or the real kernel is about to explain the error
            return
        if operator.may_resize:
            estimate.written_spans = [layout_of(target).span_bytes for target in targets]
        estimate.sizes = [
            result.untyped_storage().nbytes()
            for position, result in enumerate(results)
            if is_dense(result)
            and position != operator.plain_result
            and not any(result is target for target in targets)
        ]


def _signature(items: Sequence[Any], blind: bool) -> tuple[Any, ...]:
    parts = []
    for item in items:
        kind = type(item)
        if kind is Layout or item is None:
            pass
        elif kind in _NUMBERS:
            item = kind if blind else (kind, item)  # 1, 1.0 and True are equal, but give other dtypes
        elif kind is list:
            item = tuple(map(type, item) if blind else item)
        elif kind is TensorList:
            item = _signature(item, blind)
        elif kind in _OPTIONS:
            pass
        elif kind is torch.Generator or kind is torch.ScriptObject:  # the cache must not keep these alive
            item = kind
        elif isinstance(item, torch.Tensor):
            item = (
                (layout_of(item), item.device) if is_dense(item) else (item.layout, item.dtype, item.numel())
            )
        parts.append(item)
    return tuple(parts)


def _on_meta(item: Any) -> Any:
    if type(item) is Layout:
        return item.on_meta()
    if type(item) is TensorList:
        return [_on_meta(each) for each in item]
    if isinstance(item, torch.Tensor):
        return layout_of(item).on_meta()
    if isinstance(item, torch.Generator):
        return None
    return torch.device("meta") if isinstance(item, torch.device) else item


def cost_of(
    operator: Operator, template: Template, inputs: Sequence[Layout], made: Sequence[Layout]
) -> float:
    """The cost of a call that has run. `made` are its outputs, or what it wrote in place."""
    name = operator.base_name
    if "empty" in name or not made:
        return _LAUNCH_COST
    elements = math.prod(made[0].shape)
    if name in ("embedding", "index_select", "gather", "index"):
        inputs = made  # they read no more than they write
    traffic: float = sum(layout.element_bytes for layout in (*inputs, *made))
    rates = rates_of(operator.device_type)
    traffic *= next((times for part, times in rates.slowness.items() if part in name), 1)
    cost = _LAUNCH_COST + traffic + rates.multiply_add * elements * _terms_per_output(name, template)
    if operator.random and "attention" not in name:
        cost += rates.random_number * elements
    return cost


def cost_of_graph(inputs: Sequence[Layout], made: Sequence[Layout]) -> float:
    """The cost of a compiled graph. Its kernels are not known, so it is taken to go with its traffic."""
    return _LAUNCH_COST + _GRAPH_SLOWNESS * sum(layout.element_bytes for layout in (*inputs, *made))


def _terms_per_output(name: str, template: Template) -> int:
    """The multiply-adds behind each element of the first output."""
    shapes: list[Sequence[int]] = [getattr(item, "shape", ()) for item in template]
    if name in _MATRIX_PRODUCTS:
        return shapes[_MATRIX_PRODUCTS[name]][-1]
    if name in ("convolution", "_convolution"):
        return math.prod(shapes[1][1:])
    if "attention" in name and len(shapes) > 1 and len(shapes[1]) > 1:
        return 2 * shapes[1][-2]  # each key is scored, and each value weighed
    if name == "mkldnn_rnn_layer":
        return 4 * (shapes[1][-1] + shapes[2][-1])  # four gates, on the input and on the state
    return 0
