"""Time and memory of a training step: eager, checkpointed, and under a remat budget.

Each contender has a process of its own, so that its resident memory is its own and what it does to the
heap does not slow the others. It takes turns with an eager process, one step at a time.
"""

import ctypes
import multiprocessing
import re
import statistics
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import torch
from remat_models import WORKLOADS

from cudarpc import remat

Row = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    model: str
    on_remat: bool = False
    checkpointed: bool = False
    policy: str | None = None
    budget: int | None = None


class Trainer:
    """A process that trains when it is told to."""

    def __init__(self, contender: Contender) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def step(self) -> Row:
        self._pipe.send(None)
        if isinstance(report := self._pipe.recv(), Exception):
            raise report
        return report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._process.kill()
        self._process.join()


def _serve(contender: Contender, pipe: Connection) -> None:
    # With one thread, user plus system time is the wall time of an idle machine, even on a busy one.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    pipe.recv()
    torch.manual_seed(0)
    workload = WORKLOADS[contender.model]()
    if contender.on_remat:
        workload.move_to_remat()
    if contender.checkpointed:
        workload.checkpoint_blocks()
    workload.step()  # loads code and makes the gradients, neither of which should count below
    ctypes.CDLL(None).malloc_trim(0)
    rest_of_process = _status("VmRSS") - workload.static_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    try:
        remat.set_budget(contender.budget, policy=contender.policy)
        while True:
            remat.reset_stats()
            torch.manual_seed(1)
            start = clock()
            loss = workload.step().item()
            pipe.send(
                {
                    "seconds": clock() - start,
                    "loss": loss,
                    "static": workload.static_bytes(),
                    "accounted": remat.stats().peak_bytes,
                    "resident": _status("VmHWM") - rest_of_process,
                    "replays": remat.stats().recomputations,
                }
            )
            pipe.recv()
    except remat.BudgetError as error:
        pipe.send(error)


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def _one_step(contender: Contender) -> Row:
    with Trainer(contender) as trainer:
        return trainer.step()


def measure(model: str, rows: list[str], steps: int) -> dict[str, Row]:
    """`rows` are such as "checkpoint", "unlimited" and "dtr:50", a percentage of the activation peak."""
    # With no budget, remat accounts for exactly the tensors that eager has alive.
    probe = _one_step(Contender(model, on_remat=True))
    static, activations = probe["static"], probe["accounted"] - probe["static"]
    results = {}
    with Trainer(Contender(model)) as eager:
        reference = eager.step()
        for name in rows:
            policy, _, percent = name.partition(":")
            budget = static + int(activations * float(percent) / 100) if percent else None
            checkpointed = name == "checkpoint"
            contender = Contender(model, not checkpointed, checkpointed, policy if percent else None, budget)
            try:
                row, reference = _race(contender, eager, steps)
            except remat.BudgetError:
                results[name] = {"budget": budget, "failed": True}
                continue
            if checkpointed:
                row["accounted"] = _one_step(Contender(model, on_remat=True, checkpointed=True))["accounted"]
            results[name] = {**row, "budget": budget}
    results["eager"] = {**reference, "accounted": probe["accounted"], "ratio": 1.0, "budget": None}
    return results


def _race(contender: Contender, eager: Trainer, steps: int) -> tuple[Row, Row]:
    with Trainer(contender) as trainer:
        first = trainer.step()  # counts for memory but not for time: it predicts every size
        pairs = [(trainer.step(), eager.step()) for _ in range(steps)]
    if any(ours["loss"] != theirs["loss"] for ours, theirs in pairs):
        raise AssertionError(f"{contender} computes another loss than eager")
    ratios = sorted(ours["seconds"] / theirs["seconds"] for ours, theirs in pairs)
    last, reference = pairs[-1]
    row = {
        **last,
        "accounted": max(first["accounted"], last["accounted"]),
        "ratio": statistics.median(ratios),
        "range": [ratios[0], ratios[-1]],
    }
    return row, {**reference, "seconds": statistics.median(theirs["seconds"] for _, theirs in pairs)}
