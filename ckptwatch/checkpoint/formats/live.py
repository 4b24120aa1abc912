"""Tensors in memory as a checkpoint. Nothing is copied, and torch is used only if it is already loaded."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from types import MemberDescriptorType, ModuleType
from typing import TYPE_CHECKING

from ckptwatch.checkpoint import compat
from ckptwatch.checkpoint.base import Contents
from ckptwatch.checkpoint.flat import Node
from ckptwatch.checkpoint.host_state import HostState
from ckptwatch.checkpoint.optimizers import is_optimizer
from ckptwatch.checkpoint.pickles.rebuild import ModuleState
from ckptwatch.checkpoint.tensors.base import META_REASON, NESTED_REASON, ArrayTensor, Shard, Tensor
from ckptwatch.checkpoint.tensors.derived import QUANTIZED, FlippedTensor, QuantizedTensor
from ckptwatch.checkpoint.tensors.memory import DeviceTensor, HostTensor, HostTensors, borrow, fetch_scalars
from ckptwatch.checkpoint.tensors.sparse import SparseTensor
from ckptwatch.checkpoint.tensors.wrapper import WrapperTensor
from ckptwatch.schema.dtypes import DTYPES, DType, dtype_named
from ckptwatch.util.errors import UsageError
from ckptwatch.util.lazy import np

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor import DTensor

_MAX_DEPTH = 60
"""Containers that lie deeper are left out. Hyperparameters can refer to a whole program."""
_MAX_WRAPPER_DEPTH = 4
"""Real wrappers are nested two deep. The limit ends the descent if some refer to each other."""
_LONG = 16


def read(source: object, packs_state: bool = False) -> Contents:
    """Read a module, a `state_dict`, or a mapping that holds one. See `open_checkpoint` for `packs_state`."""
    converter = _LiveConverter(packs_state)
    if converter.is_module(source):
        return Contents("module", _module_state(source))
    if not isinstance(source, Mapping):
        raise UsageError(
            f"A checkpoint must be a path, a state_dict or a module, not {type(source).__name__}."
        )
    return Contents("state_dict", converter.convert(dict(source), 0))


def _module_state(module: Node) -> ModuleState:
    # With `keep_vars`, parameters stay parameters, and so tell whether they are frozen.
    state = ModuleState(_LiveConverter().convert(module.state_dict(keep_vars=True), 0))
    state.cls = f"{type(module).__module__}.{type(module).__qualname__}"
    return state


class _LiveConverter:
    """Turns Python's containers into the tree that reading them from a file would give."""

    def __init__(self, packs_state: bool = False) -> None:
        self._packs_state = packs_state
        self._torch = sys.modules.get("torch")
        self._results: dict[int, Node] = {}

    def is_module(self, node: object) -> bool:
        return self._torch is not None and isinstance(node, self._torch.nn.Module)

    def convert(self, node: Node, depth: int) -> Node:
        if self._torch is not None and isinstance(node, self._torch.Tensor):
            return wrap(node)
        if isinstance(node, np.ndarray):
            is_numeric = node.dtype.kind in "biufc" or node.dtype.name in DTYPES
            return ArrayTensor(node) if is_numeric else None
        if depth == 1 and self.is_module(node):
            return _module_state(node)
        if not isinstance(node, (dict, list, tuple)):
            return node
        results = self._results
        if id(node) not in results and depth < _MAX_DEPTH:
            results[id(node)] = None  # A reference back to this node from within it becomes None.
            if is_optimizer(node):
                results[id(node)] = self._convert_optimizer(node, depth)
            elif isinstance(node, dict):
                results[id(node)] = dict(zip(node, self._convert_all(node.values(), depth + 1), strict=True))
            else:
                results[id(node)] = self._convert_all(node, depth + 1)
        return results.get(id(node))

    def _convert_all(self, members: Collection[Node], depth: int) -> list[Node]:
        """A long container mostly holds one kind of thing, which is then converted at once."""
        if len(members) >= _LONG:
            if set(map(type, members)) <= {int, float, str}:
                return list(members)
            if self._torch is not None and (tensors := HostTensors.of(members)):
                return list(tensors)
        return [self.convert(member, depth) for member in members]

    def _convert_optimizer(self, saved: Node, depth: int) -> dict[Node, Node]:
        # In a file that holds nothing but an optimizer, its state stands in for the weights.
        may_pack = (
            self._packs_state and self._torch and depth > 0 and saved.keys() == {"state", "param_groups"}
        )
        if may_pack and (packed := HostState.of(saved["state"])):
            return {"state": packed, "param_groups": self.convert(saved["param_groups"], depth + 1)}
        state_converter = _OptimizerStateConverter(fetch_scalars(_slots_of(saved)) if self._torch else {})
        converted = {}
        for key, value in saved.items():
            converter = self if key == "param_groups" else state_converter
            converted[key] = converter.convert(value, depth + 1)
        return converted


class _OptimizerStateConverter(_LiveConverter):
    """Also looks into objects, such as a projector or a preconditioner, as the reader of a pickle does.

    Elsewhere in a checkpoint that would be wasted work. What cannot be opened is passed on as it is, and
    is later listed as not checked.
    """

    def __init__(self, fetched: dict[int, Tensor]) -> None:
        super().__init__()
        self._fetched = fetched
        """The tensors that have been copied to the host already, by their ids."""
        self._contents: dict[int, Node] = {}
        """What each object holds. Keeping it means that an object is converted only once."""

    def convert(self, node: Node, depth: int) -> Node:
        if self._torch is not None and isinstance(node, self._torch.Tensor):
            return self._fetched[id(node)] if id(node) in self._fetched else wrap(node)
        if depth >= _MAX_DEPTH:
            return object()
        if isinstance(node, dict | list | tuple | np.ndarray):
            return super().convert(node, depth)
        if isinstance(node, np.generic):
            return node.item()
        if self._holds_no_values(node):
            return None
        if id(node) not in self._contents:
            self._contents[id(node)] = self._content_of(node)
        content = self._contents[id(node)]
        return node if content is None else super().convert(content, depth)

    def _convert_optimizer(self, saved: Node, depth: int) -> dict[Node, Node]:
        """An object in the state may refer back to its optimizer, which must not start a new conversion."""
        return {key: self.convert(value, depth + 1) for key, value in saved.items()}

    def _holds_no_values(self, node: object) -> bool:
        if self._torch is not None and isinstance(node, self._torch.dtype | self._torch.device):
            return True
        return isinstance(node, type | Enum | ModuleType) or inspect.isroutine(node)

    def _content_of(self, node: Node) -> Node:
        """The object as a dict or a list, or None if it is a scalar or cannot be opened."""
        if self.is_module(node):
            return node.state_dict()
        if isinstance(node, deque | set | frozenset):
            return list(node)
        if hasattr(node, "__dict__") or hasattr(node, "__slots__"):
            return _attributes(node)
        return None


def _slots_of(optimizer: Node) -> Iterator[object]:
    """Whatever a saved optimizer holds directly for each of its parameters."""
    state = optimizer.get("state")
    for slots in state.values() if isinstance(state, dict) else ():
        if isinstance(slots, dict):
            yield from slots.values()


def wrap(value: torch.Tensor) -> Tensor:
    """A torch tensor of any kind as a `Tensor` that reads its memory."""
    tensor = _wrap_values(value)
    torch = sys.modules["torch"]
    if type(value) is not torch.Tensor and isinstance(value, torch.nn.Parameter):  # The second test is slow.
        tensor.requires_grad = value.requires_grad
    return tensor


@functools.cache
def _dtype_of(dtype: torch.dtype) -> DType:
    return dtype_named(str(dtype))


def _wrap_values(value: torch.Tensor, depth: int = 0) -> Tensor:
    """`depth` counts the wrappers that `value` lies inside."""
    torch = sys.modules["torch"]  # This runs for every tensor, and is faster than an import statement.
    dtype = _dtype_of(value.dtype)
    cls = type(value)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(value):
            return Tensor((0,), dtype, "a lazy parameter has no values before the first batch")
        if hasattr(value, "device_mesh") and hasattr(value, "to_local"):
            return _local_shard(value, dtype)  # type: ignore[arg-type]
        if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not value.is_nested:
            return _wrapper(value, dtype, depth)
    if value.is_nested:
        return Tensor((value.numel(),), dtype, NESTED_REASON)
    if value.is_meta:
        return Tensor(tuple(value.shape), dtype, META_REASON)
    if value.is_quantized and dtype.name in QUANTIZED:
        return _quantized(value, dtype)
    if value.layout is not torch.strided:
        return _sparse(value.detach())
    if dtype.kind == "opaque":
        return Tensor(tuple(value.shape), dtype)
    return _dense(value, dtype)


def _wrapper(value: torch.Tensor, dtype: DType, depth: int) -> Tensor:
    """Its inner tensors are those among its attributes, which are what `torch.save` writes of it."""
    import torch

    attributes = _attributes(value)
    inner = {}
    if depth < _MAX_WRAPPER_DEPTH:
        for name, attribute in attributes.items():
            if isinstance(attribute, torch.Tensor) and attribute is not value:
                inner[name] = _wrap_values(attribute, depth + 1)
    return WrapperTensor(tuple(value.size()), dtype, type(value).__name__, inner, attributes)


def _attributes(value: object) -> dict[str, object]:
    """An object's own attributes, from its `__dict__` and its `__slots__`."""
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                    attributes[name] = getattr(value, name)
    return attributes


def _dense(value: torch.Tensor, dtype: DType) -> Tensor:
    shape = tuple(value.shape)
    if 0 in shape:
        return ArrayTensor(np.empty(shape, dtype.raw), dtype)
    storage = value.untyped_storage()
    address = value.data_ptr()
    if not storage.nbytes() or (value.is_cpu and not address):
        return Tensor(shape, dtype, "the memory has been released")

    tensor: Tensor
    if not value.is_cpu:
        tensor = DeviceTensor(value, dtype)
    elif value.is_conj() or value.is_neg():
        return FlippedTensor(_borrowed(value, dtype), value.is_conj(), value.is_neg())
    elif value.is_contiguous():
        return HostTensor(shape, dtype, address, storage)
    else:
        tensor = _borrowed(value, dtype)
    if address:  # Some accelerators give no address.
        tensor.identity = (address, shape, dtype.name, value.get_device(), value.stride())
    return tensor


def _borrowed(value: torch.Tensor, dtype: DType) -> Tensor:
    return ArrayTensor(borrow(value, dtype), dtype)


def _quantized(value: torch.Tensor, dtype: DType) -> Tensor:
    import torch

    if value.is_cpu and value.numel():
        integers = _borrowed(value, QUANTIZED[dtype.name])
    else:
        integers = _wrap_values(value.int_repr())
    if value.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return QuantizedTensor(integers, dtype, value.q_scale(), float(value.q_zero_point()))
    scales = _wrap_values(value.q_per_channel_scales())
    zero_points = _wrap_values(value.q_per_channel_zero_points())
    return QuantizedTensor(integers, dtype, scales, zero_points, value.q_per_channel_axis())


def _sparse(value: torch.Tensor) -> Tensor:
    layout = str(value.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        parts = list(compat.coo_parts(value))
    elif layout in ("sparse_csr", "sparse_bsr"):
        parts = [value.crow_indices(), value.col_indices(), value.values()]
    elif layout in ("sparse_csc", "sparse_bsc"):
        parts = [value.ccol_indices(), value.row_indices(), value.values()]
    else:  # This is an opaque layout, such as that of oneDNN.
        return _wrap_values(value.to_dense())
    *indices, values = [_wrap_values(part) for part in parts]
    return SparseTensor(layout, tuple(value.shape), indices, values)


def _local_shard(value: DTensor, dtype: DType) -> Tensor:
    """This rank's part of a DTensor. It is empty on a rank that holds a copy of another rank's part."""
    shape = tuple(value.shape)
    if any(placement.is_partial() for placement in value.placements):
        return Tensor(shape, dtype, "a DTensor with pending sums cannot be scanned")
    tensor: Tensor
    if _holds_first_replica(value):
        tensor = _wrap_values(value.detach().to_local())  # type: ignore[attr-defined]
        if isinstance(tensor, WrapperTensor):
            # Where a shard's other inner tensors lie in the whole is known only to the wrapper's own code.
            tensor = tensor.plain_values or Tensor(tensor.shape, dtype, tensor.unreadable)
        tensor.shard = Shard(shape, compat.shard_offsets(value))
        tensor.identity = None
    else:
        tensor = ArrayTensor(np.empty(0, dtype.raw), dtype)
        tensor.shard = Shard(shape, (0,) * len(shape))
    return tensor


def _holds_first_replica(value: DTensor) -> bool:
    coordinate = value.device_mesh.get_coordinate()
    if coordinate is None:  # This rank is not in the mesh.
        return False
    for placement, position in zip(value.placements, coordinate, strict=True):
        if placement.is_replicate() and position > 0:
            return False
    return True
