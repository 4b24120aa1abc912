"""Choose the one file to resume from: the newest that will do and holds no damage still in force."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptwatch.history.files import signature, with_changed_extension
from ckptwatch.schema.findings import Finding, Report, ResumeChoice, SavedFile
from ckptwatch.util import paths

if TYPE_CHECKING:
    from ckptwatch.history.run import History

_LONGEST_PROOF = 1000
"""To have healed, a run must go on for as many steps as it had taken before the damage, or for this many."""
_LOSS_TOLERANCE = 0.1
"""Its loss must also come back to within this share of what it was."""
_OUTGROWN = 4
"""Once a run is so many times as long as it was at the damage, its loss no longer matters."""
_REMOVED_SAVES = 64
"""For so many saves whose file is gone, a file of another format is looked for. Each look lists a folder."""


@dataclass
class _Damage:
    finding: Finding
    began: int
    """The step from which the weights may be harmed."""
    last_seen: int
    loss_before: float | None
    has_loss_recovered: bool = False

    def has_healed(self, report: Report) -> bool:
        """Take in a later report that finds no damage."""
        before = self.loss_before
        if before is None or report.loss is None or report.loss <= before + _LOSS_TOLERANCE * abs(before):
            self.has_loss_recovered = True
        has_lasted = report.step - self.last_seen >= min(self.began, _LONGEST_PROOF)
        return has_lasted and (self.has_loss_recovered or report.step >= _OUTGROWN * self.last_seen)


def damaged_saves(timeline: list[Report]) -> dict[str, Finding]:
    """For each report that holds damage, by its id, the finding that shows it."""
    damaged: dict[str, Finding] = {}
    in_force: _Damage | None = None
    loss_before = None
    for index, report in enumerate(timeline):
        finding = next((each for each in report.findings if each.spoils_resume), None)
        if finding and in_force:
            in_force.last_seen = report.step
            in_force.has_loss_recovered = False
        elif finding:
            in_force = _Damage(finding, report.step, report.step, loss_before)
            for earlier in _after_onset(timeline[:index], finding):
                damaged[earlier.id] = finding
        elif in_force and report.verdict != "unchecked" and in_force.has_healed(report):
            in_force = None

        if in_force:
            damaged[report.id] = in_force.finding
        elif report.verdict == "error":  # Such as a short file, which says nothing of the saves after it.
            damaged[report.id] = report.findings[0]
        elif report.loss is not None:
            loss_before = report.loss
    return damaged


def resumable(history: History) -> Iterator[Report]:
    """The branch's saves that would do if a file still holds them, newest first."""
    damaged = damaged_saves(history.timeline) if history.has_faults else {}
    needs_optimizer = _needs_optimizer(history)
    for report in history.good():
        copies = history.copies.get(report.id, ())
        if report.id not in damaged and any(copy.full or not needs_optimizer for copy in copies):
            yield report


def choose(history: History) -> ResumeChoice:
    """The file, and why it is that one."""
    sign = functools.cache(signature)
    needs_optimizer = _needs_optimizer(history)
    for report in resumable(history):
        for path, copy in history.files_of(report, sign):
            if copy.full or not needs_optimizer:
                reason = _why_not_later(history, report)
                if not copy.full:
                    reason += " It holds no optimizer, which will start afresh."
                return ResumeChoice(SavedFile(report.step, path), reason)
    return _without_branch(history)


def _after_onset(earlier: list[Report], finding: Finding) -> list[Report]:
    """Those that were made after the bad step, though the harm showed only later."""
    onset = finding.onset
    if onset is None or onset.applied is False:
        return []
    return [report for report in earlier if report.step > onset.step]


def _needs_optimizer(history: History) -> bool:
    """A run that has never saved its optimizer resumes from weights, unless its trainer cannot."""
    return any(copy.full or not copy.resumable for copies in history.copies.values() for copy in copies)


def _why_not_later(history: History, chosen: Report) -> str:
    timeline = history.timeline
    later = timeline[[report.id for report in timeline].index(chosen.id) + 1 :]
    damaged = damaged_saves(timeline)
    for report in later:
        if finding := damaged.get(report.id):
            step = finding.onset.step if finding.onset else finding.step
            return f"It is the newest save on disk from before the damage ({finding.rule}, step {step:,})."
    if any(not report.live for report in later):
        return "The later saves are gone, hold no optimizer or could not be checked."
    return "It is the newest save, and holds no damage."


def _without_branch(history: History) -> ResumeChoice:
    """No save on the way to the latest one will do. One that a resume left behind still may."""
    if not history.reports:
        return ResumeChoice(None, "The run has made no save.")
    on_branch = {report.id for report in history.branch}
    needs_optimizer = _needs_optimizer(history)
    for report in history.good_on_any_branch():
        if report.id in on_branch:
            continue
        for path, copy in history.files_of(report):
            is_damaged = report.id in damaged_saves(history.timeline_to(report.id))
            if (copy.full or not needs_optimizer) and not is_damaged:
                reason = "No save since the last resume will do, so this is one that the resume left behind."
                return ResumeChoice(SavedFile(report.step, path), reason)

    on_disk = next(history.files_on_disk(history.good()), None)
    if on_disk is None:
        return _removed_by_owner(history) or ResumeChoice(None, "No save without errors is on disk.")
    finding = damaged_saves(history.timeline).get(on_disk[0].id)
    if finding:
        return ResumeChoice(None, f"Every save on disk holds damage ({finding.rule}, step {finding.step:,}).")
    return ResumeChoice(None, "The good saves on disk hold only weights, and no optimizer to resume with.")


def _removed_by_owner(history: History) -> ResumeChoice | None:
    """Some libraries turn each checkpoint into a format of their own, or upload it, and then delete it."""
    damaged = damaged_saves(history.timeline)
    good = (report for report in history.good() if report.id not in damaged)
    written = ((report, report.path) for report in good if report.path)
    removed = [
        (report, path) for report, path in itertools.islice(written, _REMOVED_SAVES) if not paths.stat(path)
    ]
    for report, path in removed:
        successor = with_changed_extension(path)
        if successor != path:
            reason = (
                f"The save at step {report.step:,} is good, but its file has been removed. It may live on in "
                f"{paths.shown(successor)}, which has the same name and which ckptwatch has not checked."
            )
            return ResumeChoice(None, reason, was_removed=True)
    # Where a later save is still there, the good one was simply displaced.
    if removed and history.on_disk(history.branch) is None:
        reason = (
            f"The save at step {removed[0][0].step:,} is good, but the run's files are gone. "
            "If the trainer has uploaded or converted that save, use that copy."
        )
        return ResumeChoice(None, reason, was_removed=True)
    return None
