"""How the arguments of several calls become those of one, and its result becomes theirs. Pure."""

import inspect
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cudarpc._base.annotations import signature_of
from cudarpc._base.errors import RpcError

Row = dict[str, Any]
"""One call's arguments by name, with the defaults filled in."""


class BatchRules:
    """How one function is batched. A copy that has travelled by value still joins the same queue."""

    def __init__(self, function: Callable[..., Any], max_size: int, max_wait: float) -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.max_size = max_size
        self.max_wait = max_wait
        self.identity = secrets.token_bytes(8)
        self.is_async = inspect.iscoroutinefunction(
            inspect.unwrap(function, stop=inspect.iscoroutinefunction)
        )
        self.signature = signature_of(function)
        first, *_ = *self.signature.parameters, ""
        self.receiver = first if first in ("self", "cls") else ""
        kinds = [each.kind for name, each in self.signature.parameters.items() if name != self.receiver]
        if not kinds or inspect.Parameter.VAR_POSITIONAL in kinds or inspect.Parameter.VAR_KEYWORD in kinds:
            raise TypeError(
                f"{self.name}() cannot be batched: it needs named parameters, with no *args or **kwargs"
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{self.name}() cannot be batched: it yields, and a batch returns one list")

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Row]:
        """A call's `self`, or None, and its other arguments."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        bound.apply_defaults()
        return bound.arguments.pop(self.receiver, None), bound.arguments

    def apply(self, function: Callable[..., Any], receiver: Any, rows: list[Row]) -> Any:
        bound = self.signature.bind_partial()
        for name in self.signature.parameters:
            bound.arguments[name] = receiver if name == self.receiver else [row[name] for row in rows]
        return function(*bound.args, **bound.kwargs)

    def outcomes(self, result: Any, count: int) -> list[Any]:
        rows = isinstance(result, torch.Tensor | np.ndarray) and result.ndim > 0
        if isinstance(result, tuple):
            raise RpcError(
                f"{self.name}() is batched, and returned a tuple, which could hold a result for each call or "
                "several outputs for them all. Return list(results), or list(zip(*outputs))"
            )
        if not (rows or isinstance(result, list)):
            raise RpcError(
                f"{self.name}() is batched, so it must return a list, not a {type(result).__name__}"
            )
        if len(result) != count:
            raise RpcError(f"{self.name}() is batched, and returned {len(result)} results for {count} calls")
        return [result[index] for index in range(count)]
