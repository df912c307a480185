"""Compares calls between two processes with torch.distributed.rpc's, and with bare sockets and gRPC."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import floors
import groups
import torch
from groups import echo, nothing
from report import Figure, duration, main

import cudarpc

Step = Callable[[], object]
KIB, MIB = 1 << 10, 1 << 20


def empty_call(rpc: Any) -> Step:
    return lambda: rpc.rpc_sync("w1", nothing)


def pipelined_calls(rpc: Any) -> Step:
    wait_all = cudarpc.futures.wait_all if rpc is cudarpc else torch.futures.wait_all
    return lambda: wait_all([rpc.rpc_async("w1", nothing) for _ in range(1000)])


def echo_of(size: int, count: int, rpc: Any) -> Step:
    tensors = {f"layer{index}": torch.rand(size // 4) for index in range(count)}
    value = tensors if count > 1 else tensors["layer0"]
    torch.testing.assert_close(rpc.rpc_sync("w1", echo, (value,)), value, rtol=0, atol=0)
    return lambda: rpc.rpc_sync("w1", echo, (value,))


class Row(NamedTuple):
    prepare: Callable[[Any], Step]
    one_host_target: float
    tcp_target: float
    message_bytes: int
    messages: int = 1


ROWS = {
    "empty call": Row(empty_call, 3, 3, 32),
    "1,000 pipelined calls": Row(pipelined_calls, 5, 5, 32, 1000),
    "echo of 1 KiB": Row(functools.partial(echo_of, KIB, 1), 3, 3, KIB),
    "echo of 1 MiB": Row(functools.partial(echo_of, MIB, 1), 2.5, 2, MIB),
    "echo of 64 MiB": Row(functools.partial(echo_of, 64 * MIB, 1), 4, 2, 64 * MIB),
    "echo of 300 tensors of 16 KiB": Row(functools.partial(echo_of, 16 * KIB, 300), 3, 2, 300 * 16 * KIB),
}
GRPC_TARGETS = {"empty call": None, "echo of 1 MiB": None, "echo of 64 MiB": 0.8}
ONE_HOST, TCP = "Calls on one host, times as fast as torch RPC's best", "The same over TCP"


def time_rows(rpc: Any, rows: list[str], seconds: float) -> dict[str, float]:
    return {name: groups.median_seconds(ROWS[name].prepare(rpc), seconds) for name in rows}


def floor_of(row: Row, tcp: bool, seconds: float) -> float:
    if row.message_bytes >= MIB and not tcp:
        return floors.copy_twice(row.message_bytes, seconds)
    return floors.socket_echo(tcp, row.message_bytes, row.messages, seconds)


def measure(contender: str, seconds: float) -> dict[str, float]:
    if contender == "bare grpc":
        return {name: floors.grpc_echo(ROWS[name].message_bytes, seconds) for name in GRPC_TARGETS}
    if contender.startswith("bare"):
        return {name: floor_of(row, contender == "bare tcp", seconds / 2) for name, row in ROWS.items()}
    return groups.run(contender, 2, time_rows, list(GRPC_TARGETS if contender == "grpc" else ROWS), seconds)


def figures(quick: bool = False) -> list[Figure]:
    contenders = (*groups.ALTERNATING, "bare tcp", "bare auto", "grpc", "bare grpc")
    times = groups.alternate("Calls", contenders, 1 if quick else 5, lambda each: measure(each, 0.3))
    found = []
    for group, ours, rivals in ((ONE_HOST, "auto", groups.TORCH), (TCP, "tcp", groups.TORCH_TCP)):
        for name, row in ROWS.items():
            best, rival = min((times[rival][name], rival) for rival in rivals)
            target = row.one_host_target if ours == "auto" else row.tcp_target
            kind = "memcpy" if ours == "auto" and row.message_bytes >= MIB else "socket"
            measured = f"{duration(times[ours][name])}; {duration(best)} ({rival})"
            floor = f"{duration(times[f'bare {ours}'][name])} ({kind})"
            found.append(
                Figure(group, name, best / times[ours][name], target, measured=measured, floor=floor)
            )
    for name, target in GRPC_TARGETS.items():
        lane, bare = times["grpc"][name], times["bare grpc"][name]
        group = "gRPC alone, times as fast as a bare grpcio stream"
        found.append(Figure(group, name, bare / lane, target, measured=duration(lane), floor=duration(bare)))
    return found


if __name__ == "__main__":
    main(figures, __doc__)
