"""Describe values in memory to the kernel.

A run is a stretch of values that are adjacent both in memory and in their tensor. The kernel takes a table
of runs, with the five columns of `layout.RUN`: the address, the count, the flat position in the whole tensor,
the row that the values count towards, and how many values that row gets in all.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ckptwatch.checkpoint.tensors.base import Shape, Tensor, row_major_strides

Runs = np.ndarray | list[tuple[int, int, int, int, int]]

_RUNS_PER_TABLE = 4096
"""This bounds the table's memory for a shard with very short rows."""


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def single_run(raw: np.ndarray, position: int, row: int, row_size: int) -> Runs:
    return [(address_of(raw), len(raw), position, row, row_size)]


def runs_of_whole_tensors(addresses: np.ndarray, sizes: np.ndarray, first_row: int) -> Runs:
    """One run for each tensor, which counts towards a row of its own."""
    positions = np.zeros_like(sizes)
    rows = np.arange(first_row, first_row + len(sizes))
    return np.array([addresses, sizes, positions, rows, sizes], np.int64).T


def runs_of_part(tensor: Tensor, start: int, raw: np.ndarray, part_size: int) -> Iterator[Runs]:
    """Tables for `raw`, the values of `tensor` from `start` on. They all count towards row 0.

    A shard that was cut by columns has a run for each of its rows, since those lie apart in the whole tensor.
    """
    if tensor.shard is None or not tensor.shape or not len(raw):
        yield single_run(raw, start, 0, part_size)
        return
    whole_strides = row_major_strides(tensor.shard.whole)
    run_length = _run_length(tensor.shape, tensor.shard.whole)
    table_length = _RUNS_PER_TABLE * run_length
    stop = start + len(raw)
    for table_start in range(start - start % run_length, stop, table_length):
        table_stop = min(table_start + table_length, stop)
        # `raw` may begin and end in the middle of a run.
        bounds = np.clip(np.arange(table_start, table_stop + run_length, run_length), start, stop)
        run_starts = bounds[:-1]
        indices = np.unravel_index(run_starts, tensor.shape)
        positions = np.zeros_like(run_starts)
        for index, offset, stride in zip(indices, tensor.shard.offsets, whole_strides, strict=True):
            positions += (index + offset) * stride
        addresses = address_of(raw) + (run_starts - start) * raw.itemsize
        yield np.stack(np.broadcast_arrays(addresses, np.diff(bounds), positions, 0, part_size), axis=1)


def _run_length(shape: Shape, whole: Shape) -> int:
    """How many consecutive values of a shard are consecutive in the whole tensor too."""
    length = 1
    for size, whole_size in zip(reversed(shape), reversed(whole), strict=True):
        length *= size
        if size != whole_size:
            break
    return length
