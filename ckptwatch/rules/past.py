"""What the rules remember of a run. Its size is bounded, however long the run is."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ckptwatch.schema.columns import StatsColumns
from ckptwatch.schema.findings import Report
from ckptwatch.schema.snapshot import Group, Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import ABSENT, is_among, names_where

WINDOW = 6
"""How many saves without errors are remembered."""
_MAX_FINGERPRINTS = 32
"""How many fingerprints of the whole model are remembered. They tell a rollback to a much earlier save."""

_MAX_METRIC_VALUES = 32
"""How many values of each metric are remembered: the first, and the latest."""

WeightPair = tuple[str, TensorStats, TensorStats]
"""A weight's name, and its statistics at the start and at the end of an interval."""


class GroupProgress(NamedTuple):
    """What one of the optimizer's parameter groups did in an interval."""

    group: Group
    """The group at the end."""
    lr_sum: float
    """The sum of its learning rates over the steps."""
    steps: int
    """How many steps it took."""


class Pace(NamedTuple):
    """How fast the model moved in an interval."""

    change: float
    """The relative change of the typical matrix."""
    steps: int | None
    """The length of the interval, if that is known."""


class PairColumns(NamedTuple):
    """An interval's `pairs` as arrays, in their order."""

    names: list[str]
    old: StatsColumns
    new: StatsColumns
    distance: np.ndarray
    """How far each weight moved. It is NaN where that is not known."""


@dataclass(frozen=True)
class Interval:
    """The training between a save without errors and a later save. Tensors go by their names at the end."""

    start: Snapshot
    end: Snapshot
    flagged: frozenset[str] = frozenset()
    """The tensors that drew a warning at the end, and not also at the start."""

    @property
    def steps(self) -> int | None:
        """The interval's length, if both saves know their step."""
        if self.start.step is None or self.end.step is None:
            return None
        return self.end.step - self.start.step

    def before(self, name: str) -> TensorStats | None:
        """The tensor at the start, if it had the same shape and was scanned."""
        old = self.start.tensors.get(self.start.counterpart(name) or "")
        if old and old.scanned and old.shape == self.end.tensors[name].shape:
            return old
        return None

    @functools.cached_property
    def columns(self) -> PairColumns:
        """The finite weights that had the same shape at the start, and were scanned then."""
        shared, old = self.start.shared_with(self.end.weights)
        is_pair = old.scanned & (old["shape"] == shared.columns["shape"]) & (shared.columns.non_finite == 0)
        paired = shared.where(is_pair)
        return PairColumns(paired.names, old.take(is_pair), paired.columns, self.end.changes_of(paired.names))

    @functools.cached_property
    def pairs(self) -> list[WeightPair]:
        """The same as `columns`, as each weight's name and its statistics at both ends."""
        return self.pairs_where(np.ones(len(self.columns.names), bool))

    def pairs_where(self, mask: np.ndarray) -> list[WeightPair]:
        """Those of `pairs` for which a condition on `columns` holds."""
        names, old, new, _ = self.columns
        if not mask.any():
            return []
        return list(
            zip(names_where(names, mask), old.take(mask).records(), new.take(mask).records(), strict=True)
        )

    @functools.cached_property
    def is_unchanged(self) -> np.ndarray:
        """For each of `columns`, whether it has the very same values at both ends."""
        return np.asarray(self.columns.old["digest"] == self.columns.new["digest"])

    def relative_change(self, name: str) -> float | None:
        """The distance that the tensor moved, over its norm at the start."""
        old = self.before(name)
        distance = self.end.changes.get(name)
        if old is None or distance is None:
            return None
        if old.norm:
            return distance / old.norm
        return math.inf if distance else 0.0

    def group(self, name: str) -> GroupProgress | None:
        """What the tensor's parameter group did, if that is known."""
        return self.groups.get(self.end.group_keys.get(name, ""))

    @functools.cached_property
    def usual_distances(self) -> np.ndarray:
        """How far each tensor at the end moved. NaN if it rested, drew a warning or was frozen for a time."""
        unusual = set(self.flagged)
        if parameters := self.end.parameters:
            has_varied = [each is None for each in parameters.columns.was_trainable]
            unusual.update(names_where(parameters.names, np.array(has_varied)))
        distances = self.end.changes_of(self.end.tensors.names)
        distances[distances == 0] = np.nan
        distances[is_among(self.end.tensors.names, unusual)] = np.nan
        return distances

    @functools.cached_property
    def groups(self) -> dict[str, GroupProgress]:
        """What each parameter group did. This is known only if training was watched at both ends."""
        if self.start.parameters is None:
            return {}
        progress = {}
        for key, new in self.end.groups.items():
            old = self.start.groups.get(key) or Group(lr_sum=0.0, steps=0)
            if new.lr_sum is None or old.lr_sum is None or new.steps is None or old.steps is None:
                continue
            if new.steps >= old.steps:
                progress[key] = GroupProgress(new, max(new.lr_sum - old.lr_sum, 0.0), new.steps - old.steps)
        return progress

    @functools.cached_property
    def global_change(self) -> float | None:
        """The distance that all weights moved together, over their norm at the start.

        It is None if a weight holds NaN or Inf at either end, as the other weights don't speak for the model.
        """
        if any(save.weights.columns.non_finite.any() for save in (self.start, self.end)):
            return None
        is_known = ~np.isnan(self.columns.distance)
        norm = math.hypot(*self.columns.old.norm[is_known].tolist())
        return math.hypot(*self.columns.distance[is_known].tolist()) / norm if norm else None

    @functools.cached_property
    def matrix_changes(self) -> dict[str, float]:
        """The relative change of each matrix that moved, or of each weight if no matrix did.

        A tensor that starts near zero is measured against half the size of the typical matrix.
        """
        names, old, new, distance = self.columns
        with np.errstate(all="ignore"):
            least_norm = np.sqrt(old.numel) * self.typical_rms / 2
            changes = distance / np.maximum(old.norm, least_norm)
        counts = distance > 0
        if (counts & new.is_matrix).any():
            counts &= new.is_matrix
        return dict(itertools.compress(zip(names, changes.tolist(), strict=True), counts.tolist()))

    @functools.cached_property
    def typical_change(self) -> float:
        """The median of `matrix_changes`."""
        return statistics.median_low(self.matrix_changes.values() or [0.0])

    def distance_factor(self, steps: int | None) -> float:
        """How many times further a tensor may move in this interval than in one of that many steps.

        The distance grows with the time if the tensor moves steadily, and with its root in a random walk.
        """
        if self.steps is None or steps is None or steps <= 0:
            return 1.0
        time_ratio = max(self.steps, 1) / steps
        return max(time_ratio, math.sqrt(time_ratio))

    @functools.cached_property
    def typical_rms(self) -> float:
        """The median RMS of the matrices at the start. Tensors that begin near zero are measured by it."""
        weights = self.start.weights.columns
        counts = weights.rms > 0
        if (counts & weights.is_matrix).any():
            counts &= weights.is_matrix
        return float(statistics.median_high(weights.rms[counts].tolist() or [1.0]))


@dataclass(frozen=True)
class Past:
    """The saves that led up to the one that is being judged."""

    saves: tuple[Snapshot, ...] = ()
    """The last few saves without errors, oldest first. Only the last, the baseline, has its fingerprints."""
    reports: tuple[Report, ...] = ()
    """The reports of those saves."""
    previous: Report | None = None
    """The report of the save just before, whatever its verdict."""
    fingerprints: tuple[tuple[int, np.ndarray], ...] = ()
    """Pairs of a step and the whole model's fingerprint. They get sparser back towards the first save."""
    metrics: dict[str, tuple[tuple[int, float], ...]] = field(default_factory=dict)
    """For each metric, the step and the value of each evaluation. Those that showed harm are left out."""
    fastest: Pace = field(default=Pace(0.0, None))
    """The pace of the interval in which the model moved fastest."""

    @property
    def baseline(self) -> Snapshot | None:
        """The last save without errors."""
        return self.saves[-1] if self.saves else None

    @property
    def first_metrics(self) -> dict[str, float]:
        """The first value that each metric had."""
        return {name: values[0][1] for name, values in self.metrics.items()}

    @property
    def was_harmed(self) -> bool:
        """Whether the verdict before this one found harm to the weights."""
        return self.previous is not None and any(each.harms_weights for each in self.previous.findings)

    @property
    def baseline_id(self) -> str | None:
        """The id of the baseline's report."""
        return self.reports[-1].id if self.reports else None

    @functools.cached_property
    def intervals(self) -> list[Interval]:
        """The intervals between the remembered saves, oldest first."""
        flagged = [_flagged_tensors(report) for report in self.reports]
        return [
            Interval(self.saves[index - 1], self.saves[index], flagged[index] - flagged[index - 1])
            for index in range(1, len(flagged))
        ]

    def largest_rms(self, names: list[str]) -> np.ndarray:
        """The largest RMS that each of these tensors had at any of the remembered saves, or else 0."""
        largest = np.zeros(len(names))
        for save in self.saves:
            rows = save.rows_of_counterparts(names)
            is_there = rows != ABSENT
            largest[is_there] = np.maximum(largest[is_there], save.tensors.columns.rms[rows[is_there]])
        return largest

    def after(self, snapshot: Snapshot, report: Report) -> Past:
        """The past of the next save, once this one has got that report."""
        if report.verdict in ("error", "unchecked"):
            return replace(self, previous=report)
        older = list(self.saves[1 - WINDOW :])
        if older:
            older[-1] = older[-1].without_arrays()
        return Past(
            saves=(*older, snapshot),
            reports=(*self.reports[1 - WINDOW :], report),
            previous=report,
            fingerprints=self._fingerprints_with(snapshot, report.step),
            metrics={} if snapshot.expected else self.with_metrics_of(report).metrics,
            fastest=self._fastest_with(snapshot),
        )

    def with_metrics_of(self, report: Report) -> Past:
        """The same past, and also the metrics of a report whose snapshot is not needed."""
        if any(finding.spoils_resume for finding in report.findings):
            return self
        metrics = dict(self.metrics)
        for name, value in report.metrics.items():
            values = metrics.get(name, ())
            if value is not None and (not values or values[-1][1] != value):
                metrics[name] = (*values[:1], *values[1:][2 - _MAX_METRIC_VALUES :], (report.step, value))
        return replace(self, metrics=metrics)

    def without_saves(self) -> Past:
        """The past for weights that don't descend from the baseline's, or that are not looked at."""
        return Past(previous=self.previous, metrics=self.metrics)

    def _fingerprints_with(self, snapshot: Snapshot, step: int) -> tuple[tuple[int, np.ndarray], ...]:
        kept = self.fingerprints
        if len(kept) >= _MAX_FINGERPRINTS:
            half = _MAX_FINGERPRINTS // 2
            kept = (*kept[:half:2], *kept[half:])  # Every other one of the older half goes.
        if snapshot.fingerprint is None:
            return kept
        return (*kept, (step, snapshot.fingerprint))

    def _fastest_with(self, snapshot: Snapshot) -> Pace:
        if self.baseline is None:
            return self.fastest
        interval = Interval(self.baseline, snapshot)
        if interval.typical_change > self.fastest.change * interval.distance_factor(self.fastest.steps):
            return Pace(interval.typical_change, interval.steps)
        return self.fastest


def _flagged_tensors(report: Report) -> frozenset[str]:
    """The tensors that the report's warnings and errors name."""
    names: set[str] = set()
    for finding in report.findings:
        if finding.severity != "note":
            names.update(finding.tensors)
    return frozenset(names)
