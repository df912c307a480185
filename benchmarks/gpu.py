"""Device tensors between two processes on one GPU, beside torch.distributed.rpc and bare copies.

Latency is a small tensor there and back, until it is usable on the host's side. Bandwidth is a large
tensor one way, until it is in the callee's device memory, or a push of as many bytes of weights. Each
round starts a fresh pair of processes for each contender in turn, and a figure is the median of the rounds.
"""

import argparse
import logging
import multiprocessing
import os
import secrets
import socket
import statistics
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed.rpc as torch_rpc
from groups import median_seconds
from report import duration as as_text
from rich.console import Console
from rich.table import Table

import cudarpc
from cudarpc import weights
from cudarpc._base.sizes import format_size, parse_size

SMALL_BYTES, LAYERS = 4 << 10, 16
STAGING, IPC, TORCH = "cudarpc, staging", "cudarpc, CUDA IPC", "torch RPC"
NAMES = ("caller", "callee")


class Figures(NamedTuple):
    small: float
    large: float
    push: float | None
    pinned_copy: float
    device_copy: float
    caveat: str


def own_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        raise SystemExit("This benchmark needs a GPU, and torch finds none.")
    return torch.device(accelerator.type, 0)


def echo(tensor: torch.Tensor, by_host: bool) -> torch.Tensor:
    return tensor.to(own_device()).cpu() if by_host else tensor


def last_byte(tensor: torch.Tensor, by_host: bool) -> float:
    return (tensor.to(own_device()) if by_host else tensor)[-1].item()


def layers(size: int, value: float) -> torch.nn.Module:
    elements = max(1, size // LAYERS // 4)
    return torch.nn.ParameterList(torch.full((elements,), value, device=own_device()) for _ in range(LAYERS))


def last_weight(target: Any) -> float:
    return target.local_value()[-1][-1].item()


def push_seconds(size: int, duration: float) -> float:
    source, target = layers(size, 7.0), cudarpc.remote("callee", layers, (size, 0.0))
    seconds = median_seconds(lambda: weights.push(source, [target]), duration)
    if cudarpc.rpc_sync("callee", last_weight, (target,)) != 7:
        raise SystemExit("A push arrived with the wrong values.")
    return seconds


def bare_copy_seconds(large: torch.Tensor, duration: float) -> tuple[float, float]:
    """To or from pinned memory, whichever is slower, since staging does both at once. And on the device."""
    pinned, other = torch.empty(len(large), dtype=large.dtype, pin_memory=True), torch.empty_like(large)

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)
        torch.accelerator.synchronize()

    down = median_seconds(lambda: copy(pinned, large), duration)
    up = median_seconds(lambda: copy(large, pinned), duration)
    return max(down, up), median_seconds(lambda: copy(other, large), duration)


def time_calls(rpc: Any, by_host: bool, size: int, duration: float) -> tuple[float | None, ...]:
    device = own_device()
    small = torch.rand(SMALL_BYTES // 4, device=device)
    large = torch.full((size,), 7, dtype=torch.uint8, device=device)

    def round_trip() -> torch.Tensor:
        back = rpc.rpc_sync("callee", echo, (small.cpu() if by_host else small, by_host)).to(device)
        torch.accelerator.current_stream(device).synchronize()
        return back

    def one_way() -> float:
        return rpc.rpc_sync("callee", last_byte, (large.cpu() if by_host else large, by_host))

    if not torch.equal(round_trip(), small) or one_way() != 7:
        raise SystemExit("A tensor arrived with the wrong values.")
    calls = median_seconds(round_trip, duration), median_seconds(one_way, duration)
    return (
        *calls,
        push_seconds(size, duration) if rpc is cudarpc else None,
        *bare_copy_seconds(large, duration),
    )


class Caveats(logging.Handler):
    """Hears if CUDA IPC has fallen back to staging, so that the table does not credit it."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        if "cannot send" in record.getMessage():
            self.text = record.getMessage()


def work(contender: str, rank: int, port: int, size: int, duration: float, results: Connection) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    logging.getLogger("cudarpc").addHandler(caveats := Caveats())
    logging.getLogger("cudarpc").setLevel(logging.INFO)
    device = own_device()
    rpc: Any = torch_rpc if contender == TORCH else cudarpc
    by_host = contender == TORCH and device.type != "cuda"
    if by_host:
        caveats.text = f"it cannot send {device.type} tensors, so they were copied through the CPU"
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}")
    if not by_host:
        options.set_device_map(NAMES[1 - rank], {0: 0})
    if contender != TORCH:
        options.cuda_ipc = contender == IPC
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        results.send((*time_calls(rpc, by_host, size, duration), caveats.text))
    rpc.shutdown()


def measure(contender: str, size: int, duration: float) -> Figures | None:
    """None if a process failed, which has then printed why."""
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours, theirs = context.Pipe(duplex=False)
    arguments = (port, size, duration, theirs)
    pair = [context.Process(target=work, args=(contender, rank, *arguments), daemon=True) for rank in (0, 1)]
    for process in pair:
        process.start()
    theirs.close()
    try:
        ready = multiprocessing.connection.wait([ours, *(process.sentinel for process in pair)], 300)
        return Figures(*ours.recv()) if ours in ready else None
    except EOFError:
        return None
    finally:
        for process in pair:
            process.join(10)
            process.kill()


def report(samples: dict[str, list[Figures]], size: int, console: Console) -> None:
    everyones = [each for rounds in samples.values() for each in rounds]
    bare = {
        "pinned": statistics.median(each.pinned_copy for each in everyones),
        "device": statistics.median(each.device_copy for each in everyones),
    }

    def rate(seconds: float, copy: str) -> tuple[str, str]:
        return f"{size / seconds / 1e9:.3g} GB/s", f"{bare[copy] / seconds:.0%}, {copy}"

    small = {name: statistics.median(each.small for each in rounds) for name, rounds in samples.items()}
    columns = (f"echo {format_size(SMALL_BYTES)}", "times as fast as torch", f"send {format_size(size)}")
    table = Table("", *columns, "of a bare copy", title=f"Two processes on {own_device()}")
    for name, rounds in samples.items():
        copy = "pinned" if name == STAGING else "device"
        large = statistics.median(each.large for each in rounds)
        speedup = f"{small[TORCH] / small[name]:.1f}" if TORCH in small else "unknown"
        table.add_row(name, as_text(small[name]), speedup, *rate(large, copy))
        if pushes := [each.push for each in rounds if each.push is not None]:
            table.add_row("  a push", "", "", *rate(statistics.median(pushes), copy))
    for copy, seconds in bare.items():
        table.add_row(f"bare {copy} copy", "", "", *rate(seconds, copy))
    console.print(table)
    console.print("The goals: twice as fast as torch on the echo, and 90% of a bare copy by staging.")
    for name, rounds in samples.items():
        for caveat in {each.caveat for each in rounds if each.caveat}:
            console.print(f"{name}: {caveat}", markup=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure in each round")
    parser.add_argument("--size", default="256MiB", help="of the large tensor")
    arguments = parser.parse_args()
    try:
        size = parse_size(arguments.size, "--size")
    except ValueError as error:
        parser.error(str(error))
    if arguments.rounds < 1 or size < 1:
        parser.error("needs at least one round, and a size of at least one byte")
    own_device()
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", CUDARPC_TOKEN=secrets.token_hex())
    multiprocessing.set_forkserver_preload(["cudarpc", "torch.distributed.rpc", "rich.progress"])

    contenders = [STAGING, IPC, TORCH]
    samples: dict[str, list[Figures]] = {}
    for contender in contenders * arguments.rounds:
        if figures := measure(contender, size, arguments.seconds):
            samples.setdefault(contender, []).append(figures)
    if samples:
        report(samples, size, Console())
    if failed := [name for name in contenders if len(samples.get(name, ())) < arguments.rounds]:
        raise SystemExit(f"Failed in some round: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
