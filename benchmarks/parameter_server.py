"""Counts a parameter server's steps a second with ResNet-50's 161 tensors, and no computing.

In a step, a trainer sends its gradients and is answered with the parameters.
"""

import functools
import time
from typing import Any

import groups
import torch
from report import Figure, main

TRAINERS = (1, 2, 4)


@functools.cache
def resnet50_tensors() -> dict[str, torch.Tensor]:
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    with_norms = [shape for weight in convolutions for shape in (weight, weight[:1], weight[:1])]
    shapes = [*with_norms, (1000, inputs), (1000,)]
    return {f"parameter{index}": torch.ones(shape) for index, shape in enumerate(shapes)}


def update(gradients: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    assert (len(gradients), sum(each.numel() for each in gradients.values())) == (161, 25_557_032)
    return resnet50_tensors()


def train(rpc_sync: Any, seconds: float) -> float:
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or steps < 2:
        rpc_sync("w0", update, (resnet50_tensors(),))
        steps += 1
    return steps / elapsed


def serve(rpc: Any, trainers: int, seconds: float) -> float:
    for each in (0, seconds):  # the first warms up
        running = [rpc.rpc_async(f"w{1 + n}", train, (rpc.rpc_sync, each)) for n in range(trainers)]
        rate = sum(future.wait() for future in running)
    return rate


def figures(quick: bool = False) -> list[Figure]:
    def measure(contender: str) -> dict[int, float]:
        return {count: groups.run(contender, 1 + count, serve, count, 1.5) for count in TRAINERS}

    contenders = [each for each in groups.ALTERNATING if each != "tcp"]
    rates = groups.alternate("Parameter server", contenders, 1 if quick else 3, measure)
    found = []
    for count in TRAINERS:
        best, rival = max((rates[rival][count], rival) for rival in groups.TORCH)
        ours = rates["auto"][count]
        group, name = "Parameter-server steps, times torch RPC's best", f"{count} trainer{'s' * (count > 1)}"
        found.append(Figure(group, name, ours / best, 2.5, measured=f"{ours:.1f}/s; {best:.1f}/s ({rival})"))
    return found


if __name__ == "__main__":
    main(figures, __doc__)
