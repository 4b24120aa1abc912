"""A tensor, wherever it lives: a shape, a type, and its values on demand."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptwatch.checkpoint import limits
from ckptwatch.checkpoint.storage import Storage
from ckptwatch.dtypes import DTYPES, DType, dtype_named
from ckptwatch.errors import LimitError

Shape = tuple[int, ...]
Box = tuple[slice, ...]

CHUNK = 1 << 20
"""Values per read."""
_SPAN_BYTES = 1 << 23


class Scratch:
    """A buffer that one thread reuses from read to read."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self.device_state: dict[Any, Any] = {}

    def take(self, count: int, dtype: np.dtype) -> np.ndarray:
        size = count * dtype.itemsize
        if size > self._buffer.size:
            self._buffer = np.empty(size, np.uint8)
        return self._buffer[:size].view(dtype)


@dataclass(frozen=True)
class Shard:
    """Where a tensor lies within a larger one."""

    whole: Shape
    offsets: Shape


class Tensor:
    """The base class has no values; `unreadable` says why."""

    identity: Hashable = None
    """Equal for tied tensors."""
    requires_grad: bool | None = None
    shard: Shard | None = None
    storages: Sequence[Storage] = ()
    chunk = CHUNK
    """How many values are best read at once. A multiple of CHUNK."""

    def __init__(self, shape: Shape, dtype: DType, unreadable: str | None = None) -> None:
        self.shape, self.numel = shape, math.prod(shape)
        self.dtype = dtype
        """The type of what `read` returns."""
        self.stored_dtype = dtype
        """The same, except for a quantized tensor."""
        self.unreadable = unreadable or (
            f"{dtype.name} cannot be scanned" if dtype.kind == "opaque" else None
        )

    @property
    def nbytes(self) -> int:
        return self.numel * self.stored_dtype.bits // 8

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        """Raw values in row-major order. Read-only to the caller, and valid until `scratch` is used again."""
        out = scratch.take(count, self.dtype.raw)
        for box, part in split_into_boxes(self.shape, start, out):
            self.read_box(box, part)
        return out

    def read_box(self, box: Box, out: np.ndarray) -> None:
        raise NotImplementedError

    def chunks(self) -> Iterator[np.ndarray]:
        scratch = Scratch()
        for start in range(0, self.numel, self.chunk):
            yield self.read(start, min(self.chunk, self.numel - start), scratch)

    def to_numpy(self) -> np.ndarray:
        """All values at once."""
        return self.dtype.decode(self.read(0, self.numel, Scratch())).reshape(self.shape)


class ArrayTensor(Tensor):
    """Raw values in memory."""

    def __init__(self, array: np.ndarray, dtype: DType | None = None) -> None:
        super().__init__(array.shape, dtype or dtype_named(array.dtype.name))
        self._array = array
        self._flat = array.reshape(-1) if array.flags.c_contiguous and array.dtype.isnative else None

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        return (
            super().read(start, count, scratch) if self._flat is None else self._flat[start : start + count]
        )

    def read_box(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._array[box]


class StoredTensor(Tensor):
    """A strided view of bytes in a file. The offset and the strides count elements."""

    def __init__(
        self,
        storage: Storage,
        dtype: DType,
        shape: Shape,
        offset: int = 0,
        strides: Shape | None = None,
        big_endian: bool = False,
    ) -> None:
        super().__init__(shape, dtype)
        packed = row_major_strides(shape)
        self._storage, self._offset, self._big_endian = storage, offset, big_endian
        self._strides = packed if strides is None else strides
        self._packed = self._strides == packed or all(
            size == 1 or a == b for size, a, b in zip(shape, self._strides, packed, strict=True)
        )
        self.storages = (storage,)
        self.identity = (id(storage), offset, shape, self._strides, dtype) if self.numel else None
        if not self._packed:
            self.chunk = 4 * CHUNK  # Each read may have to walk the whole storage.

    @property
    def fits_storage(self) -> bool:
        end = self._offset + _span(self.shape, self._strides)
        return not self.numel or end * self.dtype.bits <= self._storage.size * 8

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        if not self._packed:
            return super().read(start, count, scratch)
        return self._fill(self._offset + start, scratch.take(count, self.dtype.raw))

    def read_box(self, box: Box, out: np.ndarray) -> None:
        self._gather(self._offset + sum(s.start * k for s, k in zip(box, self._strides, strict=True)), out)

    def _gather(self, offset: int, out: np.ndarray) -> None:
        span = _span(out.shape, self._strides)
        if span * out.itemsize <= _SPAN_BYTES:
            flat = self._fill(offset, np.empty(span, out.dtype))
            strides = [
                k * out.itemsize * (size > 1) for size, k in zip(out.shape, self._strides, strict=True)
            ]
            out[...] = np.lib.stride_tricks.as_strided(flat, out.shape, strides)
            return
        axis = max(range(out.ndim), key=lambda i: self._strides[i] * (out.shape[i] > 1))
        half = out.shape[axis] // 2
        low, high = np.split(out, [half], axis)
        self._gather(offset, low)
        self._gather(offset + half * self._strides[axis], high)

    def _fill(self, offset: int, out: np.ndarray) -> np.ndarray:
        self._storage.read_into(offset * out.itemsize, out.view(np.uint8).data)
        return out.byteswap(inplace=True) if self._big_endian else out


class TiledTensor(Tensor):
    """A whole tensor put together from rectangular tiles."""

    def __init__(self, shape: Shape, dtype: DType, tiles: Sequence[tuple[Shape, Tensor]]) -> None:
        super().__init__(shape, dtype)
        self._tiles = tiles

    @property
    def storages(self) -> Sequence[Storage]:  # type: ignore[override]
        return [storage for _, tile in self._tiles for storage in tile.storages]

    def read_box(self, box: Box, out: np.ndarray) -> None:
        out[...] = 0
        for offsets, tile in self._tiles:
            edges = [
                (max(s.start, at), min(s.stop, at + size), s.start, at)
                for s, at, size in zip(box, offsets, tile.shape, strict=True)
            ]
            if all(low < high for low, high, _, _ in edges):
                target: Any = (*(slice(low - first, high - first) for low, high, first, _ in edges), ...)
                tile.read_box(tuple(slice(low - at, high - at) for low, high, _, at in edges), out[target])


class JoinedTensor(Tensor):
    """A tensor whose flat values are ranges of other tensors, one after another."""

    def __init__(self, shape: Shape, dtype: DType, ranges: Sequence[tuple[Tensor, int, int]]) -> None:
        super().__init__(shape, dtype)
        self._ranges = ranges
        self.identity = tuple((id(source), start, count) for source, start, count in ranges) or None
        self.storages = [storage for source, _, _ in ranges for storage in source.storages]

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        out, position = scratch.take(count, self.dtype.raw), 0
        for source, first, length in self._ranges:
            low, high = max(start, position), min(start + count, position + length)
            if low < high:
                out[low - start : high - start] = source.read(first + low - position, high - low, Scratch())
            position += length
        return out


class QuantizedTensor(Tensor):
    """Integers with scales and zero points, read as float32."""

    def __init__(self, integers: Tensor, stored: DType, scale: Any, zero_point: Any, axis: int = 0) -> None:
        super().__init__(integers.shape, DTYPES["float32"])
        self._integers, self._affine, self._axis = integers, (scale, zero_point), axis
        self.stored_dtype, self.storages = stored, integers.storages

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        scale, zero_point = (a.to_numpy() if isinstance(a, Tensor) else np.asarray(a) for a in self._affine)
        if scale.ndim:
            inner = math.prod(self.shape[self._axis + 1 :])
            channel = np.arange(start, start + count) // inner % self.shape[self._axis]
            scale, zero_point = scale[channel], zero_point[channel]
        with np.errstate(all="ignore"):
            shifted = self._integers.read(start, count, scratch).astype(np.float32) - zero_point
            return shifted.astype(np.float32) * scale.astype(np.float32)


def ties_among(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that repeats an earlier tensor, that tensor's first name."""
    first: dict[Hashable, str] = {}
    sources = {name: first.setdefault(t.identity, name) for name, t in tensors.items() if t.identity}
    return {name: source for name, source in sources.items() if source != name}


def checked_shape(shape: Any) -> Shape:
    """Raises ValueError on what is no shape, which the parsers report as corruption."""
    if not isinstance(shape, tuple | list) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a tensor has an invalid shape")
    if len(shape) > limits.DIMENSIONS or math.prod(size or 1 for size in shape) >= 1 << 59:
        raise LimitError(f"A tensor is past the limit of {limits.DIMENSIONS} dimensions or of 2^59 values.")
    return tuple(shape)


def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def split_into_boxes(shape: Shape, start: int, out: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Cut the flat range that `out` stands for into rectangles, each with its part of `out`."""
    if not shape and out.size:
        yield (), out.reshape(())
    strides, done = row_major_strides(shape), 0
    while shape and done < out.size:
        position, left = start + done, out.size - done
        axis = next(i for i, stride in enumerate(strides) if position % stride == 0 and stride <= left)
        corner = [position // stride % size for stride, size in zip(strides, shape, strict=True)]
        rows = min(left // strides[axis], shape[axis] - corner[axis])
        sizes = (*[1] * axis, rows, *shape[axis + 1 :])
        box = tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True))
        yield box, out[done : done + rows * strides[axis]].reshape(sizes)
        done += rows * strides[axis]


def _span(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
