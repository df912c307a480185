"""`torch.futures.wait_all` under the switch.

Torch's ends at the first call that fails, and a program may then release the other calls. It learns of that
from an error in the C++ future, which Python cannot set.
"""

from collections.abc import Iterable
from typing import Any

from torch.futures import wait_all as torchs_wait_all

from cudarpc.futures import CUDAFuture, as_completed
from cudarpc.futures._inspection import has_failed


def wait_all(futures: Iterable[Any]) -> list[Any]:
    """Return the results of `futures` in order, or raise as soon as one has failed."""
    futures = list(futures)
    ours = [each for each in futures if isinstance(each, CUDAFuture)]
    if not ours:
        return torchs_wait_all(futures)
    for future in as_completed(ours):
        if has_failed(future):
            future.wait()
    return [each.wait() for each in futures]
