"""Check that a resume has restored every weight."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckptwatch.checkpoint import open_checkpoint
from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.replicas import is_shard
from ckptwatch.monitor.training_state import TrainingState, name_finder
from ckptwatch.scan.snapshots import Results, measure, snapshot_of
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats

if TYPE_CHECKING:
    import torch

_TRAINED_WEIGHTS = "current_model_state."
"""Where a save of averaged weights has the ones that the optimizer works on."""
_ABSOLUTE_ROUNDING = 1e-7
"""The error for each value that a cast may cause near zero."""


def scan_live(tensors: Mapping[str, torch.Tensor], ranks: Ranks, step: int) -> Snapshot | None:
    """The snapshot of tensors in memory, on the leader. If they are sharded, every rank must call this."""
    is_sharded = any(map(is_shard, tensors.values()))
    if not ranks.is_leader and not is_sharded:
        return None
    results: Results = {}
    others: list[Results] | None = []
    try:
        measurement = measure(open_checkpoint({"state_dict": dict(tensors)}), ranks.threads)
        if not ranks.is_leader:
            results = measurement.results()
    finally:
        if is_sharded:
            others = ranks.gather(("resume", step), results, is_required=True)
    if others is None or not ranks.is_leader:
        return None
    return snapshot_of(measurement, others)


def mismatched(live: Snapshot, saved: Snapshot, training: TrainingState) -> list[str]:
    """The live tensors that are not as the resumed save has them."""
    saved_name = name_finder(saved.tensors)
    tied = {*training.ties, *training.ties.values()}
    saved_digests = {stats.digest for stats in saved.tensors.values() if stats.scanned}
    found = []
    for name, stats in live.tensors.items():
        old = saved.other_weights.get(_TRAINED_WEIGHTS + name) or saved.tensors.get(saved_name(name) or "")
        if old is None:
            if stats.digest in saved_digests:  # It was loaded under a new name.
                continue
            # Frozen weights are often left out of a save on purpose, and a tied one needs only its twin.
            parameter = training.parameters.get(name)
            if parameter and parameter.requires_grad and parameter.group and name not in tied:
                found.append(name)
        elif saved_name(name) in saved.quantized and name not in live.quantized:
            continue  # Its scales are no parameters or buffers, so the live layer could not be decoded.
        elif stats.scanned and old.scanned and _differs(stats, old):
            found.append(name)
    return found


def _differs(live: TensorStats, saved: TensorStats) -> bool:
    """Whether they differ by more than a change of precision explains."""
    if live.dtype == saved.dtype or live.shape != saved.shape:
        return live.digest != saved.digest
    mantissa_bits = min(dtype_named(live.dtype).mantissa, dtype_named(saved.dtype).mantissa)
    rounding = 2.0**-mantissa_bits * live.norm + _ABSOLUTE_ROUNDING * math.sqrt(live.numel)
    return (live.distance(saved) or 0.0) > rounding
