"""Tasks a second, and the memory that many take, against ProcessPoolExecutor with as many workers."""

import concurrent.futures
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import groups
import torch
from groups import echo
from report import Figure, main

import cudarpc

WORKERS = 2
PEER = "ProcessPoolExecutor"
SMALL, TENSOR, WAITED = "small values", "a tensor of 1 MiB", "small values, one at a time"
TARGETS = {SMALL: 2, TENSOR: 5, WAITED: None}


def last_of(tensor: torch.Tensor) -> float:
    return float(tensor[-1])


def rates(pool: concurrent.futures.Executor, count: int) -> dict[str, float]:
    """Each task has a new tensor, since the peer moves one into shared memory only the first time."""

    def small(tasks: int) -> None:
        assert sum(pool.map(echo, range(tasks))) == sum(range(tasks))

    def tensors(tasks: int) -> None:
        for _ in range(tasks // 50):  # the peer needs a file descriptor for each tensor that waits
            values = (torch.full((1 << 18,), float(number)) for number in range(50))
            assert list(pool.map(last_of, values)) == list(range(50))

    def waited(tasks: int) -> None:
        assert all(pool.submit(echo, number).result() == number for number in range(tasks))

    def rate(run: Callable[[int], None], tasks: int) -> float:
        run(100)
        start = time.perf_counter()
        run(tasks)
        return tasks / (time.perf_counter() - start)

    return {SMALL: rate(small, count), TENSOR: rate(tensors, count // 20), WAITED: rate(waited, count // 5)}


def growth(pool: concurrent.futures.Executor, count: int) -> dict[str, float]:
    """How many MiB the caller's peak grows by. The futures of `submit` are dropped."""

    def peak() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    pool.submit(echo, 0).result()
    before = peak()
    assert sum(pool.map(echo, range(count))) == sum(range(count))
    for number in range(count):
        pool.submit(echo, number)
    pool.shutdown()
    return {"growth": peak() - before}


def measure(_rpc: Any, program: Callable[..., dict[str, float]], count: int) -> dict[str, float]:
    with cudarpc.Executor() as pool:
        return program(pool, count)


def measure_peer(program: Callable[..., dict[str, float]], count: int) -> dict[str, float]:
    torch.set_num_threads(1)
    with concurrent.futures.ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        return program(pool, count)


def compare(program: Callable[..., dict[str, float]], rounds: int, count: int) -> list[dict[str, float]]:
    def run(contender: str) -> dict[str, float]:
        if contender != PEER:
            return groups.run(contender, WORKERS + 1, measure, program, count)
        with concurrent.futures.ProcessPoolExecutor(1, groups.processes) as fresh:
            return fresh.submit(measure_peer, program, count).result()

    return list(groups.alternate("tasks", ["auto", PEER], rounds, run).values())


def figures(quick: bool) -> list[Figure]:
    group = f"Tasks on {WORKERS} workers"
    ours, theirs = compare(rates, 1 if quick else 3, 10_000)
    found = [
        Figure(
            group,
            row,
            ours[row] / theirs[row],
            target,
            measured=f"{ours[row]:.0f}/s; {theirs[row]:.0f}/s ({PEER})",
        )
        for row, target in TARGETS.items()
    ]
    count = 10_000 if quick else 100_000
    ours, theirs = compare(growth, 1, count)
    measured = f"{ours['growth']:.0f} MiB; {theirs['growth']:.0f} MiB ({PEER})"
    name = f"memory for {count:,} by map, then by submit"
    return [*found, Figure(group, name, ours["growth"], 50, False, " MiB", measured)]


if __name__ == "__main__":
    main(figures, __doc__)
