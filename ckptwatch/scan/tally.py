"""Partial statistics that merge, and the step from them to finished records."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptwatch.dtypes import DTYPES, DType
from ckptwatch.scan import kernel as k
from ckptwatch.stats import BINS, QUANTILES, SKETCH_SIZE, TensorStats

Header = tuple[str, tuple[int, ...], str, int]
"""The name, shape, dtype and numel of a tensor."""

_DECODERS = {
    "float32": k.FLOAT32,
    "bfloat16": k.BFLOAT16,
    "float16": k.FLOAT16,
    "float64": k.FLOAT64,
    "int32": k.INT32,
    "uint32": k.UINT32,
    "int64": k.INT64,
    "uint64": k.UINT64,
}
_NO_TABLE = np.empty(0, np.float32)


def pattern_table() -> np.ndarray:
    """Working memory for `Tally.of`, for one thread."""
    return np.zeros(k.PATTERNS, np.uint32)


@dataclass
class Tally:
    """One row per part of a tensor, or per small tensor. The kernel names the columns."""

    dtype: str
    reals: np.ndarray
    counts: np.ndarray
    sketches: np.ndarray
    edges: np.ndarray
    tallies: np.ndarray
    bounds: np.ndarray
    """Row r has the patterns `bounds[r]:bounds[r + 1]` of `edges` and `tallies`."""
    integer_extremes: np.ndarray | None = None
    """For 64-bit integers, which float64 would round."""

    @classmethod
    def of(
        cls,
        raw: np.ndarray,
        dtype: DType,
        runs: np.ndarray,
        parts: np.ndarray,
        detailed: bool,
        dense: np.ndarray,
    ) -> Tally:
        """Scan `raw`; see `kernel.tally_parts`. A complex value counts as its two real parts."""
        if dtype.kind == "complex":
            dtype, runs = DTYPES[f"float{dtype.bits // 2}"], runs * 2
            raw = raw.view(dtype.raw)
        rows = len(parts) - 1
        room = min(len(raw), rows * k.PATTERNS) if detailed else 0
        tally = cls(
            dtype.name,
            np.zeros((rows, 7)),
            np.zeros((rows, 6), np.int64),
            np.empty((rows, SKETCH_SIZE if detailed else 0)),
            np.empty(room),
            np.empty(room, np.int64),
            np.zeros(rows + 1, np.int64),
        )
        decoder = _DECODERS.get(dtype.name, k.TABLE8 if dtype.bits == 8 else k.TABLE16)
        table = dtype.table if decoder in (k.TABLE8, k.TABLE16) else _NO_TABLE
        shift = 45 if decoder >= k.FLOAT64 else 13 if decoder == k.FLOAT16 else 16
        data = raw.view(np.uint8) if raw.flags.writeable else raw.copy().view(np.uint8)
        k.compiled()[0](data, decoder, table, shift, runs, parts, k.KEYS, k.SIGNS, dense, *tally._arrays())
        tally.edges, tally.tallies = (
            tally.edges[: tally.bounds[-1]].copy(),
            tally.tallies[: tally.bounds[-1]].copy(),
        )
        if decoder >= k.INT64 and len(raw):
            starts = runs[parts[:-1], 0]
            tally.integer_extremes = np.stack(
                [f.reduceat(raw, starts) for f in (np.minimum, np.maximum)], axis=1
            )
        return tally

    @property
    def count(self) -> int:
        """How many values went in."""
        return int(self.counts[:, : k.ZEROS].sum())

    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.reals, self.counts, self.sketches, self.edges, self.tallies, self.bounds

    @classmethod
    def merged(cls, pieces: Sequence[Tally]) -> Tally:
        """One row for all the rows of `pieces`, which are disjoint parts of one tensor."""
        if len(pieces) == 1 and len(pieces[0].counts) == 1:
            return pieces[0]
        reals, counts, sketches, edges, tallies, _ = map(
            np.concatenate, zip(*map(cls._arrays, pieces), strict=True)
        )
        total = counts.sum(axis=0, keepdims=True)  # The digests wrap around, as they should.
        total[0, k.USED_BITS] = np.bitwise_or.reduce(counts[:, k.USED_BITS])
        unit = reals[:, k.UNIT].max()
        sketch = (sketches * (reals[:, k.UNIT] / unit)[:, None]).sum(axis=0, keepdims=True)
        edges, where = np.unique(edges, return_inverse=True)
        tallies = np.bincount(where, tallies, len(edges)).astype(np.int64)
        moments = _merged_moments(reals, counts[:, k.FINITE], unit)
        tally = cls(
            pieces[0].dtype, moments, total, sketch, edges, tallies, np.array([0, len(edges)], np.int64)
        )
        if exact := [piece.integer_extremes for piece in pieces if piece.integer_extremes is not None]:
            extremes = np.concatenate(exact)
            tally.integer_extremes = np.array([[extremes.min(), extremes.max()]], extremes.dtype)
        return tally

    def finish(self, headers: Sequence[Header]) -> list[TensorStats]:
        """The record of each row, which must cover a whole tensor."""
        return [
            TensorStats(*header, *counts, *(values if finite else (None,) * 6), *rest)
            for header, counts, finite, values, rest in zip(
                headers,
                self.counts[:, k.NAN : k.ZEROS + 1].tolist(),
                self.counts[:, k.FINITE].tolist(),
                zip(*self._extremes(), *self._moments(), strict=True),
                zip(*self._bits(), *self._details(), strict=True),
                strict=True,
            )
        ]

    def _extremes(self) -> list[Any]:
        extremes = self.reals[:, k.LOWEST :] if self.integer_extremes is None else self.integer_extremes
        if self.integer_extremes is None and DTYPES[self.dtype].kind != "float":
            extremes = extremes.astype(np.int64)
        return list(extremes.T.tolist())

    def _moments(self) -> list[list[Any]]:
        unit, origin, total, squares, magnitudes = self.reals[:, : k.LOWEST].T
        n = np.maximum(self.counts[:, k.FINITE], 1)
        mean, std = origin + total / n, np.sqrt(np.maximum(squares - total * total / n, 0) / n)
        with np.errstate(over="ignore", under="ignore"):
            l2 = (np.hypot(mean, std) * np.sqrt(n) * unit).tolist()
            columns = [(column * unit).tolist() for column in (mean, std, magnitudes / n)]
        return [*columns, [value if value < math.inf else None for value in l2]]

    def _bits(self) -> list[list[Any]]:
        digests = [f"{digest:016x}" for digest in self.counts[:, k.DIGEST].astype(np.uint64).tolist()]
        if DTYPES[self.dtype].kind != "float":
            return [digests, [None] * len(digests)]
        width = 52 if self.dtype == "float64" else 23
        used = self.counts[:, k.USED_BITS] | (1 << width)
        return [digests, (width - np.log2(used & -used).astype(np.int64)).tolist()]

    def _details(self) -> list[list[Any]]:
        rows = len(self.counts)
        if not self.sketches.shape[1]:
            return []
        dtype = DTYPES[self.dtype]
        grain = 1.0 if dtype.kind != "float" else math.inf if dtype.bits <= 16 else 0.0
        quantiles, histograms, bulk = (
            np.zeros((rows, len(QUANTILES))),
            np.zeros((rows, BINS), np.int64),
            np.zeros(rows),
        )
        k.compiled()[1](*self._arrays(), grain, quantiles, histograms, bulk)
        exponents = np.frexp(np.abs(self.reals[:, k.LOWEST :]).max(axis=1))[1]
        units = np.ldexp(1.0, np.clip(exponents, -1000, 1000))
        sizes = np.minimum(self.counts[:, : k.ZEROS].sum(axis=1), SKETCH_SIZE).tolist()
        scaled = (self.sketches[:, : max(sizes)] * (self.reals[:, k.UNIT] / units)[:, None]).astype(
            np.float32
        )
        finite = self.counts[:, k.FINITE].tolist()
        return [
            [tuple(row) if n else None for row, n in zip(quantiles.tolist(), finite, strict=True)],
            [value if n else None for value, n in zip(bulk.tolist(), finite, strict=True)],
            units.tolist(),
            [row[:size].copy() for row, size in zip(scaled, sizes, strict=True)],
            list(histograms),
        ]


def _merged_moments(reals: np.ndarray, finite: np.ndarray, unit: float) -> np.ndarray:
    """Restate every row's sums about the first row's origin."""
    reals, n = reals[finite > 0], finite[finite > 0]
    if not len(n):
        return np.array([[unit, 0, 0, 0, 0, 0, 0]], np.float64)
    ratio = reals[:, k.UNIT] / unit
    origins, totals, squares = (
        reals[:, k.ORIGIN] * ratio,
        reals[:, k.SUM] * ratio,
        reals[:, k.SQUARES] * ratio**2,
    )
    offsets = origins - origins[0] + totals / n
    # The new origin is the mean, so a long tensor that starts with an outlier loses no precision.
    origin = origins[0] + offsets @ n / n.sum()
    offsets -= origin - origins[0]
    spread = (squares - totals**2 / n).sum() + offsets**2 @ n
    extremes = reals[:, k.LOWEST].min(), reals[:, k.HIGHEST].max()
    return np.array([[unit, origin, offsets @ n, spread, reals[:, k.MAGNITUDES] @ ratio, *extremes]])
