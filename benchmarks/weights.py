"""A push of weights, beside `load_state_dict` through a call, ours and torch RPC's, and a Gloo broadcast."""

import ctypes
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import groups
import memory
import report
import torch
import torch.distributed as dist
from report import Figure, duration

from cudarpc import weights

MIB = 1 << 20
BLOCKS, WIDTH = 25, 512
"""With an embedding, 301 tensors of 2 KiB to 4 MiB, and 316 MiB in all."""

_state: dict[str, Any] = {}


def build() -> torch.nn.Module:
    blocks = (torch.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, device="meta") for _ in range(BLOCKS))
    model = torch.nn.Sequential(torch.nn.Embedding(8000, WIDTH, device="meta"), *blocks).to_empty(
        device="cpu"
    )
    _state["model"] = fill(model, 0)
    return model


def fill(model: torch.nn.Module, value: int) -> torch.nn.Module:
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def holds(value: int) -> bool:
    return all(tensor.min() == value == tensor.max() for tensor in _state["model"].state_dict().values())


def load(state: dict[str, torch.Tensor]) -> None:
    _state["model"].load_state_dict(state)


def send_state_dict(rpc: Any, names: list[str]) -> None:
    state = _state["model"].state_dict()
    for future in [rpc.rpc_async(name, load, (state,)) for name in names]:
        future.wait()


def join_gloo(path: str, rank: int, size: int) -> None:
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=size)


def broadcast() -> None:
    for work in [dist.broadcast(each, 0, async_op=True) for each in _state["model"].state_dict().values()]:
        work.wait()


def watch_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
    _state["resident"] = memory.reset_peak()


def extra_memory() -> int:
    return memory.resident("VmHWM") - _state["resident"]


def measure(rpc: Any, way: str, count: int, repeats: int) -> tuple[float, int, int]:
    """The median time, and the most memory that it took on the source and on a target."""
    names = [f"w{rank}" for rank in range(1, count + 1)]

    def everywhere(function: Callable[..., Any], *args: object) -> list[Any]:
        futures = [rpc.rpc_async(name, function, args) for name in names]
        return [function(*args), *(future.wait() for future in futures)]

    targets, model = [rpc.remote(name, build) for name in names], build()
    for target in targets:
        target.rpc_sync().extra_repr()
    send: Callable[[], object] = functools.partial(weights.push, model, targets)
    if way == "call":
        send = functools.partial(send_state_dict, rpc, names)
    elif way == "gloo":
        with tempfile.TemporaryDirectory() as folder:
            joining = [
                rpc.rpc_async(to, join_gloo, (f"{folder}/store", rank, count + 1))
                for rank, to in enumerate(names, 1)
            ]
            join_gloo(f"{folder}/store", 0, count + 1)
            for future in joining:
                future.wait()
        send = functools.partial(everywhere, broadcast)
    everywhere(watch_memory)
    times = []
    for value in range(1, repeats + 2):
        fill(model, value)
        start = time.perf_counter()
        send()
        times.append(time.perf_counter() - start)
    on_source, *on_targets = everywhere(extra_memory)
    if not all(everywhere(holds, repeats + 1)):
        raise SystemExit(f"{way} left a target with other weights")
    return statistics.median(times[1:]), on_source, max(on_targets)


def bare_copy() -> float:
    """One core's time to write a model from memory that is in its cache, which any target needs."""
    tensors, bucket = [each.view(-1) for each in build().state_dict().values()], torch.ones(MIB * 4)
    start = time.perf_counter()
    for tensor in tensors:
        tensor.copy_(bucket[: len(tensor)])
    return time.perf_counter() - start


def floor(_rpc: Any) -> float:
    return min(bare_copy() for _ in range(3))


def figures(quick: bool = False) -> list[Figure]:
    rows, one_copy = [], f"{duration(groups.run('auto', 1, floor))} to write one target"
    for count in (2,) if quick else (1, 2, 4):
        ways = [("auto", "push"), ("tcp", "push"), ("auto", "call"), ("default", "call"), ("auto", "gloo")]
        ours, over_tcp, own_call, call, gloo = (
            groups.run(
                contender, count + 1, measure, way, count, 1 if quick else 3 if contender == "default" else 7
            )
            for contender, way in ways
        )
        group = f"Pushing 316 MiB of weights to {count} target{'s' * (count > 1)}"
        for name, own, peer, target in [
            ("speed against our own load_state_dict", ours, own_call, 1.2 if count == 2 else None),
            ("speed against torch RPC's load_state_dict", ours, call, 3 if count == 2 else None),
            ("speed against a Gloo broadcast", ours, gloo, 1),
            ("over TCP, speed against a Gloo broadcast", over_tcp, gloo, 1 if count == 2 else None),
        ]:
            measured = " and ".join(
                f"{duration(seconds)} (+{source / MIB:.0f}, +{other / MIB:.0f} MiB)"
                for seconds, source, other in (own, peer)
            )
            rows.append(Figure(group, name, peer[0] / own[0], target, measured=measured, floor=one_copy))
        peak = max(*ours[1:], *over_tcp[1:]) / MIB
        rows.append(Figure(group, "most extra memory in a process", peak, 64, False, " MiB"))
    return rows


if __name__ == "__main__":
    report.main(figures, __doc__)
