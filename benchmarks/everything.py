"""Runs the benchmarks that need no GPU, prints one table with targets and floors, and draws the plots."""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from report import Figure, show

SUITES = (
    "rpc",
    "actors",
    "instructions",
    "encryption",
    "scale",
    "parameter_server",
    "load",
    "streams",
    "tasks",
    "weights",
    "weight_deltas",
    "ceilings",
    "collectives",
    "training",
    "pipeline",
    "ddp",
    "remat",
    "remat_minimum",
    "offloading",
    "split_model",
    "split_offloading",
    "split_serving",
    "split_training",
)
HEADLINE = ("rpc.torch_figures", "actors", "training", "streams.stream_figures", "parameter_server")
"""What the suite "headline" stands for: the README's plot, and the figures beside it."""


def plot_calls(figures: list[Figure], path: Path) -> None:
    """One panel for each peer that has been measured."""
    import actors
    import rpc
    from matplotlib.figure import Figure as Canvas

    values = {(figure.group, figure.name): figure.value for figure in figures}
    panels = {
        "times as fast as torch RPC's best": {"one host": rpc.ONE_HOST, "TCP": rpc.TCP},
        "times as fast as Monarch's best\n(its messages, not its RDMA buffers)": {"actor": actors.MONARCH},
    }
    panels = {text: bars for text, bars in panels.items() if {*bars.values()} <= {each for each, _ in values}}
    if not panels:
        return
    canvas = Canvas(figsize=(9, 3.8), layout="constrained")
    row_of_axes = canvas.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (text, bars) in zip(row_of_axes, panels.items(), strict=True):
        for index, (label, group) in enumerate(bars.items()):
            offset = 0.4 * index - 0.2 * (len(bars) - 1)
            rows = {
                at + offset: values[group, row] for at, row in enumerate(rpc.ROWS) if (group, row) in values
            }
            axes.bar_label(axes.barh([*rows], [*rows.values()], 0.38, label=label), fmt=" %.1f")
        axes.axvline(1, color="black", linewidth=1, linestyle="--")
        axes.set_xlabel(text)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        if len(bars) > 1:
            axes.legend(frameon=False, loc="lower right")
    row_of_axes[0].set_yticks(range(len(rpc.ROWS)), rpc.ROWS)
    row_of_axes[0].invert_yaxis()
    canvas.savefig(path, dpi=110)


def plot_remat(path: Path) -> None:
    """Without the compiled rows, which take long to compile."""
    import remat

    rows = [row for row in remat.ROWS if "compiled" not in row]
    command = [sys.executable, remat.__file__, "training", "--plot", str(path), "--rows", *rows]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure(suite: str, quick: bool) -> list[Figure]:
    module, _, function = suite.partition(".")
    return getattr(importlib.import_module(module), function or "figures")(quick)


def measure_apart(suite: str, quick: bool) -> list[Figure]:
    """In a fresh process, since a suite leaves budgets, threads and process groups behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(measure, suite, quick).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ("headline", *SUITES)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"by default all: {', '.join(choices)}")
    parser.add_argument("--quick", action="store_true", help="one round of each measurement")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for figures.json")
    parser.add_argument("--plots", type=Path, help="for the plots, such as docs/img; by default as --out")
    arguments = parser.parse_args()
    if unknown := [suite for suite in arguments.suites if suite not in choices]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(choices)}")
    plots = arguments.plots or arguments.out
    for folder in (arguments.out, plots):
        folder.mkdir(parents=True, exist_ok=True)
    suites = [each for name in arguments.suites for each in (HEADLINE if name == "headline" else [name])]
    figures: list[Figure] = []
    try:
        for suite in suites or SUITES:
            module, began = suite.partition(".")[0], time.monotonic()
            figures += measure_apart(suite, arguments.quick)
            print(f"{module} took {time.monotonic() - began:.0f} s", file=sys.stderr)
            if module in ("rpc", "actors"):
                plot_calls(figures, plots / "calls.png")
            if module == "remat" and not arguments.quick:
                plot_remat(plots / "remat.png")
    finally:  # what was measured before a failure or Ctrl-C is still worth having
        show(figures)
        (arguments.out / "figures.json").write_text(
            json.dumps(list(map(dataclasses.asdict, figures)), indent=1)
        )
    print(f"The plots are in {plots}, and figures.json is in {arguments.out}")


if __name__ == "__main__":
    main()
