"""Measure small CPU tensors straight from their memory, as there is no device to wait for.

A torch operation costs several microseconds whatever its size, which adds up to a tenth of a tiny model's
step. These functions return None for what they cannot read, and the caller then has torch measure that.
`Tensor.numpy()` is of no use here, since it forbids resizing the tensor for good.
"""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor, float32, int64

from ckptwatch.scan.backends import chooser

MAX_VALUES = 1 << 20
"""For more values than this, torch's threads make up for the cost of its calls."""
GOLDEN_ANGLE = 2.399963
"""The sines of its multiples never repeat, so each position in a sample gets a weight of its own."""
_ONE_DOUBLE = array("d", [0.0])


def address_of(tensor: Tensor) -> int:
    """Where a contiguous CPU tensor's values lie, or else 0. A subclass may hold its values anywhere."""
    try:
        if type(tensor) is not Tensor or not tensor.is_cpu or not tensor.is_contiguous():
            return 0
        # The address of a freed storage is 0, but a view adds its offset to that.
        return 0 if tensor.storage_offset() and not tensor.untyped_storage().nbytes() else tensor.data_ptr()
    except RuntimeError:  # A sparse tensor cannot answer all of that.
        return 0


def number_in(tensor: Tensor) -> float | None:
    """The value of a float32 tensor that has just one."""
    address = address_of(tensor)
    return ctypes.c_float.from_address(address).value if address and tensor.dtype is float32 else None


def norms_of(tensors: Sequence[Tensor]) -> array[float] | None:
    """The L2 norms of float32 tensors, in one call of the compiled kernel."""
    measure = chooser.current().norms
    if measure is None:
        return None
    spans = array("q")
    for tensor in tensors:
        address = address_of(tensor)
        if not address or tensor.dtype is not float32:
            return None
        spans.append(address)
        spans.append(tensor.numel())
    norms = _ONE_DOUBLE * len(tensors)
    measure(spans.buffer_info()[0], len(tensors), norms.buffer_info()[0], 0, 0, 0)
    return norms


def weighted_sums(tensor: Tensor, rows: int) -> tuple[array[float], float] | None:
    """Cut a float32 or int64 tensor into rows. Returns the weighted sum of each, and the L2 norm of all.

    The sums are the same with and without the compiled kernel, so another job can recognize the batch.
    """
    address = address_of(tensor)
    dtype = tensor.dtype
    count = tensor.numel()
    if not address or dtype not in (float32, int64) or not 0 < count <= MAX_VALUES:
        return None
    length = count // rows
    weights_at = _weights(length.bit_length()).buffer_info()[0]
    sums = _ONE_DOUBLE * (rows + 1)
    chooser.current().weigh(address, dtype is int64, rows, length, weights_at, sums.buffer_info()[0])
    norm = sums.pop()
    return sums, norm


@functools.cache
def _weights(bits: int) -> array[float]:
    """Enough for any length of so many bits. The cache keeps their memory alive."""
    return array("f", np.sin(np.arange(1, 1 << bits) * GOLDEN_ANGLE).astype(np.float32).tobytes())
