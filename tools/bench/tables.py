"""Results as Markdown tables, and the marked blocks of the docs that hold them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

#: For each column, one value a round.
Row = dict[str, list[float]]


class Skip(Exception):
    """A section cannot run here."""


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{decimals}f}"


def spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return figure(values[0]) if values else ""
    return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})"


def ratio(column: str, *others: str) -> Callable[[Row], float]:
    """The median over the rounds of a column, divided by the highest of the others."""

    def of_row(row: Row) -> float:
        rounds = zip(row[column], *(row[other] for other in others))
        return float(median(ours / max(theirs) for ours, *theirs in rounds))

    return of_row


class Table:
    def __init__(self, title: str, ratios: dict[str, Callable[[Row], float]] | None = None) -> None:
        self.title, self.ratios = title, ratios or {}
        self.rows: dict[str, Row] = defaultdict(lambda: defaultdict(list))
        self.columns: list[str] = []

    def add(self, row: str, column: str, *values: float) -> None:
        self.rows[row][column] += values
        if column not in self.columns:
            self.columns.append(column)

    def cells(self) -> list[list[str]]:
        return [
            [label, *(spread(row[column]) for column in self.columns)]
            + [f"**{of_row(row):.2f}**" for of_row in self.ratios.values()]
            for label, row in self.rows.items()
        ]

    def markdown(self) -> str:
        heading = [self.title, *self.columns, *self.ratios]
        lines = [heading, ["---"] * len(heading), *self.cells()]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


class Words(Table):
    """A table whose cells are given as text."""

    def __init__(self, title: str, columns: list[str]) -> None:
        super().__init__(title)
        self.columns = columns
        self.lines: list[list[str]] = []

    def say(self, *cells: str) -> None:
        self.lines.append(list(cells))

    def cells(self) -> list[list[str]]:
        return self.lines


class Targets(Words):
    """Figures, each with its target and whether that is met."""

    def __init__(self, title: str) -> None:
        super().__init__(title, ["tierfs", "baseline", "ratio", "target", "met"])

    def compare(
        self, label: str, ours: float, theirs: float, at_least: float = 0, at_most: float = math.inf
    ) -> None:
        target = f"at least {at_least}" if at_least else f"at most {at_most}"
        met = "yes" if at_least <= ours / theirs <= at_most else "**no**"
        self.say(label, figure(ours), figure(theirs), f"**{ours / theirs:.2f}**", target, met)

    def bound(self, label: str, ours: float, at_most: float) -> None:
        met = "yes" if ours <= at_most else "**no**"
        self.say(label, figure(ours), "", "", f"at most {at_most}", met)


class Result(NamedTuple):
    """The rounds of one step of some work, and those of its baseline."""

    work: str
    step: str
    ours: Sequence[float]
    theirs: Sequence[float]
    target: float | None = None
    unit: str = "GB/s"
    is_time: bool = False  #: less is better, and the target is an upper bound

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs)]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    def reaches(self, ratio: float) -> bool:
        return self.ratio <= ratio if self.is_time else self.ratio >= ratio


class Results(Table):
    """One set of measurements, which the docs show in full and the README as ratios alone."""

    def __init__(self, title: str, results: list[Result]) -> None:
        super().__init__(title)
        self.columns = ["", "tierfs", "baseline", "ratio", "target", "met"]
        self.results = results
        self.works = list(dict.fromkeys(it.work for it in results))
        self.steps = list(dict.fromkeys(it.step for it in results))

    def cells(self) -> list[list[str]]:
        lines = []
        for it in self.results:
            verdict = ["", ""]
            if it.target:
                bound = "at most" if it.is_time else "at least"
                verdict = [f"{bound} {it.target}", "yes" if it.reaches(it.target) else "**no**"]
            figures = (spread(it.ours), spread(it.theirs), f"**{it.ratio:.2f}**")
            lines.append([it.work, f"{it.step}, {it.unit}", *figures, *verdict])
        return lines

    def summary(self) -> Table:
        """Every ratio, with a row for each work and a column for each step. Losses are bold."""
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        for it in self.results:
            assert it.step not in rows[it.work], f"{it.work}: {it.step} was measured twice"
            rows[it.work][it.step] = f"{it.ratio:.2f}" if it.reaches(1) else f"**{it.ratio:.2f}**"
        table = Words(self.title, self.steps)
        for work, row in rows.items():
            table.say(work, *(row.get(step, "") for step in self.steps))
        return table


class Tables(Table):
    """Several tables in one block."""

    def __init__(self, *tables: Table) -> None:
        super().__init__(tables[0].title)
        self.tables = tables

    def markdown(self) -> str:
        return "\n".join(table.markdown() for table in self.tables)


def has_block(page: Path, name: str) -> bool:
    return f"<!-- bench:{name} -->" in page.read_text(encoding="utf-8")


def write_block(page: Path, name: str, text: str, create: bool) -> None:
    """Replaces what stands between a block's two markers, and leaves the rest of the page."""
    begin, end = f"<!-- bench:{name} -->\n", f"<!-- /bench:{name} -->"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    before, _, rest = old.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        if not create:
            return
        before, after = old + "\n" * bool(old), "\n"
    page.write_text(f"{before}{begin}\n{text}\n{end}{after}", encoding="utf-8")
