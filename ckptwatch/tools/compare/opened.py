"""One of the compared runs, with those of its snapshots that the comparison reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ckptwatch.history import History
from ckptwatch.policy import PolicySource
from ckptwatch.schema.findings import Report
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.tables import StatsTable
from ckptwatch.tools.check import Replayed, open_run
from ckptwatch.tools.compare.sweep import RunPlace
from ckptwatch.util.errors import HistoryError
from ckptwatch.util.progress import Meter

T = TypeVar("T")


class OpenedRun:
    """A run's current branch. It reads a history's snapshots only when they are asked for.

    Args:
        place: Where the run is.
        policy: With it, a history's saves are judged again.
        key: Where in each checkpoint the weights are.
        meter: Can cancel the work.
        sample_size: About how many snapshots `samples` reads.
    """

    def __init__(
        self, place: RunPlace, policy: PolicySource, key: str | None, meter: Meter, sample_size: int
    ) -> None:
        self.name = place.name
        self.place = place
        self.sample_size = sample_size
        self.damage: list[str] = []
        """A sentence for each snapshot that could not be read."""
        self._meter = meter
        self._from_files: dict[str, Snapshot] = {}
        self.history: History = open_run(
            place.path,
            run=place.run,
            policy=policy,
            key=key,
            on_save=self._keep,
            meter=meter,
            replay=Replayed.NONE,
        )
        self.timeline = self.history.timeline
        trace = self.history.trace()
        self.curves = trace.curves if trace and len(trace.curves.step) else None

    @property
    def last_step(self) -> int:
        return self.timeline[-1].step if self.timeline else 0

    @functools.cached_property
    def detailed(self) -> dict[int, Report]:
        """By step, the saves and live checks whose snapshots are at hand. Of two at one step, the save."""
        found: dict[int, Report] = {}
        for report in self.timeline:
            is_at_hand = report.id in self._from_files or self.history.has_snapshot(report.id)
            is_taken = report.step in found and not found[report.step].live
            if is_at_hand and not is_taken:
                found[report.step] = report
        return dict(sorted(found.items()))

    @functools.cached_property
    def samples(self) -> dict[int, Snapshot]:
        """By step, snapshots from all over the run, without their fingerprints."""
        steps = spread(list(self.detailed), self.sample_size)
        snapshots = {step: self.snapshot(step, arrays=False) for step in steps}
        return {step: snapshot for step, snapshot in snapshots.items() if snapshot.tensors}

    @functools.cached_property
    def earliest(self) -> Snapshot:
        """The earliest of the sampled snapshots that still has its fingerprints, or an empty one."""
        for step in self.samples:
            snapshot = self.snapshot(step)
            if any(stats.sketch is not None for stats in snapshot.weights.values()):
                return snapshot
        return Snapshot()

    def snapshot(self, step: int, arrays: bool = True) -> Snapshot:
        """The snapshot at a key of `detailed`. It is empty if it cannot be read."""
        self._meter.advance(0)
        report = self.detailed[step]
        if report.id in self._from_files:
            return self._from_files[report.id]
        try:
            return _without_moments(self.history.snapshot(report.id, arrays))
        except HistoryError as error:
            self.damage.append(str(error))
            return Snapshot(step)

    def _keep(self, report: Report, snapshot: Snapshot) -> None:
        self._from_files[report.id] = _without_moments(snapshot)


def spread(items: Sequence[T], limit: int) -> list[T]:
    """About so many items, the last among them. A stride of a power of two makes runs' choices overlap."""
    stride = 1
    while len(items) > stride * limit:
        stride *= 2
    return [*items[:-1:stride], *items[-1:]]


def _without_moments(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, optimizer_state=None, other_weights=StatsTable.of())
