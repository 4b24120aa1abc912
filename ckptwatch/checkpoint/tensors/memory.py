"""Read a torch tensor's values where they lie, on the host or on an accelerator."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptwatch.checkpoint.tensors.base import ArrayTensor, Box, Scratch, Shape, Tensor, split_into_boxes
from ckptwatch.schema.dtypes import DType, dtype_named
from ckptwatch.util.lazy import np
from ckptwatch.util.threads import confine_to_one_thread

if TYPE_CHECKING:
    import torch


class _BorrowedMemory:
    """A storage's memory, described for NumPy. `Tensor.numpy()` would forbid resizing it for good."""

    def __init__(
        self, storage: torch.UntypedStorage, address: int, dtype: DType, shape: Shape, strides: Shape | None
    ) -> None:
        self._storage = storage  # This keeps the memory alive as long as the array.
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.raw.str,
            "data": (address, False),
            "strides": strides,
        }


def borrow(value: torch.Tensor, dtype: DType) -> np.ndarray:
    """A view of a CPU tensor's memory, as the raw bits of `dtype`."""
    strides = None
    if not value.is_contiguous():
        strides = tuple(stride * dtype.itemsize for stride in value.stride())
    memory = _BorrowedMemory(value.untyped_storage(), value.data_ptr(), dtype, tuple(value.shape), strides)
    return np.asarray(memory)


class HostTensor(Tensor):
    """A contiguous CPU tensor. It makes an array only when it is read, as the scan goes by its address."""

    def __init__(self, shape: Shape, dtype: DType, address: int, storage: torch.UntypedStorage) -> None:
        # A save makes one for each tensor, so this does without the work of the base class.
        self.shape = shape
        self.numel = math.prod(shape)
        self.dtype = dtype
        self.stored_dtype = dtype
        self.address = address
        self.identity = (address, shape, dtype)
        self._storage = storage

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        return self._array((self.numel,))[start : start + count]

    def read_box(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._array(self.shape)[box]

    def item(self) -> float:
        if self.dtype.name == "float32":  # Adam has such a counter for each parameter.
            return ctypes.c_float.from_address(self.address).value
        return super().item()

    def _array(self, shape: Shape) -> np.ndarray:
        return np.asarray(_BorrowedMemory(self._storage, self.address, self.dtype, shape, None))


@dataclass(frozen=True)
class HostTensors:
    """Many of those as columns. Most of a save is such tensors, and these are read with few questions."""

    shapes: list[Shape]
    sizes: list[int]
    dtypes: list[DType]
    addresses: Sequence[int]
    storages: Sequence[torch.UntypedStorage]
    """These keep the memory alive."""

    @classmethod
    def of(cls, values: Collection[Any]) -> HostTensors | None:
        """None unless all are plain, contiguous CPU tensors that hold real numbers."""
        import torch

        if set(map(type, values)) != {torch.Tensor}:
            return None
        try:
            rows = [
                (each.dtype, each.shape, each.data_ptr(), each.untyped_storage())
                for each in values
                if each.is_cpu and each.is_contiguous() and not each.is_neg()
            ]
        except RuntimeError:  # A sparse or a nested tensor cannot answer all of that.
            return None
        if len(rows) < len(values):
            return None
        torch_dtypes, torch_shapes, addresses, storages = zip(*rows, strict=True)
        known = {each: dtype_named(str(each)) for each in set(torch_dtypes)}
        shapes = list(map(tuple, torch_shapes))
        sizes = list(map(math.prod, shapes))
        has_memory = all(sizes) and all(addresses) and all(map(torch.UntypedStorage.nbytes, storages))
        if not has_memory or any(dtype.kind in ("opaque", "complex") for dtype in known.values()):
            return None
        return cls(shapes, sizes, list(map(known.__getitem__, torch_dtypes)), addresses, storages)

    def __getitem__(self, row: int) -> HostTensor:
        return HostTensor(self.shapes[row], self.dtypes[row], self.addresses[row], self.storages[row])

    def __iter__(self) -> Iterator[HostTensor]:
        return map(HostTensor, self.shapes, self.dtypes, self.addresses, self.storages)


class DeviceTensor(Tensor):
    """A tensor on an accelerator, whose values pass through a host buffer of the reading thread.

    With CUDA the buffer is pinned and each thread has its own stream, so that one thread's copy overlaps
    the scans of the others. Other accelerators are driven from one thread, since MPS can crash otherwise.
    """

    def __init__(self, value: torch.Tensor, dtype: DType) -> None:
        import torch

        super().__init__(tuple(value.shape), dtype)
        self._value = value.detach()
        self._written: torch.cuda.Event | None = None
        """Follows the work that was queued before now. A read need not wait for later training steps."""
        if value.is_cuda:
            with torch.cuda.device(value.device):
                self._written = torch.cuda.current_stream().record_event()
        else:
            confine_to_one_thread(self)

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        import torch

        if self._written is None:
            host = self._staging_buffer(count, scratch)
            self._copy(start, host)
            return borrow(host, self.dtype)

        device = self._value.device
        # A new thread's device is GPU 0. Pinning memory or leaving a stream would create a context there.
        with torch.cuda.device(device):
            host = self._staging_buffer(count, scratch)
            if device not in scratch.streams:
                scratch.streams[device] = torch.cuda.Stream(device)
            stream = scratch.streams[device]
            stream.wait_event(self._written)
            with torch.cuda.stream(stream):
                self._copy(start, host)
            stream.synchronize()
        return borrow(host, self.dtype)

    def _staging_buffer(self, count: int, scratch: Scratch) -> torch.Tensor:
        import torch

        size = count * self.dtype.itemsize
        pinned = self._value.is_cuda
        if pinned not in scratch.staging or scratch.staging[pinned].numel() < size:
            # A buffer that was made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            scratch.staging[pinned] = buffer
        return scratch.staging[pinned][:size].view(self._value.dtype)

    def _copy(self, start: int, host: torch.Tensor) -> None:
        """Fill `host` with the values from the flat position `start` on."""
        if self._value.is_contiguous():
            host.copy_(self._value.view(-1)[start : start + len(host)], non_blocking=self._value.is_cuda)
            return
        done = 0
        for box, part in split_into_boxes(self.shape, start, borrow(host, self.dtype)):
            host[done : done + part.size].view(part.shape).copy_(self._value[box])
            done += part.size


def fetch_scalars(values: Iterable[object]) -> dict[int, Tensor]:
    """Host copies of the single floats among `values` that lie on an accelerator, by their ids.

    A fused optimizer keeps a counter there for each parameter. They come in one transfer, and not one each.
    """
    import torch

    by_kind: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for value in values:
        if type(value) is not torch.Tensor or value.is_cpu or value.is_meta:
            continue
        if value.layout is torch.strided and not value.ndim and value.dtype in (torch.float32, torch.float64):
            by_kind[value.device, value.dtype].append(value)
    copies: dict[int, Tensor] = {}
    for (_, torch_dtype), scalars in by_kind.items():
        dtype = dtype_named(str(torch_dtype))
        host = borrow(torch.stack(scalars).detach().cpu(), dtype)
        for index, scalar in enumerate(scalars):
            copies[id(scalar)] = ArrayTensor(host[index, ...], dtype)
    return copies
