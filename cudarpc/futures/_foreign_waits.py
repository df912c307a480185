"""Wraps the waits of torch and of `concurrent.futures`, which offer no hook.

A handler that waits for one of their futures must give its slot back, as it does for one of ours.

Torch's `wait_all`, `collect_all` and `jit.wait` must also take a CUDAFuture. They read a future's C++ base,
and never call an overridden method. The base cannot be given the value: the garbage collector does not see
what C++ holds, so a value that led back to its future would never be freed.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base import _torch
from cudarpc.futures._blocking import this_thread
from cudarpc.futures._combinators import collect_into
from cudarpc.futures._future import CUDAFuture


class _TorchCollection(CUDAFuture[list[Any]]):
    """What torch's `collect_all` returns. As in torch, reading it makes every member safe to use."""

    def value(self) -> list[Any]:
        members = super().value()
        for member in members:
            member.wait()
        return members


def _collect_all(original: Callable[..., Any], futures: Sequence[Any]) -> Any:
    are_futures = isinstance(futures, Sequence) and all(isinstance(each, _torch.Future) for each in futures)
    if are_futures and any(isinstance(each, CUDAFuture) for each in futures):
        return collect_into(_TorchCollection(), list(futures))
    return original(futures)


def _wait(original: Callable[..., Any], future: Any) -> Any:
    return future.wait() if isinstance(future, CUDAFuture) else _giving_slot_back(original)(future)


def _giving_slot_back(wait: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wait)
    def wrapper(future: Any, /, *args: Any, **kwargs: Any) -> Any:
        slot = this_thread.slot
        if slot is not None and future.done():
            slot = None
        try:
            if slot is not None:
                slot.give_back()
            return wait(future, *args, **kwargs)
        finally:
            del future  # whose error refers to this frame
            if slot is not None:
                slot.take_again()

    return wrapper


def wrap_foreign_waits() -> None:
    _torch.wrap_future_waits(_collect_all, _wait)
    standard = concurrent.futures.Future
    for kind, name in ((_torch.Future, "wait"), (standard, "result"), (standard, "exception")):
        setattr(kind, name, _giving_slot_back(getattr(kind, name)))
