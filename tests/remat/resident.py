"""Prints how far the resident memory of a fresh process grows while it trains under a budget."""

import ctypes
import itertools
import json
import os
import re
from pathlib import Path

import torch
from torch import nn

from cudarpc import remat

MIB = 1 << 20
BUDGET = 40 * MIB
WIDTHS = [64, 160, 96, 224, 128, 256, 192] * 3  # unequal, so that freed blocks do not fit later ones
ROWS = 4096


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def growth(model: nn.Module, policy: str, *, trim: bool = True) -> int:
    remat.set_budget(None)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = status("VmRSS") - remat.stats().resident_bytes
    if not trim:
        os.environ["MALLOC_TRIM_THRESHOLD_"] = "-1"  # too late for glibc, but remat takes the hint
    remat.set_budget(BUDGET, policy=policy)
    for rows in (ROWS, ROWS - 500):
        model(remat.to(torch.ones(rows, WIDTHS[0]), "cpu+remat")).sum().backward()
    return status("VmHWM") - before


def main() -> None:
    layers = [(nn.Linear(a, b), nn.GELU(), nn.LayerNorm(b)) for a, b in itertools.pairwise(WIDTHS)]
    model = remat.to(nn.Sequential(*(layer for group in layers for layer in group)), "cpu+remat")
    growth(model, "dtr")  # loads the code and the libraries' own buffers
    report = {"budget": BUDGET, "workspace": 2 * ROWS * max(WIDTHS) * 4}
    report |= {policy: growth(model, policy) for policy in ("dtr", "coop")}
    print(json.dumps({**report, "untrimmed": growth(model, "dtr", trim=False)}))


if __name__ == "__main__":
    main()
