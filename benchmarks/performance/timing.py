"""Interleaved repeats, and the lines of the result."""

import gc
import statistics
import time
from dataclasses import dataclass


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def in_turns(names, repeat):
    """The order flips each time, so that no contestant always follows the same other."""
    return list(names)[:: -1 if repeat % 2 else 1]


def medians(functions, repeats):
    times = {name: [] for name in functions}
    for repeat in range(repeats):
        for name in in_turns(functions, repeat):
            gc.collect()
            times[name].append(seconds(functions[name]))
    return {name: statistics.median(values) for name, values in times.items()}


@dataclass(frozen=True)
class Line:
    """One line of a table. Without a `must` it is only reported."""

    label: str
    must: float | None = None
    aim: float | None = None
    unit: str = "×"
    is_speedup: bool = False

    def goal(self, limit):
        return "" if limit is None else f"{'≥' if self.is_speedup else '≤'} {limit:g}{self.unit}"


@dataclass(frozen=True)
class Cell:
    line: Line
    value: float
    detail: str = ""

    @property
    def is_miss(self):
        must = self.line.must
        return must is not None and (self.value < must if self.line.is_speedup else self.value > must)

    def __str__(self):
        digits = 0 if self.value >= 10 else 3 if abs(self.value - 1) < 0.02 else 2 if self.value < 2 else 1
        figure = f"{self.value:.{digits}f}{self.line.unit}"
        return f"{f'**{figure}**' if self.is_miss else figure} {self.detail and f'({self.detail})'}".strip()


def ratio(line, numerator, denominator):
    scale, unit = (1e3, "ms") if max(numerator, denominator) < 1 else (1, "s")
    detail = f"{numerator * scale:.3g} / {denominator * scale:.3g} {unit}"
    return Cell(line, numerator / denominator, detail)
