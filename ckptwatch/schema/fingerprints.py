"""Arithmetic on fingerprints, mostly those of many tensors at once."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from ckptwatch.schema.columns import NO_COUNT, StatsColumns
from ckptwatch.schema.stats import SKETCH_SIZE, TensorStats
from ckptwatch.schema.tables import StatsTable
from ckptwatch.util.names import kept_for_next_save, plain_name

_BATCH_VALUES = 1 << 15
"""So many values are worked on at once, which stay in the processor's cache."""


def sketch_of(stats: TensorStats | None) -> np.ndarray | None:
    """One tensor's fingerprint, in which distances and angles are about as in the tensor."""
    if stats is None or stats.sketch is None:
        return None
    return np.multiply(stats.sketch, stats.sketch_unit, dtype=np.float64)


def cosine(one: np.ndarray, other: np.ndarray) -> float:
    """Of two fingerprints, or 0 if one is zero. Unlike `TensorStats.cosine`, it holds for unlike norms."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(one @ other / np.linalg.norm(one) / np.linalg.norm(other)))


def distances(new: StatsColumns, old: StatsColumns) -> np.ndarray:
    """For each row, what `TensorStats.distance` gives, with NaN for None."""
    is_comparable = (new["shape"] == old["shape"]) & new.scanned & (new.non_finite + old.non_finite == 0)
    is_same = is_comparable & (new["digest"] == old["digest"]) & (new["dtype"] == old["dtype"])
    found = np.where(is_same, 0.0, np.nan)

    new_sketches = new["sketch"]
    old_sketches = old["sketch"]
    sizes = np.where(
        is_comparable & ~is_same & (new.sketch_sizes == old.sketch_sizes), new.sketch_sizes, NO_COUNT
    )
    units = np.maximum(new["sketch_unit"], old["sketch_unit"])
    new_factors = new["sketch_unit"] / units
    old_factors = old["sketch_unit"] / units
    for rows in _batches_of_one_size(sizes):
        differences = _stacked(new_sketches[rows], new_factors[rows])
        differences -= _stacked(old_sketches[rows], old_factors[rows])
        found[rows] = np.sqrt(np.einsum("ij,ij->i", differences, differences))
    with np.errstate(over="ignore"):
        return np.asarray(found * units)


def combined_fingerprint(weights: StatsTable) -> np.ndarray | None:
    """One fingerprint for all the weights, or None if one of them has none.

    It is the sum of their fingerprints. A hash of each weight's name rotates its fingerprint and picks its
    sign, so that like changes in different tensors don't add up.
    """
    sizes = weights.columns.sketch_sizes
    if not weights or sizes.min() == NO_COUNT:
        return None
    hashes = _hashes(weights)
    starts = hashes % SKETCH_SIZE
    factors = np.where(hashes >> 31, -1, 1) * weights.columns["sketch_unit"]
    sketches = weights.columns["sketch"]
    total = np.zeros(2 * SKETCH_SIZE)
    for rows in _batches_of_one_size(sizes):
        values = _stacked(sketches[rows], factors[rows])
        places = starts[rows, None] + np.arange(values.shape[1])
        total += np.bincount(places.ravel(), values.ravel(), len(total))
    return total[:SKETCH_SIZE] + total[SKETCH_SIZE:]


@kept_for_next_save
def _hashes(names: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(plain_name(name).encode(errors="replace")) for name in names], np.int64)


def _batches_of_one_size(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """The rows that have a fingerprint, a few at a time."""
    for size in set(sizes.tolist()) - {NO_COUNT}:
        rows = np.flatnonzero(sizes == size)
        count = _BATCH_VALUES // max(size, 1)
        for start in range(0, len(rows), count):
            yield rows[start : start + count]


def _stacked(sketches: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Fingerprints of one length as the rows of a matrix in float64, each multiplied by its factor."""
    matrix = np.concatenate(sketches.tolist(), dtype=np.float64).reshape(len(sketches), -1)
    if (factors != 1).any():
        matrix *= factors[:, None]
    return matrix
