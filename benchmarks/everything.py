"""Runs the benchmarks that need no GPU, prints one table with targets and floors, and draws the plots."""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

from report import Figure, show

SUITES = (
    "rpc",
    "encryption",
    "scale",
    "parameter_server",
    "load",
    "streams",
    "tasks",
    "weights",
    "training",
    "pipeline",
    "ddp",
    "remat",
    "remat_minimum",
    "offloading",
)


def plot_calls(figures: list[Figure], path: Path) -> None:
    import rpc
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(8, 3.6), layout="constrained")
    axes = canvas.subplots()
    for offset, group, label in ((-0.2, rpc.ONE_HOST, "one host"), (0.2, rpc.TCP, "TCP")):
        rows = [figure for figure in figures if figure.group == group]
        places = [index + offset for index in range(len(rows))]
        axes.bar_label(axes.barh(places, [row.value for row in rows], 0.38, label=label), fmt=" %.1f")
    axes.axvline(1, color="black", linewidth=1, linestyle="--", label="torch RPC's best")
    axes.set_yticks(range(len(rpc.ROWS)), rpc.ROWS)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as torch.distributed.rpc")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    canvas.savefig(path, dpi=110)


def plot_remat(path: Path) -> None:
    """Without the compiled rows, which take long to compile."""
    import remat

    rows = [row for row in remat.ROWS if "compiled" not in row]
    command = [sys.executable, remat.__file__, "training", "--plot", str(path), "--rows", *rows]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"by default all of: {', '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="one round of each measurement")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="for the plots and figures.json"
    )
    arguments = parser.parse_args()
    if unknown := [suite for suite in arguments.suites if suite not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    figures: list[Figure] = []
    try:
        for suite in arguments.suites or SUITES:
            figures += importlib.import_module(suite).figures(arguments.quick)
            if suite == "rpc":
                plot_calls(figures, arguments.out / "calls.png")
            if suite == "remat" and not arguments.quick:
                plot_remat(arguments.out / "remat.png")
    finally:  # what was measured before a failure or Ctrl-C is still worth having
        show(figures)
        (arguments.out / "figures.json").write_text(
            json.dumps(list(map(dataclasses.asdict, figures)), indent=1)
        )
    print(f"The plots and figures.json are in {arguments.out}")


if __name__ == "__main__":
    main()
