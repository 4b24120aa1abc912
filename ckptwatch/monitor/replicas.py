"""Compare the parameters that every rank should hold alike, and tell those from sharded ones."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ckptwatch.checkpoint import Checkpoint, open_checkpoint
from ckptwatch.checkpoint import compat as torch_compat
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.scan.plan import WEIGHTS
from ckptwatch.scan.snapshots import Results
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats

if TYPE_CHECKING:
    import torch
    from torch import nn


def is_shard(value: object) -> bool:
    """Whether this is a DTensor, of which each rank holds a part. It runs no code of the value's."""
    return any(cls.__name__ == "DTensor" for cls in type(value).__mro__)


def dicts_with_shards(content: Mapping[str, object] | None) -> Iterator[dict[str, object]]:
    """The dicts in a save's content, at any depth, that have sharded tensors among their values.

    Only built-in containers are entered, because looking into a user's object can raise anything.
    """
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return
    seen = set()
    nodes: deque[object] = deque([dict(content or {})])
    while nodes:
        node = nodes.popleft()
        if id(node) in seen:
            continue
        seen.add(id(node))
        values = list(dict.values(node)) if isinstance(node, dict) else list(node)  # type: ignore[call-overload]
        nodes += [value for value in values if issubclass(type(value), dict) or type(value) in (list, tuple)]
        if any(map(is_shard, values)):
            yield (
                node if isinstance(node, dict) else {str(index): value for index, value in enumerate(values)}
            )


def holds_shards(content: Mapping[str, object] | None) -> bool:
    return next(dicts_with_shards(content), None) is not None


def replicated_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters that DDP keeps alike on all ranks, when it wraps `module`."""
    ignored = torch_compat.ignored_by_ddp(module)
    return {name: p for name, p in module.named_parameters() if name not in ignored and not is_shard(p)}


def open_replicas(parameters: Mapping[str, torch.Tensor]) -> list[Item]:
    """They need no histograms and fingerprints, since only their digests are compared."""
    tensors = open_checkpoint({"state_dict": dict(parameters)}).as_stored.tensors
    return [Item(name, tensor, detailed=False) for name, tensor in tensors.items()]


def measure_replicas(items: list[Item], threads: int) -> Results:
    results = scan(items, threads)
    return {(WEIGHTS, None, item.name): result for item, result in zip(items, results, strict=True)}


def saved_names(parameters: Mapping[str, torch.Tensor], checkpoint: Checkpoint) -> dict[str, str]:
    """For each parameter whose very memory is being saved, its name in the snapshot."""
    saved = {tensor.identity: name for name, tensor in checkpoint.tensors.items()}
    for key, tensors in checkpoint.others.items():
        saved.update({tensor.identity: f"{key}.{name}" for name, tensor in tensors.items()})
    live = open_checkpoint({"state_dict": dict(parameters)}).as_stored.tensors
    return {name: saved[t.identity] for name, t in live.items() if t.identity and t.identity in saved}


def drifted(snapshot: Snapshot, names: Mapping[str, str], others: list[Results]) -> list[str]:
    """The parameters that some other rank holds differently. `names` is from `saved_names`."""
    own = snapshot.tensors | snapshot.other_weights
    found = []
    for name, saved_name in names.items():
        theirs = [results.get((WEIGHTS, None, name)) for results in others]
        digests = {stats.digest for stats in theirs if isinstance(stats, TensorStats) and stats.scanned}
        if digests - {own[saved_name].digest}:
            found.append(name)
    return found
