"""Host time of an NCCL all-reduce that is like the one before, beside the same on torch's bare backend.

Host time is the CPU time of a member's whole process, averaged over the members. Each member needs a GPU.
The emulator has any number, but there both figures include what its NCCL costs, so read their difference.
"""

import argparse
import dataclasses
import json
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from ceilings import figures_on_emulator
from report import Figure, duration, show

import cudarpc
from cudarpc.collectives import Group

BUCKET = 8
"""Operations that are queued before the first is waited for, as the buckets of a backward are."""


def each_costs(burst: Callable[[], object], bursts: int) -> float:
    samples = []
    for _ in range(3 + bursts):
        start = time.process_time()
        burst()
        samples.append((time.process_time() - start) / BUCKET)
    return statistics.median(samples[3:])


def member(names: list[str], path: str, bursts: int) -> tuple[float, float]:
    group = Group(names)
    torch.cuda.set_device(group.rank)
    tensors = [torch.zeros(256, device="cuda") for _ in range(BUCKET)]
    dist.init_process_group("nccl", f"file://{path}", rank=group.rank, world_size=group.size)

    def bare() -> None:
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        (done := torch.cuda.Event(blocking=True)).record()
        done.synchronize()

    torchs = each_costs(bare, bursts)
    dist.destroy_process_group()
    ours = each_costs(lambda: [future.wait() for future in list(map(group.all_reduce, tensors))], bursts)
    return ours, torchs


def figures(quick: bool) -> list[Figure]:
    return figures_on_emulator(__file__, quick, gpus=8)


def measure(quick: bool) -> list[Figure]:
    found = []
    for size in (size for size in (2, 8) if size <= torch.cuda.device_count()):
        names = [f"w{rank}" for rank in range(size)]
        options = cudarpc.RpcOptions(rpc_timeout=200)
        with tempfile.TemporaryDirectory() as folder, cudarpc.local_cluster(names, options):
            arguments = (names, f"{folder}/store", 5 if quick else 50)
            results = cudarpc.futures.wait_all([cudarpc.rpc_async(name, member, arguments) for name in names])
        ours, torchs = map(statistics.mean, zip(*results, strict=True))
        details = {"measured": duration(ours), "floor": duration(torchs)}
        title = "Host time of an NCCL all-reduce, beyond torch's own"
        found.append(Figure(title, f"{size} members", (ours - torchs) * 1e3, 0.15, False, " ms", **details))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    measured = measure(arguments.quick)
    if arguments.json:
        print(json.dumps(list(map(dataclasses.asdict, measured))))
    elif measured:
        show(measured)
    else:
        print("Nothing was measured, since NCCL needs two GPUs.")
