"""The host time that 1 GiB on a GPU costs by each path, and the rate that this allows. It needs no GPU.

    .venv-cuda/bin/python -m tests.emulator benchmarks/ceilings.py

The emulator counts large copies and kernels but does not run them, and NIXL reads only each piece's start.
Host time is the processor time of the busiest process, with the emulator's own share. A rate here is a
ceiling that the host sets, and no device has shown it. Beside a busy Python thread, in whichever worker that
hurts more, whole calls are timed, and each piece's copy takes as long as at its link's nominal rate.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from report import Figure, duration, show

import cudarpc
from cudarpc import weights

ROOT = Path(__file__).resolve().parents[1]
GIB, LONG_GIB, LAYERS = 1 << 30, 16, 16
GROUP = "Host time of 1 GiB on a GPU, on the emulator"
PATHS: dict[str, tuple[dict[str, Any], float, float]] = {
    "CUDA IPC": ({}, 2, (32 << 20) / 450e9),
    "pinned memory": ({"cuda_ipc": False}, 15, (8 << 20) / 55e9),
    "NIXL": ({"transport": "nixl"}, 15, (128 << 20) / 50e9),
}
"""Each one's options, its target in milliseconds, and the nominal seconds of its largest piece."""

state: dict[str, Any] = {}


def prepare(nixl: bool) -> None:
    from tests import emulator, internals
    from tests.gpu import test_nixl

    emulator.configure(memory_mib=80 << 10, largest_work_mib=1)
    torch.set_num_threads(1)
    if nixl:
        test_nixl.prepare()
        library = internals.module("agent._transport.nixl.library")
        calls = library.agents_calls()
        calls[1] = emulator.shortened_nixl_ranges(calls[1])
        library.agents_calls = calls.copy


def start(stage: Any, names: list[str], **options: Any) -> list[Any]:
    group = [stage.puppet() for _ in names]
    for rank, puppet in enumerate(group):
        puppet.run(prepare, "transport" in options)
        stage.joining(names[rank], rank, len(names), puppet, devices=["cuda:0"], dead_after=600, **options)
    for puppet in group:
        puppet.result()
    return group


def send(gib: int, times: int) -> float:
    """The mean of the seconds that a call takes. A busy thread delays some calls and not others."""
    tensor, began = torch.empty(gib * GIB, dtype=torch.uint8, device="cuda"), time.perf_counter()
    for _ in range(times):
        cudarpc.rpc_sync("target", len, (tensor,))
    return (time.perf_counter() - began) / times


def keep_busy(busy: bool) -> None:
    def spin() -> None:
        while state["busy"]:
            pass

    state["busy"] = busy
    threading.Thread(target=spin, daemon=True).start()


def host_seconds(group: list[Any], step: Callable[[int], object], times: int) -> float:
    step(3)
    before = [puppet.run(time.process_time) for puppet in group]
    step(times)
    return max(puppet.run(time.process_time) - at for puppet, at in zip(group, before, strict=True)) / times


def ceiling(name: str, seconds: float, target: float) -> Figure:
    allows = f"allows {GIB / seconds / 1e9:.0f} GB/s"
    return Figure(GROUP, name, seconds * 1e3, target, higher_is_better=False, unit=" ms", measured=allows)


def transfers(stage: Any, name: str, times: int) -> list[Figure]:
    from tests import emulator

    options, target, piece_seconds = PATHS[name]
    group = source, _ = start(stage, ["source", "target"], **options)
    found = [ceiling(name, host_seconds(group, lambda count: source.run(send, 1, count), times), target)]
    for puppet in group:
        puppet.run(emulator.configure, copy_seconds=piece_seconds)
    source.run(send, LONG_GIB, 1)
    for gib, count in {1: times // 2, LONG_GIB: 1 + times // 32}.items():
        alone, busy = source.run(send, gib, count), 0.0
        for puppet in group:
            puppet.run(keep_busy, True)
            busy = max(busy, source.run(send, gib, count))
            puppet.run(keep_busy, False)
        row, measured = f"  a call of {gib} GiB beside a busy thread", f"{duration(busy)}; {duration(alone)}"
        found.append(Figure(GROUP, row, busy / alone, 2, False, measured=f"{measured} (alone)"))
    return found


def model(ranks: int = 1) -> torch.nn.Module:
    shape = (GIB // LAYERS // 2 // 4096 // ranks, 4096)
    return torch.nn.ParameterList(
        torch.empty(shape, dtype=torch.bfloat16, device="cuda") for _ in range(LAYERS)
    )


def make_source(store: str, rank: int, ranks: int) -> None:
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    state["source"] = local = model(ranks).state_dict()
    state["targets"] = [cudarpc.rpc_sync("target", the_target)]
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        mesh = init_device_mesh("cuda", (ranks,))
        state["source"] = {name: DTensor.from_local(each, mesh, [Shard(0)]) for name, each in local.items()}


def the_target() -> Any:
    return state.setdefault("target", cudarpc.RRef(model()))


def push(times: int) -> None:
    for _ in range(times):
        weights.push(state["source"], state["targets"])


def pushes(stage: Any, ranks: int, times: int) -> list[Figure]:
    group = *sources, _ = start(stage, [*(f"rank{rank}" for rank in range(ranks)), "target"])

    def on_sources(run: Callable[[Any, int], object]) -> None:
        for rank, source in enumerate(sources):
            run(source, rank)
        for source in sources:
            source.result()

    with tempfile.TemporaryDirectory() as folder:
        on_sources(lambda source, rank: source.start(make_source, f"{folder}/store", rank, ranks))
        seconds = host_seconds(
            group, lambda count: on_sources(lambda each, _: each.start(push, count)), times
        )
    return [ceiling(f"a push of {LAYERS} weights from {ranks} rank{'s' * (ranks > 1)}", seconds, 5)]


def measure(rows: list[str], times: int) -> list[Figure]:
    from tests.puppets import Stage

    found = []
    for row in rows:
        with closing(Stage()) as stage:
            found += (
                transfers(stage, row, times) if row in PATHS else pushes(stage, int(row.split()[-1]), times)
            )
    return found


def figures(quick: bool) -> list[Figure]:
    return figures_on_emulator(__file__, quick)


def figures_on_emulator(script: str, quick: bool, gpus: int = 2) -> list[Figure]:
    """From any Python. The emulator's own is the one that `make emulator` installs."""
    python = ROOT / ".venv-cuda/bin/python"
    command = [str(python), "-m", "tests.emulator", script, "--json", *["--quick"] * quick]
    variables = os.environ | {"CUDARPC_EMULATOR_GPUS": str(gpus)}
    output = subprocess.run(command, cwd=ROOT, env=variables, check=True, stdout=subprocess.PIPE).stdout
    return [Figure(**fields) for fields in json.loads(output.splitlines()[-1])]


def main() -> None:
    rows = [*PATHS, "push from 1", "push from 8"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="few calls of each kind")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "CUDARPC_EMULATOR" not in os.environ:
        parser.error(f"run it on the emulator: .venv-cuda/bin/python -m tests.emulator {sys.argv[0]}")
    found = measure(arguments.rows, 4 if arguments.quick else 32)
    print(json.dumps(list(map(dataclasses.asdict, found)))) if arguments.json else show(found)


if __name__ == "__main__":
    import ceilings  # under this name the workers import it too, and so keep their own `state`

    ceilings.main()
