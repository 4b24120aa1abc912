"""Sum up the steps for the rules, in bounded memory."""

from __future__ import annotations

import itertools
import math
import statistics
import zlib
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from ckptwatch.monitor.steps.records import BatchValues
from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.parameters import GradientColumns
from ckptwatch.schema.steps import InputScale, StepSummary, Stretch

_STRETCH = 8
"""The number of batches in a new stretch."""
_MAX_STRETCHES = 96
_FIRST_STRETCHES = 4
_LATEST_STRETCHES = 32
"""So many stretches at each end of the run are never merged."""
_FIRST_BATCHES = 4
_INCIDENTS = 8
_RECENT_UPDATES = 32
_LABEL_BATCHES = 4096
"""So many batches at the start of a job show whether the data is sorted by its labels."""
_FEWEST_SAMPLES = 8
"""In a smaller batch, all samples may have one label by chance."""
_SCALE_LEAP = 4.0
"""A field's scale has leapt if a whole stretch lies so many times beyond all that came before."""
_SAME_NORM = 1e-3
"""Two ranks' norms of the same gradients differ by less than this share."""
_MEAN_JUMP_PER_SIGMA = 1.128
"""The mean distance between two draws of a normal distribution, in standard deviations."""


@dataclass
class _OpenStretch:
    step: int = 0
    batches: int = 0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    applied: int = 0
    dropped: int = 0
    idle: int = 0
    repeated: int = 0
    shared: int = 0
    scales: dict[str, list[float]] = field(default_factory=dict)

    def closed(self) -> Stretch:
        jumps = [abs(later - earlier) for earlier, later in itertools.pairwise(self.losses)]
        return Stretch(
            step=self.step,
            batches=self.batches,
            loss=sum(self.losses) / len(self.losses) if self.losses else None,
            noise=sum(jumps) / len(jumps) / _MEAN_JUMP_PER_SIGMA if jumps else 0.0,
            grad_norm=statistics.median(self.norms) if self.norms else None,
            lr=sum(self.rates) / len(self.rates) if self.rates else None,
            applied=self.applied,
            dropped=self.dropped,
            idle=self.idle,
            repeated=self.repeated,
            shared=self.shared,
        )


class Summariser:
    """Gets every batch in order, on the leader."""

    def __init__(self) -> None:
        self._summary = StepSummary()
        """What changes rarely."""
        self._stretches: list[Stretch] = []
        self._open = _OpenStretch()
        self._scales: dict[str, InputScale] = {}
        self._validation_scales: dict[str, deque[float]] = {}
        self._incidents: deque[Incident] = deque(maxlen=_INCIDENTS)
        self._kept_shares: deque[float] = deque(maxlen=5)
        self._kept_norms: deque[float] = deque(maxlen=5)
        self._objectives: set[int] = set()
        """The optimizers that have been the first to use a backward pass."""
        self._latest: BatchValues | None = None
        self._job_batches: list[int] = []
        """The fingerprints of this job's first batches."""
        self._recent_fingerprints: deque[int | None] = deque(maxlen=_RECENT_UPDATES)
        self._labels = _LabelTally()
        self._unshared_at: int | None = None

    def continue_from(self, summary: StepSummary) -> None:
        """Go on from what a save has recorded."""
        self._summary = replace(summary, replayed_at=None)
        self._stretches = list(summary.stretches)
        self._open = _OpenStretch()
        self._scales = dict(summary.scales)
        self._incidents = deque(summary.incidents, maxlen=_INCIDENTS)

    def add_incident(self, incident: Incident) -> None:
        self._incidents.append(incident)

    def mark_change(self, step: int) -> None:
        """A planned change has been made, so the loss's course so far says nothing of what follows."""
        self._summary = replace(self._summary, changed_at=step)
        self._scales = {}

    def add_validation(self, batch: BatchValues) -> None:
        for name, scale in batch.scales.items():
            if math.isfinite(scale):
                self._validation_scales.setdefault(name, deque(maxlen=_STRETCH)).append(scale)

    def add(self, batch: BatchValues, norm: float | None, rate: float | None, is_shared: bool) -> None:
        """Take in a batch.

        Args:
            batch: Its values on the leader.
            norm: The norm of the gradients that its updates got, over all ranks.
            rate: The highest learning rate of those updates. It is None if there was none.
            is_shared: Whether another rank had the same batch.
        """
        stretch = self._open
        stretch.batches += 1
        stretch.step = batch.end_step
        if batch.loss is not None and math.isfinite(batch.loss) and not batch.is_skipped:
            stretch.losses.append(batch.loss)
        if rate is not None:
            stretch.rates.append(rate)
        if batch.applied_updates:
            stretch.applied += 1
            stretch.idle += norm == 0
            if norm is not None and math.isfinite(norm):
                stretch.norms.append(norm)
        elif batch.is_dropped:
            stretch.dropped += 1
        stretch.shared += is_shared
        for name, scale in batch.scales.items():
            stretch.scales.setdefault(name, []).append(scale)
        for one in batch.passes:
            if one.kept_share is not None and one.kept_norm is not None:
                self._kept_shares.append(one.kept_share)
                self._kept_norms.append(one.kept_norm)
            if one.updates:
                self._objectives.add(one.updates[0].optimizer)
        self._follow_order(batch)
        self._labels.add(batch)
        self._latest = batch
        if stretch.batches == _STRETCH:
            self._close_stretch()

    def compare_ranks(self, batch: BatchValues, norms_of_others: list[float | None]) -> None:
        """Note whether the other ranks' gradients for this update had the same norm as the leader's."""
        own = batch.passes[-1].norm
        if own and any(norm and abs(norm - own) > _SAME_NORM * own for norm in norms_of_others):
            self._unshared_at = batch.end_step

    def summary(self) -> StepSummary:
        stretches = list(self._stretches)
        if self._open.batches:
            stretches.append(self._open.closed())
        scales = dict(self._scales)
        for name, values in self._validation_scales.items():
            if name in scales:
                scales[name] = replace(scales[name], validation=statistics.median(values))
        samples = None
        scale = None
        is_generated = False
        if self._latest:
            # Counters and constants, or no tensors at all. Without an index, the batch may just be withheld.
            fields = self._latest.batch.fields
            samples = max(map(len, self._latest.fingerprints.values()), default=None)
            is_counter = len(fields) == 1 and fields[0].numel == samples
            is_constant = set(self._recent_fingerprints) == {None} and samples != 1
            is_generated = (is_counter or is_constant) and self._latest.batch.index is not None
            scale = self._latest.passes[-1].scale
        return replace(
            self._summary,
            stretches=stretches,
            scales=scales,
            samples=samples,
            kept_share=statistics.median_low(self._kept_shares) if self._kept_shares else None,
            kept_norm=statistics.median(self._kept_norms) if self._kept_norms else None,
            scale=scale,
            single_label=self._labels.share(),
            is_one_batch=len(set(self._recent_fingerprints)) == 1,
            is_generated=is_generated,
            objectives=max(len(self._objectives), self._summary.objectives),
            unshared_at=self._unshared_at,
            incidents=list(self._incidents),
        )

    def _follow_order(self, batch: BatchValues) -> None:
        """Note a batch that repeats the one before it, or the first ones of the run."""
        fingerprint = fingerprint_of(batch)
        previous = self._recent_fingerprints[-1] if self._recent_fingerprints else None
        self._recent_fingerprints.append(fingerprint)
        if fingerprint is None or batch.batch.is_reused:
            return
        is_new_epoch = self._latest is not None and self._latest.batch.epoch != batch.batch.epoch
        self._open.repeated += fingerprint == previous and not is_new_epoch

        summary = self._summary
        if len(self._job_batches) < _FIRST_BATCHES:
            self._job_batches.append(fingerprint)
            if len(summary.first_batches) < _FIRST_BATCHES:
                self._summary = replace(summary, first_batches=list(self._job_batches))
            elif self._job_batches == summary.first_batches and not (summary.has_cycled or batch.batch.epoch):
                self._summary = replace(summary, replayed_at=batch.end_step - _FIRST_BATCHES)
        elif not summary.has_cycled and (batch.batch.epoch or fingerprint == self._job_batches[0]):
            self._summary = replace(summary, has_cycled=True)

    def _close_stretch(self) -> None:
        stretch = self._open
        self._open = _OpenStretch()
        self._stretches.append(stretch.closed())
        for name, values in stretch.scales.items():
            if math.isfinite(sum(values)):
                self._scales[name] = _next_scale(self._scales.get(name), values, stretch.step)
        if len(self._stretches) > _MAX_STRETCHES:
            self._merge_shortest_pair()

    def _merge_shortest_pair(self) -> None:
        stretches = self._stretches
        places = range(_FIRST_STRETCHES, len(stretches) - _LATEST_STRETCHES - 1)
        place = min(places, key=lambda index: stretches[index].batches + stretches[index + 1].batches)
        stretches[place : place + 2] = [_merged(stretches[place], stretches[place + 1])]


class _LabelTally:
    """Follows the labels, if a batch is a pair of inputs and one integer for each of its samples."""

    def __init__(self) -> None:
        self._batches = 0
        self._single = 0
        self._values: set[float] = set()

    def add(self, batch: BatchValues) -> None:
        fields = batch.batch.fields
        if self._batches >= _LABEL_BATCHES or len(fields) != 2 or fields[1].norm is not None:
            return
        labels = batch.fingerprints[fields[1].name]
        if len(labels) == fields[1].numel >= _FEWEST_SAMPLES:
            self._batches += 1
            if labels[0] == labels[-1] and min(labels) == max(labels):
                self._single += 1
                self._values.add(labels[0])

    def share(self) -> float:
        return self._single / self._batches if len(self._values) > 1 else 0.0


class GradientTally:
    """Counts, for each parameter, the updates in which it had a gradient."""

    def __init__(self) -> None:
        self._updates = np.zeros(0, int)
        self._active = np.zeros(0, int)
        self._idle = np.zeros(0, int)
        self._is_zero = np.zeros(0, bool)
        self._recent = np.zeros((0, 0))

    def add(self, norms: np.ndarray, is_updated: np.ndarray) -> None:
        """Both have a row for each update and a column for each parameter. A negative norm is no gradient."""
        added = norms.shape[1] - len(self._updates)
        if added:
            self._updates = np.pad(self._updates, (0, added))
            self._active = np.pad(self._active, (0, added))
            self._idle = np.pad(self._idle, (0, added))
            self._is_zero = np.pad(self._is_zero, (0, added))
            self._recent = np.pad(self._recent, ((0, 0), (0, added)), constant_values=np.nan)
        is_active = is_updated & ~(norms <= 0)
        counts = is_updated.cumsum(axis=0)
        at_last_activity = (counts * is_active).max(axis=0)
        self._idle = np.where(at_last_activity, 0, self._idle) + counts[-1] - at_last_activity
        latest = norms[counts.argmax(axis=0), np.arange(norms.shape[1])]
        self._is_zero = np.where(counts[-1], latest == 0, self._is_zero)
        self._updates += counts[-1]
        self._active += is_active.sum(axis=0)
        known = np.where(is_updated & (norms >= 0) & np.isfinite(norms), norms, np.nan)
        self._recent = np.concatenate([self._recent, known])[-_RECENT_UPDATES:]

    def columns(self, rows: np.ndarray) -> GradientColumns:
        """Those of the parameters with these numbers. The number -1 gives no record, as does a new one."""
        columns = GradientColumns.blank(len(rows))
        is_known = (rows >= 0) & (rows < len(self._updates))
        known = GradientColumns(self._updates, self._active, self._idle, self._is_zero, self._mean_norms())
        for column, values in zip(columns, known.take(rows[is_known]), strict=True):
            column[is_known] = values
        return columns

    def _mean_norms(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nansum(self._recent, axis=0) / (self._recent >= 0).sum(axis=0)


def fingerprint_of(batch: BatchValues) -> int | None:
    """One number for all of the batch's values. None for a placeholder, whose samples are all alike."""
    checksum = 0
    is_varied = False
    for values in batch.fingerprints.values():
        data = values.tobytes()
        checksum = zlib.crc32(data, checksum)
        is_varied = is_varied or data[values.itemsize :] != data[: -values.itemsize]
    return checksum if is_varied else None


def _next_scale(old: InputScale | None, values: list[float], step: int) -> InputScale:
    now = statistics.median(values)
    lowest = min(values)
    highest = max(values)
    if old is None:
        return InputScale(now, now, None, lowest, highest, first=now)
    # The stretch in which it leaps holds both scales, so the latest median is the measure.
    has_leapt = lowest > _SCALE_LEAP * old.before > 0 or 0 < _SCALE_LEAP * highest < old.before
    if has_leapt:
        return replace(old, now=now, leapt_at=old.leapt_at or step - len(values))
    if lowest < old.before / _SCALE_LEAP < highest or lowest < old.before * _SCALE_LEAP < highest:
        now = old.before
    return InputScale(now, now, None, min(old.lowest, lowest), max(old.highest, highest), first=old.first)


def _merged(first: Stretch, second: Stretch) -> Stretch:
    def mean(one: float | None, other: float | None) -> float | None:
        if one is None or other is None:
            return other if one is None else one
        return (one * first.batches + other * second.batches) / (first.batches + second.batches)

    return Stretch(
        step=second.step,
        batches=first.batches + second.batches,
        loss=mean(first.loss, second.loss),
        noise=mean(first.noise, second.noise) or 0.0,
        grad_norm=mean(first.grad_norm, second.grad_norm),
        lr=mean(first.lr, second.lr),
        applied=first.applied + second.applied,
        dropped=first.dropped + second.dropped,
        idle=first.idle + second.idle,
        repeated=first.repeated + second.repeated,
        shared=first.shared + second.shared,
    )
