"""Trains a pretrained model over two workers in 8 micro-batches, and whole in one process.

Each process has one thread. A step is a forward, a backward and SGD, and both must give the same losses.
"""

import functools
import time
from typing import Any

import report
import torch
import transformers
from contest import Ratio
from report import Figure

import cudarpc
from cudarpc.huggingface import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS = ["first", "last"]
ROWS = 8


def train(model: Any, length: int, is_checkpointed: bool, steps: int) -> tuple[list[float], list[float]]:
    """The seconds and the loss of each step, after two short ones in which a split model tries its blocks."""
    optimizer, seconds, losses = torch.optim.SGD(model.train().parameters(), lr=1e-5), [], []
    if is_checkpointed:
        model.activation_checkpointing_enable()
    draws = torch.Generator().manual_seed(0)
    for size in (3, 3, *[length] * steps):
        ids, started = torch.randint(100, 10_000, (ROWS, size), generator=draws), time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        losses.append(loss.item())
    return seconds[2:], losses


def figure(length: int, is_checkpointed: bool, steps: int) -> Figure:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    run = functools.partial(train, length=length, is_checkpointed=is_checkpointed, steps=steps)
    with cudarpc.local_cluster(WORKERS, env={worker: {"OMP_NUM_THREADS": "1"} for worker in WORKERS}):
        ours, losses = run(from_pretrained(MODEL, WORKERS, dtype="float32", micro_batches=8))
    theirs, expected = run(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"))
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    ratio = Ratio.of({"split": ours, "one process": theirs}, "split", ["one process"])
    name = f"{ROWS} x {length} tokens" + ", checkpointed" * is_checkpointed
    return report.versus("A training step of SmolLM2-135M in 8 micro-batches", name, ratio, 1.4)


def figures(quick: bool = False) -> list[Figure]:
    cases = [(128, False), (128, True), (64, False)]
    return [figure(*each, steps=2 if quick else 5) for each in cases[: 1 if quick else None]]


if __name__ == "__main__":
    report.main(figures, __doc__)
