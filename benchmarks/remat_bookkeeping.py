"""What remat adds to each operator: tensors so small that nothing else takes time, under a roomy budget."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from remat_models import WORKLOADS
from torch.utils._python_dispatch import TorchDispatchMode

from cudarpc import remat


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def added_per_operator(eager: Callable[[], object], ours: Callable[[], object]) -> dict[str, float]:
    ours(), eager()
    with Counter() as counter:
        eager()
    number = max(1, 2000 // counter.count)
    rounds = [
        [timeit.timeit(step, "gc.enable()", time.process_time, number) for step in (ours, eager)]
        for _ in range(15)
    ]
    best_ours, best_eager = (min(times) / number / counter.count * 1e6 for times in zip(*rounds, strict=True))
    return {"operators": counter.count, "eager_us": best_eager, "added_us": best_ours - best_eager}


def measure() -> dict[str, dict[str, float]]:
    remat.set_budget("1GiB")
    plain = torch.ones(8, 8)
    moved = remat.to(plain, "cpu+remat")
    results = {
        "x + x": added_per_operator(lambda: plain + plain, lambda: moved + moved),
        "x.t()": added_per_operator(plain.t, moved.t),
    }
    for name, make in WORKLOADS.items():
        eager, ours = make(tiny=True), make(tiny=True)
        ours.move_to_remat()
        results[f"{name} step"] = added_per_operator(eager.step, ours.step)
    remat.set_budget(None)
    return results
