"""The arguments of a call with the remat tensors taken out, so that it can be kept and run again."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cudarpc.remat._graph.values import Value
from cudarpc.remat._storage.layout import Layout


class TensorList(tuple[Any, ...]):
    """A list argument that holds tensors."""


class Scratch(NamedTuple):
    """Stands for a tensor whose contents do not matter and that a replay may write."""

    shape: Sequence[int]
    dtype: torch.dtype


Template = list[Any]
"""Arguments in which a `Layout` stands for each remat tensor. The last ones may have names."""


def bind(template: Sequence[Any], operands: Iterator[torch.Tensor]) -> list[Any]:
    """The arguments again, with `operands` in place of the remat tensors."""
    arguments = []
    for item in template:
        if type(item) is Layout:
            item = next(operands)
        elif type(item) is TensorList:
            item = bind(item, operands)
        arguments.append(item)
    return arguments


def without_statistics(
    template: Template, statistics: Sequence[int], values: Sequence[Value]
) -> tuple[Template, list[Value], list[Layout]]:
    """A batch norm as its replay sees it: that must not update the running statistics a second time."""
    replayed, inputs, layouts, operands = [], [], [], iter(values)
    for index, item in enumerate(template):
        value = next(operands) if type(item) is Layout else None
        if index in statistics and item is not None:
            item = Scratch(item.shape, item.dtype)
        elif value is not None:
            inputs.append(value)
            layouts.append(item)
        replayed.append(item)
    return replayed, inputs, layouts


def invoke(function: Callable[..., Any], arguments: list[Any], names: tuple[str, ...]) -> Any:
    if not names:
        return function(*arguments)
    first = len(arguments) - len(names)
    return function(*arguments[:first], **dict(zip(names, arguments[first:], strict=True)))


def operands_in(item: Any) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or results. Only lists can hold any, so this is quick."""
    if not isinstance(item, (list, tuple)):
        return [item] if isinstance(item, torch.Tensor) else []
    tensors = []
    for each in item:
        if isinstance(each, torch.Tensor):
            tensors.append(each)
        elif isinstance(each, (list, tuple)):
            tensors += operands_in(each)
    return tensors


def replace_tensors(item: Any, replacements: Iterator[torch.Tensor]) -> Any:
    return map_operands(lambda _: next(replacements), item)


def map_operands(function: Callable[[torch.Tensor], Any], item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return function(item)
    if isinstance(item, (list, tuple)):
        return (list if isinstance(item, list) else tuple)([map_operands(function, each) for each in item])
    return item
