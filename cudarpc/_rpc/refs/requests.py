"""Turns what a user passed into a request, or into an error that says what is wrong with it."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from cudarpc.agent import Agent, Request


def request_of(function: Any, args: Any, kwargs: Any) -> Request:
    if not callable(function):
        raise TypeError(f"function should be callable, but it is {function!r}")
    if args is None:
        args = ()
    elif type(args) is not tuple:
        # `args=(x)` is `x`. Unpacking a tensor or a string would quietly make a different call.
        if isinstance(args, str | bytes | torch.Tensor | np.ndarray | Mapping) or not hasattr(
            args, "__iter__"
        ):
            raise TypeError(
                f"args must be a tuple, not a {type(args).__name__}. One argument is written (x,)"
            )
        args = tuple(args)
    if kwargs is not None and type(kwargs) is not dict:
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
        kwargs = dict(kwargs)
    return function, args, kwargs


def names_of(workers: Any, agent: Agent) -> list[str]:
    if isinstance(workers, str) or not isinstance(workers, Iterable):
        hint = ", and not their number" if isinstance(workers, int) else f", not {workers!r}"
        raise TypeError(f"workers must be a list of names{hint}")
    if not (names := [agent.roster.find(each).name for each in workers]):
        raise ValueError("workers must have at least one name")
    return names


def seconds_of(timeout: Any, default: float) -> float:
    """torch's convention: -1 (or None) is the default, and 0 is no limit."""
    if timeout is None or timeout == -1:
        return default
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be positive, 0 for no limit, or -1 for the default, not {timeout!r}")
    return float(timeout)


def count_of(count: Any, name: str, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {count!r}")
    if not least <= int(count) < 1 << 31:
        raise ValueError(f"{name} must be from {least} to {(1 << 31) - 1}, not {count}")
    return int(count)
