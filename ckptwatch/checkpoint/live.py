"""Tensors in memory as a checkpoint. Needs torch only if the caller has already imported it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptwatch.checkpoint.base import Contents
from ckptwatch.checkpoint.rebuild import ModuleState
from ckptwatch.checkpoint.tensor import ArrayTensor, Box, Scratch, Shard, Tensor, split_into_boxes
from ckptwatch.dtypes import DType, dtype_named
from ckptwatch.errors import UsageError


def read(source: Any) -> Contents:
    """A module, a `state_dict`, or a mapping that holds one. Nothing is copied."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module):
        state = ModuleState(_convert(source.state_dict(keep_vars=True), torch))
        state.cls = f"{type(source).__module__}.{type(source).__qualname__}"
        return Contents("module", state)
    if not isinstance(source, Mapping):
        raise UsageError(f"Expected a path, a state_dict or a module, not {type(source).__name__}.")
    return Contents("state_dict", _convert(source, torch))


def _convert(node: Any, torch: Any, depth: int = 0) -> Any:
    if torch is not None and isinstance(node, torch.Tensor):
        return wrap(node)
    if isinstance(node, np.ndarray):
        return ArrayTensor(node)
    if depth > 16:
        return None
    if isinstance(node, dict) or (isinstance(node, Mapping) and not depth):
        return {key: _convert(value, torch, depth + 1) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_convert(item, torch, depth + 1) for item in node]
    return node


def wrap(value: Any) -> Tensor:
    torch = sys.modules["torch"]
    tensor = _wrap(value, torch)
    if isinstance(value, torch.nn.Parameter):
        tensor.requires_grad = value.requires_grad
    return tensor


def _wrap(value: Any, torch: Any) -> Tensor:
    dtype, kind = dtype_named(str(value.dtype)), type(value)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(value):
            return Tensor((0,), dtype, "a lazy parameter has no values before the first batch")
        if hasattr(value, "device_mesh") and hasattr(value, "to_local"):
            return _local_shard(value, dtype, torch)
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return Tensor(tuple(value.size()), dtype, f"{kind.__name__} cannot be scanned")
    if value.is_nested:
        return Tensor((value.numel(),), dtype, "nested tensors cannot be scanned")
    if value.is_meta:
        return Tensor(tuple(value.shape), dtype, "a meta tensor has no values")
    if value.is_quantized or value.layout is not torch.strided:
        return _densified(value, dtype, torch)
    if dtype.kind == "opaque":
        return Tensor(tuple(value.shape), dtype)
    if value.is_conj() or value.is_neg():
        value = value.detach().resolve_conj().resolve_neg()
    if not value.numel():
        return ArrayTensor(np.empty(tuple(value.shape), dtype.raw), dtype)
    if not value.untyped_storage().size():
        return Tensor(tuple(value.shape), dtype, "its memory has been released")
    tensor = ArrayTensor(_borrow(value, dtype), dtype) if value.is_cpu else DeviceTensor(value, dtype)
    if value.data_ptr():
        tensor.identity = (value.data_ptr(), value.get_device(), tensor.shape, value.stride(), dtype)
    return tensor


def _densified(value: Any, dtype: DType, torch: Any) -> Tensor:
    if value.numel() > 1 << 27:
        return Tensor(tuple(value.shape), dtype, "the sparse or quantized tensor is too large to expand")
    tensor = _wrap(value.dequantize() if value.is_quantized else value.detach().to_dense(), torch)
    tensor.stored_dtype = dtype
    return tensor


def _local_shard(value: Any, dtype: DType, torch: Any) -> Tensor:
    """This rank's part of a DTensor. Of replicas, only the first counts."""
    shape, coordinate = tuple(value.shape), value.device_mesh.get_coordinate()
    if any(placement.is_partial() for placement in value.placements):
        return Tensor(shape, dtype, "a DTensor with pending sums cannot be scanned")
    if coordinate is None or any(
        p.is_replicate() and i for p, i in zip(value.placements, coordinate, strict=True)
    ):
        tensor: Tensor = ArrayTensor(np.empty(0, dtype.raw), dtype)
        tensor.shard = Shard(shape, (0,) * len(shape))
        return tensor
    (chunk,) = value.__create_chunk_list__()  # What torch's own checkpoints go by.
    tensor = _wrap(value.detach().to_local(), torch)
    tensor.shard, tensor.identity = Shard(shape, tuple(chunk.offsets)), None
    return tensor


class _Borrowed:
    def __init__(self, value: Any, dtype: DType) -> None:
        self._owner = value.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(value.shape),
            "typestr": dtype.raw.str,
            "data": (value.data_ptr(), False),
            "strides": None if value.is_contiguous() else tuple(s * dtype.itemsize for s in value.stride()),
        }


def _borrow(value: Any, dtype: DType) -> np.ndarray:
    """A view of a CPU tensor's memory. `Tensor.numpy()` would forbid resizing its storage for good."""
    return np.asarray(_Borrowed(value, dtype))


class DeviceTensor(Tensor):
    """A tensor on an accelerator, which passes through a host buffer of the reading thread.

    With CUDA the buffer is pinned and each thread has its own stream, so one thread's copy overlaps
    the others' scans.
    """

    def __init__(self, value: Any, dtype: DType) -> None:
        super().__init__(tuple(value.shape), dtype)
        self._value = value.detach()
        self._producer = sys.modules["torch"].cuda.current_stream(value.device) if value.is_cuda else None

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        torch, state, size = sys.modules["torch"], scratch.device_state, count * self.dtype.itemsize
        pinned = self._producer is not None
        if pinned not in state or state[pinned].numel() < size:
            with torch.inference_mode(False):
                state[pinned] = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        host = state[pinned][:size].view(self._value.dtype)
        if not pinned:
            self._copy(start, host)
        else:
            device = self._value.device
            if device not in state:
                state[device] = torch.cuda.Stream(device)
            state[device].wait_stream(self._producer)
            with torch.cuda.stream(state[device]):
                self._copy(start, host)
            state[device].synchronize()
        return _borrow(host, self.dtype)

    def _copy(self, start: int, host: Any) -> None:
        if self._value.is_contiguous():
            host.copy_(self._value.view(-1)[start : start + len(host)], non_blocking=self._value.is_cuda)
            return
        done = 0
        box: Box
        for box, part in split_into_boxes(self.shape, start, _borrow(host, self.dtype)):
            host[done : done + part.size].view(part.shape).copy_(self._value[box])
            done += part.size
