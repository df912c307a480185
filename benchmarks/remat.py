"""Compares rematerialization with eager, checkpointing and torch.compile's budget, on the CPU under Linux.

With no arguments it measures everything, which takes long, compiling above all. `--results` keeps the figures
in a file, so that they can be measured in pieces, and `--plot` draws what that file holds.
`curves` measures only the table of targets and the plot, in about five minutes. `targets` prints the rows of
`make bench`.

    python benchmarks/remat.py curves --results docs/img/remat.json --plot docs/img/remat.png
    python benchmarks/remat.py training --models gpt2 --rows dtr:50 --results docs/img/remat.json
"""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

import remat_bookkeeping
import remat_policies
import remat_training
import torch
from remat_models import MODELS, WORKLOADS
from report import Figure, duration, table_of
from rich.console import Console
from rich.table import Table

Results = dict[str, Any]

PARTS = ("training", "lowest", "traces", "plans", "scaling", "bookkeeping")
PERCENTS = (50, 30, 20)
PEERS = ("selective", "compiled:100", "compiled:50", "compiled:20")
ROWS = (
    *("checkpoint", "wrapper", "unlimited", "dtr:50", "dtr:checkpoint"),
    "dtr:30",
    "dtr:20",
    *(f"coop:{percent}" for percent in PERCENTS),
    *(row for peer in PEERS for row in (peer, f"dtr:{peer}")),
    "capped:compiled:50",
    "capped:compiled:20",
)
_PLOTTED = ("unlimited", "dtr:75", "dtr:50", "dtr:30", "dtr:checkpoint", "checkpoint", "selective")
CURVE_ROWS = {
    "resnet50": _PLOTTED,
    "gpt2": (*_PLOTTED, "compiled:50", "compiled:20", "dtr:compiled:50", "capped:compiled:50"),
    "llama": _PLOTTED,
    "tiny llama": ("dtr:1000", "dtr:50", "checkpoint"),
}
TARGETS = (
    ("tiny llama", "dtr:1000", "eager", "under a budget that it never reaches", 4),
    ("llama", "dtr:checkpoint", "checkpoint", "against checkpoints in the same bytes", 1.0),
    *((model, "dtr:50", "eager", "with half its activations", 1.15) for model in WORKLOADS),
    *((model, "unlimited", "eager", "with no budget", 1.05) for model in WORKLOADS),
    ("gpt2", "dtr:compiled:50", "compiled:50", "compiled, against torch's budget in the same bytes", 1.1),
    ("gpt2", "capped:compiled:50", "compiled:50", "compiled, as the cap over torch's budget", 1.1),
)
"""A model's row, its peer, what it shows, and the most times as long as the peer that it should take."""
LOWEST_PERCENTS = {"resnet50": 17, "gpt2": 8}
BOOKKEEPING_TARGET = 2
TITLES = {
    "resnet50": "ResNet-50, batch 8 x 3 x 128 x 128",
    "gpt2": "GPT-2, 8 layers of 192, 4 x 256 tokens",
    "llama": "Llama, 10 layers of 128, 4 x 256 tokens",
    "tiny llama": "A tiny Llama, 12 layers of 16, 8 tokens",
}
DEFAULT, TUNED = "default allocator", "tuned allocator"
MIB = 1 << 20
CURVES = (
    ("remat", r"dtr:(\d+|checkpoint|selective)|unlimited", "o-"),
    ("remat, Coop", r"coop:\d+", "s-"),
    ("checkpoints", "checkpoint", "^"),
    ("selective checkpoints", "selective", "v"),
    ("remat, compiled", r"dtr:compiled:\d+", "o--"),
    ("remat over that budget", r"capped:compiled:\d+", "x:"),
    ("torch.compile's budget", r"compiled:\d+", "D--"),
    ("eager", "eager", "*"),
)


def figures(quick: bool = False) -> list[Figure]:
    """The rows of `make bench`, on one thread. `quick` times fewer steps."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        training, found = {}, []
        for model in TITLES:
            budgets = remat_training.Budgets(model)
            rows = {name: None for each in TARGETS if each[0] == model for name in each[1:3]}
            names = [name for name in rows if name != "eager" and "compiled" not in name]  # slow to compile
            training[model] = remat_training.measure(budgets, names, 2 if quick else 5)
            if percent := LOWEST_PERCENTS.get(model):
                lowest = remat_training.lowest_budget(budgets, percent)
                cost = f"{lowest['seconds'] / training[model]['eager']['seconds']:.1f}x eager's time"
                name = f"{TITLES[model].partition(',')[0]}: lowest budget that completes"
                found.append(Figure("Remat", name, lowest["percent"], percent, False, "%", cost))
        return target_figures(training) + found + _bookkeeping_figures()
    finally:
        torch.set_num_threads(threads)


def target_figures(training: Results) -> list[Figure]:
    """For those of `TARGETS` that have been measured."""
    found = []
    for model, row, peer, what, target in TARGETS:
        if (ours := training.get(model, {}).get(row)) is None:
            continue
        name = f"{TITLES[model].partition(',')[0]} {what}"
        if ours.get("failed"):
            found.append(Figure("Remat", name, float("inf"), target, False, measured="BudgetError"))
            continue
        measured = " vs ".join(
            f"{duration(each['seconds'])} in {each['resident'] / MIB:.0f} MiB"
            for each in (ours, training[model][peer])
        )
        ratio = ours["ratio"] if peer == "eager" else ours["against_peer"]
        found.append(Figure("Remat", name, ratio, target, False, measured=measured))
    return found


def _bookkeeping_figures() -> list[Figure]:
    return [
        Figure(
            "Remat's bookkeeping for an operator, times a bare wrapper's",
            name,
            row["added_us"] / row["floor_us"],
            BOOKKEEPING_TARGET,
            higher_is_better=False,
            measured=f"{row['added_us']:.1f} µs on top of {row['eager_us']:.1f} µs",
            floor=f"{row['floor_us']:.1f} µs for a bare wrapper",
        )
        for name, row in remat_bookkeeping.measure().items()
    ]


def row_name(text: str) -> str:
    peer = r"checkpoint|selective|compiled:\d+"
    if not re.fullmatch(rf"{peer}|wrapper|unlimited|(dtr|coop):\d+|(dtr|coop|capped):({peer})", text):
        raise argparse.ArgumentTypeError("rows are such as selective, compiled:50, dtr:50 and dtr:selective")
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "part", nargs="?", choices=("all", *PARTS, "curves", "targets", "report"), default="all"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, help="by default, all that the part has")
    parser.add_argument("--rows", nargs="+", type=row_name, default=ROWS, help="such as checkpoint dtr:50")
    parser.add_argument("--steps", type=int, default=5, help="timed steps for each row")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--results", type=Path, help="a JSON file to add the figures to")
    parser.add_argument("--plot", type=Path, help="an image file for the curves")
    return parser.parse_args()


def allocator() -> str:
    """The name under which training figures are kept. Eager and remat always run under the same settings."""
    return TUNED if {"MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"} & {*os.environ} else DEFAULT


def measure(options: argparse.Namespace, results: Results) -> None:
    parts = PARTS if options.part == "all" else (options.part,)
    models = options.models or WORKLOADS
    if "curves" in parts:
        for model in options.models or CURVE_ROWS:
            steps = options.steps * (10 if "tiny" in model else 1)
            rows = remat_training.measure(remat_training.Budgets(model), CURVE_ROWS[model], steps)
            results.setdefault(allocator(), {})[model] = rows
    if "training" in parts:
        for model in models:
            rows = remat_training.measure(remat_training.Budgets(model), options.rows, options.steps)
            results.setdefault(allocator(), {}).setdefault(model, {}).update(rows)
    if "lowest" in parts:
        for model in models:
            row = remat_training.lowest_budget(remat_training.Budgets(model), LOWEST_PERCENTS[model])
            kept = {key: row[key] for key in ("percent", "seconds", "replays")}
            results.setdefault("lowest", {})[model] = kept
    if "traces" in parts:
        for model in models:
            results.setdefault("traces", {})[model] = remat_policies.in_one_arena(model, PERCENTS)
    if "plans" in parts:
        for model in models:
            percents = (*PERCENTS, LOWEST_PERCENTS[model])
            results.setdefault("plans", {})[model] = remat_policies.with_a_plan(model, percents)
    if "scaling" in parts:
        results["scaling"] = remat_policies.search_scaling()
    if "curves" in parts or "bookkeeping" in parts:
        results["optimizers"] = remat_bookkeeping.optimizer_steps()
    if "bookkeeping" in parts:
        results["bookkeeping"] = remat_bookkeeping.measure()


def share_of_activations(nbytes: int, rows: Results) -> float:
    static = rows["eager"]["static"]
    return (nbytes - static) / (rows["eager"]["accounted"] - static)


def tables(results: Results) -> list[Table]:
    found = []
    for setting, (model, rows) in (
        (s, item) for s in (DEFAULT, TUNED) for item in results.get(s, {}).items()
    ):
        eager = rows["eager"]
        title = f"{TITLES[model]}, {setting}: {eager['seconds']:.2f} s a step"
        headers = (
            "/ eager",
            "range",
            "/ peer",
            "budget MiB",
            "accounted",
            "activations",
            "resident",
            "faulted",
        )
        found.append(table := Table("", *headers, title=title))
        for name, row in sorted(rows.items(), key=lambda item: (item[0][:3], -(item[1]["budget"] or 0))):
            if row.get("failed"):
                table.add_row(name, "BudgetError")
                continue
            table.add_row(
                name,
                f"{row['ratio']:.2f}",
                "-".join(f"{ratio:.2f}" for ratio in row.get("range", ())),
                f"{row['against_peer']:.2f}" if "against_peer" in row else "",
                f"{row['budget'] / MIB:.0f}" if row["budget"] else "",
                f"{row['accounted'] / MIB:.0f}",
                f"{share_of_activations(row['accounted'], rows):.0%}",
                f"{row['resident'] / MIB:.0f}",
                f"{row['faulted'] / MIB:.0f}",
            )
    formats = {"fragmentation": ".1%", **dict.fromkeys(("recomputed", "online", "planned"), ".2f")}
    formats |= dict.fromkeys(("evictions", "operators", "percent", "replays"), "d")
    plain = [(f"{model} in one arena", rows) for model, rows in results.get("traces", {}).items()]
    plain += [(f"{model} with a plan", rows) for model, rows in results.get("plans", {}).items()]
    plain += [("the lowest budget that completes", results.get("lowest"))]
    plain += [("µs to choose a victim, by live tensors", results.get("scaling"))]
    plain += [("bookkeeping for each operator", results.get("bookkeeping"))]
    plain += [("a step of AdamW on the Llama", results.get("optimizers"))]
    for title, rows in plain:
        if rows:
            found.append(table := Table("", *max(rows.values(), key=len), title=title))
            for name, row in rows.items():
                cells = (format(figure, formats.get(key, ".1f")) for key, figure in row.items())
                table.add_row(name, *(["BudgetError"] if row.get("failed") else cells))
    return found


def plot(training: Results, path: Path) -> None:
    import matplotlib.figure

    training = {model: rows for model, rows in training.items() if "tiny" not in model}
    figure = matplotlib.figure.Figure(figsize=(5.5 * len(training), 7), layout="constrained")
    columns = figure.subplots(2, len(training), sharex=True, squeeze=False).T
    for (time, memory), (model, rows) in zip(columns, training.items(), strict=True):
        for number, (name, pattern, style) in enumerate(CURVES):
            points = sorted(
                (
                    100 * share_of_activations(row["budget"] or row["accounted"], rows),
                    row["ratio"],
                    row["resident"],
                )
                for key, row in rows.items()
                if re.fullmatch(pattern, key) and not row.get("failed")
            )
            if not points:
                continue
            shares = [share for share, _, _ in points]
            time.plot(shares, [ratio for _, ratio, _ in points], style, label=name, color=f"C{number}")
            memory.plot(shares, [resident / MIB for _, _, resident in points], style, color=f"C{number}")
        ends = [rows["eager"]["static"] / MIB, rows["eager"]["accounted"] / MIB]
        memory.plot([0, 100], ends, "k:", label="budget")
        memory.plot([0, 100], [1.3 * end for end in ends], ":", color="grey", label="1.3 x budget")
        time.set(title=TITLES[model], ylabel="time / eager's")
        memory.set(xlabel="% of eager's activation peak", ylabel="peak resident MiB", ylim=(0, None))
        for axes in (time, memory):
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    options = parse_arguments()
    if options.part == "targets":
        Console(width=150).print(table_of(figures()))
        return
    torch.set_num_threads(options.threads)
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    measure(options, results)
    if options.results:
        options.results.write_text(json.dumps(results, indent=1) + "\n")
    Console(width=120).print(*tables(results), table_of(target_figures(results.get(allocator(), {}))))
    if options.plot:
        if DEFAULT not in results:
            raise SystemExit("--plot needs the figures of the part 'training', under the default allocator")
        plot(results[DEFAULT], options.plot)


if __name__ == "__main__":
    main()
