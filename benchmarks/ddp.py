"""Times a training step of ResNet-50 under cudarpc's DistributedDataParallel and under torch's.

Two processes on this machine each hold both contenders, which take turns step by step, in alternating
order. A time is the median of rank 0's steps, and a ratio is the median over the pairs of turns.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import ResNetConfig, ResNetForImageClassification

import cudarpc

WARM_UP_STEPS = 2  # torch rebuilds its buckets in the second


def timed_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]
) -> tuple[float, float]:
    """Seconds on the clock, and of this process's CPU."""
    dist.barrier()
    started, started_cpu = time.perf_counter(), time.process_time()
    optimizer.zero_grad()
    model(**batch).loss.backward()
    optimizer.step()
    return time.perf_counter() - started, time.process_time() - started_cpu


def measure(rank: int, meeting: str, batch_sizes: list[int], side: int, steps: int) -> list[list[str]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    wrappers = cudarpc.nn.DistributedDataParallel, torch.nn.parallel.DistributedDataParallel
    models = [wrap(ResNetForImageClassification(ResNetConfig(num_labels=1000)).train()) for wrap in wrappers]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-6) for model in models]
    rows = []
    for size in track(batch_sizes, "Measuring", disable=rank != 0, transient=True):
        batch = {"pixel_values": torch.randn(size, 3, side, side), "labels": torch.randint(1000, (size,))}
        times: list[list[tuple[float, float]]] = [[], []]
        for step in range(-WARM_UP_STEPS if not rows else -1, steps):
            for contender in (step % 2, 1 - step % 2):
                taken = timed_step(models[contender], optimizers[contender], batch)
                if step >= 0:
                    times[contender].append(taken)
        medians = [statistics.median(clock for clock, _ in each) for each in times]
        ratios = [
            statistics.median(a[kind] / b[kind] for a, b in zip(*times, strict=True)) for kind in (0, 1)
        ]
        rows.append(
            [str(size), *(f"{each * 1e3:.0f}" for each in medians), *(f"{each:.2f}" for each in ratios)]
        )
    dist.destroy_process_group()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="for each replica"
    )
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    if min(options.steps, *options.batch_sizes) < 1 or options.image_size < 33:
        parser.error("steps and batch sizes must be 1 or more, and the image size 33 or more")
    with tempfile.TemporaryDirectory() as directory, cudarpc.local_cluster(["other"]):
        arguments = f"file://{directory}/meeting", options.batch_sizes, options.image_size, options.steps
        other = cudarpc.rpc_async("other", measure, (1, *arguments), timeout=0)
        rows = measure(0, *arguments)
        other.wait()
    table = Table("batch", "cudarpc, ms", "torch, ms", "ratio", "ratio of CPU time")
    for row in rows:
        table.add_row(*row)
    Console().print(table)


if __name__ == "__main__":
    main()
