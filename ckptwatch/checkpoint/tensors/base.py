"""A tensor, wherever it lives: a shape, a type, and its values on demand."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from ckptwatch.checkpoint import limits
from ckptwatch.checkpoint.tensors.storage import Storage
from ckptwatch.schema.dtypes import DType, dtype_named
from ckptwatch.util.errors import LimitError
from ckptwatch.util.lazy import np

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""A rectangular part of a tensor, as one slice for each axis."""

CHUNK = 1 << 20
"""How many values are read at once."""

META_REASON = "a meta tensor has no values"
NESTED_REASON = "nested tensors cannot be scanned"
UNKNOWN_SCHEME = "unknown"
"""The `scheme` of a tensor that holds codes which cannot be decoded."""


class Scratch:
    """The buffers that one thread reuses from read to read."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self.staging: dict[bool, torch.Tensor] = {}
        """The host buffers that values from an accelerator pass through, by whether they are pinned."""
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        """This thread's stream on each CUDA device."""
        self._keeper: object = None
        self._kept: dict[object, tuple[int, np.ndarray]] = {}

    def kept_for(self, tensor: Tensor) -> dict[object, tuple[int, np.ndarray]]:
        """Where a tensor can keep rows for its next read. They are dropped when another tensor asks."""
        if self._keeper is not tensor:
            self._keeper = tensor
            self._kept = {}
        return self._kept

    def take(self, count: int, dtype: np.dtype) -> np.ndarray:
        """An uninitialised flat array, which the next call overwrites."""
        size = count * dtype.itemsize
        if size > self._buffer.size:
            self._buffer = np.empty(size, np.uint8)
        return self._buffer[:size].view(dtype)


@dataclass(frozen=True)
class Shard:
    """Where a tensor lies within a larger one."""

    whole: Shape
    """The shape of the larger tensor."""
    offsets: Shape
    """The index of the shard's first value within it."""


class Tensor:
    """A tensor of a checkpoint. A subclass reads its values by defining `read` or `read_box`.

    The base class itself stands for a tensor whose values cannot be read.
    """

    unreadable: str | None = None
    """Why the values cannot be read, as a clause that can follow "because". It is None if they can."""
    identity: Hashable = None
    """A key that is equal for tied tensors. None means that the tensor is tied to no other."""
    requires_grad: bool | None = None
    """It is None unless the tensor is known to be a parameter."""
    shard: Shard | None = None
    """It is set if this is one rank's part of a larger tensor."""
    storages: Sequence[Storage] = ()
    """The ranges of files that the values are read from."""
    parts: Mapping[str, Tensor] = MappingProxyType({})
    """The tensors to scan in place of a wrapper, by what each adds to its name. Other tensors have none."""
    replicas: Mapping[str, Tensor] = MappingProxyType({})
    """Copies that other ranks saved under the same name, as `rank 1` and so on. They need not be equal."""
    scheme: str | None = None
    """How its values were quantized, such as `fp8`, `nf4` or `gptq`. It is None for an ordinary tensor."""
    chunk = CHUNK
    """How many values are best read at once. It is a multiple of `CHUNK`."""
    address = 0
    """Where the values start, if they lie in memory in row-major order. Then `read` copies nothing."""

    def __init__(self, shape: Shape, dtype: DType, unreadable: str | None = None) -> None:
        if not unreadable and dtype.kind == "opaque":
            unreadable = f"{dtype.name} cannot be scanned"
        self.shape = shape
        self.numel = math.prod(shape)
        self.dtype = dtype
        """The type of the values that `read` returns."""
        self.stored_dtype = dtype
        """The type in which the values were saved. It differs from `dtype` for a quantized tensor."""
        self.unreadable = unreadable

    @property
    def nbytes(self) -> int:
        return self.numel * self.stored_dtype.bits // 8

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        """The raw bits of `count` values, from the position `start` in row-major order.

        The caller must not change the array, which is valid until `scratch` is used again.
        """
        out = scratch.take(count, self.dtype.raw)
        for box, part in split_into_boxes(self.shape, start, out):
            self.read_box(box, part)
        return out

    def read_box(self, box: Box, out: np.ndarray) -> None:
        """Copy the raw bits of the values in `box` to `out`, which has the box's shape."""
        raise NotImplementedError

    def chunks(self) -> Iterator[np.ndarray]:
        """The raw bits of all values in order. Each array is valid until the next is read."""
        scratch = Scratch()
        for start in range(0, self.numel, self.chunk):
            yield self.read(start, min(self.chunk, self.numel - start), scratch)

    def to_numpy(self) -> np.ndarray:
        """All values at once, decoded and in the tensor's shape."""
        return self.dtype.decode(self.read(0, self.numel, Scratch())).reshape(self.shape)

    def item(self) -> float:
        """The value of a real tensor that has exactly one."""
        return float(self.to_numpy().item())


class ArrayTensor(Tensor):
    """A tensor whose raw bits are in a NumPy array."""

    def __init__(self, array: np.ndarray, dtype: DType | None = None) -> None:
        super().__init__(array.shape, dtype or dtype_named(array.dtype.name))
        if not self.dtype.in_numpy and not self.unreadable:  # An extension's type, such as bfloat16.
            array = array.view(self.dtype.raw)
        self._array = array
        self._flat: np.ndarray | None = None
        if array.flags.c_contiguous and array.dtype.isnative:
            self._flat = array.reshape(-1)
            self.address = self._flat.ctypes.data

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        if self._flat is None:
            return super().read(start, count, scratch)
        return self._flat[start : start + count]

    def read_box(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._array[box]


class TiledTensor(Tensor):
    """A whole tensor that is put together from rectangular tiles."""

    def __init__(self, shape: Shape, dtype: DType, tiles: Sequence[tuple[Shape, Tensor]]) -> None:
        """Each tile comes after the index of its first value within the whole."""
        super().__init__(shape, dtype)
        self._tiles = tiles

    @property
    def storages(self) -> Sequence[Storage]:  # type: ignore[override]
        return [storage for _, tile in self._tiles for storage in tile.storages]

    def read_box(self, box: Box, out: np.ndarray) -> None:
        out[...] = 0
        for corner, tile in self._tiles:
            overlap = _overlap(box, corner, tile.shape)
            if overlap is not None:
                target = relative_box(overlap, corner_of(box))
                # With the ellipsis, even a scalar's index gives a view of `out`.
                tile.read_box(relative_box(overlap, corner), out[(*target, ...)])  # type: ignore[arg-type]


def _overlap(box: Box, corner: Shape, shape: Shape) -> Box | None:
    """The part of `box` that a tile of `shape` at `corner` covers, or None if it covers none."""
    edges = []
    for edge, first, size in zip(box, corner, shape, strict=True):
        start = max(edge.start, first)
        stop = min(edge.stop, first + size)
        if start >= stop:
            return None
        edges.append(slice(start, stop))
    return tuple(edges)


def corner_of(box: Box) -> Shape:
    """The index of the first value in `box`."""
    return tuple(edge.start for edge in box)


def relative_box(box: Box, origin: Shape) -> Box:
    """`box`, counted from `origin`."""
    return tuple(slice(edge.start - at, edge.stop - at) for edge, at in zip(box, origin, strict=True))


def ties_among(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that repeats an earlier tensor, that tensor's first name."""
    first_names: dict[Hashable, str] = {}
    ties = {}
    for name, tensor in tensors.items():
        if tensor.identity:
            first_name = first_names.setdefault(tensor.identity, name)
            if first_name != name:
                ties[name] = first_name
    return ties


def checked_shape(shape: object) -> Shape:
    """A shape that was read from a file. Anything else raises ValueError, which counts as corruption."""
    if not isinstance(shape, (tuple, list)):
        raise ValueError("a tensor has an invalid shape")
    count = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError("a tensor has an invalid shape")
        count *= size or 1
        if count >> limits.NUMEL_BITS or len(shape) > limits.DIMENSIONS:
            raise LimitError(
                f"A tensor is past the limit of {limits.DIMENSIONS} dimensions "
                f"or 2^{limits.NUMEL_BITS} values."
            )
    return tuple(shape)


@functools.lru_cache(maxsize=1024)
def row_major_strides(shape: Shape) -> Shape:
    """The strides of a contiguous tensor, in elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def split_into_boxes(shape: Shape, start: int, out: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Cut a tensor's `out.size` flat positions from `start` on into boxes, each with its part of `out`."""
    if not shape:
        if out.size:
            yield (), out.reshape(())
        return
    strides = row_major_strides(shape)
    done = 0
    while done < out.size:
        position = start + done
        left = out.size - done
        # Take the outermost axis of which a whole row begins here and fits into what is left.
        axis = 0
        while position % strides[axis] or strides[axis] > left:
            axis += 1
        corner = [position // stride % size for stride, size in zip(strides, shape, strict=True)]
        rows = min(left // strides[axis], shape[axis] - corner[axis])
        sizes = (1,) * axis + (rows,) + shape[axis + 1 :]
        box = tuple(slice(first, first + size) for first, size in zip(corner, sizes, strict=True))
        count = rows * strides[axis]
        yield box, out[done : done + count].reshape(sizes)
        done += count
