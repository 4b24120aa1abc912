"""Open a row, add runs of raw values to it, and end it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from ckptwatch.scan import native
from ckptwatch.scan.kernel import blocks, halves, patterns, simd
from ckptwatch.scan.kernel.blocks import u16, u32, u64
from ckptwatch.scan.kernel.simd import array_at, inline
from ckptwatch.scan.layout import (
    BFLOAT16,
    BLOCK,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    GROUP,
    INT32,
    INT64,
    LANES,
    TABLE8,
    TABLE16,
    UINT32,
    UINT64,
)

_GRANULE = 32
"""A part of a block is padded with zeros to a multiple of this many values."""
_COUNTED_FROM = 1 << 14
"""For fewer 16-bit floats, going over all their patterns costs more than it saves."""
_LARGEST = 2**63 - 1
_HAS_HALVES = native.target().has_halves


@inline
def open_row(work: Any, row: Any, decoder: int, detailed: bool, count: int) -> None:
    is_countable = decoder == BFLOAT16 or (decoder == FLOAT16 and _HAS_HALVES)
    work.is_open, work.is_counted = True, detailed and is_countable and count >= _COUNTED_FROM
    work.low_key, work.high_key, work.least = _LARGEST, ~_LARGEST, _LARGEST
    row.lowest_integer, row.highest_integer = _LARGEST, ~_LARGEST
    row.unit = blocks.SMALLEST_UNIT if decoder >= FLOAT64 else 1.0
    for j in range(len(work.sums) if detailed else 0):
        work.sums[j] = 0.0
    largest = halves.LARGEST_FLOAT16 if decoder == FLOAT16 else halves.LARGEST_BFLOAT16
    for j in range(len(work.limits) if work.is_counted else 0):
        work.limits[j] = largest if j < BLOCK else 0xFFFF


@inline
def add_run(work: Any, row: Any, run: Any, form: Any, table: ndarray) -> None:
    address, position, end = run.address, run.position, run.position + run.count
    row.added += run.count
    while position < end:
        if work.is_counted and position & GROUP - 1 == 0 and end - position >= GROUP:
            size = GROUP
            row.digest += _add_group(work, address, position, end, form.decoder)
        else:
            size = min(end - position, BLOCK - (position & BLOCK - 1))
            row.digest += _add_block(work, row, address, position, size, form, table)
        address, position = address + size * form.width, position + size


@inline
def _add_group(work: Any, address: int, position: int, end: int, decoder: int) -> Any:
    if end - position < GROUP + LANES:  # What follows may not be ours to read.
        address = _padded(work, address, 2 * GROUP, 0, 0)
    if _HAS_HALVES and decoder == FLOAT16:
        return halves.add_float16_group(address, position >> 10, work)
    return halves.add_bfloat16_group(address, position >> 10, work)


@inline
def _add_block(work: Any, row: Any, address: int, position: int, size: int, form: Any, table: ndarray) -> Any:
    """Returns its part of the digest."""
    decoder, width, block, lane = form.decoder, form.width, position >> 10, position & BLOCK - 1
    first = lane & -_GRANULE
    length, padded = (lane + size + _GRANULE - 1 & -_GRANULE) - first, address
    if length > size:
        padded = _padded(work, address, size * width, (lane - first) * width, length * width)
    if not work.is_counted:
        digest = blocks.digest_of(array_at(padded, length * width >> 2, u32), work.keys[first * width >> 2 :])
        job = (block, _shift(decoder) if form.detailed else 0, address + size * width)
        _add_decoded(work, row, address, size, lane, job, decoder, table)
        return digest * blocks.weight_of(block)
    if _HAS_HALVES and decoder == FLOAT16:
        digest = halves.add_float16_block(padded, length, block, first, work)
    else:
        digest = halves.add_bfloat16_block(padded, length, block, first, work)
    work.dense[0] -= length - size
    return digest


@inline
def _padded(work: Any, address: int, size: int, offset: int, length: int) -> int:
    source, target = array_at(address, size, np.uint8), work.padded[offset:]
    for j in range(length):
        work.padded[j] = 0
    for j in range(size):
        target[j] = source[j]
    return np.int64(work.padded.ctypes.data)  # type: ignore[return-value]


@inline
def _shift(decoder: int) -> int:
    """A pattern has 7 bits of mantissa, or all 10 of a float16."""
    return 45 if decoder >= FLOAT64 else 13 if decoder == FLOAT16 else 16


@inline
def _add_decoded(
    work: Any, row: Any, address: int, size: int, lane: int, job: Any, decoder: int, table: ndarray
) -> None:
    buffer = np.int64(work.decoded.ctypes.data)
    values = address if decoder in (FLOAT32, FLOAT64) else buffer
    narrow, wide = array_at(values, size, np.float32), array_at(values, size, np.float64)
    if decoder == BFLOAT16:
        raw, bits = array_at(address, size, u16), array_at(values, size, u32)
        for j in range(size):
            bits[j] = u32(raw[j]) << 16
    elif _HAS_HALVES and decoder == FLOAT16 and size % LANES == 0:
        for j in range(0, size, LANES):
            simd.store(narrow, j, simd.from_halves(simd.load(array_at(address, size, u16), j, LANES)))
    elif decoder == TABLE8:
        _look_up(array_at(address, size, np.uint8), table, narrow)
    elif decoder in (FLOAT16, TABLE16):
        _look_up(array_at(address, size, u16), table, narrow)
    elif decoder == INT32:
        _convert(array_at(address, size, np.int32), wide)
    elif decoder == UINT32:
        _convert(array_at(address, size, u32), wide)
    elif decoder == INT64:
        _convert(array_at(address, size, np.int64), wide)
        _add_extremes(array_at(address, size, np.int64), 0, row)
    elif decoder == UINT64:
        _convert(array_at(address, size, u64), wide)
        _add_extremes(array_at(address, size, np.int64), ~_LARGEST, row)
    if decoder >= FLOAT64:
        blocks.add_wide(wide, lane, job, work, row)
    else:
        blocks.add_narrow(narrow, lane, job, work, row)


@inline
def _look_up(raw: ndarray, table: ndarray, out: ndarray) -> None:
    for j in range(len(raw)):
        out[j] = table[raw[j]]


@inline
def _convert(raw: ndarray, out: ndarray) -> None:
    for j in range(len(raw)):
        out[j] = raw[j]


@inline
def _add_extremes(raw: ndarray, flip: int, row: Any) -> None:
    low, high = row.lowest_integer, row.highest_integer
    for j in range(len(raw)):
        low, high = min(low, raw[j] ^ flip), max(high, raw[j] ^ flip)
    row.lowest_integer, row.highest_integer = low, high


@inline
def end_row(work: Any, row: Any, decoder: int, table: ndarray, detailed: bool) -> None:
    """Leaves the row's sketch and patterns in `work`."""
    wide, shift = decoder >= FLOAT64, _shift(decoder)
    work.is_open = work.occupied = 0
    for j in range(LANES):
        work.sums[j] += work.sums[BLOCK + j]
    if work.is_counted:
        _end_counted(work, row, decoder, table)
    elif row.finite:
        low, high, mask = work.low_key, work.high_key, _LARGEST if wide else 2**31 - 1
        row.lowest = patterns.as_float(low ^ ((low >> 63) & mask), wide)
        row.highest = patterns.as_float(high ^ ((high >> 63) & mask), wide)
        if detailed:
            patterns.drain(work, (mask >> shift) + 1, work.least >> shift, ~low >> shift, high >> shift)
            for j in range(work.occupied):
                work.edges[j] = patterns.as_float(np.int64(np.int32(work.edges[j])) << shift, wide)


@inline
def _end_counted(work: Any, row: Any, decoder: int, table: ndarray) -> None:
    dense, infinity = work.dense, 0x7F80 if decoder == BFLOAT16 else 0x7C00
    row.inf = dense[infinity] + dense[0x8000 + infinity]
    for pattern in range(infinity, 0x8000):
        row.nan += dense[u64(pattern)] + dense[u64(0x8000 + pattern)]
        dense[u64(pattern)] = dense[u64(0x8000 + pattern)] = 0
    row.nan -= row.inf
    patterns.drain(work, 0x8000, 0, infinity - 1, infinity - 1)
    edges = work.edges[: work.occupied]
    for j in range(len(edges)):
        bits = int(edges[j])
        edges[j] = table[u64(bits)] if decoder == FLOAT16 else patterns.as_float(bits << 16, False)
    patterns.summarise(edges, work.tallies[: work.occupied], row)
