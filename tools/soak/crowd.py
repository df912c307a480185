"""Workers that all call each other, and what each then costs while idle, in a small and a large group."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import torch

import cudarpc
from tests.handlers import echo
from tests.puppets import Stage, together
from tools.soak.usage import usage_of

_FEW, _MANY = 4, 32
_SETTLE_SECONDS, _IDLE_SECONDS = 20, 10
_SLACK_THREADS = 2
_IDLE_PERCENT = 1


def _call_everyone() -> None:
    load = torch.arange(20_000) + cudarpc.get_worker_info().id
    for _ in range(5):
        futures = [cudarpc.rpc_async(worker, echo, (load,)) for worker in cudarpc.workers()]
        assert all(torch.equal(future.wait(), load) for future in futures)


def _measure(size: int, transport: str) -> tuple[float, float]:
    with contextlib.closing(Stage()) as stage:
        puppets = stage.group([f"w{rank}" for rank in range(size)], transport=transport, init_timeout=120)
        together(puppets, _call_everyone)
        time.sleep(_SETTLE_SECONDS)  # spare threads retire
        before = sum(usage_of(puppet.pid).cpu_seconds for puppet in puppets)
        time.sleep(_IDLE_SECONDS)
        after = [usage_of(puppet.pid) for puppet in puppets]
        assert together(puppets, lambda: len(cudarpc.workers())) == [size] * size
        together(puppets, cudarpc.shutdown)
    percent = 100 * (sum(each.cpu_seconds for each in after) - before) / size / _IDLE_SECONDS
    threads = statistics.mean(each.threads for each in after)
    descriptors = statistics.mean(each.descriptors for each in after)
    print(
        f"{transport}: each of {size} idle workers has {threads:.1f} threads and {descriptors:.0f} "
        f"descriptors, and uses {percent:.3f}% of a core"
    )
    return threads, percent


def run(transport: str) -> Iterator[str]:
    (few_threads, _), (many_threads, percent) = _measure(_FEW, transport), _measure(_MANY, transport)
    if many_threads > few_threads + _SLACK_THREADS:
        yield f"threads grew from {few_threads:.1f} to {many_threads:.1f}"
    if percent > _IDLE_PERCENT:
        yield f"an idle worker uses {percent:.2f}% of a core"
