"""What Python calls. The arguments are those of `kernel.entries`, so an array is given by its address."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

from ckptwatch.scan.layout import BLOCK, DETAIL, FORMAT, ROW, RUN, WORK
from ckptwatch.scan.numpy_backend import patterns
from ckptwatch.scan.numpy_backend.rows import Decoder, RowWriter


def add(work_at: int, format_at: int, runs_at: int, count: int, rows_at: int, details_at: int) -> int:
    """Add runs to their rows, which start as zeros. A row may stay open from one call to the next.

    With `details_at`, each row is a whole tensor, and is described when it ends.
    """
    work = _record_at(work_at, WORK)
    form = _record_at(format_at, FORMAT)
    decoder = Decoder.of(int(form["decoder"]), lambda size: _array_at(int(form["table"]), size, np.float32))
    writer = RowWriter(work, decoder, bool(form["detailed"]))
    with np.errstate(all="ignore"):
        for address, size, position, index, row_size in _array_at(runs_at, count, RUN).tolist():
            row = _record_at(rows_at + index * ROW.itemsize, ROW)
            writer.add(row, _array_at(address, size, decoder.raw), position)
            if row["added"] < row_size:
                continue
            found = writer.end()
            if details_at:
                detail = _record_at(details_at + index * DETAIL.itemsize, DETAIL)
                patterns.describe(row, work["sums"], found, form["grain"], detail)
        writer.flush()
    return 0


def describe(format_at: int, row_at: int, sums_at: int, patterns_at: int, count: int, detail_at: int) -> int:
    """Describe a merged row. Its patterns are `count` edges and then as many tallies."""
    row = _record_at(row_at, ROW)
    sums = _array_at(sums_at, BLOCK, np.float64)
    grain = _record_at(format_at, FORMAT)["grain"]
    with np.errstate(all="ignore"):
        patterns.describe(row, sums, _patterns_at(patterns_at, count), grain, _record_at(detail_at, DETAIL))
    return 0


def merge(a_at: int, a_count: int, b_at: int, b_count: int, out_at: int, room: int) -> int:
    """Merge two lists of patterns. Returns the length of the result."""
    edges, tallies = np.concatenate([_patterns_at(a_at, a_count), _patterns_at(b_at, b_count)], axis=1)
    distinct, places = np.unique(edges, return_inverse=True)
    _patterns_at(out_at, room)[:, : len(distinct)] = distinct, np.bincount(places, tallies)
    return len(distinct)


def weigh(values_at: int, is_integer: int, count: int, length: int, weights_at: int, out_at: int) -> int:
    """The weighted sums of `count` rows, rounded to float32, and after them the L2 norm of all values."""
    values = _array_at(values_at, count * length, np.int64 if is_integer else np.float32).astype(np.float64)
    weights = _array_at(weights_at, length, np.float32).astype(np.float64)
    out = _array_at(out_at, count + 1, np.float64)
    with np.errstate(all="ignore"):  # `einsum` wakes no threads, which would compete with torch's.
        out[:count] = np.einsum("ij,j", values.reshape(count, length), weights).astype(np.float32)
        out[count] = np.sqrt(np.einsum("i,i", values, values))
    return 0


def _array_at(address: int, count: int, dtype: DTypeLike) -> np.ndarray:
    """An array over memory that someone else owns."""
    if not count:  # An empty tensor may have no address.
        return np.empty(0, dtype)
    size = count * np.dtype(dtype).itemsize
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def _record_at(address: int, dtype: np.dtype) -> np.void:
    return _array_at(address, 1, dtype)[0]


def _patterns_at(address: int, count: int) -> np.ndarray:
    return _array_at(address, 2 * count, np.float64).reshape(2, count)
