"""Write any checkpoint's weights as one safetensors file.

The safetensors library's own writer needs every tensor in memory at once. This one holds a chunk at a time.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ckptwatch.checkpoint import Checkpoint, Source, Tensor, limits, open_checkpoint
from ckptwatch.checkpoint.formats.safetensors_file import header_of
from ckptwatch.checkpoint.quantized import torchao
from ckptwatch.checkpoint.quantized.layer import QuantizedLayer
from ckptwatch.checkpoint.tensors.base import ties_among
from ckptwatch.exports.casting import cast_dtype, chunks_as
from ckptwatch.exports.destination import as_output_error, folder_for_output
from ckptwatch.exports.weights import select_tensors
from ckptwatch.schema.dtypes import DTYPES, DType
from ckptwatch.schema.records import Record
from ckptwatch.util import paths
from ckptwatch.util.errors import OutputError, UsageError
from ckptwatch.util.names import Patterns
from ckptwatch.util.progress import Cancelled, Meter, Progress

if TYPE_CHECKING:
    import torch

_SUFFIX = ".safetensors"

_HASH_KEYS = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")
"""Metadata that vouches for the source's bytes, and would be false of the new file."""

_QUANTIZATION_KEYS = ("tensor_names", "_quantization_metadata", "general.file_type")
"""Metadata of torchao, ComfyUI and GGUF that would make a loader take decoded weights for codes."""


@dataclass(frozen=True)
class Export(Record):
    """What `export` wrote."""

    path: str
    """The file's path or URL."""
    size: int
    """The file's size in bytes."""
    key: str
    """Where in the source the weights were. It is empty for the top level."""
    tensors: list[str] = field(repr=False)
    """The names of the tensors in the file."""
    ties: dict[str, str]
    """For each name that shared its values with an earlier name in the source, that earlier name."""


def export(
    source: Source,
    output: paths.PathLike,
    *,
    tensors: Patterns | None = None,
    dtype: str | torch.dtype | np.dtype | type | None = None,
    tied_once: bool = False,
    as_stored: bool = False,
    key: str | None = None,
    progress: Progress | None = None,
    cancelled: Cancelled | None = None,
) -> Export:
    """Write a checkpoint's weights as one `.safetensors` file, which appears whole or not at all.

    Args:
        source: A checkpoint's path or URL, a `state_dict`, or a module.
        output: The path or URL of the new file. Its name must end in `.safetensors`.
        tensors: The tensors to write, as names, modules' names, globs or `re:` patterns. None selects all.
        dtype: Cast the floating-point tensors to `float64`, `float32`, `float16` or `bfloat16`, given by
            name or as a dtype of torch or NumPy.
        tied_once: Write tied tensors under their first name only. By default they are written under each of
            their names, as `load_state_dict` needs.
        as_stored: Write a quantized layer's codes and scales as they were saved, and not its decoded values.
            `dtype` then leaves those parts as they are.
        key: Where in the checkpoint the weights are, such as `"ema"`. By default they are looked for.
        progress: Called with the number of values written so far, and their total.
        cancelled: Called between chunks. If it returns true, the call ends with `CancelledError`.

    Returns:
        The file's path and size, and the names in it.

    Raises:
        UsageError: The output's name or the dtype cannot be used, or a pattern matches no tensor.
        CheckpointError: The checkpoint is damaged, or one of the selected tensors cannot be read.
        OutputError: The file cannot be written or is the source itself, or a cast would overflow.
    """
    target = _checked_target(output)
    cast = None if dtype is None else cast_dtype(dtype)
    decoded = open_checkpoint(source, key)
    checkpoint = decoded.as_stored if as_stored else decoded
    _require_other_than_source(checkpoint, target)

    selected = select_tensors(checkpoint, tensors)
    ties = ties_among(selected)
    metadata = _metadata(checkpoint)
    if tied_once:
        selected = {name: tensor for name, tensor in selected.items() if name not in ties}
        # `safetensors.torch.save_model` records the names that it leaves out in the same way.
        metadata.update(ties)

    dtypes = {}
    for name, tensor in selected.items():
        is_stored_part = as_stored and decoded.tensors.get(name) is not tensor
        dtypes[name] = _dtype_in_file(name, tensor, None if is_stored_part else cast)
    # Wide types come first, so that every tensor is aligned for readers that map the file into memory.
    order = sorted(selected, key=lambda name: -dtypes[name].itemsize)
    header = _header({name: selected[name] for name in order}, dtypes, metadata)

    meter = Meter(progress, cancelled)
    meter.start(sum(tensor.numel for tensor in selected.values()))
    with as_output_error(target), folder_for_output(paths.parent(target)), paths.writing(target) as file:
        file.write(header)
        size = len(header)
        for name in order:
            for chunk in chunks_as(dtypes[name], selected[name], name):
                file.write(chunk.view(np.uint8).data)
                size += chunk.nbytes
                meter.advance(chunk.size)
        # The checksums are known once everything has been read. A mismatch discards the new file.
        checkpoint.require_intact(order)
    return Export(path=target, size=size, key=checkpoint.key, tensors=list(selected), ties=ties)


def _checked_target(output: paths.PathLike) -> str:
    target = paths.normal(output)
    if not target.lower().endswith(_SUFFIX):
        raise UsageError(
            f"Cannot write {paths.shown(target)}: export writes only safetensors. End the name in {_SUFFIX}."
        )
    with as_output_error(target):
        found = paths.stat(target)
    if found and found.is_dir:
        raise OutputError(f"{paths.shown(target)} is a folder. Name a file.")
    return target


def _require_other_than_source(checkpoint: Checkpoint, target: str) -> None:
    """Refuse to replace a source file. Even done atomically, that loses what is left out or rounded."""
    for file in checkpoint.contents.files:
        if _is_same_file(file.path, target):
            raise OutputError(f"{paths.shown(target)} is the export's own source. Choose another name.")


def _is_same_file(path: str, other: str) -> bool:
    if path == other:
        return True
    return os.path.exists(other) and os.path.exists(path) and os.path.samefile(path, other)


def _dtype_in_file(name: str, tensor: Tensor, cast: DType | None) -> DType:
    if cast is not None and tensor.dtype.kind == "float":
        return cast
    if tensor.dtype.safetensors:
        return tensor.dtype
    widened = DTYPES[tensor.dtype.wide.name]
    if not widened.safetensors:
        raise OutputError(f"{name} is {widened.name}, which safetensors lacks. Select the others by pattern.")
    return widened


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    metadata = {}
    if checkpoint.step is not None:
        metadata["step"] = str(checkpoint.step)
    if checkpoint.epoch is not None:
        metadata["epoch"] = str(checkpoint.epoch)
    outdated = set(_HASH_KEYS)
    if any(isinstance(tensor, QuantizedLayer) for tensor in checkpoint.tensors.values()):
        outdated.update(_QUANTIZATION_KEYS, torchao.described_in(checkpoint.contents.metadata))
    for key, value in checkpoint.contents.metadata.items():
        if isinstance(value, str) and key not in outdated:
            metadata[key] = value
    # Hugging Face's loaders look for this key.
    metadata["format"] = "pt"
    return metadata


def _header(tensors: dict[str, Tensor], dtypes: dict[str, DType], metadata: dict[str, str]) -> bytes:
    """Everything in the file before the values, which follow in the order of `tensors`."""
    if "__metadata__" in tensors:
        raise OutputError("safetensors reserves the name __metadata__. Select the other tensors by pattern.")
    try:
        header = header_of({name: (dtypes[name], tensor.shape) for name, tensor in tensors.items()}, metadata)
    except UnicodeEncodeError:
        raise OutputError(
            "A tensor's name is not valid Unicode, which safetensors requires. Use collect-weights instead."
        ) from None
    if len(header) > limits.HEADER_BYTES:
        raise OutputError("These are more names than one safetensors file holds. Select fewer tensors.")
    return header
