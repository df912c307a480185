"""Makes `torch.futures.wait_all`, `torch.futures.collect_all` and `torch.jit.wait` take a CUDAFuture.

They read a future's C++ base, and never call an overridden method. The base cannot be given the value: the
garbage collector does not see what C++ holds, so a value that led back to its future would never be freed.
So we wrap the two functions through which they enter C++. Torch's own futures pass through.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cudarpc._base import _torch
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
    return future.wait() if isinstance(future, CUDAFuture) else original(future)


def wrap_torchs_waits() -> None:
    _torch.wrap_future_waits(_collect_all, _wait)
