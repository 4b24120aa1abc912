"""Run the rules on one save, and merge their evidence into findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ckptwatch.rules import RULES
from ckptwatch.rules.base import Evidence, View
from ckptwatch.rules.builtin.values import is_broken
from ckptwatch.rules.findings import Findings
from ckptwatch.rules.overrides import RuleSetting, report_unmatched
from ckptwatch.rules.past import Past
from ckptwatch.schema.findings import Report, verdict_of
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.names import layer_count


def judge(
    snapshot: Snapshot,
    past: Past,
    settings: Sequence[RuleSetting],
    blank: Report,
    given: dict[str, list[Evidence]] | None = None,
) -> Report:
    """Run the rules on one save.

    Args:
        snapshot: The save, with its changes measured from the baseline.
        past: The saves that led up to it.
        settings: The rules, in the order in which they run.
        blank: A report that only says which save this is.
        given: The evidence that `validate` has gathered, by rule.

    Returns:
        A copy of `blank` with the verdict, the findings and the overall figures filled in. Unless there is an
        error, the verdict is `unchecked` if most values were not read or a built-in rule failed.
    """
    view = View(snapshot, past, not_checked=list(snapshot.not_checked), given=given or {})
    report_unmatched(settings, view)
    found = Findings(view, blank.step)
    gaps = []  # Each sentence is a reason for the verdict `unchecked`.
    unread = snapshot.undecoded or _describe_unread(snapshot)
    if unread:
        gaps.append(unread)
    for setting in settings:
        try:
            found.run(setting)
        except Exception as error:  # One faulty rule, perhaps a user's, must not silence the others.
            failure = f"The rule {setting.rule.name} failed with {error!r}, so it has not judged this save."
            if type(setting.rule) in RULES:
                gaps.append(failure)
            else:
                view.skip(failure)
    findings = found.result()

    report = replace(
        blank,
        verdict=verdict_of(findings, snapshot.scanned and not gaps),
        findings=findings,
        not_checked=[*gaps, *view.not_checked],  # Where there is room for one line, it is the first.
    )
    report = _with_figures(report, view)
    if unread:  # The few weights that were read don't speak for the model.
        report = replace(report, global_norm=None, global_change=None)
    return report


def _describe_unread(snapshot: Snapshot) -> str | None:
    """A sentence for a save of whose weights some values were read, but not most.

    Tied weights count once. Buffers don't count, so that a large mask cannot make up for unread weights.
    """
    if not snapshot.scanned or snapshot.tensors.columns.scanned.all():
        return None
    total = 0
    unread = 0
    for name, stats in snapshot.tensors.items():
        if name in snapshot.ties or snapshot.is_buffer(name):
            continue
        total += stats.numel
        if not stats.scanned:
            unread += stats.numel
    if unread <= total / 2:
        return None
    return (
        f"ckptwatch could not read {unread:,} of the weights' {total:,} values, and the rest are too few to "
        "show that the save is healthy."
    )


def _with_figures(report: Report, view: View) -> Report:
    """The report with the figures that describe the save as a whole."""
    snapshot = view.snapshot
    non_finite = None
    global_norm = None
    if snapshot.scanned:
        spoilt = snapshot.tensors.where(snapshot.tensors.columns.non_finite > 0).items()
        non_finite = sum(stats.non_finite for name, stats in spoilt if is_broken(name, stats, view))
        # The statistics leave out NaN and Inf. A norm of the other values would look like an ordinary fall.
        weights = snapshot.weights.columns
        if not weights.non_finite.any():
            global_norm = math.hypot(*weights.norm.tolist())
    return replace(
        report,
        non_finite=non_finite,
        layer_count=layer_count(snapshot.weights) or None,
        global_norm=global_norm,
        global_change=view.interval.global_change if view.interval else None,
        context=view.context.by_fact(),
        loss=snapshot.loss.value if snapshot.loss else None,
        metrics={name: metric.value for name, metric in snapshot.metrics.items()},
    )
