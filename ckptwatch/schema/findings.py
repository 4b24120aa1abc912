"""What ckptwatch says about a save and about a run."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ckptwatch.schema.incidents import Incident
from ckptwatch.schema.records import PRIVATE, Record

Severity = Literal["note", "warning", "error"]
"""How serious a finding is."""

Verdict = Literal["ok", "warning", "error", "unchecked"]
"""What the findings on a save add up to. `unchecked` means that the save could not be judged."""

RANK = {"ignore": -1, "ok": 0, "note": 0, "warning": 1, "unchecked": 2, "error": 3}
"""Puts severities and verdicts in one order, in which a higher number is worse."""

DAMAGE_RULES = frozenset(
    {
        "junk-values",
        "broken-quantization",
        "non-finite",
        "non-finite-optimizer",
        "negative-variance",
        "outlier-value",
        "divergence",
        "dead-network",
        "weight-explosion",
        "weight-collapse",
        "weights-zeroed",
        "weight-jump",
        "rollback",
        "resume-mismatch",
        "precision-lost",
        "frozen-changed",
    }
)
"""The rules that find harm to the weights. Training carries such harm on into the later saves."""


@dataclass(frozen=True)
class Effect(Record):
    """What another rule has seen of a finding's consequences."""

    rule: str
    """The name of that rule."""
    message: str
    """What it measured."""
    spoils_resume: bool = field(default=False, metadata=PRIVATE)
    """Whether that would be so as a finding of its own."""


@dataclass(frozen=True)
class Finding(Record):
    """One problem that a rule found in one save, however many tensors it affects."""

    rule: str
    """The name of the rule that found it, such as `non-finite`."""
    severity: Severity
    """How serious it is: `note`, `warning` or `error`."""
    step: int | None
    """The step of the save, or None if that is not known."""
    tensors: list[str]
    """The names of all affected tensors, worst first. It is empty if the finding concerns the whole model."""
    message: str
    """What was measured, in a sentence or two."""
    advice: str
    """The likely cause, and what to do about it."""
    first_step: int | None = None
    """The step at which the problem began. Every save since then has had this finding."""
    onset: Incident | None = None
    """The training step that went wrong and led to this finding, if one did."""
    effects: list[Effect] = field(default_factory=list)
    """What other rules found that this finding explains."""
    accept: str = ""
    """For a warning, a line of policy that would make it a note."""
    is_standing: bool = field(default=False, metadata=PRIVATE)
    """Whether the rule knows that going back to an earlier save would not cure it."""

    @property
    def harms_weights(self) -> bool:
        """Whether the weights have been harmed, as opposed to a standing condition or a fault of one file."""
        return self.severity != "note" and self.rule in DAMAGE_RULES and not self.is_standing

    @property
    def spoils_resume(self) -> bool:
        """Whether it, or one of its effects, makes an earlier save the better one to resume from.

        Besides harmed weights, a resume brings back a model that has become far worse, and the optimizer's
        memory of a spike.
        """
        has_ruined_moments = self.rule == "runaway-moments" and self.onset is not None
        is_lasting = self.severity != "note" and (has_ruined_moments or self.rule == "metric-regression")
        return self.harms_weights or is_lasting or any(effect.spoils_resume for effect in self.effects)

    def continues(self, earlier: Finding) -> bool:
        """Tell whether this is the same problem as one that was found in an earlier save.

        Args:
            earlier: A finding from an earlier save.

        Returns:
            True if both have the same rule, the same advice or first step and, where both name tensors, one
            tensor in common.
        """
        began_together = self.first_step is not None and self.first_step == earlier.first_step
        if self.rule != earlier.rule or not (self.advice == earlier.advice or began_together):
            return False
        if not self.tensors or not earlier.tensors:
            return True
        return not set(self.tensors).isdisjoint(earlier.tensors)


def verdict_of(findings: Iterable[Finding], scanned: bool = True) -> Verdict:
    """Return the verdict on a save. An error counts even if the save could not be scanned."""
    severities = {finding.severity for finding in findings}
    if "error" in severities:
        return "error"
    if not scanned:
        return "unchecked"
    if "warning" in severities:
        return "warning"
    return "ok"


def fails(verdict: str, fail_on: str) -> bool:
    """Tell whether this verdict makes a command exit with 1. An unchecked save always does."""
    return verdict == "unchecked" or RANK[verdict] >= RANK[fail_on]


@dataclass(frozen=True)
class Report(Record):
    """The verdict on one save or live check, with its findings and a few figures for the whole model."""

    id: str
    """Identifies the save within its run."""
    parent: str | None
    """The id of the save that this one followed, or None for the first."""
    step: int
    """The training step at which the save was made."""
    epoch: int | None
    """The epoch in which the save was made, if that is known."""
    path: str | None
    """Where the save was first written. The file may be gone by now."""
    verdict: Verdict
    """`ok`, `warning` or `error`, or `unchecked` if the save could not be judged."""
    findings: list[Finding] = field(default_factory=list)
    """What the rules found, the most severe first."""
    not_checked: list[str] = field(default_factory=list)
    """One line for each thing that could not be checked, with the reason."""
    non_finite: int | None = None
    """The number of NaN and Inf values in the model's tensors, without the Inf that a mask is built with."""
    global_norm: float | None = None
    """The L2 norm of all weights, without buffers. It is None if they hold NaN or Inf, or most are unread."""
    global_change: float | None = None
    """How far those weights have moved: ‖now − baseline‖ / ‖baseline‖, estimated from fingerprints.

    It is None wherever `global_norm` is, and for a save without a baseline.
    """
    loss: float | None = None
    """The training loss shortly before the save."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The logged metrics by name. None stands for NaN and Inf."""
    logger_step: int | None = None
    """The step under which the trainer's logger files its metrics. It is often one less than `step`."""
    time: float | None = None
    """When the save was made, in seconds since 1970."""
    context: dict[str, list[str]] = field(default_factory=dict)
    """Facts that the rules took into account, such as `pruned`, each with the tensors that it holds for."""
    live: bool = False
    """Whether this is a live check, which judges the weights in memory and has no file."""
    incidents: list[Incident] = field(default_factory=list)
    """The steps that went wrong since the save or live check before this one."""
    layer_count: int | None = field(default=None, metadata=PRIVATE)
    """The number of modules that hold weights. It tells whether a finding names most of the model."""
    after: str | None = field(default=None, metadata=PRIVATE)
    """The id of the live check that came just before this, if one came after `parent`."""
    trace: str | None = field(default=None, metadata=PRIVATE)
    """The name of the history's file that holds the steps up to here."""


@dataclass(frozen=True)
class SavedFile(Record):
    """A save that is still on disk."""

    step: int
    """The training step at which the save was made."""
    path: str
    """The file or folder that holds it now. This may be a kept file."""


@dataclass(frozen=True)
class RunReport(Record):
    """The verdict on a run. Saves that a resume left behind are listed, but don't count towards it."""

    run: str
    """The run's id."""
    verdict: Verdict
    """The worst verdict among the saves and live checks in `timeline`."""
    first_bad_step: int | None
    """The step of the first save or live check with an error, or None if there is none."""
    first_warning_step: int | None
    """The step of the first save or live check with a warning, or None if there is none."""
    last_good: SavedFile | None
    """The newest save without errors that is still on disk."""
    last_clean: SavedFile | None
    """The newest save from before the first warning or error that is still on disk."""
    saves: list[Report]
    """All saves of the run, oldest first."""
    abandoned: list[str] = field(default_factory=list)
    """The ids of the saves and live checks that were left behind when the run resumed from a save."""
    other_runs: list[str] = field(default_factory=list)
    """The ids of the other runs in the same folder, which were not judged."""
    left_out: list[str] = field(default_factory=list)
    """The paths of the checkpoints under the checked folder that are not part of this run."""
    resume_from: SavedFile | None = None
    """The newest save on disk that training can resume from, and that holds no damage still in force."""
    resume_reason: str = ""
    """Why `resume_from` is that save, or why there is none, as a sentence."""
    live_checks: list[Report] = field(default_factory=list)
    """The verdicts on the weights in memory, oldest first."""
    incidents: list[Incident] = field(default_factory=list)
    """The steps that went wrong on the way to the latest save or live check, oldest first."""

    @property
    def branch(self) -> list[Report]:
        """The saves that led to the latest one, oldest first: `saves` without the abandoned ones."""
        abandoned = set(self.abandoned)
        return [save for save in self.saves if save.id not in abandoned]

    @property
    def timeline(self) -> list[Report]:
        """`branch` together with the live checks among its saves, oldest first."""
        abandoned = set(self.abandoned)
        checks = [check for check in self.live_checks if check.id not in abandoned]
        return list(heapq.merge(self.branch, checks, key=lambda report: report.time or 0.0))


@dataclass(frozen=True)
class ResumeChoice:
    """The one answer to which file to resume from."""

    file: SavedFile | None
    """It is None if no save will do."""
    reason: str
    """Why it is that file, or why there is none, as a sentence."""
    was_removed: bool = False
    """Whether the run has a good save whose file its owner has removed, perhaps after converting it."""

    @property
    def lack(self) -> str:
        """What the run lacks if `file` is None, in the words that come before `reason`."""
        return "no checked file to resume from" if self.was_removed else "no save to resume from"
