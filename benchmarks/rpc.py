"""Compares calls between two processes with torch.distributed.rpc's, and with bare sockets and gRPC."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import floors
import groups
import torch
from contest import Contest, Ratio, prepared
from groups import echo, nothing
from report import Figure, duration, main, versus

import cudarpc

Step = Callable[[], object]
KIB, MIB = 1 << 10, 1 << 20
ROUND_SECONDS = 0.1


def tensors(size: int, count: int = 1) -> object:
    named = {f"layer{index}": torch.rand(size // 4) for index in range(count)}
    return named if count > 1 else named["layer0"]


class Row(NamedTuple):
    one_host_target: float
    tcp_target: float
    message_bytes: int = 32
    value: Callable[[], object] | None = None
    """Makes what is echoed."""
    messages: int = 1
    pause: float = 0

    def prepare(self, rpc: Any) -> Step:
        if self.messages > 1:
            wait_all = cudarpc.futures.wait_all if rpc is cudarpc else torch.futures.wait_all
            return lambda: wait_all([rpc.rpc_async("w1", nothing) for _ in range(self.messages)])
        if self.value is None:
            return lambda: rpc.rpc_sync("w1", nothing)
        return checked_echo(lambda value: rpc.rpc_sync("w1", echo, (value,)), self.value())


def checked_echo(call: Callable[[Any], Any], value: object) -> Step:
    torch.testing.assert_close(call(value), value, rtol=0, atol=0)
    return functools.partial(call, value)


ROWS = {
    "empty call": Row(10, 10),
    "1,000 pipelined calls": Row(10, 8, messages=1000),
    "echo of 1 KiB": Row(8, 7, KIB, lambda: tensors(KIB)),
    "the same after a pause of 2 ms": Row(2.5, 2, KIB, lambda: tensors(KIB), pause=0.002),
    "echo of 1 MiB": Row(4, 2, MIB, lambda: tensors(MIB)),
    "echo of 64 MiB": Row(4.5, 2, 64 * MIB, lambda: tensors(64 * MIB)),
    "echo of 300 tensors of 16 KiB": Row(4, 2.5, 300 * 16 * KIB, lambda: tensors(16 * KIB, 300)),
}
GRPC_TARGETS = {"empty call": None, "echo of 1 MiB": None, "echo of 64 MiB": 0.8}
ONE_HOST, TCP = "Calls on one host, times as fast as torch RPC's best", "The same over TCP"


def time_row(rpc: Any, _contender: str, name: str) -> float:
    row = ROWS[name]
    return groups.median_seconds(prepared(row.prepare, rpc), ROUND_SECONDS, row.pause)


def is_slow(row: Row) -> bool:
    return row.message_bytes > 8 * MIB or row.messages > 1


def floor_of(row: Row, tcp: bool, seconds: float) -> float:
    if row.message_bytes >= MIB and not tcp:
        return floors.copy_twice(row.message_bytes, seconds)
    return floors.socket_echo(tcp, row.message_bytes, row.messages, seconds)


def torch_figures(quick: bool) -> list[Figure]:
    rounds = 2 if quick else 9
    with Contest({name: name for name in groups.ALTERNATING}, 2) as contest:
        # A round of the slowest rows takes a second, and they vary least.
        timings = {
            name: contest.time(min(rounds, 5) if is_slow(row) else rounds, time_row, name)
            for name, row in ROWS.items()
        }
    found = []
    for group, ours, rivals in ((ONE_HOST, "auto", groups.TORCH), (TCP, "tcp", groups.TORCH_TCP)):
        for name, row in ROWS.items():
            target = row.one_host_target if ours == "auto" else row.tcp_target
            kind = "memcpy" if ours == "auto" and row.message_bytes >= MIB else "socket"
            floor = "" if row.pause else f"{duration(floor_of(row, ours == 'tcp', ROUND_SECONDS))} ({kind})"
            ratio = Ratio.of(timings[name], ours, rivals)
            found.append(versus(group, name, ratio, target, floor=floor))
    return found


def grpc_figures(_quick: bool) -> list[Figure]:
    found = []
    with Contest({"grpc": "grpc"}, 2) as contest:
        for name, target in GRPC_TARGETS.items():
            lane = statistics.median(contest.time(3, time_row, name)["grpc"])
            bare = floors.grpc_echo(ROWS[name].message_bytes, 3 * ROUND_SECONDS)
            group = "gRPC alone, times as fast as a bare grpcio stream"
            found.append(
                Figure(group, name, bare / lane, target, measured=duration(lane), floor=duration(bare))
            )
    return found


def figures(quick: bool = False) -> list[Figure]:
    return torch_figures(quick) + grpc_figures(quick)


if __name__ == "__main__":
    main(figures, __doc__)
