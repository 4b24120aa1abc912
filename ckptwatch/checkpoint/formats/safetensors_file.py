"""The safetensors format: the length of a JSON header, that header, and the tensors' values end to end.

The library's own reader maps the file, needs it to be local, and has no NumPy type for bfloat16 or float8.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping

from ckptwatch.checkpoint import limits
from ckptwatch.checkpoint.base import Contents
from ckptwatch.checkpoint.file import File
from ckptwatch.checkpoint.flat import Node, unique_name
from ckptwatch.checkpoint.tensors.base import Shape, Tensor, checked_shape
from ckptwatch.checkpoint.tensors.storage import Storage
from ckptwatch.checkpoint.tensors.stored import StoredTensor
from ckptwatch.schema.dtypes import BY_SAFETENSORS, DType, dtype_named
from ckptwatch.util.errors import LimitError

_LENGTH_BYTES = 8
"""The format begins with the header's length, as a little-endian integer of this size."""
_ALIGNMENT = 8
"""The header is padded to a multiple of the widest dtype's size, so that the tensors after it are aligned."""


def recognises(head: bytes) -> bool:
    length = head[:_LENGTH_BYTES]
    header = head[_LENGTH_BYTES:]
    if length[4:] == bytes(4):
        return header.lstrip().startswith(b"{")
    # An absurd length still counts as a corrupt safetensors file, unless it is the start of some text.
    is_text = all(9 <= byte < 127 for byte in length)
    return header.startswith(b'{"') and not is_text


def header_of(layout: Mapping[str, tuple[DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    """Everything in a file before the values, which follow in the order of `layout`."""
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, (dtype, shape) in layout.items():
        end = start + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % _ALIGNMENT)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def read(file: File, start: int = 0) -> Contents:
    """Read the safetensors file that takes up `file` from `start` to its end."""
    length = _header_length(file, start)
    data_start = start + _LENGTH_BYTES + length
    try:
        # Objects are read as pairs, because a dict would drop a name that occurs twice.
        header = json.loads(file.read(start + _LENGTH_BYTES, length).decode(), object_pairs_hook=tuple)
    except ValueError:
        raise file.corrupt("its header is not valid JSON") from None

    tensors: dict[str, Tensor] = {}
    contents = Contents("safetensors", tensors, [file])
    ranges = []
    for name, pairs in header:
        entry = dict(pairs or ())
        if name == "__metadata__":
            contents.metadata = {key: value for key, value in entry.items() if isinstance(value, str)}
        else:
            tensor = _tensor(file, data_start, name, entry)
            tensors[unique_name(name, tensors, contents.duplicates)] = tensor
            ranges.append(entry["data_offsets"])
    _check_coverage(file, data_start, ranges)
    return contents


def _header_length(file: File, start: int) -> int:
    length = int.from_bytes(file.read(start, _LENGTH_BYTES), "little")
    if length > limits.HEADER_BYTES:
        excess = f"header of {length:,} bytes is past the limit of {limits.HEADER_BYTES:,}"
        if length > file.size:
            raise file.corrupt(f"its declared {excess}, and past the end of the file")
        raise LimitError(f"Its {excess}.")
    if start + _LENGTH_BYTES + length > file.size:
        raise file.truncated()
    return length


def _tensor(file: File, data_start: int, name: str, entry: dict[str, Node]) -> Tensor:
    shape = checked_shape(entry["shape"])
    start, end = entry["data_offsets"]
    dtype = BY_SAFETENSORS.get(entry["dtype"])
    if type(start) is not int or type(end) is not int or not 0 <= start <= end:
        raise file.corrupt(f"{name} has invalid offsets")
    if dtype is None:  # This type is newer than ckptwatch, so the tensor is listed but not read.
        return Tensor(shape, dtype_named(entry["dtype"].upper()))
    size = end - start
    tensor = StoredTensor(Storage(file, data_start + start, size), dtype, shape)
    if tensor.numel * dtype.bits != size * 8:
        raise file.corrupt(f"{name} has {size:,} bytes, which does not fit its shape and dtype")
    return tensor


def _check_coverage(file: File, data_start: int, ranges: list[list[int]]) -> None:
    """The format demands that the tensors cover the rest of the file exactly."""
    position = 0
    for start, end in sorted(ranges):
        if start != position:
            raise file.corrupt("its tensors overlap or leave gaps")
        position = end
    data_end = data_start + position
    if data_end > file.size:
        raise file.truncated(data_end)
    if data_end < file.size:
        raise file.corrupt(f"{file.size - data_end:,} stray bytes follow its last tensor")
