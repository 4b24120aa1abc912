"""Call the kernel, merge the parts of a tensor, and turn the kernel's rows into finished statistics.

A row (`layout.ROW`) holds the counts, sums and extremes of one tensor, or of one part of a tensor.
"""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ckptwatch.scan import backends, layout
from ckptwatch.scan.layout import BLOCK, DETAIL, ROW, WORK
from ckptwatch.scan.runs import Runs, address_of
from ckptwatch.schema.columns import NO_COUNT, Fields, StatsColumns, blank_fields, objects
from ckptwatch.schema.dtypes import DTYPES, DType
from ckptwatch.schema.stats import TensorStats

_ADDITIVE_FIELDS = ("added", "finite", "nan", "inf", "zeros", "digest")
_COMPLEX_RUN_FACTORS = (1, 2, 2, 1, 2)
"""A complex value counts as two real ones, which doubles a run's count, position and row size."""


class Header(NamedTuple):
    """The fields of `TensorStats` that are known without a scan."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    numel: int


class _KernelFormat(NamedTuple):
    """A `layout.FORMAT`, which tells the kernel how to decode a dtype."""

    address: int
    arrays: tuple[np.ndarray, ...]
    """These keep the memory behind the address alive."""


@functools.cache
def _kernel_format(dtype: DType, detailed: bool) -> _KernelFormat:
    """Keep the result while the kernel uses it. Of two threads that ask at once, one is not cached."""
    # Types without a decoder of their own are looked up in a table of all their bit patterns.
    by_table = layout.TABLE8 if dtype.bits == 8 else layout.TABLE16
    decoder = getattr(layout, dtype.name.upper(), by_table)
    table = np.empty(0)
    if dtype.bits <= 16 and decoder != layout.BFLOAT16:
        table = dtype.table
    if dtype.kind != "float":
        grain = 1.0  # The values are whole numbers.
    elif dtype.bits <= 16:
        grain = math.inf  # Each pattern is a single value.
    else:
        grain = 0.0  # A pattern covers a continuous range.
    record = np.array([(decoder, dtype.itemsize, address_of(table), grain, detailed)], layout.FORMAT)
    return _KernelFormat(address_of(record), (record, table))


def working_memory() -> np.ndarray:
    """A `layout.WORK` for one thread. It is mapped, since the heap would clear all of it in advance."""
    work = np.frombuffer(mmap.mmap(-1, WORK.itemsize, access=mmap.ACCESS_COPY), WORK)
    work["keys"] = layout.KEYS
    work["signs"] = layout.SIGNS
    return work


class Rows:
    """The rows that the kernel fills for tensors of one type. Threads may fill different rows at once."""

    def __init__(self, dtype: DType, detailed: bool, count: int, details: np.ndarray | None) -> None:
        self._is_complex = dtype.kind == "complex"
        self._dtype = DTYPES[f"float{dtype.bits // 2}"] if self._is_complex else dtype
        self._detailed = detailed
        self._rows = np.zeros(count, ROW)
        self._details = details
        self._format = _kernel_format(self._dtype, detailed)
        self._rows_address = address_of(self._rows)
        self._details_address = 0 if details is None else address_of(details)

    @classmethod
    def for_tensors(cls, dtype: DType, detailed: bool, count: int) -> Rows:
        """A row for each of `count` whole tensors. Get the results with `fields`."""
        return cls(dtype, detailed, count, np.empty(count, DETAIL) if detailed else None)

    @classmethod
    def for_part(cls, dtype: DType, detailed: bool) -> Rows:
        """A single row for a part of a tensor. Get the result with `tally`."""
        return cls(dtype, detailed, 1, None)

    def add(self, backend: backends.Backend, work: np.ndarray, runs: Runs) -> None:
        """Scan the values of `runs`. A row's runs must follow each other, on one thread and backend."""
        table = np.array(runs, np.int64, order="C")
        if self._is_complex:
            table *= _COMPLEX_RUN_FACTORS
        backend.add(
            address_of(work),
            self._format.address,
            address_of(table),
            len(table),
            self._rows_address,
            self._details_address,
        )

    def fields(self, keeps_arrays: bool) -> Fields:
        """What the scan has found, without the fields of a `Header`."""
        return _fields_of(self._dtype, self._rows, self._details, keeps_arrays)

    def tally(self, work: np.ndarray) -> Tally:
        """The result for the part that has just been added, whose details are still in `work`."""
        if not self._detailed:
            return Tally(self._dtype.name, self._rows, None, np.empty((2, 0)))
        occupied = work["occupied"][0]
        patterns = np.array([work["edges"][0, :occupied], work["tallies"][0, :occupied]])
        return Tally(self._dtype.name, self._rows, work["sums"][0, :BLOCK].copy(), patterns)


@dataclass
class Tally:
    """The statistics of a part of a tensor, in a form that can be merged and sent to another rank."""

    dtype: str
    row: np.ndarray
    """One `layout.ROW`."""
    sketch: np.ndarray | None
    """The sums of the fingerprint, in the row's unit. It is None if the scan was not detailed."""
    patterns: np.ndarray
    """Two rows: for each bit pattern that occurs, its value nearest to zero, and how often it occurs."""

    @property
    def count(self) -> int:
        """How many real values went in."""
        return int(self.row["added"][0])

    @classmethod
    def merged(cls, parts: Sequence[Tally]) -> Tally:
        """The tally of several parts of one tensor, which must not overlap."""
        if len(parts) == 1:
            return parts[0]
        rows = np.frombuffer(b"".join(part.row.tobytes() for part in parts), ROW)
        row = _merged_row(rows)
        sketch = None
        sketches = [part.sketch for part in parts if part.sketch is not None]
        if sketches:
            to_common_unit = rows["unit"] / row["unit"]
            sketch = (np.array(sketches) * to_common_unit[:, None]).sum(axis=0)
        patterns = functools.reduce(_merged_patterns, [part.patterns for part in parts])
        return cls(parts[0].dtype, row, sketch, patterns)

    def finish(self, header: Header) -> TensorStats:
        """The record of the tensor, which this tally must cover wholly."""
        stats = StatsColumns(blank_fields(1) | self.fields(keeps_arrays=True)).record(0)
        return replace(stats, name=header.name, shape=header.shape, dtype=header.dtype, numel=header.numel)

    def fields(self, keeps_arrays: bool) -> Fields:
        """The same as `Rows.fields`, for the one tensor that this tally covers wholly."""
        dtype = DTYPES[self.dtype]
        detail = None
        if self.sketch is not None:
            detail = np.empty(1, DETAIL)
            form = _kernel_format(dtype, True)
            backends.chooser.current().describe(
                form.address,
                address_of(self.row),
                address_of(self.sketch),
                address_of(self.patterns),
                self.patterns.shape[1],
                address_of(detail),
            )
        return _fields_of(dtype, self.row, detail, keeps_arrays)


def _merged_patterns(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = np.empty((2, a.shape[1] + b.shape[1]))
    count = backends.chooser.current().merge(
        address_of(a), a.shape[1], address_of(b), b.shape[1], address_of(out), out.shape[1]
    )
    return out[:, :count].copy()


def _merged_row(rows: np.ndarray) -> np.ndarray:
    row = np.zeros(1, ROW)
    for name in _ADDITIVE_FIELDS:
        row[name] = rows[name].sum()  # The digests wrap around, as they should.
    unit = rows["unit"].max()
    row["unit"] = unit
    rows = rows[rows["finite"] > 0]
    if not len(rows):
        return row
    row["used_bits"] = np.bitwise_or.reduce(rows["used_bits"])
    for name in ("lowest", "lowest_integer"):
        row[name] = rows[name].min()
    for name in ("highest", "highest_integer"):
        row[name] = rows[name].max()

    # Each part's sums are in its own unit and about its own origin. The merged sums are about the merged
    # mean. Means are taken relative to the first origin, so that a nearly constant tensor loses no digits.
    counts = rows["finite"]
    to_common_unit = rows["unit"] / unit
    origins = rows["origin"] * to_common_unit
    totals = rows["total"] * to_common_unit
    means = origins - origins[0] + totals / counts
    origin = origins[0] + (means * counts).sum() / counts.sum()
    means -= origin - origins[0]
    squares_about_own_mean = rows["squares"] * to_common_unit**2 - totals**2 / counts
    row["origin"] = origin
    row["total"] = (means * counts).sum()
    row["squares"] = (squares_about_own_mean + means**2 * counts).sum()
    row["magnitudes"] = (rows["magnitudes"] * to_common_unit).sum()
    return row


def _fields_of(dtype: DType, rows: np.ndarray, details: np.ndarray | None, keeps_arrays: bool) -> Fields:
    fields = _extremes(dtype, rows) | _moments(rows)
    if details is not None:
        fields["quantiles"] = details["quantiles"]
        fields["bulk_max"] = details["bulk"]
    has_no_finite_value = rows["finite"] == 0
    for column in fields.values():
        column[has_no_finite_value] = None  # Among floats, this becomes NaN.

    for name in ("nan", "inf", "zeros"):
        fields[name] = rows[name]
    fields["digest"] = objects(rows["digest"].astype(">u8").tobytes().hex(" ", 8).split())
    fields["mantissa_bits"] = _mantissa_bits(dtype, rows)
    if details is not None:
        fields["sketch_unit"] = details["sketch_unit"]
    if details is not None and keeps_arrays:
        fields["sketch"] = _sketches(details["sketch"], np.minimum(rows["added"], BLOCK))
        fields["histogram"] = np.fromiter(details["histogram"].copy(), object, len(rows))
    return fields


def _sketches(padded: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each fingerprint, cut to its size. Those of one size are copied at once."""
    sketches = np.empty(len(sizes), object)
    for size in set(sizes.tolist()):
        rows = np.flatnonzero(sizes == size)
        sketches[rows] = np.fromiter(padded[rows, :size], object, len(rows))
    return sketches


def _extremes(dtype: DType, rows: np.ndarray) -> Fields:
    """The columns `min` and `max`. Those of integers are integers, with all their 64 bits."""
    if dtype.kind == "float":
        return {"min": rows["lowest"].astype(object), "max": rows["highest"].astype(object)}
    if dtype.bits < 64:
        return {
            "min": rows["lowest"].astype(np.int64).astype(object),
            "max": rows["highest"].astype(np.int64).astype(object),
        }
    bias = 2**63 if dtype.name == "uint64" else 0  # The kernel shifts these into the signed range.
    return {
        "min": rows["lowest_integer"].astype(object) + bias,
        "max": rows["highest_integer"].astype(object) + bias,
    }


def _moments(rows: np.ndarray) -> Fields:
    """The columns `mean`, `std`, `abs_mean` and `l2`."""
    unit = rows["unit"]
    total = rows["total"]
    count = np.maximum(rows["finite"], 1)
    with np.errstate(over="ignore", under="ignore"):
        mean = rows["origin"] + total / count
        variance = np.maximum(rows["squares"] - total * total / count, 0) / count
        std = np.sqrt(variance)
        l2 = np.hypot(mean, std) * np.sqrt(count) * unit
        return {
            "mean": mean * unit,
            "std": std * unit,
            "abs_mean": rows["magnitudes"] / count * unit,
            "l2": np.where(l2 < math.inf, l2, np.nan),
        }


def _mantissa_bits(dtype: DType, rows: np.ndarray) -> np.ndarray:
    if dtype.kind != "float":
        return np.full(len(rows), NO_COUNT)
    width = DTYPES["float64" if dtype.bits == 64 else "float32"].mantissa  # The kernel widens other floats.
    bits = rows["used_bits"] | 1 << width  # With the implicit leading bit, there is always a lowest one.
    trailing_zeros = np.frexp(bits & -bits)[1] - 1
    return np.asarray(width - trailing_zeros)
