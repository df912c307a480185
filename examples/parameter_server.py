"""Trains a digit classifier with parameter servers and trainers, each in a process of its own.

    pip install '.[examples]'
    python examples/parameter_server.py                      # synchronous: one update from all trainers
    python examples/parameter_server.py --mode async         # each pushes alone, within a staleness bound
    python examples/parameter_server.py --hosts gpu1,gpu2    # over ssh, to hosts that have cudarpc
    torchrun --nproc-per-node 5 examples/parameter_server.py # rank 0, then 2 servers, then 2 trainers

This file starts the processes. The RPC is in digits/: read server.py and trainer.py first, then run.py.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import digits
import torch
from digits.run import Run, is_alive
from digits.task import Settings, load_digits, make_model
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

import cudarpc
from cudarpc import CUDAFuture
from cudarpc.launchers import SSH


def await_return(name: str) -> None:
    """Wait for whatever started worker `name` to start it again."""
    back = threading.Event()
    unsubscribe = cudarpc.on_worker_change(
        lambda info, alive: back.set() if alive and info.name == name else None
    )
    if not is_alive(name):
        back.wait()
    unsubscribe()


@contextlib.contextmanager
def joined(settings: Settings, hosts: list[str]) -> Iterator[tuple[Callable[[str], None], list[str]]]:
    """Start or join the group as its main worker. Yields a way to get a dead worker back, and the workers."""
    names, options = ["main", *settings.worker_names()], cudarpc.RpcOptions(devices=settings.devices())
    if hosts:
        each = math.ceil(len(names[1:]) / len(hosts))
        launcher = SSH(hosts, workers_per_host=each)
        with cudarpc.cluster(launcher, code=[digits], options=options) as cluster:
            # Dealt out in turn, so that servers and trainers are both spread over the hosts.
            yield cluster.restart, [name for turn in range(each) for name in cluster.names[turn::each]]
        return
    if "RANK" not in os.environ:
        with cudarpc.local_cluster(names[1:], options) as cluster:
            yield cluster.restart, cluster.names
        return
    if os.environ.get("WORLD_SIZE") != str(len(names)):
        sys.exit(
            f"{settings.servers} servers, {settings.trainers} trainers and rank 0 need {len(names)} processes"
        )
    rank = int(os.environ["RANK"])
    cudarpc.init_rpc(names[rank], rpc_backend_options=options)
    if rank:
        cudarpc.shutdown()  # serves until rank 0 has called it too
        sys.exit()
    yield await_return, names[1:]
    cudarpc.shutdown()


def parse_settings(scratch: Path) -> tuple[Settings, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--servers", type=int, choices=range(1, 7), metavar="1..6", help="shards of the parameters"
    )
    parser.add_argument("--trainers", type=int)
    parser.add_argument("--mode", choices=["sync", "async"])
    parser.add_argument("--staleness", type=int, help="async: steps by which a trainer may lead the slowest")
    parser.add_argument("--steps", type=int, help="for each trainer")
    parser.add_argument("--batch-size", type=int, help="for each trainer")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--checkpoint", type=Path, help="a safetensors file to keep, and to resume from")
    parser.add_argument("--checkpoint-every", type=int, metavar="STEPS")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--hosts", nargs="+", help="to run the servers and trainers on, by ssh")
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    hosts = " ".join(given.pop("hosts", [])).replace(",", " ").split()
    if hosts and "RANK" in os.environ:
        parser.error("--hosts starts the workers itself, so run it without torchrun")
    settings = Settings(**{"checkpoint": scratch / "checkpoint.safetensors"} | given)
    for name in ("trainers", "steps", "batch_size", "learning_rate", "checkpoint_every", "staleness"):
        if getattr(settings, name) <= 0 and (name, settings.staleness) != ("staleness", 0):
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if os.environ.get("RANK", "0") == "0" and not importlib.util.find_spec("sklearn"):
        parser.error("the digits come with scikit-learn: pip install '.[examples]'")
    if not settings.checkpoint.parent.is_dir() or settings.checkpoint.is_dir():
        parser.error(f"--checkpoint must be a file in a directory that exists, not {settings.checkpoint}")
    try:
        device = torch.device(settings.device)
        settings = dataclasses.replace(
            settings, device="cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}"
        )
        CUDAFuture(devices=settings.devices())
    except (RuntimeError, ValueError) as error:
        parser.error(f"--device {settings.device} cannot be used: {error}")
    return settings, hosts


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (settings, hosts), console = parse_settings(Path(scratch)), Console(highlight=False)
        torch.set_num_threads(1)  # the model is small, and the processes share the cores
        if os.environ.get("RANK", "0") == "0":
            console.print(
                f"Starting {settings.servers} parameter servers and {settings.trainers} trainers..."
            )
        with joined(settings, hosts) as (restart, workers):
            training, (images, labels) = load_digits()
            columns = (
                TextColumn("{task.description}"),
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
            )
            start = time.perf_counter()
            with Progress(*columns, TextColumn("{task.fields[loss]}"), console=console) as progress:
                run = Run(settings, training, progress, restart, workers)
                parameters = run.finish()
            seconds = time.perf_counter() - start
    model = make_model(settings)
    model.load_state_dict(parameters)
    correct = int((model(images).argmax(1) == labels).sum())
    summary = Table(show_header=False)
    summary.add_row("held-out accuracy", f"{correct / len(labels):.1%} ({correct} of {len(labels)} digits)")
    summary.add_row(
        "mode", "synchronous" if settings.mode == "sync" else f"asynchronous, widest lead {run.widest_lead}"
    )
    summary.add_row(
        "workers", f"{settings.servers} servers, {len(run.trainers)} trainers, on {settings.device}"
    )
    summary.add_row("training", f"to step {settings.steps} in {seconds:.1f} s")
    console.print(summary)


if __name__ == "__main__":
    main()
