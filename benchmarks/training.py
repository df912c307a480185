"""Times one training step of a two-stage model, beside torch RPC's distributed autograd and optimizer.

A trainer drives one stage on each of two other processes. Each round starts fresh processes for each
contender in turn, and a figure is the median of the rounds. All contenders must reach the same loss.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import secrets
import socket
import statistics
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

NAMES = ("trainer", "first", "second")
BATCH = 32
WIDTHS = (64, 1024)
WARM_UP_STEPS = 10

TORCH: dict[str, dict[str, Any]] = {
    "torch, default transports": {},
    "torch, uv+basic": {"_transports": ["uv"], "_channels": ["basic"]},
}
SAME_PROGRAM, PLAIN_BACKWARD = "cudarpc, the same program", "cudarpc, loss.backward()"

Outcome = dict[int, tuple[float, float]]
"""For each width, the seconds that a step takes and the loss after warming up."""


def layers(width: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width))


def training_step(contender: str, width: int) -> Callable[[], float]:
    package = "torch.distributed" if contender in TORCH else "cudarpc"
    autograd, nn, optim = (importlib.import_module(f"{package}.{m}") for m in ("autograd", "nn", "optim"))
    first, second = (nn.RemoteModule(f"{NAMES[n]}/cpu", layers, (width, n)) for n in (1, 2))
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

    return plain if contender == PLAIN_BACKWARD else in_context


def time_steps(step: Callable[[], float], duration: float) -> tuple[float, float]:
    """The mean, so that clean-up in the background counts too."""
    loss = [step() for _ in range(WARM_UP_STEPS)][-1]
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration or not steps:
        step()
        steps += 1
    return elapsed / steps, loss


def take_part(contender: str, rank: int, port: int, duration: float, results: Connection) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rpc = importlib.import_module("torch.distributed.rpc" if contender in TORCH else "cudarpc")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", **TORCH.get(contender, {})
    )
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=len(NAMES), rpc_backend_options=options)
    if rank == 0:
        results.send({width: time_steps(training_step(contender, width), duration) for width in WIDTHS})
    rpc.shutdown()


def run_round(contender: str, duration: float) -> Outcome:
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    reader, writer = context.Pipe(duplex=False)
    group = [
        context.Process(target=take_part, args=(contender, rank, port, duration, writer), daemon=True)
        for rank in range(len(NAMES))
    ]
    try:
        for member in group:
            member.start()
        if not reader.poll(120 + 10 * duration):
            raise SystemExit(f"{contender} gave no result")
        return reader.recv()
    finally:
        for member in group:
            member.join(10)
            member.kill()


def table_for(width: int, outcomes: dict[str, list[Outcome]]) -> Table:
    losses = {name: rounds[0][width][1] for name, rounds in outcomes.items()}
    if not all(math.isclose(loss, losses[SAME_PROGRAM], rel_tol=1e-5) for loss in losses.values()):
        raise SystemExit(f"The losses differ: {losses}")
    seconds = {
        name: statistics.median(each[width][0] for each in rounds) for name, rounds in outcomes.items()
    }
    best = min(seconds[name] for name in TORCH)
    table = Table("", "one step", "times as fast as torch's best", title=f"Width {width}, batch {BATCH}")
    for name, each in seconds.items():
        table.add_row(name, f"{each * 1e3:.2f} ms", f"{best / each:.2f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each width in each round")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("needs at least one round")
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", CUDARPC_TOKEN=secrets.token_hex())
    multiprocessing.set_forkserver_preload(["cudarpc", "torch._dynamo", "rich.progress"])

    outcomes: dict[str, list[Outcome]] = {name: [] for name in (*TORCH, SAME_PROGRAM, PLAIN_BACKWARD)}
    for name in track([*outcomes] * arguments.rounds, "Measuring", auto_refresh=False, transient=True):
        outcomes[name].append(run_round(name, arguments.seconds))
    for width in WIDTHS:
        Console().print(table_for(width, outcomes))


if __name__ == "__main__":
    main()
