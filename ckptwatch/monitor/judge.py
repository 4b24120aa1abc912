"""Judge each save against the ones before it on its branch."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, replace

from ckptwatch.history import History
from ckptwatch.history.files import Copy
from ckptwatch.monitor.recovery.verdict import with_lasting_fault
from ckptwatch.policy import Policy
from ckptwatch.rules.builtin.rollback import was_reloaded
from ckptwatch.rules.engine import judge
from ckptwatch.rules.past import WINDOW, Past
from ckptwatch.schema.findings import Finding, Report, verdict_of
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.tables import StatsTable
from ckptwatch.util.errors import HistoryError


@dataclass(frozen=True)
class Judgement:
    """A report, and the snapshot that it is about."""

    report: Report
    snapshot: Snapshot
    earlier: Report | None = None
    """What was said of the same save when it was first written."""
    is_revised: bool = True
    """False for a further write that adds nothing to what is known."""
    is_of_run: bool = True
    """False for a side file without errors, which the run need not hear of."""

    @property
    def is_new_save(self) -> bool:
        return self.is_of_run and self.earlier is None

    @property
    def is_news(self) -> bool:
        if not self.is_of_run:
            return False
        return self.earlier is None or self.earlier.findings != self.report.findings


class Judge:
    """Follows one branch of a history, and holds in memory what the rules need of its past."""

    def __init__(self, history: History, policy: Policy) -> None:
        self.history = history
        self.policy = policy
        self.head: Snapshot | None = None
        """The snapshot of the latest save."""
        self._past = Past()
        self._past_of_head = Past()
        self._past_of_live_check = Past()
        """A save may hold other weights than the model's, so the live checks have a past of their own."""

    def resume(self, save: str | None) -> None:
        """Go on from a recorded save. The saves that came after it are no baseline."""
        self.history.switch_to(save)
        self.head = None
        self._past = Past()
        self._past_of_head = Past()
        self._past_of_live_check = Past()
        good = list(self.history.good())
        needed = {report.id for report in (*good[: WINDOW + 1], *good[-1:], *self.history.branch[-2:])}
        timeline = self.history.timeline
        needed.update(report.id for report in timeline[-WINDOW:] if report.live)
        for report in timeline:
            if report.id in needed:
                self._advance(self._recorded_snapshot(report), report, is_new=True)
            elif not report.live:
                self._past = self._past.with_metrics_of(report)

    def go_back_to(self, step: float) -> None:
        """Go on from the branch's last save at or before `step`."""
        earlier = [report.id for report in self.history.branch if report.step <= step]
        self.resume(earlier[-1] if earlier else None)

    def assess(
        self, snapshot: Snapshot, path: str | None, step: int | None = None, logger_step: int | None = None
    ) -> Judgement:
        """The verdict on a save, with nothing recorded. `step` stands in where the snapshot has none."""
        if self.history.latest and self.head and _is_same_save(self.head, snapshot):
            return self.reassess(_merged(self.head, snapshot))
        if snapshot.step is not None:
            step = snapshot.step
        blank = self._blank_report(step or 0, snapshot.epoch, path, logger_step)
        return Judgement(*self._judged(snapshot, self._past, blank))

    def assess_live(self, snapshot: Snapshot, logger_step: int | None) -> Judgement:
        """The verdict on the weights in memory, with nothing recorded."""
        blank = replace(self._blank_report(snapshot.step or 0, snapshot.epoch, None, logger_step), live=True)
        if is_empty(snapshot) and snapshot.steps is None:
            return Judgement(replace(blank, not_checked=snapshot.not_checked), snapshot)
        return Judgement(*self._judged(snapshot, self._past_of_live_check, blank))

    def assess_restored(self, save: Report, step: int, epoch: int | None) -> Judgement:
        """The verdict on the weights in memory, which are those of the latest save again."""
        blank = self._blank_report(step, epoch, None, None)
        report = replace(blank, live=True, verdict="ok", global_norm=save.global_norm, loss=save.loss)
        return Judgement(report, Snapshot(step, epoch))

    def screen(self, outline: Snapshot) -> list[Finding]:
        """What the rules that need no weights find in a snapshot without values."""
        settings = [setting for setting in self.policy.settings if not setting.rule.needs_weights]
        blank = Report("", None, outline.step or 0, outline.epoch, None, "unchecked")
        past = replace(self._past_of_live_check.without_saves(), previous=self.history.tip)
        return judge(outline, past, settings, blank).findings

    def assess_side_file(self, snapshot: Snapshot, path: str | None) -> Judgement:
        """The verdict on a file that lies beside a save, by the rules that need no past."""
        blank = self._blank_report(snapshot.step or 0, snapshot.epoch, path, None)
        report, snapshot = self._judged(snapshot, Past(), blank)
        return Judgement(report, snapshot, is_of_run=report.verdict == "error")

    def has_other_weights(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot's weights differ from those of the latest save."""
        return self.head is not None and self.head.digests != snapshot.digests

    def reassess(self, snapshot: Snapshot) -> Judgement:
        """The verdict on the latest save, now that more is known about it."""
        latest = self.history.branch[-1]
        if snapshot is self.head:
            return Judgement(latest, snapshot, latest, is_revised=False)
        return Judgement(*self._judged(snapshot, self._past_of_head, latest), latest)

    def unchecked(self, snapshot: Snapshot, path: str | None, logger_step: int | None) -> Judgement:
        """The verdict on a save that could not be scanned or judged. `snapshot.not_checked` says why."""
        latest = self.history.latest
        if latest and latest.step == snapshot.step and latest.verdict == "unchecked":
            return Judgement(latest, snapshot, latest, is_revised=False)
        blank = self._blank_report(snapshot.step or 0, snapshot.epoch, path, logger_step)
        return Judgement(replace(blank, not_checked=snapshot.not_checked), snapshot)

    def replay(self, snapshot: Snapshot, recorded: Report) -> Judgement:
        """Judge a recorded save again, in memory only.

        It keeps its recorded verdict if its snapshot, or the one that it was measured against, is gone.
        """
        report = recorded
        past = self._past_of_live_check if recorded.live else self._past
        is_current = snapshot.baseline == past.baseline_id
        lacks_baseline = False
        baseline = snapshot.baseline or ""
        if not is_current and (baseline in self.history.reports or baseline in self.history.live_checks):
            lacks_baseline = is_empty(self._recorded_snapshot(self.history.report(baseline)))
        if not is_empty(snapshot) and not lacks_baseline:
            report, snapshot = self._judged(snapshot, past, recorded, measure=not is_current)
        self.history.remember(report, None)
        self._advance(snapshot, report, is_new=True)
        return Judgement(report, snapshot)

    def record(self, judgement: Judgement, copy: Copy | None, with_snapshot: bool = True) -> None:
        """Make it the latest save. If the history cannot be written, this raises and changes nothing."""
        snapshot = judgement.snapshot if with_snapshot and judgement.is_revised else None
        self.history.add(judgement.report, snapshot, copy)
        self._advance(judgement.snapshot, judgement.report, is_new=judgement.earlier is None)

    def remember(self, judgement: Judgement, copy: Copy | None, reason: str) -> Judgement:
        """Like `record`, in memory only. Unless it has an error, the save is reported as `unchecked`."""
        judged = judgement.report
        if judgement.earlier is not None and not judgement.is_news:
            if copy:
                self.history.add_copy(judged.id, copy)
            return replace(judgement, report=judgement.earlier)
        verdict = verdict_of(judged.findings, scanned=False)
        report = replace(judged, verdict=verdict, not_checked=[reason, *judged.not_checked])
        self.history.remember(report, copy, true_verdict=judged.verdict)
        self._advance(judgement.snapshot, judged, is_new=judgement.earlier is None)
        return replace(judgement, report=report)

    def _blank_report(
        self, step: int, epoch: int | None, path: str | None, logger_step: int | None
    ) -> Report:
        latest = self.history.latest
        tip = self.history.tip
        return Report(
            id=os.urandom(4).hex(),
            parent=latest.id if latest else None,
            step=step,
            epoch=epoch,
            path=path,
            verdict="unchecked",
            logger_step=step if logger_step is None else logger_step,
            time=time.time(),
            incidents=[incident for incident in self.history.pending_incidents if incident.step <= step],
            after=tip.id if tip and tip.live else None,
            trace=self.history.trace_name,
        )

    def _recorded_snapshot(self, report: Report) -> Snapshot:
        """A damaged snapshot costs its save the role of a baseline, and nothing more."""
        try:
            return self.history.snapshot(report.id)
        except HistoryError:
            return Snapshot(report.step, report.epoch)

    def _judged(
        self, snapshot: Snapshot, past: Past, blank: Report, measure: bool = True
    ) -> tuple[Report, Snapshot]:
        if snapshot.reloaded or was_reloaded(snapshot, past):
            past = Past()
        if measure:
            snapshot = snapshot.against(past.baseline, past.baseline_id)
        return with_lasting_fault(judge(snapshot, past, self.policy.settings, blank)), snapshot

    def _advance(self, snapshot: Snapshot, report: Report, is_new: bool) -> None:
        if report.live:
            if not is_empty(snapshot) or snapshot.steps or report.verdict != "ok":  # Else it is no baseline.
                self._past_of_live_check = self._past_of_live_check.after(snapshot, report)
            return
        if is_new:
            self._past_of_head = self._past
        elif snapshot is self.head:
            return
        self.head = snapshot
        if is_empty(snapshot):
            self._past = replace(self._past_of_head, previous=report)
        else:
            self._past = self._past_of_head.after(snapshot, report)
        if snapshot.mirrors_model and report.verdict in ("ok", "warning"):
            self._past_of_live_check = self._past


def is_empty(snapshot: Snapshot) -> bool:
    """Whether it only stands in for a snapshot that was never made, or is gone."""
    return not snapshot.tensors and not snapshot.damage and snapshot.optimizer_state is None


def _is_same_save(first: Snapshot, second: Snapshot) -> bool:
    """Whether the same weights are being written again at the same step."""
    if first.damage or second.damage:
        return False  # A write that failed is a save of its own, so that it doesn't condemn the other.
    if second.step is not None:
        is_same_time = second.step == first.step
    else:
        is_same_time = second.epoch in (None, first.epoch)
    if not is_same_time or not first.tensors or first.digests != second.digests:
        return False
    # If an average or a moment has been spoilt since, the first write must stay a good save of its own.
    earlier = _other_non_finite(first)
    return not any(count and earlier.get(key) == 0 for key, count in _other_non_finite(second).items())


def _other_non_finite(snapshot: Snapshot) -> dict[tuple[str, str | None], int]:
    """The count of NaN and Inf in each tensor but the model's weights, by its name and its slot."""
    keys: list[tuple[str, str | None]] = [(name, None) for name in snapshot.other_weights]
    counts = snapshot.other_weights.columns.non_finite.tolist()
    if states := snapshot.optimizer_state:
        keys += zip(states.slot_owners.tolist(), states.slots["name"].tolist(), strict=True)
        counts += states.slots.non_finite.tolist()
    return dict(zip(keys, counts, strict=True))


def _merged(first: Snapshot, second: Snapshot) -> Snapshot:
    """`first`, with what a later write adds: the optimizer, further weights or newer metrics.

    If it adds nothing, the result is `first` itself.
    """
    merged = first
    if second.optimizer_state is not None and _optimizer_digests(second) != _optimizer_digests(first):
        merged = replace(merged, optimizer_state=second.optimizer_state, groups=second.groups | first.groups)
    if second.other_weights.keys() - first.other_weights.keys():
        merged = replace(merged, other_weights=StatsTable.of(first.other_weights | second.other_weights))
    if any(first.metrics.get(name) != metric for name, metric in second.metrics.items()):
        merged = replace(merged, metrics=first.metrics | second.metrics)
    return merged


def _optimizer_digests(snapshot: Snapshot) -> list[str | None] | None:
    if snapshot.optimizer_state is None:
        return None
    return list(snapshot.optimizer_state.slots["digest"].tolist())
