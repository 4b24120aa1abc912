"""DeepSpeed ZeRO folders, stages 1 to 3, as whole float32 tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ckptwatch import paths
from ckptwatch.checkpoint.base import Contents, parsing
from ckptwatch.checkpoint.detect import read_file
from ckptwatch.checkpoint.file import File
from ckptwatch.checkpoint.tensor import JoinedTensor, Shape, Tensor, checked_shape
from ckptwatch.errors import DamagedCheckpointError, UnsupportedFormatError
from ckptwatch.names import natural_key

_KEPT = ("global_step", "global_steps", "epoch", "callbacks", "hyper_parameters", "ds_version")


def recognises(entries: dict[str, paths.Entry]) -> bool:
    tagged = "latest" in entries and not entries["latest"].is_dir and entries["latest"].size < 256
    return tagged or any(name.endswith("_model_states.pt") for name in entries)


def read(folder: str, entries: dict[str, paths.Entry]) -> Contents:
    if "latest" in entries:
        tag = File(entries["latest"]).read(0, 256).decode(errors="replace").strip()
        entries = paths.children(entries[tag].path) if tag in entries else {}
    names = sorted(entries, key=natural_key)
    if any(name.startswith(("layer_", "expp_")) or "mp_rank_01" in name for name in names):
        raise UnsupportedFormatError(
            f"{paths.name(folder)} is a DeepSpeed checkpoint with tensor, pipeline or expert parallelism. "
            "Consolidate it with DeepSpeed's own tools first."
        )
    models = [File(entries[name]) for name in names if name.endswith("_model_states.pt")]
    optimizers = [
        File(entries[name]) for name in names if "zero_pp" in name and name.endswith("_optim_states.pt")
    ]
    if not models:
        raise DamagedCheckpointError(
            f"The DeepSpeed checkpoint {paths.name(folder)} has no *_model_states.pt file."
        )
    contents, parts = Contents("deepspeed", {}), [read_file(file) for file in models + optimizers]
    for part in parts:
        contents.absorb(part)
    with parsing(models[0]):
        states = [part.root for part in parts[: len(models)]]
        ranks = [part.root["optimizer_state_dict"] for part in parts[len(models) :]]
        contents.root = {key: states[0][key] for key in _KEPT if key in states[0]}
        contents.root["module"] = _weights(states, ranks)
    return contents


def _weights(states: list[dict[str, Any]], ranks: list[dict[str, Any]]) -> dict[str, Any]:
    state = states[0]
    weights = dict(state["module"] or {})
    if not state.get("param_shapes"):
        return weights
    declared = ranks[0]["partition_count"] if ranks else state["dp_world_size"]
    world = max(declared) if isinstance(declared, list) else declared
    if len(ranks) != world:
        raise DamagedCheckpointError(
            f"Only {len(ranks)} of the checkpoint's {world} *_optim_states.pt shards are there; the rest are absent."
        )
    stage_3 = ranks[0]["zero_stage"] == 3
    flats = [rank["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"] for rank in ranks]
    groups = [
        {name: checked_shape(shape) for name, shape in group.items()} for group in state["param_shapes"]
    ]
    weights.update(_interleaved(groups, flats) if stage_3 else _concatenated(groups, flats))
    for name, shape in (state.get("frozen_param_shapes") or {}).items():
        fragments = [each["frozen_param_fragments"][name] for each in states]
        weights[name] = _cut(checked_shape(shape), fragments, 0)
    for alias, source in (state.get("shared_params") or {}).items():
        weights[alias] = weights[source]
    return weights


def _concatenated(groups: list[dict[str, Shape]], flats: list[list[Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2: a group's parameters lie end to end across the ranks."""
    for index, group in enumerate(groups):
        offset = 0
        for name, shape in group.items():
            yield name, _cut(shape, [flat[index] for flat in flats], offset)
            offset += math.prod(shape)


def _interleaved(groups: list[dict[str, Shape]], flats: list[list[Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Stage 3: every rank holds an equal, padded part of each parameter."""
    offset = 0
    for group in groups:
        for name, shape in group.items():
            part = -(-math.prod(shape) // len(flats))
            yield name, _cut(shape, [_cut((part,), flat, offset) for flat in flats], 0)
            offset += part


def _cut(shape: Shape, sources: list[Tensor], offset: int) -> Tensor:
    """The tensor that starts at `offset` in the sources laid end to end."""
    ranges, needed = [], math.prod(shape)
    for source in sources:
        if (count := min(needed, source.numel - offset)) > 0:
            ranges.append((source, offset, count))
            needed -= count
        offset = max(offset - source.numel, 0)
    if needed or any(source.unreadable or source.dtype is not sources[0].dtype for source in sources):
        raise ValueError("the partitions do not hold what param_shapes declares")
    return JoinedTensor(shape, sources[0].dtype, ranges)
