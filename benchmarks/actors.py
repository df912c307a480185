"""Compares the methods of actors with Monarch's, and each way of calling a method with a plain call.

Monarch's figures are for its messages, not for its RDMA buffers. It gets the best of its configurations, and
of its two ways to call one actor, for each row.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import groups
import monarch_peer
import rpc as calls
from contest import Contest, Ratio, prepared
from report import Figure, duration, main, versus

import cudarpc

MONARCH = "An actor's methods, times as fast as Monarch's best"
TARGETS = {
    "empty call": 12,
    "1,000 pipelined calls": 8,
    "echo of 1 KiB": 20,
    "echo of 1 MiB": 15,
    "echo of 64 MiB": 25,
    "echo of 300 tensors of 16 KiB": 40,
}
ADVERBS = ("call_one", "choose")


class Server:
    def nothing(self) -> None:
        return None

    def echo(self, value: object) -> object:
        return value


def our_step(name: str) -> calls.Step:
    server, row = cudarpc.actor("w1", Server), calls.ROWS[name]
    if row.messages > 1:
        return lambda: cudarpc.futures.wait_all([server.rpc_async().nothing() for _ in range(row.messages)])
    if row.value is None:
        return lambda: server.rpc_sync().nothing()
    return calls.checked_echo(lambda value: server.rpc_sync().echo(value), row.value())


def monarchs_step(server: Any, name: str, adverb: str) -> calls.Step:
    row = calls.ROWS[name]
    call = getattr(server.nothing if row.value is None else server.echo, adverb)
    if row.messages > 1:
        return lambda: [future.get() for future in [call() for _ in range(row.messages)]]
    if row.value is None:
        return lambda: call().get()
    return calls.checked_echo(lambda value: call(value).get(), row.value())


def time_row(server: Any, contender: str, name: str) -> float:
    if contender in groups.OURS:
        return groups.median_seconds(prepared(our_step, name), calls.ROUND_SECONDS)
    # With large tensors the two are alike, and take long.
    adverbs = ADVERBS if calls.ROWS[name].message_bytes < calls.MIB else ADVERBS[:1]
    steps = (prepared(monarchs_step, server, name, adverb) for adverb in adverbs)
    return min(groups.median_seconds(step, calls.ROUND_SECONDS) for step in steps)


def monarch_figures(quick: bool) -> list[Figure]:
    if why := monarch_peer.obstacle():
        print(f"Monarch is left out, because {why}", file=sys.stderr)
        return []
    rivals = {name: functools.partial(monarch_peer.start, name) for name in monarch_peer.CONFIGURATIONS}
    found = []
    with Contest({"auto": "auto", **rivals}, 2) as contest:
        for name, target in TARGETS.items():
            timings = contest.time_against_best(2 if quick else 7, rivals, time_row, name)
            found.append(versus(MONARCH, name, Ratio.of(timings, "auto", timings.keys() - {"auto"}), target))
    return found


def ways_to_call() -> dict[str, Callable[[], Any]]:
    """Each starts an empty call, and returns its future."""
    actor, reference = cudarpc.actor("w1", Server), cudarpc.remote("w1", Server)
    pool = cudarpc.ActorPool(["w1"], Server, max_concurrency=1000)
    return {
        "plain": lambda: cudarpc.rpc_async("w1", groups.nothing),
        "an actor": lambda: actor.rpc_async().nothing(),
        "a reference": lambda: reference.rpc_async().nothing(),
        "a pool's any()": lambda: pool.any().nothing(),
        "an actor's remote(), and its fetch": lambda: actor.remote().nothing().to_here_async(),
    }


def time_way(_rpc: Any, way: str, count: int) -> float:
    start = prepared(ways_to_call)[way]
    if count == 1:
        return groups.median_seconds(lambda: start().wait(), calls.ROUND_SECONDS)
    step = lambda: cudarpc.futures.wait_all([start() for _ in range(count)])  # noqa: E731
    return groups.median_seconds(step, calls.ROUND_SECONDS) / count


def list_ways(_rpc: Any) -> list[str]:
    return list(prepared(ways_to_call))


def overhead_figures(quick: bool) -> list[Figure]:
    found = []
    with Contest({"auto": "auto"}, 2) as contest:
        ways = contest.ask("auto", list_ways)
        for count, group in ((1, "An empty call"), (1000, "One of 1,000 pipelined")):
            rounds = [
                [contest.ask("auto", time_way, way, count) for way in ways] for _ in range(5 - 3 * quick)
            ]
            timings = dict(zip(ways, map(list, zip(*rounds, strict=True)), strict=True))
            for way in ways[1:]:
                ratio = Ratio.of(timings, "plain", [way])
                found.append(
                    Figure(
                        f"{group}, times as long as a plain one",
                        way,
                        ratio.median,
                        1.25 if way in ways[1:3] else None,
                        higher_is_better=False,
                        measured=f"{duration(ratio.theirs)}; {duration(ratio.ours)}",
                        spread=ratio.spread,
                    )
                )
    return found


def figures(quick: bool = False) -> list[Figure]:
    return monarch_figures(quick) + overhead_figures(quick)


if __name__ == "__main__":
    main(figures, __doc__)
