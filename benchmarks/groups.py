"""Runs a benchmark's program in a fresh group of processes, under cudarpc or torch RPC.

Only one group runs at a time, so that none is idling (torch's shared-memory transport spins) while
another is measured.
"""

import multiprocessing
import os
import secrets
import socket
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
import torch.distributed.rpc as torch_rpc
from rich.progress import track

import cudarpc

T = TypeVar("T")

OURS = {transport: {"transport": transport, "dead_after": 600} for transport in ("auto", "tcp", "grpc")}
TORCH_TCP = {
    "uv+basic": {"_transports": ["uv"], "_channels": ["basic"]},
    "uv+mpt_uv": {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]},
}
TORCH = {"default": {}, **TORCH_TCP}
ALTERNATING = ("default", "auto", "uv+basic", "tcp", "uv+mpt_uv")

_TIMEOUT = 600

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["cudarpc._worker.lifecycle", "torch.distributed.rpc", "torch._dynamo", "rich.progress"]
)
os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("CUDARPC_TOKEN", secrets.token_hex())  # the workers import this module too


def run(contender: str, size: int, program: Callable[..., T], *args: object) -> T:
    """`program(rpc, *args)` on "w0", one of `size` workers."""
    group, results = start(contender, size, program, *args)
    try:
        return result_from(results, contender)
    finally:
        for process in group:
            process.join(10)
            process.kill()


def start(
    contender: str, size: int, program: Callable[..., object], *args: object, **options: object
) -> tuple[list[BaseProcess], Connection]:
    """As `run`, but returns the processes, and a pipe that the result will come through."""
    port = free_port()
    reader, writer = processes.Pipe(duplex=False)
    group: list[BaseProcess] = [
        processes.Process(
            target=_work, args=(contender, rank, size, port, writer, program, args, options), daemon=True
        )
        for rank in range(size)
    ]
    for process in group:
        process.start()
    writer.close()
    return group, reader


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def result_from(pipe: Connection, contender: str) -> Any:
    if not pipe.poll(_TIMEOUT):
        raise SystemExit(f"{contender} gave no result")
    return pipe.recv()


def join(contender: str, rank: int, size: int, port: int, **more_options: object) -> Any:
    """Start this process's worker, and return the module that has `rpc_sync`."""
    warnings.showwarning = lambda *_: None  # torch's optimizer overrides any filter
    torch.set_num_threads(1)
    rpc: Any = cudarpc if contender in OURS else torch_rpc
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}",
        rpc_timeout=_TIMEOUT,
        **(OURS | TORCH)[contender] | more_options,
    )
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)
    return rpc


def _work(
    contender: str,
    rank: int,
    size: int,
    port: int,
    results: Connection,
    program: Any,
    args: Any,
    options: Any,
) -> None:
    rpc = join(contender, rank, size, port, **options)
    if rank == 0:
        results.send(program(rpc, *args))
    rpc.shutdown()


def alternate(
    title: str, contenders: Iterable[str], rounds: int, measure: Callable[[str], dict[Any, float]]
) -> dict[str, dict[Any, float]]:
    """For each contender, the median over the rounds of each thing that `measure` gives."""
    samples: dict[str, list[dict[Any, float]]] = {contender: [] for contender in contenders}
    for contender in track([*samples] * rounds, title, auto_refresh=False, transient=True):
        samples[contender].append(measure(contender))
    return {
        contender: {key: statistics.median(each[key] for each in results) for key in results[0]}
        for contender, results in samples.items()
    }


def median_seconds(step: Callable[[], object], duration: float, pause: float = 0) -> float:
    """Each step comes after a `pause`, which is not timed."""
    end = time.perf_counter() + duration
    for _ in range(3):  # to warm up
        if time.perf_counter() < end:
            step()
    samples: list[float] = []
    end = time.perf_counter() + duration
    while not samples or (len(samples) < 3 and sum(samples) < 2 * duration) or time.perf_counter() < end:
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def nothing() -> None:
    return None


def echo(value: object) -> object:
    return value
