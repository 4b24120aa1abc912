"""Open a checkpoint, to get its names, shapes, types and metadata, and each tensor's values in chunks."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Union

from ckptwatch.checkpoint.base import Checkpoint, Contents
from ckptwatch.checkpoint.file import File, read_failure
from ckptwatch.checkpoint.formats import archive, folder, live, sharded
from ckptwatch.checkpoint.formats.detect import read_file
from ckptwatch.checkpoint.tensors.base import Tensor
from ckptwatch.checkpoint.tree import assemble
from ckptwatch.util import paths
from ckptwatch.util.errors import CheckpointError, suggestion

__all__ = ["Checkpoint", "Source", "Tensor", "open_checkpoint"]

if TYPE_CHECKING:
    from torch import nn

Source = Union[str, os.PathLike[str], Mapping[str, Any], "nn.Module"]
"""A path or URL, a `state_dict`, or a module."""


def open_checkpoint(source: Source, key: str | None = None, packs_state: bool = False) -> Checkpoint:
    """Read the headers of a checkpoint. None of its code runs, and there is nothing to close.

    Args:
        source: The path or URL of a file or folder, a `state_dict`, or a module.
        key: The dotted path to the weights within the checkpoint. By default they are found by their name.
        packs_state: Whether an optimizer's state in memory may be read as a `HostState`. That is much faster,
            but only `Checkpoint.optimizers` leads into it.

    Raises:
        CheckpointError: The source is absent, damaged or in another format.
        UsageError: `source` is of another type, or there are no tensors under `key`.
    """
    if not isinstance(source, str | os.PathLike):
        return assemble(None, live.read(source, packs_state), key)
    path = paths.normal(source)
    try:
        return assemble(path, _read_path(path), key)
    except OSError as error:
        raise read_failure(paths.shown(path), error) from error


def _read_path(path: str) -> Contents:
    name = paths.name(path)
    entry = paths.stat(path)
    if entry is None:
        contents = _read_inside_archive(path)
        if contents is not None:
            return contents
        siblings = paths.children(paths.parent(path))
        remedy = suggestion(name, siblings) if siblings else "Check the path."
        raise CheckpointError(f"{paths.shown(path)} does not exist. {remedy}")
    if entry.is_dir:
        return folder.read(path, paths.children(path))
    if folder.is_fragment(name):
        return folder.read(paths.parent(path), paths.children(paths.parent(path)))
    if not paths.is_url(path) and not stat.S_ISREG(os.stat(path).st_mode):
        raise CheckpointError(
            f"{paths.shown(path)} is a pipe or a device. Write the checkpoint to a file first."
        )
    file = File(entry)
    if sharded.is_index(name):
        return sharded.read_index(file)
    members = archive.open_archive(file)
    return read_file(file) if members is None else archive.read(members)


def _read_inside_archive(path: str) -> Contents | None:
    """Read a path such as `runs.zip/best.pt`, or return None if it leads through no archive."""
    outer = paths.parent(path)
    while paths.name(outer) and not outer.endswith(":"):  # A URL ends at its scheme.
        entry = paths.stat(outer)
        if entry is not None:
            members = None if entry.is_dir or not entry.size else archive.open_archive(File(entry))
            inside = path.removeprefix(outer).replace(os.sep, "/").lstrip("/")
            return None if members is None else archive.read(members, inside)
        outer = paths.parent(outer)
    return None
