"""Share the scan of one checkpoint among the processes of a torchrun job."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckptwatch.checkpoint import Checkpoint, Tensor
from ckptwatch.checkpoint.tensors.base import Scratch, Shard
from ckptwatch.checkpoint.tensors.storage import Storage
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.scan.plan import Place, ScanPlan
from ckptwatch.scan.snapshots import Measurement, Results, damage_records
from ckptwatch.scan.tally import Tally
from ckptwatch.schema.snapshot import Damage
from ckptwatch.util.errors import CheckpointError, DamagedCheckpointError
from ckptwatch.util.progress import Meter


class _RankOutcome(NamedTuple):
    """What one process found in its share of the values."""

    results: Results
    damage: list[Damage]


def world_size() -> int:
    """The number of processes that torchrun has started. It is 1 under any other launcher."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def measure_together(checkpoint: Checkpoint, meter: Meter | None) -> tuple[Measurement, list[Damage]]:
    """Each process scans an equal share of all the values. A failure on one is raised on all."""
    plan = ScanPlan(checkpoint)
    results: Results = {}
    damage: list[Damage] = []
    for rank, outcome in enumerate(_outcomes_of_all_ranks(plan, meter)):
        if isinstance(outcome, DamagedCheckpointError):
            raise DamagedCheckpointError(f"Rank {rank}: {outcome}")
        if isinstance(outcome, Exception):
            raise CheckpointError(f"Rank {rank}: {outcome}")
        for place, result in outcome.results.items():
            earlier = results.get(place)
            if isinstance(earlier, Tally) and isinstance(result, Tally):
                result = Tally.merged([earlier, result])
            results[place] = result
        damage += outcome.damage
    return Measurement.combined(plan, [results]), damage


def _outcomes_of_all_ranks(plan: ScanPlan, meter: Meter | None) -> list[_RankOutcome | Exception]:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        outcome: _RankOutcome | Exception
        try:
            outcome = _measure_share(plan, dist.get_rank(), dist.get_world_size(), meter)
        except Exception as error:  # The other ranks are waiting, so it is sent and not raised.
            outcome = error
        outcomes = [outcome] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
        return outcomes
    finally:
        dist.destroy_process_group()


def _measure_share(plan: ScanPlan, rank: int, ranks: int, meter: Meter | None) -> _RankOutcome:
    """With all tensors laid end to end, scan this rank's range of them."""
    checkpoint = plan.checkpoint
    placed = zip(plan.places(), plan.items, strict=True)
    items = {place: item for place, item in placed if not item.tensor.unreadable}
    share_size = sum(item.tensor.numel for item in items.values()) // ranks + 1
    share_start = rank * share_size
    share_stop = share_start + share_size

    own_items: dict[Place, Item] = {}
    verifying_rank: dict[Storage, int] = {}
    position = 0
    for place, item in items.items():
        start = max(share_start - position, 0)
        stop = min(share_stop - position, item.tensor.numel)
        if share_start <= position < share_stop and stop == item.tensor.numel:
            own_items[place] = item
        elif start < stop:
            own_items[place] = replace(item, tensor=_FlatSlice(item.tensor, start, stop))
        for storage in item.tensor.storages:  # The rank that reads its start has the least left to read.
            verifying_rank.setdefault(storage, position // share_size)
        position += item.tensor.numel
    results = dict(zip(own_items, scan(list(own_items.values()), meter=meter), strict=True))

    contents = checkpoint.contents
    own_storages = [storage for storage in contents.storages if verifying_rank.get(storage, 0) == rank]
    own_part = replace(checkpoint, contents=replace(contents, storages=own_storages))
    return _RankOutcome(results, damage_records(own_part.verify()))


class _FlatSlice(Tensor):
    """A range of a tensor's flat values, as a shard of it."""

    def __init__(self, whole: Tensor, start: int, stop: int) -> None:
        super().__init__((stop - start,), whole.dtype)
        self._whole = whole
        self._start = start
        self.shard = Shard((whole.numel,), (start,))
        self.chunk = whole.chunk

    def read(self, start: int, count: int, scratch: Scratch) -> np.ndarray:
        return self._whole.read(self._start + start, count, scratch)
