"""Turn what torch and NumPy pickle into tensors and plain containers."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptwatch.checkpoint import limits
from ckptwatch.checkpoint.sparse import SparseTensor
from ckptwatch.checkpoint.storage import Storage
from ckptwatch.checkpoint.tensor import ArrayTensor, QuantizedTensor, StoredTensor, Tensor, checked_shape
from ckptwatch.checkpoint.unpickle import Builders, Global, Instance, as_key
from ckptwatch.dtypes import DTYPES, DType, dtype_named
from ckptwatch.errors import LimitError

_OBJECT_DEPTH = 60
"""Users' objects that lie deeper stay opaque. Hyperparameters can refer to a whole program."""
_QUANTIZED = {"qint8": DTYPES["int8"], "quint8": DTYPES["uint8"], "qint32": DTYPES["int32"]}


@dataclass(frozen=True, eq=False)
class TypedStorage:
    storage: Storage
    dtype: DType
    big_endian: bool = False
    offset: int = 0


class ModuleState(dict[Any, Any]):
    """The tensors of a pickled module, under their `state_dict` names."""

    cls = ""


def _view(typed: TypedStorage, offset: Any, shape: Any, strides: Any, dtype: DType) -> StoredTensor:
    shape, (offset, *strides) = checked_shape(shape), (offset, *strides)
    if len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in (offset, *strides)):
        raise ValueError("a tensor has invalid strides")
    tensor = StoredTensor(
        typed.storage, dtype, shape, typed.offset + offset, tuple(strides), typed.big_endian
    )
    if not tensor.fits_storage:
        raise ValueError("a tensor reaches past the end of its storage")
    return tensor


def _tensor_v2(typed: TypedStorage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _with_flags(_view(typed, offset, shape, strides, typed.dtype), rest[2:])


def _tensor_v3(typed: TypedStorage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _with_flags(_view(typed, offset, shape, strides, dtype_named(rest[2].name)), rest[3:])


def _with_flags(tensor: Tensor, metadata: tuple[Any, ...]) -> Tensor:
    if metadata and metadata[0] and any(metadata[0].values()):
        tensor.unreadable = "it was saved as a lazily conjugated or negated view"
    return tensor


def _parameter(data: Any, requires_grad: Any, *_: Any) -> Tensor:
    parameter = copy.copy(_tensor(data))
    parameter.requires_grad = bool(requires_grad)
    return parameter


def _quantized(typed: TypedStorage, offset: Any, shape: Any, strides: Any, params: Any, *_: Any) -> Tensor:
    if typed.dtype.name not in _QUANTIZED:
        return Tensor(checked_shape(shape), typed.dtype, f"{typed.dtype.name} cannot be scanned")
    integers = _view(typed, offset, shape, strides, _QUANTIZED[typed.dtype.name])
    if len(params) == 3:
        return QuantizedTensor(integers, typed.dtype, float(params[1]), float(params[2]))
    axis = range(len(shape))[params[3]]
    affine = [p if isinstance(p, Tensor) else ArrayTensor(np.array([*map(float, p)])) for p in params[1:3]]
    if any(part.shape != (shape[axis],) or part.unreadable for part in affine):
        raise ValueError("a quantized tensor's scales do not fit its shape")
    return QuantizedTensor(integers, typed.dtype, affine[0], affine[1], axis)


def _sparse(layout: Instance, data: tuple[Any, ...]) -> Tensor:
    name = layout.args[0].removeprefix("torch.")
    count = 1 if name == "sparse_coo" else 2
    parts = [_tensor(part) for part in data[: count + 1]]
    return SparseTensor(name, checked_shape(data[count + 1]), parts[:count], parts[count])


def _tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError("a tensor holds something that is no tensor")
    return value


def _wrapper(cls: Global, dtype: Global, shape: Any, *_: Any) -> Tensor:
    reason = "a pickled DTensor holds one rank's shard only" if cls.name == "DTensor" else None
    return Tensor(checked_shape(shape), dtype_named(dtype.name), reason or f"{cls.name} cannot be scanned")


def _from_type(function: Global, _cls: Any, args: tuple[Any, ...], *_: Any) -> Any:
    builder = BUILDERS.get(function.qualified)
    return builder(*args) if builder and builder is not _from_type else Instance(function, args)


def _encoded(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1" if encoding == "latin1" else "utf-8") if isinstance(text, str) else b""


BUILDERS: Builders = {
    "collections.OrderedDict": lambda pairs=(): {as_key(key): value for key, value in pairs},
    "builtins.set": lambda items=(): items,
    "builtins.bytes": _encoded,
    "builtins.bytearray": lambda data=b"", *_: data if isinstance(data, bytes) else _encoded(data),
    "_codecs.encode": _encoded,
    "copyreg._reconstructor": lambda cls, _base, content: Instance(
        Global(cls.module, cls.name), entries=content if isinstance(content, dict) else {}
    ),
    "torch.Size": checked_shape,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *_: _numpy(data),
    "torch._utils._rebuild_nested_tensor": lambda buffer, *_: Tensor(
        buffer.shape, buffer.dtype, "nested tensors cannot be scanned"
    ),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, shape, *_: Tensor(
        checked_shape(shape), dtype_named(dtype.name), "a meta tensor has no values"
    ),
    "torch._tensor._rebuild_from_type": _from_type,
    "torch._tensor._rebuild_from_type_v2": _from_type,
    "torch.nn.parameter.Parameter": lambda data, requires_grad=True: _parameter(data, requires_grad),
}


def _numpy(node: Instance) -> Any:
    """An array as a tensor, or a scalar as a number. None if it doesn't hold plain numbers."""
    shape, fortran = (), False
    if node.cls.name == "scalar":
        described, data = node.args
    elif node.cls.name == "_frombuffer":
        data, described, shape, order = node.args[:4]
        fortran = order == "F"
    else:
        shape, described, fortran, data = node.state[-4:]
    code = described.args[0] if described.args else None
    if not isinstance(code, str) or code[:1] not in tuple("biufc") or not code[1:].isdigit():
        return None
    dtype = np.dtype(code).newbyteorder(">" if described.state[1] == ">" else "=")
    array = np.frombuffer(_encoded(data) if isinstance(data, str) else data, dtype)
    if node.cls.name == "scalar":
        return array.item()
    shape = checked_shape(shape)
    if array.size != math.prod(shape):
        raise ValueError("a NumPy array does not fit its shape")
    if len(node.args) == 5 and node.args[3] == "K":  # Kept in the order of its strides.
        return ArrayTensor(array.reshape(shape).transpose(node.args[4]))
    return ArrayTensor(array.reshape(shape, order="F" if fortran else "C"))


def simplify(root: Any) -> Any:
    """`root` as dicts, lists, tensors and scalars, without cycles. What is left over stays an `Instance`."""
    done: dict[int, Any] = {}

    def visit(node: Any, depth: int) -> Any:
        if isinstance(node, TypedStorage):
            count = node.storage.size // node.dtype.itemsize - node.offset
            return _view(node, 0, (count,), (1,), node.dtype)
        if not isinstance(node, dict | list | tuple | Instance):
            return node
        if depth > limits.NESTING:
            raise LimitError(f"The checkpoint is past the limit of {limits.NESTING} levels of nesting.")
        if id(node) not in done:
            done[id(node)] = None  # What a reference back to this node becomes.
            if isinstance(node, Instance):
                done[id(node)] = from_instance(node, depth)
            elif isinstance(node, dict):
                done[id(node)] = {key: visit(value, depth + 1) for key, value in node.items()}
            else:
                done[id(node)] = [visit(item, depth + 1) for item in node]
        return done[id(node)]

    def from_instance(node: Instance, depth: int) -> Any:
        state = node.state[0] if isinstance(node.state, tuple) and len(node.state) == 2 else node.state
        if node.cls.module.startswith("numpy") and node.cls.name in ("_reconstruct", "scalar", "_frombuffer"):
            return _numpy(node)
        if depth > _OBJECT_DEPTH:
            return node
        if node.cls.module.startswith("omegaconf") and isinstance(state, dict):
            return visit(state.get("_content", state.get("_val")), depth + 1)
        if isinstance(state, dict) and "_parameters" in state:
            return from_module(node, state, depth)
        if node.cls.module.startswith("__torch__") and node.state is not None:
            return _flat_module(node, {"": visit(node.state, depth + 1)})
        content = node.entries or node.items or (state if isinstance(state, dict) else None)
        return visit(content, depth + 1) if content else node

    def from_module(node: Instance, state: dict[Any, Any], depth: int) -> ModuleState:
        parts = [
            visit(state.get(key) or {}, depth + 1) or {} for key in ("_parameters", "_buffers", "_modules")
        ]
        unsaved = state.get("_non_persistent_buffers_set") or ()
        return _flat_module(node, {k: v for part in parts for k, v in part.items() if k not in unsaved})

    return visit(root, 0)


def _flat_module(node: Instance, members: dict[Any, Any]) -> ModuleState:
    module = ModuleState(flatten(members))
    module.cls = node.cls.qualified
    return module


def flatten(root: Any, prefix: str = "", duplicates: list[str] | None = None) -> dict[str, Tensor]:
    """Every tensor under `root`, by dotted name."""
    found: dict[str, Tensor] = {}
    barren: set[int] = set()
    visits = 0

    def visit(node: Any, name: str) -> bool:
        nonlocal visits
        visits += 1
        if visits > limits.NODES or len(name) > limits.NAME_LENGTH:
            raise LimitError(
                f"The checkpoint is past the limit of {limits.NODES:,} names, "
                f"or of {limits.NAME_LENGTH:,} characters in one."
            )
        if isinstance(node, Tensor):
            found[unique_name(name or "tensor", found, duplicates)] = node
            return True
        if id(node) in barren:
            return False
        members = node.items() if isinstance(node, dict) else enumerate(node)
        inner = [(key, value) for key, value in members if isinstance(value, Tensor | dict | list)]
        fruitful = sum(visit(value, f"{name}.{key}" if name else str(key)) for key, value in inner)
        if not fruitful:
            barren.add(id(node))
        return bool(fruitful)

    if isinstance(root, Tensor | dict | list):
        visit(root, prefix)
    return found


def unique_name(name: str, taken: dict[str, Any], duplicates: list[str] | None) -> str:
    """`name`, or `name#2` and so on where it occurs again."""
    if name not in taken:
        return name
    if duplicates is not None:
        duplicates.append(name)
    return f"{name}#2" if f"{name}#2" not in taken else f"{name}#{len(taken) + 1}"
