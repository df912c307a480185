"""Compares cudarpc with torch.distributed.rpc between two processes on this machine.

Each round starts a fresh pair of processes for each contender in turn, so that none is idling (torch's
shared-memory transport spins) while another is measured. A figure is the median of the rounds.
"""

import argparse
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
import torch.distributed.rpc as torch_rpc
from rich.console import Console
from rich.progress import track
from rich.table import Table

import cudarpc

PIPELINED_CALLS = 1000

OURS = {
    "cudarpc": {"transport": "auto"},
    "cudarpc tcp": {"transport": "tcp"},
    "cudarpc grpc": {"transport": "grpc"},
}
TORCH_TCP = {
    "torch uv+basic": {"_transports": ["uv"], "_channels": ["basic"]},
    "torch uv+mpt_uv": {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]},
}
TORCH = {"torch default": {}, **TORCH_TCP}

Step = Callable[[], object]


def nothing() -> None:
    return None


def echo(value: object) -> object:
    return value


def empty_call(rpc: Any) -> Step:
    return lambda: rpc.rpc_sync("callee", nothing)


def pipelined_calls(rpc: Any) -> Step:
    return lambda: rpc_futures(rpc).wait_all(
        [rpc.rpc_async("callee", nothing) for _ in range(PIPELINED_CALLS)]
    )


def rpc_futures(rpc: Any) -> Any:
    return cudarpc.futures if rpc is cudarpc else torch.futures


def echo_of(make: Callable[[], Any]) -> Callable[[Any], Step]:
    def prepare(rpc: Any) -> Step:
        value = make()
        torch.testing.assert_close(rpc.rpc_sync("callee", echo, (value,)), value, rtol=0, atol=0)
        return lambda: rpc.rpc_sync("callee", echo, (value,))

    return prepare


def floats(nbytes: int) -> torch.Tensor:
    return torch.rand(nbytes // 4)


ROWS: dict[str, Callable[[Any], Step]] = {
    "empty call": empty_call,
    "1,000 pipelined calls": pipelined_calls,
    "echo 1 KiB": echo_of(lambda: floats(1 << 10)),
    "echo 1 MiB": echo_of(lambda: floats(1 << 20)),
    "echo 64 MiB": echo_of(lambda: floats(64 << 20)),
    "echo 300 x 16 KiB": echo_of(lambda: {f"layer{index}": floats(16 << 10) for index in range(300)}),
}


def median_seconds(step: Step, duration: float) -> float:
    for _ in range(3):
        step()
    samples: list[float] = []
    end = time.perf_counter() + duration
    while len(samples) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def work(contender: str, rank: int, port: int, rows: list[str], duration: float, results: Connection) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rpc: Any = cudarpc if contender in OURS else torch_rpc
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", **(OURS | TORCH)[contender]
    )
    rpc.init_rpc(("caller", "callee")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        results.send({row: median_seconds(ROWS[row](rpc), duration) for row in rows})
    rpc.shutdown()


def measure(contender: str, rows: list[str], duration: float) -> dict[str, float]:
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours, theirs = context.Pipe(duplex=False)
    pair = [
        context.Process(target=work, args=(contender, rank, port, rows, duration, theirs), daemon=True)
        for rank in range(2)
    ]
    for process in pair:
        process.start()
    theirs.close()
    try:
        if not ours.poll(120 + 10 * duration):
            raise SystemExit(f"{contender} gave no result")
        return ours.recv()
    finally:
        for process in pair:
            process.join(10)
            process.kill()


def show(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def report(title: str, ours: str, rivals: dict[str, Any], medians: dict[str, dict[str, float]]) -> Table:
    table = Table("", "cudarpc", "torch's best", "which is", "times as fast", title=title)
    for row, seconds in medians[ours].items():
        best = min(rivals, key=lambda rival: medians[rival][row])
        rival = medians[best][row]
        table.add_row(row, show(seconds), show(rival), best.removeprefix("torch "), f"{rival / seconds:.1f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each row in each round")
    parser.add_argument("--rows", default="", help="only the rows whose name contains this")
    parser.add_argument("--grpc", action="store_true", help="also measure transport='grpc'")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if arguments.rows in row]
    if not rows or arguments.rounds < 1:
        parser.error(f"needs at least one round, and one of the rows: {'; '.join(ROWS)}")
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", CUDARPC_TOKEN=secrets.token_hex())
    multiprocessing.set_forkserver_preload(["cudarpc", "torch.distributed.rpc", "rich.progress"])

    contenders = ["torch default", "cudarpc", "torch uv+basic", "cudarpc tcp", "torch uv+mpt_uv"]
    contenders += ["cudarpc grpc"] * arguments.grpc
    samples: dict[str, list[dict[str, float]]] = {contender: [] for contender in contenders}
    for contender in track(contenders * arguments.rounds, "Measuring", auto_refresh=False, transient=True):
        samples[contender].append(measure(contender, rows, arguments.seconds))
    medians = {
        contender: {row: statistics.median(each[row] for each in rounds) for row in rows}
        for contender, rounds in samples.items()
    }
    console = Console()
    console.print(report("One host", "cudarpc", TORCH, medians))
    console.print(report("TCP only", "cudarpc tcp", TORCH_TCP, medians))
    if arguments.grpc:
        console.print(report("gRPC only, against torch over TCP", "cudarpc grpc", TORCH_TCP, medians))


if __name__ == "__main__":
    main()
