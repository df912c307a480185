"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

__all__ = ["async_execution"]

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
