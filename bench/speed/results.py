"""Measurements, the ratios between them, and the table that shows both."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from pydantic import TypeAdapter


@dataclass(frozen=True)
class Series:
    side: str
    values: list[float]  # one a round

    @property
    def median(self) -> float:
        return median(self.values)


@dataclass(frozen=True)
class Line:
    """The goal bounds the ratio, or our own value where nothing is compared."""

    work: str
    unit: str
    ours: Series
    theirs: Series | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        """Round by round, so that a slow minute touches both sides of a ratio."""
        if self.theirs is None:
            return []
        pairs = zip(self.ours.values, self.theirs.values, strict=True)
        return [ours / theirs if theirs else math.inf for ours, theirs in pairs]

    @property
    def verdict(self) -> str:
        value, times = (median(self.ratios), "×") if self.theirs else (self.ours.median, "")
        if self.at_least is not None:
            return f"≥ {self.at_least:g}{times}: {'met' if value >= self.at_least else 'missed'}"
        if self.at_most is not None:
            return f"≤ {self.at_most:g}{times}: {'met' if value <= self.at_most else 'missed'}"
        return ""


@dataclass(frozen=True)
class Report:
    lines: list[Line]
    notes: list[str]

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(TypeAdapter(Report).dump_json(self, indent=1))

    @staticmethod
    def load(file: Path) -> "Report":
        return TypeAdapter(Report).validate_json(file.read_bytes())


class Samples:
    def __init__(self) -> None:
        self._values: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, side: str, **measures: float) -> None:
        for measure, value in measures.items():
            self._values[side, measure].append(value)

    def of(self, side: str, measure: str) -> Series:
        return Series(side, self._values[side, measure])


def spread(values: Sequence[float], ratio: bool = False) -> str:
    """The median, then the range."""
    middle = median(values)
    places = 2 if ratio else 0 if middle >= 100 else 1 if middle >= 10 else 2
    text = f"{middle:,.{places}f}{'×' * ratio}"
    if len(values) == 1:
        return text
    return f"{text} ({min(values):,.{places}f} to {max(values):,.{places}f})"


def markdown(reports: Iterable[Report]) -> str:
    rows = [["Work", "Unit", "denoised", "Against", "Ratio", "Goal"], ["---"] * 6]
    notes = []
    for report in reports:
        rows += map(_cells, report.lines)
        notes += report.notes
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([table, "", *(f"- {note}" for note in dict.fromkeys(notes))]).rstrip()


def _cells(line: Line) -> list[str]:
    ours, theirs = line.ours, line.theirs
    label = "" if ours.side == "denoised" else f"{ours.side}: "
    return [
        line.work,
        line.unit,
        label + spread(ours.values),
        f"{theirs.side}: {spread(theirs.values)}" if theirs else "",
        spread(line.ratios, ratio=True) if theirs else "",
        line.verdict,
    ]
