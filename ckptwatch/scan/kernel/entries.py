"""What Python calls. Every argument is a 64-bit integer, and an array is given by its address."""

from __future__ import annotations

import numpy as np

from ckptwatch.scan.kernel import patterns, rows
from ckptwatch.scan.kernel.simd import array_at, square_root, summing
from ckptwatch.scan.layout import BLOCK, DETAIL, FORMAT, ROW, RUN, WORK


def add(work_at: int, format_at: int, runs_at: int, count: int, rows_at: int, details_at: int) -> int:
    """Add runs to their rows, which start as zeros. A row may stay open from one call to the next.

    With `details_at`, each row is a whole tensor, and is described when it ends.
    """
    work, form = array_at(work_at, 1, WORK)[0], array_at(format_at, 1, FORMAT)[0]
    runs, table = array_at(runs_at, count, RUN), array_at(form.table, 1 << 16, np.float32)
    for index in range(count):
        run = runs[index]
        row = array_at(rows_at, run.row + 1, ROW)[run.row]
        if not work.is_open:
            rows.open_row(work, row, form.decoder, form.detailed, run.row_size)
        rows.add_run(work, row, run, form, table)
        if row.added == run.row_size:
            rows.end_row(work, row, form.decoder, table, form.detailed)
            if details_at:
                edges, tallies = work.edges[: work.occupied], work.tallies[: work.occupied]
                detail = array_at(details_at, run.row + 1, DETAIL)[run.row]
                patterns.describe(row, work.sums, edges, tallies, form.grain, detail)
    return 0


def describe(format_at: int, row_at: int, sums_at: int, patterns_at: int, count: int, detail_at: int) -> int:
    """Describe a merged row. Its patterns are `count` edges and then as many tallies."""
    both, grain = array_at(patterns_at, 2 * count, np.float64), array_at(format_at, 1, FORMAT)[0].grain
    row, sums = array_at(row_at, 1, ROW)[0], array_at(sums_at, BLOCK, np.float64)
    patterns.describe(row, sums, both[:count], both[count:], grain, array_at(detail_at, 1, DETAIL)[0])
    return 0


def merge(a_at: int, a_count: int, b_at: int, b_count: int, out_at: int, room: int) -> int:
    """Merge two lists of patterns. Returns the length of the result."""
    a, b = array_at(a_at, 2 * a_count, np.float64), array_at(b_at, 2 * b_count, np.float64)
    out = array_at(out_at, 2 * room, np.float64)
    return patterns.merge(a[:a_count], a[a_count:], b[:b_count], b[b_count:], out[:room], out[room:])


def norms(spans_at: int, count: int, out_at: int, _fourth: int, _fifth: int, _sixth: int) -> int:
    """The L2 norms of `count` float32 arrays, each of which is given by its address and its length."""
    spans = array_at(spans_at, 2 * count, np.int64)
    out = array_at(out_at, count, np.float64)
    for index in range(count):
        values = array_at(spans[2 * index], spans[2 * index + 1], np.float32)
        out[index] = square_root(_sum_of_squares(values))
    return 0


def weigh(values_at: int, is_integer: int, count: int, length: int, weights_at: int, out_at: int) -> int:
    """The weighted sums of `count` rows of float32 or int64 values, and after them the L2 norm of all.

    The sums are made in float64 and rounded to float32, so that the order of the additions doesn't show.
    """
    weights = array_at(weights_at, length, np.float32)
    out = array_at(out_at, count + 1, np.float64)
    if is_integer:
        _weigh_rows(array_at(values_at, count * length, np.int64), weights, out)
    else:
        _weigh_rows(array_at(values_at, count * length, np.float32), weights, out)
    return 0


@summing
def _weigh_rows(values: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    length = len(weights)
    squares = 0.0
    for number in range(len(out) - 1):
        row = values[number * length : (number + 1) * length]
        total = 0.0
        for index in range(length):
            value = np.float64(row[index])
            total += value * weights[index]
            squares += value * value
        out[number] = np.float32(total)
    out[-1] = square_root(squares)


@summing
def _sum_of_squares(values: np.ndarray) -> np.float32:
    """In float32, so that it overflows where torch's does."""
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total
