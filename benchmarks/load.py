"""How cudarpc behaves under load: small calls beside bulk, memory, idling, and ten times the size."""

import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import groups
import torch
from groups import echo, nothing
from memory import reset_peak, resident
from report import Figure, duration, main

import cudarpc
from cudarpc.futures import wait_all

GIB = 1 << 30
LANES = {"auto": "one host", "tcp": "TCP", "grpc": "gRPC alone"}
_NOISE = 1.25
"""A cost of 1 for each item is what is wanted. Runs differ by about this much."""


def latency_beside_bulk(rpc: Any, seconds: float) -> dict[str, float]:
    bulk, stop, samples = torch.rand(16 << 20), threading.Event(), []

    def stream() -> None:
        while not stop.is_set():
            rpc.rpc_sync("w1", echo, (bulk,))

    for _ in range(2):
        rpc.rpc_sync("w1", echo, (bulk,))
    streaming = threading.Thread(target=stream)
    streaming.start()
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(samples) < 10:
        rpc.rpc_sync("w1", nothing)
        samples.append(time.perf_counter() - start)
        time.sleep(0.002)  # or the calls between two large messages would outnumber the rest
    stop.set()
    streaming.join()
    return {"p99": statistics.quantiles(samples, n=100, method="inclusive")[98]}


def extra_copies(rpc: Any) -> tuple[float, float]:
    """How far each end's peak resident memory rises beyond the tensor itself, in copies of it."""
    tensor = torch.ones(GIB // 4)
    here, there = reset_peak(), rpc.rpc_sync("w1", reset_peak)
    assert rpc.rpc_sync("w1", torch.min, (tensor,)) == 1
    return (resident("VmHWM") - here) / GIB, (rpc.rpc_sync("w1", resident, ("VmHWM",)) - there) / GIB - 1


def idle_share(rpc: Any, seconds: float) -> float:
    wait_all([rpc.rpc_async("w1", nothing) for _ in range(1000)])
    before = rpc.rpc_sync("w1", time.process_time)
    time.sleep(seconds)
    return (rpc.rpc_sync("w1", time.process_time) - before) / seconds


def many_tensors(count: int) -> Callable[[], object]:
    tensors = [torch.rand(16) for _ in range(count)]
    return lambda: cudarpc.rpc_sync("w1", echo, (tensors,))


def many_calls(count: int) -> Callable[[], object]:
    return lambda: wait_all([cudarpc.rpc_async("w1", nothing) for _ in range(count)])


def many_references(count: int) -> Callable[[], object]:
    def step() -> None:
        references = [cudarpc.remote("w1", nothing) for _ in range(count)]
        wait_all([reference.to_here_async() for reference in references])

    return step


SIZED = {"tensors in a message": many_tensors, "calls in flight": many_calls, "live RRefs": many_references}


def seconds_an_item(_rpc: Any, name: str, count: int, seconds: float) -> float:
    """The mean, so that the garbage collector's rare long pauses count at both sizes."""
    step = SIZED[name](count)
    step()
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not steps:
        step()
        steps += 1
    return elapsed / steps / count


def seconds_a_worker(rpc: Any, count: int, seconds: float) -> float:
    def call_all() -> None:
        wait_all([rpc.rpc_async(1 + index, nothing) for index in range(count)])

    return groups.median_seconds(call_all, seconds) / count


def growth(rounds: int) -> list[Figure]:
    def measure(size: str) -> dict[str, float]:
        scale = 10 if size == "large" else 1
        times = {name: groups.run("auto", 2, seconds_an_item, name, 1000 * scale, 1.5) for name in SIZED}
        return times | {"workers": groups.run("auto", 1 + 3 * scale, seconds_a_worker, 3 * scale, 0.5)}

    times = groups.alternate("Growth", ("small", "large"), rounds, measure)
    group = "Cost of an item at ten times the size (10,000 to 1,000; workers 30 to 3)"
    return [
        Figure(group, name, large / small, _NOISE, False, measured=f"{duration(large)}; {duration(small)}")
        for (name, small), large in zip(times["small"].items(), times["large"].values(), strict=True)
    ]


def figures(quick: bool = False) -> list[Figure]:
    rounds = 1 if quick else 3
    tails = groups.alternate(
        "Beside bulk", (*LANES, "uv+basic"), rounds, lambda each: groups.run(each, 2, latency_beside_bulk, 3)
    )
    found = []
    for lane, name in LANES.items():
        group, torchs = "99th percentile of an empty call beside 64 MiB echoes", tails["uv+basic"]["p99"]
        measured = f"torch (uv+basic): {duration(torchs)}"
        found.append(Figure(group, name, tails[lane]["p99"] * 1e3, 5, False, " ms", measured))
    for lane, name in LANES.items():
        sender, receiver = (round(each, 2) for each in groups.run(lane, 2, extra_copies))
        group, measured = "Extra copies of a 1 GiB message", f"sender {sender:g}, receiver {receiver:g}"
        found.append(Figure(group, name, max(sender, receiver), 1, False, "", measured))
    share = groups.run("auto", 2, idle_share, 5)
    found.append(Figure("An idle worker", "share of a core", share * 100, 1, False, "%"))
    return found + growth(rounds)


if __name__ == "__main__":
    main(figures, __doc__)
