"""What Python calls. Every argument is a 64-bit integer, and an array is given by its address."""

from __future__ import annotations

import numpy as np

from ckptwatch.scan.kernel import patterns, rows
from ckptwatch.scan.kernel.simd import array_at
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
