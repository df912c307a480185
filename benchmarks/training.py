"""Times one training step of a two-stage model, beside torch RPC's distributed autograd and optimizer.

A trainer drives one stage on each of two other processes. All contenders must reach the same loss.
"""

import importlib
import math
import time
from collections.abc import Callable
from typing import Any

import groups
import torch
from contest import Contest, Ratio, prepared
from report import Figure, main, versus

BATCH = 32
WIDTHS = (64, 1024)
WARM_UP_STEPS = 10
ROUND_SECONDS = 0.2
TARGET = 2
RIVALS = {"auto": ["default", "uv+basic"], "tcp": ["uv+basic"]}
PROGRAMS = {
    "the same program": "auto",
    "the same over TCP": "tcp",
    "loss.backward()": "auto",
    "loss.backward() over TCP": "tcp",
}


def layers(width: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width))


def training_step(contender: str, width: int) -> Callable[[], float]:
    package = "torch.distributed" if contender in groups.TORCH else "cudarpc"
    autograd, nn, optim = (importlib.import_module(f"{package}.{m}") for m in ("autograd", "nn", "optim"))
    first, second = (nn.RemoteModule(f"w{n}/cpu", layers, (width, n)) for n in (1, 2))
    parameters = first.remote_parameters() + second.remote_parameters()
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=0.05)
    torch.manual_seed(0)
    data, target = torch.randn(2, BATCH, width)

    def forward() -> torch.Tensor:
        return torch.nn.functional.mse_loss(second.forward(first.forward(data)), target)

    def in_context() -> float:
        with autograd.context() as context_id:
            loss = forward()
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        return loss.item()

    def plain() -> float:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.item()

    return plain if contender.startswith("loss.backward()") else in_context


def loss_after_warming_up(_rpc: Any, contender: str, width: int) -> float:
    step = prepared(training_step, contender, width)
    return [step() for _ in range(WARM_UP_STEPS)][-1]


def time_steps(_rpc: Any, contender: str, width: int) -> float:
    """The mean, so that clean-up in the background counts too."""
    step = prepared(training_step, contender, width)
    step()
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or steps < 3:
        step()
        steps += 1
    return elapsed / steps


def figures(quick: bool = False) -> list[Figure]:
    contenders = {"default": "default", "uv+basic": "uv+basic", **PROGRAMS}
    found = []
    with Contest(contenders, 3) as contest:
        for width in WIDTHS:
            losses = [contest.ask(name, loss_after_warming_up, name, width) for name in contenders]
            if not all(math.isclose(loss, losses[0], rel_tol=1e-5) for loss in losses):
                raise SystemExit(f"The losses differ: {losses}")
            timings = contest.time(2 if quick else 9, time_steps, width)
            for kind, transport in PROGRAMS.items():
                ratio = Ratio.of(timings, kind, RIVALS[transport])
                group, name = "A training step over two stages, times as fast", f"width {width}, {kind}"
                found.append(versus(group, name, ratio, TARGET if width == WIDTHS[0] else None))
    return found


if __name__ == "__main__":
    main(figures, __doc__)
