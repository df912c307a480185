"""What remat adds to each operator: tensors so small that nothing else takes time, under a roomy budget."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from remat_models import WORKLOADS, llama, wrap
from torch.utils._python_dispatch import TorchDispatchMode

from cudarpc import remat


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def added_per_operator(*steps: Callable[[], object]) -> dict[str, float]:
    """`steps` do the same with plain tensors, remat tensors and bare wrappers."""
    for step in steps:
        step()
    with Counter() as counter:
        steps[0]()
    number = max(1, 1000 // counter.count)
    rounds = [
        [timeit.timeit(step, "gc.enable()", time.process_time, number) for step in steps] for _ in range(30)
    ]
    eager, ours, bare = (min(times) / number / counter.count * 1e6 for times in zip(*rounds, strict=True))
    return {"operators": counter.count, "eager_us": eager, "added_us": ours - eager, "floor_us": bare - eager}


def measure() -> dict[str, dict[str, float]]:
    remat.set_budget("1GiB")
    plain = torch.ones(8, 8)
    tensors = plain, remat.to(plain, "cpu+remat"), wrap(plain)
    results = {
        "x + x": added_per_operator(*(lambda x=x: x + x for x in tensors)),
        "x.t()": added_per_operator(*(x.t for x in tensors)),
    }
    for name, make in WORKLOADS.items():
        eager, ours, bare = make(tiny=True), make(tiny=True), make(tiny=True)
        ours.move_to_remat()
        bare.move_to_wrappers()
        results[f"{name} step"] = added_per_operator(eager.step, ours.step, bare.step)
    remat.set_budget(None)
    return results


def optimizer_steps() -> dict[str, dict[str, float]]:
    results = {}
    for name, foreach in (("one weight at a time", False), ("foreach", True)):
        workloads, steps = (llama(), llama()), []
        workloads[1].move_to_remat()
        for workload in workloads:
            workload.step()
            steps.append(torch.optim.AdamW(workload.model.parameters(), foreach=foreach).step)
        rounds = [
            [timeit.timeit(step, "gc.enable()", time.process_time, 1) for step in steps] for _ in range(15)
        ]
        eager, ours = (min(times) * 1e3 for times in zip(*rounds, strict=True))
        results[name] = {"eager_ms": eager, "remat_ms": ours}
    return results
