"""One row of `make bench`, and the table of them."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from contest import Ratio


@dataclass
class Figure:
    group: str
    name: str
    value: float
    """What the target is about: usually a ratio to a peer in the same run."""
    target: float | None
    higher_is_better: bool = True
    unit: str = "x"
    measured: str = ""
    """The raw measurements, ours first."""
    floor: str = ""
    """What the same work costs with no framework, in the same run."""
    spread: tuple[float, float] | None = None
    """The quartiles of `value` over the rounds."""

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.value >= self.target if self.higher_is_better else self.value <= self.target


def versus(group: str, name: str, ratio: "Ratio", target: float | None, **more: str) -> Figure:
    measured = f"{duration(ratio.ours)}; {duration(ratio.theirs)} ({ratio.rival})"
    return Figure(group, name, ratio.median, target, measured=measured, spread=ratio.spread, **more)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def table_of(figures: list[Figure]) -> Table:
    table = Table("", "result", "spread", "target", "", "measured", "floor", box=None, pad_edge=False)
    group = None
    for figure in figures:
        if figure.group != group:
            group = figure.group
            table.add_row(Text(group, "bold"))
        sign = "≥" if figure.higher_is_better else "≤"
        target = "" if figure.target is None else f"{sign} {figure.target:g}{figure.unit}"
        verdict = Text(
            "" if not target else "met" if figure.met else "missed", "green" if figure.met else "red"
        )
        spread = "{:.3g} to {:.3g}".format(*figure.spread) if figure.spread else ""
        cells = (f"  {figure.name}", f"{figure.value:.3g}{figure.unit}", spread, target)
        details = (figure.measured, figure.floor)
        table.add_row(*map(Text, cells), verdict, *map(Text, details))
    return table


def show(figures: list[Figure]) -> None:
    Console(width=None if sys.stdout.isatty() else 200).print(table_of(figures))


def main(figures: Callable[[bool], list[Figure]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="one round of each measurement")
    show(figures(parser.parse_args().quick))
