"""The one loop that a 16-bit float needs: its scalars follow from the counts of its patterns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from ckptwatch.scan.kernel import simd
from ckptwatch.scan.kernel.blocks import WORDS, add_to_sketch, keyed, placement, u16, u32, u64, weight_of
from ckptwatch.scan.kernel.simd import array_at, convert, inline, load, view
from ckptwatch.scan.layout import BLOCK, GROUP, LANES

Adder = Callable[..., Any]


@inline
def _count(raw: ndarray, j: int, work: Any) -> None:
    """Count LANES values by pattern."""
    words, dense = array_at(raw.ctypes.data, len(raw) >> 1, u32), work.dense
    for pair in range(WORDS):
        word = words[u64((j >> 1) + pair)]
        dense[word & u32(0xFFFF)] += u32(1)
        dense[word >> u32(16)] += u32(1)


def _adders(widen: Any, largest: int) -> tuple[Adder, Adder]:
    """For a part of a block, and for a group of whole ones. Both return their part of the digest."""

    @inline
    def signed(raw: ndarray, signs: ndarray, j: int, limits: Any) -> Any:
        """Terms of the sketch. A magnitude above its limit gives zero."""
        bits = load(raw, j, LANES) ^ load(signs, j, LANES)
        return convert(widen(simd.zero_where_above(bits, bits & 0x7FFF, limits)), np.float64)

    @inline
    def add_block(address: int, size: int, block: int, lane: int, work: Any) -> Any:
        """`size` and `lane` are multiples of LANES."""
        rotation, offset = placement(block)
        raw, signs, keys = array_at(address, size, u16), work.signs[offset + lane :], work.keys[lane >> 1 :]
        total = view(load(keys, 0, WORDS), u64) & 0
        for j in range(0, size, LANES):
            total = total + keyed(load(raw, j, LANES), load(keys, j >> 1, WORDS))
            add_to_sketch(work.sums, rotation + lane + j, signed(raw, signs, j, largest))
            _count(raw, j, work)
        return simd.lane_sum(total) * weight_of(block)

    @inline
    def begin(address: int, block: int, work: Any) -> Any:
        """Add the few values at the block's start that `step` never reaches."""
        rotation, offset = placement(block)
        raw, signs = array_at(address, BLOCK + LANES, u16), work.signs[offset:]
        limits = load(work.limits, BLOCK - (-rotation & LANES - 1), LANES)
        add_to_sketch(work.sums, rotation, signed(raw, signs, 0, limits))
        return raw, signs, rotation

    @inline
    def step(member: Any, j: int, keys: Any, total: Any, sums: Any, work: Any) -> tuple[Any, Any]:
        raw, signs, rotation = member
        source = j - rotation & BLOCK - 1
        total = total + keyed(load(raw, j, LANES), keys)
        sums = sums + signed(raw, signs, source, load(work.limits, source, LANES))
        _count(raw, j, work)
        return total, sums

    @inline
    def add_group(address: int, block: int, work: Any) -> Any:
        """Goes by place in the sketch, so that four blocks share each store. Reads LANES past their end."""
        a, b = begin(address, block, work), begin(address + 2 * BLOCK, block + 1, work)
        c, d = begin(address + 4 * BLOCK, block + 2, work), begin(address + 6 * BLOCK, block + 3, work)
        of_a = of_b = of_c = of_d = view(load(work.keys, 0, WORDS), u64) & 0
        for j in range(0, BLOCK, LANES):
            simd.prefetch(address + 2 * GROUP + 8 * j)
            simd.prefetch(address + 2 * GROUP + 8 * j + 64)
            keys, sums = load(work.keys, j >> 1, WORDS), load(work.sums, j, LANES)
            of_a, sums = step(a, j, keys, of_a, sums, work)
            of_b, sums = step(b, j, keys, of_b, sums, work)
            of_c, sums = step(c, j, keys, of_c, sums, work)
            of_d, sums = step(d, j, keys, of_d, sums, work)
            simd.store(work.sums, j, sums)
        first = simd.lane_sum(of_a) * weight_of(block) + simd.lane_sum(of_b) * weight_of(block + 1)
        return first + simd.lane_sum(of_c) * weight_of(block + 2) + simd.lane_sum(of_d) * weight_of(block + 3)

    return add_block, add_group


@inline
def _from_bfloat16(bits: Any) -> Any:
    return view(convert(bits, u32) << 16, np.float32)


LARGEST_BFLOAT16, LARGEST_FLOAT16 = 0x7F7F, 0x7BFF
add_bfloat16_block, add_bfloat16_group = _adders(_from_bfloat16, LARGEST_BFLOAT16)
add_float16_block, add_float16_group = _adders(simd.from_halves, LARGEST_FLOAT16)
