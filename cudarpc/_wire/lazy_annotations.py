"""Copies the annotations of classes, which are lazy from Python 3.14. cloudpickle drops them there."""

import functools
import sys
import typing
from collections.abc import Callable
from typing import Any

from cudarpc._base.annotations import annotations_of

CLASS_ATTRIBUTES = ("__annotate_func__", "__annotations_cache__")
"""Where a class keeps the function that computes its annotations, and the result once they have been read."""


def evaluate_in(attributes: dict[str, Any], cls: type) -> None:
    """Put the annotations of `cls` among the `attributes` of its copy, in place of what computes them."""
    if not vars(cls).keys().isdisjoint(CLASS_ATTRIBUTES):
        for name in CLASS_ATTRIBUTES:
            attributes.pop(name, None)
        attributes["__annotations__"] = annotations_of(cls)


def _reduce_forward_reference(reference: typing.ForwardRef) -> tuple[Any, ...]:
    """It holds all the globals of its module. A dataclass has one as the type of such a field."""
    make = functools.partial(typing.ForwardRef, module=reference.__forward_module__)
    return make, (reference.__forward_arg__,)


REDUCERS: dict[type, Callable[[Any], Any]] = (
    {typing.ForwardRef: _reduce_forward_reference} if sys.version_info >= (3, 14) else {}
)
