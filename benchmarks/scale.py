"""Large groups: forked workers on this machine, and the group's protocol in a simulation with no I/O."""

import functools
import gc
import os
import resource
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import groups
import psutil
from report import Figure, duration, main

import cudarpc
from cudarpc._base.current import current_worker

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tools.simulation.story import Cost, Story

_IDLE_SECONDS = 5
_FIRST_CALLS = 20


def usage() -> dict[str, float]:
    process = psutil.Process()
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "private memory, MiB": process.memory_full_info().uss / 2**20,
        "cpu": time.process_time(),
    }


def first_and_later_call(to: int) -> tuple[float, ...] | None:
    """And a call to the driver. None if the two are connected already."""
    if current_worker().agent.roster.find(to).session_lane is not None:
        return None
    start = time.perf_counter()
    cudarpc.rpc_sync(to, groups.nothing)
    first = time.perf_counter() - start
    later = (functools.partial(cudarpc.rpc_sync, each, groups.nothing) for each in (to, 0))
    return first, *(groups.median_seconds(call, 0.02) for call in later)


def notes_sent() -> int:
    return current_worker().agent.group.notes_sent


def _of_all(size: int, function: Any) -> list[Any]:
    return cudarpc.futures.wait_all([cudarpc.rpc_async(rank, function) for rank in range(size)])


def _look_closer(size: int) -> dict[str, float]:
    sample = range(size - 1, 0, -max(1, size // 16))
    for rank in sample:  # which imports what `usage` needs
        cudarpc.rpc_sync(rank, usage)
    before, driver = [cudarpc.rpc_sync(rank, time.process_time) for rank in sample], time.process_time()
    time.sleep(_IDLE_SECONDS)
    found = {"driver's idle CPU, ms a second": 1e3 * (time.process_time() - driver) / _IDLE_SECONDS}
    spent = [
        cudarpc.rpc_sync(rank, time.process_time) - then for rank, then in zip(sample, before, strict=True)
    ]
    found["idle CPU, ms a second"] = 1e3 * statistics.median(spent) / _IDLE_SECONDS
    usages = [cudarpc.rpc_sync(rank, usage) for rank in sample]
    for key in ("descriptors", "threads", "private memory, MiB"):
        found[key] = statistics.median(each[key] for each in usages)
    found["driver's descriptors"] = usage()["descriptors"]

    notes = sum(_of_all(size, notes_sent))
    cudarpc.rpc_sync(1, _claim_and_find)
    found["notes to claim and find a name"] = sum(_of_all(size, notes_sent)) - notes

    pairs = [(1 + step % (size - 1), 1 + (3 * step + 2) % (size - 1)) for step in range(_FIRST_CALLS)]
    calls = [timed for one, to in pairs if (timed := cudarpc.rpc_sync(one, first_and_later_call, (to,)))]
    for key, each in zip(("first call", "later call", "driver call"), zip(*calls, strict=True), strict=True):
        found[key] = statistics.median(each)
    return found


def _claim_and_find() -> None:
    cudarpc.actor(2, list, name="named")
    cudarpc.get_actor("named")


def _work(rank: int, size: int, port: int, results: Connection) -> None:
    """Reports its CPU time from before joining until after shutdown, less that of the closer look."""
    gc.freeze()  # or its first collection would copy every page that it shares with the fork server
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    options = cudarpc.RpcOptions(init_method=f"tcp://127.0.0.1:{port}", init_timeout=300, rpc_timeout=300)
    cudarpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)
    if rank == 0:
        _of_all(size, os.getpid)
        if results.recv():
            results.send(_look_closer(size))
    cudarpc.shutdown()


def run(size: int, closer: bool) -> dict[str, float]:
    """The seconds from the first fork to the last exit, their CPU time, and with `closer` the details."""
    groups.processes.Process(target=groups.nothing).start()  # the fork server imports torch
    server = next(each for each in psutil.Process().children() if "forkserver" in " ".join(each.cmdline()))
    ours, theirs = groups.processes.Pipe()
    ours.send(closer)
    port, start, before = groups.free_port(), time.perf_counter(), sum(server.cpu_times()[:4])
    group = [
        groups.processes.Process(target=_work, args=(rank, size, port, theirs), daemon=True)
        for rank in range(size)
    ]
    for process in group:
        process.start()
    for process in group:
        process.join()
    if failed := sum(process.exitcode != 0 for process in group):
        raise SystemExit(f"{failed} of {size} workers failed")
    totals = {"seconds": time.perf_counter() - start, "cpu": sum(server.cpu_times()[:4]) - before}
    return ours.recv() if closer else totals


def real(large: int) -> list[Figure]:
    title = "forked workers"
    run(2, closer=False)
    few, many = run(32, closer=False), run(large, closer=False)
    small, big = run(8, closer=True), run(large, closer=True)
    figures = [
        Figure(title, f"{large} join, answer a call and shut down", many["seconds"], 60, False, " s"),
        Figure(
            title,
            f"CPU time for each worker, among {large} and among 32",
            many["cpu"] / large / (few["cpu"] / 32),
            1.5,
            False,
            measured=f"{duration(many['cpu'] / large)}; {duration(few['cpu'] / 32)}",
        ),
        Figure(
            title,
            "a first call to a new peer",
            1e3 * big["first call"],
            20,
            False,
            " ms",
            measured=f"later: {duration(big['later call'])}; to the driver: {duration(big['driver call'])}",
        ),
    ]
    for key in big:
        if not key.endswith(" call"):
            target = None if key.startswith("driver") else 1.25
            measured = f"{big[key]:.4g}; {small[key]:.4g}"
            name = f"{key}, among {large} and among 8"
            figures.append(Figure(title, name, big[key] / small[key], target, False, measured=measured))
    return figures


def simulated(size: int) -> list[Figure]:
    """`Story` asserts the invariants after each event."""
    gc.disable()  # each collection would walk millions of live objects
    story = Story(size, seed=size)
    costs: dict[str, Cost] = {"joining": story.join()}
    story.claim("named", story.live()[-3:])
    costs["a worker dies"] = story.kill(story.live()[size // 3 :][:1])
    costs["a worker freezes"] = story.freeze(story.live()[size // 3 :][:1])
    costs["the coordinator dies"] = story.kill(story.live()[:1])
    costs["the coordinator's host freezes"] = story.freeze(story.live()[:7])
    costs["rank 0 comes back"] = story.restart(0)
    costs["a partition in halves"] = story.partition(story.live()[size // 2 :])
    name_notes = story.find_names()
    costs["shutdown, as a coordinator dies"] = story.shut_down(calls=20, victims=story.live()[:1])
    gc.enable()
    title = f"{size:,} simulated workers: notes for each worker"
    figures = [
        Figure(
            title, event, cost.notes, None, unit="", measured=f"{cost.dials:.2g} dials, {cost.seconds:.3g} s"
        )
        for event, cost in costs.items()
    ]
    return [*figures, Figure(title, "finding a name, in all", name_notes, 2, False, "")]


def figures(quick: bool) -> list[Figure]:
    return [*real(64 if quick else 256), *simulated(1000), *([] if quick else simulated(10_000))]


if __name__ == "__main__":
    main(figures, __doc__)
