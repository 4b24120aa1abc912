"""`torch.distributed.checkpoint` folders, as whole tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptwatch import paths
from ckptwatch.checkpoint import torch_zip, unpickle
from ckptwatch.checkpoint.base import Contents, parsing
from ckptwatch.checkpoint.detect import read_file
from ckptwatch.checkpoint.file import File
from ckptwatch.checkpoint.rebuild import BUILDERS
from ckptwatch.checkpoint.storage import Storage
from ckptwatch.checkpoint.tensor import Box, Shape, Tensor, TiledTensor, checked_shape
from ckptwatch.dtypes import DType, dtype_named
from ckptwatch.errors import DamagedCheckpointError, UnsupportedFormatError

_VALUE_BYTES = 1 << 16
"""Items other than tensors are read if they are this small: steps, learning rates and the like."""


def recognises(entries: dict[str, paths.Entry]) -> bool:
    return any(
        name.endswith(".distcp") or (name == ".metadata" and not entry.is_dir)
        for name, entry in entries.items()
    )


def read(folder: str, entries: dict[str, paths.Entry]) -> Contents:
    if ".metadata" not in entries:
        raise DamagedCheckpointError(
            f"{paths.name(folder)} has shards but no .metadata. The save did not finish."
        )
    file = File(entries[".metadata"])
    with parsing(file):
        metadata = _fields(unpickle.load(file.stream(), file.size, BUILDERS, lambda _: None))
        reader = _Reader(entries, metadata["storage_data"])
        contents = Contents("torch-distributed", {}, [file, *reader.files.values()])
        places = metadata.get("planner_data") or {}
        for name, item in metadata["state_dict_metadata"].items():
            _place(contents.root, places.get(name) or (name,), reader.item(str(name), item))
    contents.damage = [DamagedCheckpointError(message, list(names)) for message, names in reader.lost.items()]
    if "meta.pt" in entries:  # Lightning's part.
        extra = read_file(File(entries["meta.pt"]))
        contents.absorb(extra)
        contents.root.update(extra.root if isinstance(extra.root, dict) else {})
    return contents


def _fields(instance: Any) -> dict[str, Any]:
    """The attributes of a pickled dataclass. Its class is ignored, as torch has moved them around."""
    return instance.state[0] if isinstance(instance.state, tuple) else instance.state


def _place(root: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    if value is not None:
        for key in path[:-1]:
            root = root.setdefault(unpickle.as_key(key), {})
        root[unpickle.as_key(path[-1])] = value


class _Tile(Tensor):
    """A range of a shard file. Each is a torch archive of its own, opened when it is first read."""

    def __init__(self, shape: Shape, dtype: DType, file: File, start: int, size: int) -> None:
        super().__init__(shape, dtype)
        self._file, self._start, self._size = file, start, size

    @functools.cached_property
    def _tensor(self) -> Tensor:
        with parsing(self._file):
            tensor = torch_zip.read(self._file, self._start, self._size).root
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (self.shape, self.dtype):
            raise self._file.corrupt("a chunk does not match .metadata")
        return tensor

    @property
    def storages(self) -> Sequence[Storage]:  # type: ignore[override]
        return self._tensor.storages

    def read_box(self, box: Box, out: np.ndarray) -> None:
        self._tensor.read_box(box, out)


class _Reader:
    def __init__(self, entries: dict[str, paths.Entry], storage_data: dict[Any, Any]) -> None:
        self.lost: dict[str, dict[str, None]] = {}
        self._ranges = {}
        for index, info in storage_data.items():
            key = _fields(index)
            self._ranges[str(key["fqn"]), checked_shape(key.get("offset") or ())] = _fields(info)
        used = {str(info["relative_path"]) for info in self._ranges.values()}
        self.files = {name: File(entries[name]) for name in sorted(used) if name in entries}

    def item(self, name: str, item: Any) -> Any:
        if item.cls.name != "TensorStorageMetadata":
            place = self._range(name, ())
            return torch_zip.read(*place).root if place and place[2] <= _VALUE_BYTES else None
        fields = _fields(item)
        properties = fields["properties"].state
        dtype = dtype_named((properties["dtype"] if isinstance(properties, dict) else properties[0]).name)
        shape, tiles = checked_shape(fields["size"]), []
        for chunk in map(_fields, fields["chunks"]):
            offsets, sizes = checked_shape(chunk["offsets"]), checked_shape(chunk["sizes"])
            if any(at + size > whole for at, size, whole in zip(offsets, sizes, shape, strict=True) if size):
                raise ValueError(f"a chunk of {name} lies outside it")
            if math.prod(sizes):
                if (place := self._range(name, offsets)) is None:
                    return Tensor(shape, dtype, "one of its shards is absent or truncated")
                tiles.append((offsets, _Tile(sizes, dtype, *place)))
        if sum(tile.numel for _, tile in tiles) < math.prod(shape):
            raise ValueError(f"the chunks of {name} do not cover it")
        return TiledTensor(shape, dtype, tiles)

    def _range(self, name: str, offsets: Shape) -> tuple[File, int, int] | None:
        info = self._ranges[name, offsets]
        if info.get("transform_descriptors"):
            raise UnsupportedFormatError(
                f"{name} was saved with a compression extension. Save it without one."
            )
        shard, start, size = str(info["relative_path"]), int(info["offset"]), int(info["length"])
        if shard in self.files and 0 <= start <= start + size <= self.files[shard].size:
            return self.files[shard], start, size
        problem = (
            str(self.files[shard].truncated()) if shard in self.files else f"The shard {shard} is absent."
        )
        self.lost.setdefault(problem, {})[name.removeprefix("state_dict.")] = None
        return None
