"""The fused pass over a chunk, for Numba to compile.

Memory is read once. Each block of 1,024 values then stays in the L1 cache while a few short loops go
over it, since those vectorise where one long loop would not. The hashes and tables here define the
fingerprint and the digest, and so are part of the stored format.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numpy import ndarray

from ckptwatch.stats import BINS, QUANTILES, SKETCH_SIZE

BLOCK = SKETCH_SIZE
FLOAT32, BFLOAT16, FLOAT16, TABLE8, TABLE16, FLOAT64, INT32, UINT32, INT64, UINT64 = range(10)
"""How raw bits become floats. From FLOAT64 on they need 64 bits."""
UNIT, ORIGIN, SUM, SQUARES, MAGNITUDES, LOWEST, HIGHEST = range(7)
"""Columns of `reals`. The origin and the sums count in the unit; SUM and SQUARES are about the origin."""
FINITE, NAN, INF, ZEROS, DIGEST, USED_BITS = range(6)
"""Columns of `counts`."""
PATTERNS = 1 << 19

_LOW_KEY, _HIGH_KEY, _LEAST = range(3)
_OFFSETS = 4096
_u32, _u64 = np.uint32, np.uint64
_inner = njit(nogil=True, error_model="numpy")
_summing = njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


def _splitmix(x: Any) -> Any:
    x = x + _u64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> _u64(30))) * _u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> _u64(27))) * _u64(0x94D049BB133111EB)
    return x ^ (x >> _u64(31))


_mix = _inner(_splitmix)
KEYS = _splitmix(np.arange(BLOCK, dtype=_u64) + _u64(1 << 62)) | _u64(1)
SIGNS = np.ones(_OFFSETS + 2 * BLOCK, np.float32)
"""Block 0 takes the leading ones, unrotated, so the sketch of a small tensor is its values."""
SIGNS[BLOCK:] -= 2 * (_splitmix(np.arange(_OFFSETS + BLOCK, dtype=_u64) + _u64(1 << 63)) >> _u64(63))


@_inner
def _digest(raw: ndarray, keys: ndarray) -> Any:
    total = _u64(0)
    for j in range(len(raw)):
        total += _u64(raw[j]) * keys[j]
    return total


@_inner
def _digest64(raw: ndarray, keys: ndarray) -> Any:
    total = _u64(0)
    for j in range(len(raw)):
        total += _mix(raw[j]) * keys[j]  # Unmixed, two flipped sign bits would cancel.
    return total


@_inner
def _from_bfloat16(raw: ndarray, out: ndarray) -> None:
    for j in range(len(raw)):
        out[j] = _u32(raw[j]) << 16


@_inner
def _from_float16(raw: ndarray, out: ndarray) -> None:
    for j in range(len(raw)):
        magnitude = np.int32(raw[j] & 0x7FFF)
        normal = _u32((magnitude << 13) + (0x70000000 if magnitude >= 0x7C00 else 0x38000000))
        subnormal = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(_u32)
        out[j] = _u32(subnormal if magnitude < 0x400 else normal) | _u32((raw[j] & 0x8000) << 16)


@_inner
def _look_up(raw: ndarray, table: ndarray, out: ndarray) -> None:
    for j in range(len(raw)):
        out[j] = table[raw[j]]


@_inner
def _convert(raw: ndarray, out: ndarray) -> None:
    for j in range(len(raw)):
        out[j] = raw[j]


@_summing
def _add_moments(values: ndarray, factor: float, reals: ndarray) -> None:
    origin, total, squares, magnitudes = reals[ORIGIN], 0.0, 0.0, 0.0
    for j in range(len(values)):
        x = _scaled(values[j], factor)
        deviation = _minus(x, origin)
        total += deviation
        squares += deviation * deviation
        magnitudes += abs(x)
    reals[SUM] += total
    reals[SQUARES] += squares
    reals[MAGNITUDES] += magnitudes


# These two are compiled without fastmath, so that the sums above cannot be regrouped across them.
@njit(nogil=True, fastmath=False)
def _minus(a: float, b: float) -> float:
    return a - b


@njit(nogil=True, fastmath=False)
def _scaled(value: Any, factor: float) -> Any:
    return np.float64(value) * factor


@_inner
def _add_sketch(values: ndarray, factor: float, signs: ndarray, sums: ndarray) -> None:
    for j in range(len(values)):
        sums[j] += np.float64(values[j] * signs[j]) * factor


def _adder(signed: Any, unsigned: Any, real: Any) -> Callable[..., None]:
    """The function that adds a block of float32, or of float64, to a part's statistics."""
    top = np.dtype(real).itemsize * 8 - 1
    mask, infinity = signed(np.iinfo(signed).max), real(np.inf).view(signed)
    is_narrow = real is np.float32

    @_inner
    def add_finite(values: ndarray, lane: int, job: Any, work: Any, reals: ndarray, counts: ndarray) -> bool:
        """False, with nothing added, if a value is not finite."""
        block, shift, detailed = job
        extremes, dense, sums, signs = work
        bits = values.view(signed)
        low, high, least, zeros, used = mask, signed(-mask), unsigned(mask), signed(0), signed(0)
        for j in range(len(bits)):
            magnitude = signed(bits[j] & mask)
            key = signed(bits[j] ^ ((bits[j] >> top) & mask))  # Ordered as the floats are.
            low, high = min(low, key), max(high, key)
            least = min(least, unsigned(magnitude - 1))  # Zero wraps around, and so doesn't count.
            zeros, used = signed(zeros + (magnitude == 0)), signed(used | bits[j])
        if high >= infinity or low <= ~infinity:
            return False
        extremes[_LOW_KEY], extremes[_HIGH_KEY] = min(extremes[_LOW_KEY], low), max(extremes[_HIGH_KEY], high)
        extremes[_LEAST] = min(extremes[_LEAST], np.int64(least))
        factor = 1.0 if is_narrow else 1.0 / reals[UNIT]
        if counts[FINITE] == 0:
            reals[ORIGIN] = values[0] * factor
        counts[FINITE] += len(values)
        counts[ZEROS] += zeros
        counts[USED_BITS] |= used
        _add_moments(values, factor, reals)
        if detailed:
            hashed = _mix(_u64(block))
            rotation = np.int64(hashed & _u64(BLOCK - 1)) if block else 0
            offset = BLOCK + np.int64((hashed >> _u64(10)) & _u64(_OFFSETS - 1)) if block else 0
            _add_sketch(values, factor, signs[offset + lane :], sums[rotation + lane :])
            _count(values.view(unsigned), _u64(shift), dense)
        return True

    @_inner
    def add(values: ndarray, lane: int, job: Any, work: Any, reals: ndarray, counts: ndarray) -> None:
        start, stop = 0, len(values)
        while start < len(values):
            if add_finite(values[start:stop], lane + start, job, work, reals, counts):
                start = stop
            while start < len(values) and not np.isfinite(values[start]):
                counts[NAN if np.isnan(values[start]) else INF] += 1
                start += 1
            stop = start
            while stop < len(values) and np.isfinite(values[stop]):
                stop += 1

    return add


@_inner
def _count(bits: ndarray, shift: Any, dense: ndarray) -> None:
    for j in range(len(bits)):
        dense[_u64(bits[j]) >> shift] += _u32(1)


_add32, _add64 = _adder(np.int32, _u32, np.float32), _adder(np.int64, _u64, np.float64)


@_inner
def _as_float(bits: int, wide: bool) -> Any:
    return np.int64(bits).view(np.float64) if wide else np.float64(np.int32(bits).view(np.float32))


@_inner
def _unit(values: ndarray) -> float:
    """A power of two near the largest magnitude, so that squares neither overflow nor vanish."""
    largest = 0.0
    for value in values:
        if largest < abs(value) < np.inf:
            largest = abs(value)
    return math.ldexp(1.0, min(max(math.frexp(largest)[1], -1000), 1000)) if largest else 2.0**-1000


@_inner
def _drain(
    dense: ndarray, shift: int, wide: bool, extremes: ndarray, edges: ndarray, tallies: ndarray
) -> int:
    """Move the occupied patterns out of `dense` in ascending order, each as the value nearest to zero."""
    half, written = (1 << (63 - shift if wide else 31 - shift)), 0
    first = max(extremes[_LEAST] >> shift, 1)
    for side in range(3):
        if side == 0:
            walk = range(half + (~extremes[_LOW_KEY] >> shift), half + first - 1, -1)
        elif side == 1:
            dense[0], dense[half] = dense[0] + dense[half], 0
            walk = range(0, 1, 1)
        else:
            walk = range(first, (extremes[_HIGH_KEY] >> shift) + 1, 1)
        for pattern in walk:
            if dense[_u64(pattern)]:
                edges[written], tallies[written] = _as_float(pattern << shift, wide), dense[pattern]
                dense[pattern] = 0
                written += 1
    return written


def tally_parts(
    data: ndarray,
    decoder: int,
    table: ndarray,
    shift: int,
    runs: ndarray,
    parts: ndarray,
    keys: ndarray,
    signs: ndarray,
    dense: ndarray,
    reals: ndarray,
    counts: ndarray,
    sketches: ndarray,
    edges: ndarray,
    tallies: ndarray,
    bounds: ndarray,
) -> None:
    """Fill one row of the outputs per part.

    A run (start, stop, position) is a range of the values in `data` and its place in the whole tensor.
    Part p is the runs `parts[p]:parts[p + 1]`. Without room for sketches, only scalars are gathered.
    `dense` comes and goes all zero.
    """
    wide, detailed = decoder >= FLOAT64, sketches.shape[1] > 0
    u16, u32, u64 = (
        data[: len(data) // 2 * 2].view(np.uint16),
        data[: len(data) // 4 * 4].view(_u32),
        data[: len(data) // 8 * 8].view(_u64),
    )
    narrow_block, wide_block = np.empty(BLOCK, np.float32), np.empty(BLOCK)
    sums, extremes = np.empty(2 * BLOCK), np.empty(3, np.int64)
    work = (extremes, dense, sums, signs)
    for part in range(len(parts) - 1):
        real_row, count_row, digest = reals[part], counts[part], _u64(0)
        sums[:] = 0.0
        extremes[_LOW_KEY], extremes[_HIGH_KEY], extremes[_LEAST] = 2**63 - 1, -(2**63), 2**63 - 1
        real_row[UNIT] = 1.0
        if decoder == FLOAT64:
            real_row[UNIT] = _unit(u64[runs[parts[part], 0] : runs[parts[part + 1] - 1, 1]].view(np.float64))
        for run in range(parts[part], parts[part + 1]):
            start, end, position = runs[run, 0], runs[run, 1], runs[run, 2]
            while start < end:
                block, lane = position // BLOCK, position % BLOCK
                stop = min(end, start + BLOCK - lane)
                narrow, lane_keys = narrow_block[: stop - start], keys[lane:]
                if decoder == TABLE8:
                    partial = _digest(data[start:stop], lane_keys)
                    _look_up(data[start:stop], table, narrow)
                elif decoder in (BFLOAT16, FLOAT16, TABLE16):
                    raw = u16[start:stop]
                    partial = _digest(raw, lane_keys)
                    if decoder == BFLOAT16:
                        _from_bfloat16(raw, narrow.view(_u32))
                    elif decoder == FLOAT16:
                        _from_float16(raw, narrow.view(_u32))
                    else:
                        _look_up(raw, table, narrow)
                elif decoder in (FLOAT32, INT32, UINT32):
                    partial = _digest(u32[start:stop], lane_keys)
                    if decoder == FLOAT32:
                        narrow = u32[start:stop].view(np.float32)
                    elif decoder == INT32:
                        _convert(u32[start:stop].view(np.int32), wide_block)
                    else:
                        _convert(u32[start:stop], wide_block)
                else:
                    partial = _digest64(u64[start:stop], lane_keys)
                    if decoder == FLOAT64:
                        _convert(u64[start:stop].view(np.float64), wide_block)
                    elif decoder == INT64:
                        _convert(u64[start:stop].view(np.int64), wide_block)
                    else:
                        _convert(u64[start:stop], wide_block)
                digest += partial * (_mix(~_u64(block)) | _u64(1))
                if wide:
                    _add64(
                        wide_block[: stop - start], lane, (block, shift, detailed), work, real_row, count_row
                    )
                else:
                    _add32(narrow, lane, (block, shift, detailed), work, real_row, count_row)
                position += stop - start
                start = stop
        count_row[DIGEST] = np.int64(digest)
        written = bounds[part]
        if count_row[FINITE]:
            low, high, mask = extremes[_LOW_KEY], extremes[_HIGH_KEY], 2**63 - 1 if wide else 2**31 - 1
            real_row[LOWEST] = _as_float(low ^ ((low >> 63) & mask), wide)
            real_row[HIGHEST] = _as_float(high ^ ((high >> 63) & mask), wide)
            if detailed:
                written += _drain(dense, shift, wide, extremes, edges[written:], tallies[written:])
        bounds[part + 1] = written
        for j in range(sketches.shape[1]):
            sketches[part, j] = sums[j] + sums[BLOCK + j]


@_inner
def _span(edge: float, grain: float, lowest: float, highest: float) -> tuple[float, float]:
    """The range of values that a pattern stands for."""
    width = abs(_as_float(np.float64(edge).view(np.int64) & (0x7FF << 52), True)) / 128
    far = edge if width <= grain else edge + math.copysign(width, edge)
    return min(max(min(edge, far), lowest), highest), min(max(max(edge, far), lowest), highest)


@_inner
def _place(value: float, lowest: float, highest: float) -> float:
    """Where `value` lies among the equal bins between the extremes."""
    half = 0.5 if max(-lowest, highest) > 1e300 else 1.0
    return (
        (value * half - lowest * half) / (highest * half - lowest * half) * BINS if highest > lowest else 0.0
    )


def describe_parts(
    reals: ndarray,
    counts: ndarray,
    sketches: ndarray,
    edges: ndarray,
    tallies: ndarray,
    bounds: ndarray,
    grain: float,
    quantiles: ndarray,
    histograms: ndarray,
    bulk: ndarray,
) -> None:
    """Derive each row's quantiles, histogram and bulk magnitude from its counts by pattern.

    Patterns no wider than `grain` stand for a single value.
    """
    for row in range(len(counts)):
        total, first, last = counts[row, FINITE], bounds[row], bounds[row + 1] - 1
        lowest, highest = reals[row, LOWEST], reals[row, HIGHEST]
        has_values = total <= BLOCK and counts[row, NAN] + counts[row, INF] == 0
        seen = wanted = 0
        for index in range(first, last + 1):
            low, high = _span(edges[index], grain, lowest, highest)
            count = tallies[index]
            seen += count
            while wanted < len(QUANTILES) and seen >= QUANTILES[wanted] * total:
                quantiles[row, wanted] = low + (high - low) / 2
                wanted += 1
            if not has_values:  # Spread the pattern's count evenly over the bins that it covers.
                begin, end, given = _place(low, lowest, highest), _place(high, lowest, highest), 0
                for bin_ in range(min(int(begin), BINS - 1), min(int(end), BINS - 1)):
                    share = int(count * (bin_ + 1 - begin) / (end - begin) + 0.5)
                    histograms[row, bin_] += share - given
                    given = share
                histograms[row, min(int(end), BINS - 1)] += count - given
        for j in range(total if has_values else 0):
            place = _place(sketches[row, j] * reals[row, UNIT], lowest, highest)
            histograms[row, min(max(int(place), 0), BINS - 1)] += 1
        spare = min(8, total // 8)
        while first <= last:  # Peel off the largest magnitudes, from either end.
            index = first if -edges[first] > edges[last] else last
            bulk[row] = abs(edges[index])
            spare -= tallies[index]
            if spare < 0:
                break
            first, last = (first + 1, last) if index == first else (first, last - 1)


@functools.cache
def compiled() -> tuple[Callable[..., None], Callable[..., None]]:
    """`tally_parts` and `describe_parts` as machine code, from the disk cache where there is one.

    Make the first call on the main thread: a child forked while another thread compiles can hang.
    """
    i, f, line, grid = types.int64, types.float64, types.int64[::1], types.int64[:, ::1]
    outputs = (f[:, ::1], grid, f[:, ::1], f[::1], line, line)
    f32, tables = types.float32[::1], (types.uint64[::1], types.float32[::1], types.uint32[::1])
    return (
        _compile(tally_parts, (types.uint8[::1], i, f32, i, grid, line, *tables, *outputs)),
        _compile(describe_parts, (*outputs, f, f[:, ::1], grid, f[::1])),
    )


def _compile(function: Callable[..., None], signature: tuple[Any, ...]) -> Callable[..., None]:
    try:
        return njit(signature, nogil=True, error_model="numpy", cache=True)(function)
    except Exception:  # No writable cache folder, a full disk, or a cache file cut short.
        return njit(signature, nogil=True, error_model="numpy")(function)
