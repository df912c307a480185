"""A million calls, after which memory and descriptors must be where they were early on."""

import contextlib
import time
from collections.abc import Iterator

import torch

import cudarpc
from tests.handlers import echo
from tests.puppets import Stage, together
from tools.soak.usage import usage_of

_CALLS, _LEGS, _BATCH = 1_000_000, 10, 100
_SLACK_MIB = 8  # a leak of 16 bytes a call would exceed it


def _refuse(number: int) -> None:
    raise KeyError(number)


def _batch(start: int) -> None:
    """Exactly `_BATCH` calls."""
    numbers = range(start, start + 80)
    tensors = [torch.full((size,), start) for size in [16] * 9 + [20_000]]
    plain = [cudarpc.rpc_async("callee", echo, (number,)) for number in numbers]
    heavy = [cudarpc.rpc_async("callee", echo, (tensor,)) for tensor in tensors]
    errors = [cudarpc.rpc_async("callee", _refuse, (start,)) for _ in range(2)]
    theirs = [cudarpc.remote("callee", echo, (tensors[0],)) for _ in range(2)]
    assert [future.wait() for future in plain] == list(numbers)
    assert all(torch.equal(future.wait(), tensor) for future, tensor in zip(heavy, tensors, strict=True))
    assert all(torch.equal(reference.to_here(), tensors[0]) for reference in theirs)
    assert cudarpc.rpc_sync("callee", cudarpc.RRef.to_here, (cudarpc.RRef(start),)) == start  # and one back
    assert cudarpc.rpc_sync("callee", echo, (start,)) == start
    cudarpc.rpc_async("callee", echo, (tensors[0],)).cancel()
    # A frame that kept a failed future would be a cycle, and its garbage would drown out a small leak.
    while errors:
        with contextlib.suppress(KeyError):
            raise AssertionError(f"{errors.pop().wait()} came in place of an error")


def _leg() -> None:
    for start in range(0, _CALLS // _LEGS, _BATCH):
        _batch(start)


def run(transport: str) -> Iterator[str]:
    with contextlib.closing(Stage()) as stage:
        names = ["caller", "callee"]
        pair = stage.group(names, transport=transport)
        start, samples = time.monotonic(), []
        for _ in range(_LEGS):
            pair[0].run(_leg)
            samples.append([usage_of(puppet.pid) for puppet in pair])
        print(f"{transport}: {_CALLS:,} calls in {time.monotonic() - start:.0f} s")
        together(pair, cudarpc.shutdown)
    for name, history in zip(names, zip(*samples, strict=True), strict=True):
        print(f"  {name} MiB after each tenth:", *(f"{each.mebibytes:.1f}" for each in history))
        print(f"  {name} descriptors:", *(each.descriptors for each in history))
        # Pooled buffers come and go, so compare the low points.
        warm, last = (min(some, key=lambda each: each.mebibytes) for some in (history[1:4], history[-3:]))
        if last.mebibytes > warm.mebibytes + _SLACK_MIB or last.descriptors > warm.descriptors:
            yield f"the {name} grew from {warm} to {last}"
