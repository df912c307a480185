"""Time and memory of a training step: eager, checkpointed, compiled, and under a remat budget.

Each contender has a process of its own, so that its resident memory is its own and what it does to the
heap does not slow the others. They take turns, one step at a time.
"""

import ctypes
import gc
import itertools
import multiprocessing
import resource
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, Self

import torch
from memory import reset_peak, resident
from remat_models import MODELS

from cudarpc import remat

Row = dict[str, Any]

WARM_UP_STEPS = 3
"""Remat predicts every size in the first step, records the second, and plays or plans the third."""

_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.resnet.modeling_resnet",
]


@dataclass(frozen=True)
class Contender:
    model: str
    on_remat: bool = False
    checkpoints: str | None = None  # "checkpoint" or "selective"
    compiled: float | None = None  # torch's activation_memory_budget
    wrapped: bool = False
    policy: str | None = None
    budget: int | None = None


class Trainer:
    """A process that trains when it is told to."""

    def __init__(self, contender: Contender) -> None:
        context = multiprocessing.get_context("forkserver")  # this process may have threads
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(contender, torch.get_num_threads(), theirs), daemon=True
        )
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


def _serve(contender: Contender, threads: int, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    gc.freeze()  # or a full collection would copy every page that this process shares with its parent
    # With one thread, user plus system time is the wall time of an idle machine, even on a busy one.
    clock = time.process_time if threads == 1 else time.perf_counter
    pipe.recv()
    torch.manual_seed(0)
    workload = MODELS[contender.model]()
    if contender.on_remat:
        workload.move_to_remat()
    if contender.wrapped:
        workload.move_to_wrappers()
    if contender.checkpoints:
        workload.checkpoint_blocks(selective=contender.checkpoints == "selective")
    if contender.compiled is not None:
        workload.compile_blocks(contender.compiled)
    workload.step()  # loads code and makes the gradients, neither of which should count below
    ctypes.CDLL(None).malloc_trim(0)
    rest_of_process = reset_peak() - workload.static_bytes()
    try:
        remat.set_budget(contender.budget, policy=contender.policy)
        while True:
            remat.reset_stats()
            torch.manual_seed(1)
            faults, start = _page_faults(), clock()
            loss = workload.step().item()
            pipe.send(
                {
                    "seconds": clock() - start,
                    "faulted": (_page_faults() - faults) * resource.getpagesize(),
                    "loss": loss,
                    "static": workload.static_bytes(),
                    "accounted": remat.stats().peak_bytes,
                    "resident": resident("VmHWM") - rest_of_process,
                    "replays": remat.stats().recomputations,
                }
            )
            pipe.recv()
    except remat.BudgetError as error:
        pipe.send(error)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _one_step(contender: Contender) -> Row:
    with Trainer(contender) as trainer:
        return trainer.step()


class Budgets:
    """The memory of a model, by remat's accounts. With no budget those are what eager has alive."""

    def __init__(self, model: str) -> None:
        self.model = model
        probe = _one_step(Contender(model, on_remat=True))
        self.static, self.eager = probe["static"], probe["accounted"]
        self._peaks = dict.fromkeys(("eager", "wrapper"), self.eager)

    def peak_of(self, peer: str) -> int:
        if peer not in self._peaks:
            self._peaks[peer] = _one_step(replace(self.contender(peer), on_remat=True))["accounted"]
        return self._peaks[peer]

    def at(self, percent: float) -> int:
        return self.static + int((self.eager - self.static) * percent / 100)

    def contender(self, row: str) -> Contender:
        kind, _, detail = row.partition(":")
        if kind in ("checkpoint", "selective"):
            return Contender(self.model, checkpoints=kind)
        if kind == "compiled":
            return Contender(self.model, compiled=int(detail) / 100)
        if kind == "capped":
            peer = self.contender(detail)
            return replace(peer, on_remat=True, policy="dtr", budget=self.peak_of(detail))
        if not detail:
            return Contender(self.model, on_remat=kind == "unlimited", wrapped=kind == "wrapper")
        budget = self.at(int(detail)) if detail.isdigit() else self.peak_of(detail)
        compiled = 1.0 if detail.startswith("compiled") else None
        return Contender(self.model, on_remat=True, compiled=compiled, policy=kind, budget=budget)


def measure(budgets: Budgets, rows: Sequence[str], steps: int) -> dict[str, Row]:
    """`rows` are peers, such as "selective" and "compiled:50", or a policy with a percentage or a peer.

    So "dtr:compiled:50" is remat with compiled blocks, in the memory that torch's budget of 0.5 takes.
    "capped:compiled:50" is that peer itself, under a remat budget of as many bytes.
    """
    contenders = {name: budgets.contender(name) for name in ("eager", *rows)}
    reports: dict[str, list[Row]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        trainers = {name: stack.enter_context(Trainer(each)) for name, each in contenders.items()}
        for turn, name in itertools.product(range(-WARM_UP_STEPS, steps), contenders):
            is_due = turn >= -1 or contenders[name].on_remat  # the others have nothing to learn
            if is_due and name in reports:
                try:
                    reports[name].append(trainers[name].step())
                except remat.BudgetError:
                    del reports[name]
    losses = {
        (contenders[name].compiled is None, report["loss"]) for name in reports for report in reports[name]
    }
    for eager, loss in losses:  # Inductor rounds differently, and draws other random numbers
        if any(other != loss if eager else abs(other / loss - 1) > 1e-4 for e, other in losses if e == eager):
            raise AssertionError("a contender computes another loss than its peers")
    results = {
        name: {"budget": contender.budget}
        | (_summary(reports[name], reports["eager"], steps) if name in reports else {"failed": True})
        for name, contender in contenders.items()
    }
    for name, contender in contenders.items():
        if not contender.on_remat:
            results[name]["accounted"] = budgets.peak_of(name)
        elif (peer := name.partition(":")[2]) in reports and name in reports:
            results[name]["against_peer"] = _summary(reports[name], reports[peer], steps)["ratio"]
    return results


def _summary(reports: list[Row], eager: list[Row], steps: int) -> Row:
    timed = reports[-steps:]
    ratios = [ours["seconds"] / theirs["seconds"] for ours, theirs in zip(timed, eager[-steps:], strict=True)]
    return {
        **reports[-1],
        **{key: statistics.median(report[key] for report in timed) for key in ("seconds", "faulted")},
        "accounted": max(report["accounted"] for report in reports),
        "ratio": statistics.median(ratios),
        "range": [min(ratios), max(ratios)],
        "times": [report["seconds"] for report in timed],
    }


def lowest_budget(budgets: Budgets, start: int) -> Row:
    """The lowest whole percentage that completes, walking from `start`, and a planned step at it."""

    def last_step(percent: int, steps: int) -> Row | None:
        with Trainer(budgets.contender(f"dtr:{percent}")) as trainer:
            try:
                return [trainer.step() for _ in range(steps)][-1]
            except remat.BudgetError:
                return None

    while start > 1 and last_step(start - 1, 1):
        start -= 1
    while (row := last_step(start, WARM_UP_STEPS + 1)) is None:
        start += 1
    return {**row, "percent": start}
