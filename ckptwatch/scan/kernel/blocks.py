"""Add one block of values to the open row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from ckptwatch.scan.kernel import simd
from ckptwatch.scan.kernel.simd import array_at, convert, inline, load, summing, view
from ckptwatch.scan.layout import BLOCK, LANES, OFFSETS, splitmix

u16, u32, u64 = np.uint16, np.uint32, np.uint64
mix = inline(splitmix)
SMALLEST_UNIT = 2.0**-1000
WORDS = LANES // 2


@inline
def placement(block: int) -> tuple[int, int]:
    """A block's rotation, and where its signs start."""
    if block == 0:
        return 0, 0
    hashed = mix(u64(block))
    return np.int64(hashed & u64(BLOCK - 1)), BLOCK + np.int64((hashed >> u64(10)) & u64(OFFSETS - 1))  # type: ignore[return-value]


@inline
def keyed(data: Any, keys: Any) -> Any:
    """Each 32-bit word times its key, in 64 bits."""
    pairs, factors = view(data, u64), view(keys, u64)
    return (pairs & 0xFFFFFFFF) * (factors & 0xFFFFFFFF) + (pairs >> 32) * (factors >> 32)


@inline
def weight_of(block: int) -> Any:
    """The factor of a block's part of the digest."""
    return mix(~u64(block)) | u64(1)


@inline
def digest_of(words: ndarray, keys: ndarray) -> Any:
    total = view(load(keys, 0, WORDS), u64) & 0
    for j in range(0, len(words), WORDS):
        total = total + keyed(load(words, j, WORDS), load(keys, j, WORDS))
    return simd.lane_sum(total)


@inline
def add_to_sketch(sums: ndarray, lane: int, values: Any) -> None:
    simd.store(sums, lane & (BLOCK - 1), load(sums, lane & (BLOCK - 1), LANES) + values)


@inline
def _deviation(value: Any, factor: float, origin: float) -> float:
    """Apart from `_sums`, so that its sums cannot be regrouped across the subtraction."""
    return np.float64(value) * factor - origin


@inline
def _magnitude(value: Any, factor: float) -> float:
    return abs(np.float64(value) * factor)


@summing
def _sums(values: ndarray, factor: float, origin: float) -> tuple[float, float, float]:
    total = squares = magnitudes = 0.0
    for j in range(len(values)):
        deviation = _deviation(values[j], factor, origin)
        total += deviation
        squares += deviation * deviation
        magnitudes += _magnitude(values[j], factor)
    return total, squares, magnitudes


@inline
def _add_moments(values: ndarray, factor: float, row: Any) -> None:
    """The origin follows the mean. Far from it, the squares would cancel and leave only rounding errors."""
    if row.finite == 0:
        row.origin = values[0] * factor
    total, squares, magnitudes = _sums(values, factor, row.origin)
    row.finite += len(values)
    total += row.total
    origin = row.origin + total / row.finite
    move = origin - row.origin
    row.origin, row.total = origin, total - move * row.finite
    row.squares += squares - move * (total + row.total)
    row.magnitudes += magnitudes


@inline
def unit_above(magnitude: float) -> float:
    """The next power of two, within 2^±1000."""
    exponent = min(max(int(np.float64(magnitude).view(np.int64) >> 52) + 1, 23), 2023)
    return np.int64(exponent << 52).view(np.float64)


@inline
def _raise_unit(largest: float, work: Any, row: Any) -> None:
    """Count in a unit near the largest magnitude, so that squares neither overflow nor vanish."""
    unit = unit_above(largest)
    if unit > row.unit:
        ratio, row.unit = row.unit / unit, unit
        row.origin, row.total, row.magnitudes = row.origin * ratio, row.total * ratio, row.magnitudes * ratio
        row.squares *= ratio * ratio
        for j in range(len(work.sums)):
            work.sums[j] *= ratio


def _adder(signed: Any, unsigned: Any, real: Any) -> Callable[..., None]:
    """The function that adds a block of float32, or of float64."""
    top = np.dtype(real).itemsize * 8 - 1
    mask, infinity = signed(np.iinfo(signed).max), real(np.inf).view(signed)
    is_narrow = real is np.float32

    @inline
    def add_details(values: ndarray, factor: float, lane: int, job: Any, work: Any) -> None:
        block, shift, ahead = job
        rotation, offset = placement(block)
        bits, signs = array_at(values.ctypes.data, len(values), unsigned), work.signs[offset + lane :]
        whole, dense = len(values) & -LANES, work.dense
        for j in range(0, whole, LANES):
            simd.prefetch(ahead + 4 * j)
            flipped = load(bits, j, LANES) ^ (convert(load(signs, j, LANES), unsigned) << top - 15)
            add_to_sketch(work.sums, rotation + lane + j, convert(view(flipped, real), np.float64) * factor)
            for each in range(LANES):
                dense[u64(bits[u64(j + each)]) >> u64(shift)] += u32(1)
        for j in range(whole, len(values)):
            work.sums[(rotation + lane + j) & (BLOCK - 1)] += values[j] * (-factor if signs[j] else factor)
            dense[u64(bits[j]) >> u64(shift)] += u32(1)

    @inline
    def count_zeros(bits: ndarray, row: Any) -> Any:
        """Returns a bound on the other magnitudes, from below."""
        least, zeros = unsigned(mask), signed(0)
        for j in range(len(bits)):
            magnitude = signed(bits[j] & mask)
            least = min(least, unsigned(magnitude - 1))  # Zero wraps around, and so doesn't count.
            zeros = signed(zeros + (magnitude == 0))
        row.zeros += zeros
        return signed(least)

    @inline
    def add_finite(values: ndarray, lane: int, job: Any, work: Any, row: Any) -> bool:
        """False, with nothing added, if a value is not finite."""
        bits = array_at(values.ctypes.data, len(values), signed)
        most, farthest, least, used = signed(~mask), unsigned(0), mask, signed(0)
        for j in range(len(bits)):
            most, farthest = max(most, bits[j]), max(farthest, unsigned(bits[j]))
            least, used = min(least, signed(bits[j] & mask)), signed(used | bits[j])
        # Keys, ordered as the floats are. Where a sign is absent, the least magnitude is that extreme.
        low, high = ~(signed(farthest) & mask) if used < 0 else least, most if most >= 0 else ~least
        if high >= infinity or low <= ~infinity:
            return False
        work.low_key, work.high_key = min(work.low_key, low), max(work.high_key, high)
        work.least = min(work.least, least or count_zeros(bits, row))
        row.used_bits |= used
        if not is_narrow:
            _raise_unit(np.int64(max(high, ~low)).view(np.float64), work, row)
        factor = 1.0 if is_narrow else 1.0 / row.unit
        if not job[1]:
            for line in range(0, 4 * len(values), 64):
                simd.prefetch(job[2] + line)
        _add_moments(values, factor, row)
        if job[1]:
            add_details(values, factor, lane, job, work)
        return True

    @inline
    def add(values: ndarray, lane: int, job: Any, work: Any, row: Any) -> None:
        """`job` is the block's index, the shift from bits to pattern or 0, and the address to read next."""
        start, stop = 0, len(values)
        while start < len(values):
            if add_finite(values[start:stop], lane + start, job, work, row):
                start = stop
            while start < len(values) and not abs(values[start]) < math.inf:
                row.nan += values[start] != values[start]
                row.inf += values[start] == values[start]
                start += 1
            stop = start
            while stop < len(values) and abs(values[stop]) < math.inf:
                stop += 1

    return add


add_narrow, add_wide = _adder(np.int32, u32, np.float32), _adder(np.int64, u64, np.float64)
