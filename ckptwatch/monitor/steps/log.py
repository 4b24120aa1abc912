"""The host's side of the steps: bring the ranks' readings together into incidents, a trace and a summary."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ckptwatch.monitor.ranks import Ranks
from ckptwatch.monitor.steps.curves import TraceBuilder, as_curves
from ckptwatch.monitor.steps.finder import EPISODE_GAP, Sighting
from ckptwatch.monitor.steps.parameters import Parameters
from ckptwatch.monitor.steps.records import NO_GRADIENT, BatchValues
from ckptwatch.monitor.steps.summary import GradientTally, Summariser, fingerprint_of
from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.trace import Curves

_PHASES = ("update", "input", "forward", "backward")
"""In the order in which they can cause each other, within one step."""
_SUMMING_PAUSE = 1.0
"""Quick steps are summed up and shown only once in so many seconds, as much of that cost is for each call."""


@dataclass
class RankReading:
    """What another rank tells the leader of some batches. The keys are the batches' numbers."""

    rank: int
    sightings: list[Sighting] = field(default_factory=list)
    fingerprints: dict[int, int | None] = field(default_factory=dict)
    total_norms: dict[int, float | None] = field(default_factory=dict)
    """The norm of all gradients after the batch's last pass."""
    norms: dict[int, list[np.ndarray]] = field(default_factory=dict)
    """For each pass, the norms of this rank's shards of the gradients."""

    @classmethod
    def of(
        cls, rank: int, batches: list[BatchValues], found: list[Sighting], is_sharded: bool
    ) -> RankReading:
        reading = cls(rank, found)
        for batch in batches:
            if is_sharded and batch.passes:
                reading.norms[batch.batch.number] = [one.norms for one in batch.passes]
            elif batch.passes:  # Ranks that hold parts of one model may well share their data.
                reading.fingerprints[batch.batch.number] = fingerprint_of(batch)
                reading.total_norms[batch.batch.number] = batch.passes[-1].norm
        return reading


class StepLog:
    """Only the leader has one.

    Args:
        parameters: Names the columns of the gradient norms.
        ranks: The run's processes.
        describe: Makes an incident of a sighting and the rank on which it began.
        on_incident: Gets each incident.
        on_steps: Gets each batch of new rows of the curves, and the logger's step for each.
    """

    def __init__(
        self,
        parameters: Parameters,
        ranks: Ranks,
        describe: Callable[[Sighting, int | None], Incident],
        on_incident: Callable[[Incident], object],
        on_steps: Callable[[Curves, np.ndarray], object],
    ) -> None:
        self.trace = TraceBuilder()
        self.summariser = Summariser()
        self.gradients = GradientTally()
        self._parameters = parameters
        self._ranks = ranks
        self._describe = describe
        self._on_incident = on_incident
        self._on_steps = on_steps
        self._batches: deque[BatchValues] = deque()
        self._settled = -1
        """The number of the last of them that may be summed up."""
        self._summed_at = -math.inf
        self._sightings: list[tuple[int, Sighting]] = []
        """Each with its rank."""
        self._fingerprints: dict[int, set[int | None]] = {}
        self._total_norms: dict[int, list[float | None]] = {}
        self._shard_norms: dict[int, list[list[np.ndarray]]] = {}
        self._latest: Incident | None = None
        self._losses: list[float] = []
        """Those of the batches since the last update."""

    def add_own(self, batches: Sequence[BatchValues], sightings: Sequence[Sighting]) -> None:
        self._batches += batches
        self._sightings += [(0, sighting) for sighting in sightings]

    def add_other(self, reading: RankReading) -> None:
        self._sightings += [(reading.rank, sighting) for sighting in reading.sightings]
        for number, fingerprint in reading.fingerprints.items():
            self._fingerprints.setdefault(number, set()).add(fingerprint)
        for number, norm in reading.total_norms.items():
            self._total_norms.setdefault(number, []).append(norm)
        for number, norms in reading.norms.items():
            self._shard_norms.setdefault(number, []).append(norms)

    def settle(self, last_number: int) -> None:
        """All ranks have told of the batches up to that one. Their incidents go out at once."""
        self.settle_sightings(last_number)
        self._settled = last_number
        if time.monotonic() - self._summed_at >= _SUMMING_PAUSE:
            self.sum_up()

    def sum_up(self) -> None:
        """Bring the trace, the summariser and the tally up to date. Call this before reading any of them."""
        last_number = self._settled
        batches = []
        while self._batches and self._batches[0].batch.number <= last_number:
            batches.append(self._batches.popleft())
        if not batches:
            return
        self._summed_at = time.monotonic()
        with np.errstate(all="ignore"):
            self._add_batches(batches)
        for by_number in (self._fingerprints, self._total_norms, self._shard_norms):
            for number in [number for number in by_number if number <= last_number]:
                del by_number[number]

    def settle_sightings(self, last_number: int) -> None:
        """Of the ranks' sightings of one step, the earliest is the origin, and the others are its effects."""
        due = [pair for pair in self._sightings if pair[1].number <= last_number]
        self._sightings = [pair for pair in self._sightings if pair[1].number > last_number]
        due.sort(key=lambda pair: (pair[1].step, _order_in_step(pair[1])))
        for rank, sighting in due:
            if self._is_effect(sighting):
                continue
            ranks = {other for other, seen in due if _order_in_step(seen) == _order_in_step(sighting)}
            # Once gradients are shared, every rank sees them. Only a rank that stands alone is the origin.
            is_shared = sighting.phase in ("backward", "update") and self._parameters.is_sharded
            # Among uneven ranks one step has several numbers, so only a bad input shows where it began.
            is_unsure = self._ranks.are_uneven and sighting.phase != "input"
            is_origin = self._ranks.size == 1 or (len(ranks) == 1 and not is_shared and not is_unsure)
            self._latest = self._describe(sighting, rank if is_origin else None)
            self.trace.mark(sighting.step)
            self.summariser.add_incident(self._latest)
            self._on_incident(self._latest)

    def go_back(self) -> None:
        """A save has been restored. As after a resume, the gradients are counted afresh."""
        self.sum_up()
        self.gradients = GradientTally()
        self._latest = None

    def _is_effect(self, sighting: Sighting) -> bool:
        """Whether it follows from the latest incident, which another rank may have seen first."""
        latest = self._latest
        if latest is None:
            return False
        if latest.applied is False or latest.action == "skip":
            return sighting.step == latest.step and self._ranks.size > 1
        if (latest.kind, sighting.kind) == ("spike", "non-finite"):
            return False
        return 0 <= sighting.step - latest.step <= EPISODE_GAP

    def _add_batches(self, batches: list[BatchValues]) -> None:
        norms, is_updated = self._updates_norms(batches)
        totals = np.sqrt(np.square(np.maximum(norms, 0)).sum(axis=1)).tolist()
        has_gradients = (norms != NO_GRADIENT).any(axis=1).tolist()
        rows: list[tuple[float, ...]] = []
        stepped = []
        for index, batch in enumerate(batches):
            if not batch.passes:
                self.summariser.add_validation(batch)
                continue
            if batch.loss is not None:
                self._losses.append(batch.loss)
            norm = totals[index] if has_gradients[index] else None
            rate = batch.highest_rate
            if batch.has_updates:
                rows.append(self._row(batch, norm, rate))
                stepped.append(index)
                if norms_of_others := self._total_norms.get(batch.batch.number):
                    self.summariser.compare_ranks(batch, norms_of_others)
            elif batch.is_dropped:
                self._losses = []
            others = self._fingerprints.get(batch.batch.number)
            is_shared = bool(others) and fingerprint_of(batch) in (others or set()) - {None}
            self.summariser.add(batch, norm, rate, is_shared)
        if rows:
            table = np.array(rows, float)
            self.trace.add(table, norms[stepped], self._parameters.names)
            self.gradients.add(norms[stepped], is_updated[stepped])
            self._on_steps(as_curves(table), np.array([batches[each].batch.logger_step for each in stepped]))

    def _updates_norms(self, batches: list[BatchValues]) -> tuple[np.ndarray, np.ndarray]:
        """By batch and column: the gradient norm that an update got, and whether the update was applied."""
        parameters = self._parameters
        norms = np.full((len(batches), len(parameters.names)), NO_GRADIENT)
        is_updated = np.zeros(norms.shape, bool)
        for batch, row_of_norms, row_of_flags in zip(batches, norms, is_updated, strict=True):
            for index, one in enumerate(batch.passes):
                measured = self._whole_norms(batch, index) if parameters.is_sharded else one.norms
                if measured is None:
                    continue
                for update in one.updates:
                    columns = parameters.columns_of(update.optimizer, len(measured))
                    row_of_norms[columns] = measured[columns]
                    row_of_flags[columns] = one.is_applied
        return norms, is_updated

    def _whole_norms(self, batch: BatchValues, index: int) -> np.ndarray | None:
        """The norms over all ranks' shards, or None if a rank's are missing."""
        own = batch.passes[index].norms
        others = self._shard_norms.get(batch.batch.number, [])
        parts = [own, *(passes[index] for passes in others if len(passes) == len(batch.passes))]
        if len(parts) < self._ranks.size or any(len(part) != len(own) for part in parts):
            return None
        squares = np.square(np.where(np.less(parts, 0), 0, parts)).sum(axis=0)
        return np.where(own < 0, own, np.sqrt(squares * self._parameters.shares[: len(own)]))

    def _row(self, batch: BatchValues, norm: float | None, rate: float | None) -> tuple[float, ...]:
        """The values of the fields of `Curves`."""
        finite = [loss for loss in self._losses if math.isfinite(loss)]
        is_overflow = batch.passes[-1].has_scaler  # A GradScaler's overflows are routine.
        is_broken = len(finite) < len(self._losses) or not (math.isfinite(norm or 0.0) or is_overflow)
        self._losses = []
        loss = sum(finite) / len(finite) if finite else math.nan
        if norm is None or not math.isfinite(norm):
            norm = math.nan
        count = max(batch.end_step - batch.batch.step, 1)
        applied = min(batch.applied_updates, count)
        rate = math.nan if rate is None else rate
        return (batch.batch.step, count, loss, loss, norm, norm, rate, applied, count * is_broken)


def _order_in_step(sighting: Sighting) -> tuple[int, int, bool]:
    return sighting.number, _PHASES.index(sighting.phase), sighting.kind == "spike"
