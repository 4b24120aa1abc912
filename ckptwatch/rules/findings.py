"""Turn the rules' evidence into findings: merge it, file it under its cause, and link it to the past."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from ckptwatch.rules import RULES
from ckptwatch.rules.base import Evidence, NameSource, Rule, View
from ckptwatch.rules.diagnosis import EXPLAINS
from ckptwatch.rules.overrides import RuleSetting
from ckptwatch.schema.findings import DAMAGE_RULES, RANK, Effect, Finding, Severity
from ckptwatch.schema.incidents import Incident
from ckptwatch.util.names import module_of
from ckptwatch.util.text import listing

_ACCEPTED_LAYERS = 4
"""The line of policy that accepts a finding names at most so many layers. With more it covers the rule."""
_SPIKE_TO_NAN = 50
"""A spike that came at most so many steps before a NaN is where that began."""
_LINGERS = 0.25
"""Damage stands while the training loss has still lost this share of its progress."""
_SHOWS_INCIDENTS = DAMAGE_RULES | {"runaway-moments", "metric-regression", "non-finite-metric", "input-scale"}
"""The rules whose findings a bad step can have caused."""


class Findings:
    """Gets the rules in their order, in which causes come before their effects."""

    def __init__(self, view: View, step: int) -> None:
        self._view = view
        self._step = step
        self._findings: list[Finding] = []
        self._sources: list[NameSource] = []
        """For each finding, where its rule's names come from."""
        self._claims: dict[str, int] = {}
        """For each tensor that a warning or an error has named, the place of the worst such finding."""

    def result(self) -> list[Finding]:
        """The most severe first."""
        return sorted(self._findings, key=lambda finding: -RANK[finding.severity])

    def run(self, setting: RuleSetting) -> None:
        """Add one rule's findings, of which there is one for each cause and severity."""
        rule = setting.rule
        if any(name in self._view.found for name in rule.yields_to):
            return
        by_cause: dict[tuple[str, str, bool], list[Evidence]] = defaultdict(list)
        for variant, evidence in list(self._evidence_of(setting)):
            by_cause[evidence.advice or rule.advice, variant.severity, evidence.at_most == "note"].append(
                evidence
            )
        claims = {} if rule.shares_tensors else dict(self._claims)
        has_spoken = False
        for (advice, severity, _), pieces in by_cause.items():
            whole = _merge(rule.name, cast(Severity, severity), advice, pieces)
            unclaimed = self._unclaimed(pieces, RANK[severity], claims)
            if not unclaimed:
                self._add_effect(claims[whole.tensors[0]], self._as_planned(whole, rule))
                continue
            finding = _merge(rule.name, cast(Severity, severity), advice, unclaimed)
            self._add(self._as_planned(finding, rule), rule)
            has_spoken = has_spoken or finding.severity != "note"
        if not has_spoken and rule.severity != "ignore":
            for finding in self._lingering(rule):
                self._add(finding, rule)

    def _evidence_of(self, setting: RuleSetting) -> Iterator[tuple[Rule, Evidence]]:
        """Run the rule once for each set of options, and keep what it says of the tensors with that set."""
        for overrides, rule in setting.variants(self._view):
            if rule.severity == "ignore":
                continue
            for evidence in rule.check(self._view) or ():
                kept = [name for name in evidence.names if setting.overrides_for(name) == overrides]
                # Evidence that names no tensor is about the whole save, so no override applies to it.
                if kept or (not evidence.names and not overrides):
                    yield rule, replace(evidence, tensors=kept)

    def _unclaimed(self, pieces: list[Evidence], rank: int, claims: dict[str, int]) -> list[Evidence]:
        """The evidence without the tensors that an earlier finding of at least its severity has named."""
        unclaimed = []
        for evidence in pieces:
            own_rank = min(rank, RANK[evidence.at_most])
            names = [
                name
                for name in evidence.names
                if name not in claims or own_rank > RANK[self._findings[claims[name]].severity]
            ]
            if names or not evidence.names:
                unclaimed.append(replace(evidence, tensors=names))
        return unclaimed

    def _as_planned(self, finding: Finding, rule: Rule) -> Finding:
        """After `expect`, a surprise is a note."""
        reason = self._view.snapshot.expected
        if reason is None or not rule.can_be_planned or finding.severity == "note":
            return finding
        return replace(finding, severity="note", message=f"{finding.message} A change was planned: {reason}")

    def _lingering(self, rule: Rule) -> list[Finding]:
        """The previous save's warnings of damage by this rule, if the loss has not got over it."""
        previous = self._view.past.previous
        if previous is None or rule.name not in DAMAGE_RULES:
            return []
        earlier = [old for old in previous.findings if old.rule == rule.name and old.severity == "warning"]
        course = self._view.courses.training if earlier else None
        if course is None or not course.has_lost(_LINGERS) or self._view.courses.is_borne_out:
            return []
        message = f"The run has not got over what was found at step {earlier[0].first_step or 0:,}."
        return [replace(old, message=f"{message} {course.describe()}.", effects=[]) for old in earlier]

    def _add(self, finding: Finding, rule: Rule) -> None:
        cause = self._cause_of(finding)
        if cause is not None:
            # What happened in the layers is news beside what happened to the weights.
            if (rule.names_from is NameSource.ACTIVATIONS) == (
                self._sources[cause] is NameSource.ACTIVATIONS
            ):
                self._add_effect(cause, finding)
                return
            finding = replace(finding, severity="note")
        finding = self._with_past(finding, rule)
        if finding.severity == "warning":
            finding = replace(finding, accept=_line_to_accept(finding))
        self._findings.append(finding)
        self._sources.append(rule.names_from)
        if finding.severity == "note":
            return
        self._view.found.setdefault(finding.rule, []).extend(finding.tensors)
        if finding.severity == "error":
            self._view.errors.add(finding.rule)
        for name in finding.tensors:
            if name not in self._claims or finding.severity == "error":
                self._claims[name] = len(self._findings) - 1

    def _cause_of(self, finding: Finding) -> int | None:
        for place, cause in enumerate(self._findings):
            is_as_severe = RANK[cause.severity] >= max(RANK[finding.severity], RANK["warning"])
            if is_as_severe and cause.rule != finding.rule and finding.rule in EXPLAINS.get(cause.rule, ()):
                return place
        return None

    def _add_effect(self, place: int, finding: Finding) -> None:
        cause = self._findings[place]
        effect = Effect(finding.rule, finding.message, finding.spoils_resume)
        self._findings[place] = replace(cause, effects=[*cause.effects, effect])

    def _with_past(self, finding: Finding, rule: Rule) -> Finding:
        """The finding with its step, the step at which it first appeared, and its onset."""
        earlier = self._find_earlier(finding, rule)
        if earlier is None:
            onset = self._onset(finding)
            return replace(finding, step=self._step, first_step=self._step, onset=onset)
        # A finding may last for thousands of saves and name thousands of tensors, so those share one list.
        tensors = finding.tensors
        has_same_lead = tensors[:1] == earlier.tensors[:1]
        if has_same_lead and len(tensors) == len(earlier.tensors) and set(tensors) == set(earlier.tensors):
            tensors = earlier.tensors
        onset = earlier.onset or self._onset(finding)
        return replace(finding, step=self._step, first_step=earlier.first_step, tensors=tensors, onset=onset)

    def _find_earlier(self, finding: Finding, rule: Rule) -> Finding | None:
        """The finding of the previous save that this one continues, if there is one."""
        previous = self._view.past.previous
        for earlier in previous.findings if previous else ():
            if finding.continues(earlier):
                return earlier
            # The advice tells a rule's causes apart, but a history may hold it in an older version's words.
            is_reworded = type(rule) in RULES and earlier.advice not in (rule.advice, *rule.advice_by_cause)
            if is_reworded and finding.continues(replace(earlier, advice=finding.advice)):
                return earlier
        return None

    def _onset(self, finding: Finding) -> Incident | None:
        """The first bad step that may have reached the weights since the run was last without damage."""
        steps = self._view.snapshot.steps
        if steps is None or finding.rule not in _SHOWS_INCIDENTS:
            return None
        baseline = self._view.past.baseline
        course = self._view.courses.training
        since = baseline.step or 0 if baseline else 0
        if course and finding.rule in ("divergence", "metric-regression"):  # The loss shows harm late.
            since = min(since, course.level_step - _SPIKE_TO_NAN // 2)
        incidents = [
            each for each in steps.incidents if each.step >= since and each.kind in ("non-finite", "spike")
        ]
        if finding.rule.startswith("non-finite"):
            first = next(
                (each for each in incidents if each.kind == "non-finite" and each.applied is not False), None
            )
            # A skipped step can still have spoilt BatchNorm's statistics.
            first = first or next((each for each in incidents if each.kind == "non-finite"), None)
            if first:
                spikes = [
                    each for each in incidents if 0 < first.step - each.step <= _SPIKE_TO_NAN and each.applied
                ]
                return next(iter(spikes), first)
        return next((each for each in incidents if each.applied is not False), None)


def _merge(rule_name: str, severity: Severity, advice: str, pieces: list[Evidence]) -> Finding:
    """One finding from all the evidence for one cause. The strongest evidence gives it its message."""
    pieces = sorted(pieces, key=lambda evidence: (-RANK[evidence.at_most], -evidence.score))
    strongest = pieces[0]
    tensors = list(dict.fromkeys(name for evidence in pieces for name in evidence.tensors))
    message = strongest.message
    others = tensors[len(set(strongest.tensors)) :]
    if others:
        message += f" Also affected: {listing(others)}."
    severity = min(severity, strongest.at_most, key=RANK.__getitem__)
    is_standing = all(evidence.is_standing for evidence in pieces)
    return Finding(rule_name, severity, None, tensors, message, advice, is_standing=is_standing)


def _line_to_accept(finding: Finding) -> str:
    """One line of YAML that makes the finding a note, for as few layers as one line can name."""
    setting = f"rules: {{{finding.rule}: note}}"
    layers = finding.tensors
    while len(layers) > _ACCEPTED_LAYERS:
        depth = max(name.count(".") for name in layers)
        layers = list(dict.fromkeys(module_of(name) if name.count(".") == depth else name for name in layers))
    # A name with such a part would be read as an interpolation or as a regular expression.
    if not layers or any(not name or "${" in name or name.startswith("re:") for name in layers):
        return setting
    return f"overrides: [{{layers: {json.dumps(layers, ensure_ascii=False)}, {setting}}}]"
