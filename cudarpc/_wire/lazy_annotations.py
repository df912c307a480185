"""Copies functions and classes whose annotations are lazy, as they are from Python 3.14.

cloudpickle fails on a function whose annotations cannot be evaluated, and drops all of a class's.
"""

import functools
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import cloudpickle

from cudarpc._base.annotations import annotations_of

CLASS_ATTRIBUTES = ("__annotate_func__", "__annotations_cache__")
"""Where a class keeps the function that computes its annotations, and the result once they have been read."""


def reduce_definition(definition: Any, pickler: cloudpickle.Pickler) -> Any:
    """What cloudpickle reduces a function or class to, with its annotations."""
    try:
        reduction = cloudpickle.Pickler.reducer_override(pickler, definition)
    except Exception:
        if getattr(definition, "__annotate__", None) is None or type(definition) is not types.FunctionType:
            raise
        return cloudpickle.Pickler.reducer_override(pickler, _with_plain_annotations(definition))
    is_copied_class = isinstance(definition, type) and reduction is not NotImplemented and len(reduction) == 6
    if is_copied_class and not vars(definition).keys().isdisjoint(CLASS_ATTRIBUTES):
        attributes = reduction[2][0]
        for name in CLASS_ATTRIBUTES:
            attributes.pop(name, None)
        attributes["__annotations__"] = annotations_of(definition)
    return reduction


def _with_plain_annotations(function: types.FunctionType) -> types.FunctionType:
    """A twin, since setting the annotations of the user's own function would lose the lazy ones."""
    twin = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in (
        "__name__",
        "__qualname__",
        "__module__",
        "__doc__",
        "__defaults__",
        "__kwdefaults__",
        "__dict__",
    ):
        setattr(twin, name, getattr(function, name))
    twin.__annotations__ = annotations_of(function)
    return twin


def _reduce_forward_reference(reference: typing.ForwardRef) -> tuple[Any, ...]:
    """It holds all the globals of its module. A dataclass has one as the type of such a field."""
    make = functools.partial(typing.ForwardRef, module=reference.__forward_module__)
    return make, (reference.__forward_arg__,)


REDUCERS: dict[type, Callable[[Any], Any]] = (
    {typing.ForwardRef: _reduce_forward_reference} if sys.version_info >= (3, 14) else {}
)
