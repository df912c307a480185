"""Decorators for functions that are called remotely."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cudarpc._rpc.batching.calling import call_batched
from cudarpc._rpc.batching.rules import BatchRules

__all__ = ["async_execution", "batched"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def async_execution(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that returns a future: the caller gets that future's result.

    No thread is held meanwhile. The future may be ours, torch's or `concurrent.futures`'. Put this
    decorator below `@staticmethod` and `@classmethod`. An `async def` function does not need it.
    """

    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return fn(*args, **kwargs)

    # torch's marker, so that functions from libraries that use torch's decorator work too.
    wrapper._wrapped_async_rpc_function = fn  # type: ignore[attr-defined]
    return wrapper


def batched(
    max_size: int = 32, max_wait: float = 0.005
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Join concurrent calls of a function, an actor's method or an exposed function into one.

    Each caller gives one item and gets one result. The function gets a list for each parameter, and returns a
    list in the same order. An exception in that list is raised by its own call alone. A batch starts when
    `max_size` calls wait, or the first has waited `max_wait` seconds, and the batch before it has ended.
    Put this decorator above others such as `@torch.no_grad()`, but below `@expose` and `@staticmethod`.
    """
    if callable(max_size):  # written with no parentheses
        return batched()(max_size)
    if isinstance(max_size, bool) or not isinstance(max_size, numbers.Integral) or max_size < 1:
        raise ValueError(f"max_size must be a whole number from 1 up, not {max_size!r}")
    if isinstance(max_wait, bool) or not isinstance(max_wait, numbers.Real) or not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait must be 0 or more seconds, not {max_wait!r}")

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(fn, staticmethod | classmethod) or not callable(fn):
            raise TypeError(
                f"batched takes a function, not a {type(fn).__name__}. Put that decorator above it"
            )
        rules = BatchRules(fn, int(max_size), float(max_wait))

        @functools.wraps(fn)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call_batched(rules, fn, args, kwargs)

        vars(wrapper).update(_wrapped_async_rpc_function=fn, _max_batch_size=rules.max_size)
        return wrapper

    return decorate
