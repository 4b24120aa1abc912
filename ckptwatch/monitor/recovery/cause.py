"""What calls for a recovery, and which saves come from before it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptwatch.history import History
from ckptwatch.history.resume_point import resumable
from ckptwatch.monitor import messages
from ckptwatch.policy import Policy
from ckptwatch.schema.findings import Finding, Report, SavedFile
from ckptwatch.schema.incidents import Incident

_LONGEST_LULL = 16
"""A skip that lies more steps than this before the next one is taken for another fault."""
_MOST_FILES = 8
"""How many saves are considered. A file is hardly ever unfit, and each try reads a whole one."""
_REPLICA_DRIFT = "replica-drift"
"""The file holds rank 0's weights, so it is no reason against a resume. In the live run, it is damage."""


@dataclass(frozen=True)
class Cause:
    clause: str
    """What went wrong, such that it can follow "as"."""
    began: int | None = None
    """The step from which the weights are under suspicion, if that is known."""

    @property
    def sentence(self) -> str:
        """The clause, with a full stop unless it ends in a sentence already."""
        return self.clause if self.clause.endswith((".", ".)")) else f"{self.clause}."


def damage_in(report: Report, history: History, policy: Policy) -> Cause | None:
    """The report's worst damage for which the policy says `recover`."""
    for finding in report.findings:
        if policy.action(finding.severity) != "recover":
            continue
        if finding.harms_weights or _is_new_drift(finding, history):
            return Cause(messages.verdict_sentence(report, finding), _first_suspect_step(finding))
    return None


def pile_of(steps: list[int], incidents: Sequence[Incident]) -> Cause:
    """The skips at those steps have piled up. `incidents` are the latest ones, oldest first."""
    began = steps[-1]
    for step in reversed(steps):
        if began - step <= _LONGEST_LULL:
            began = step
    latest = incidents[-1]
    first = next((incident for incident in incidents if incident.step >= began), latest)
    clause = f"{len(steps):,} of the last {steps[-1] - steps[0] + 1:,} steps had to be skipped. "
    clause += f"It began when {messages.incident_sentence(first)}"
    if latest.phase != first.phase:
        clause += f" In the end, {messages.incident_sentence(latest)}"
    return Cause(clause, began)


def harm_of(incident: Incident) -> Cause:
    """A bad step that had reached the weights before it showed."""
    return Cause(messages.incident_sentence(incident), incident.step)


def beginning_by(cause: Cause, step: int) -> Cause:
    return replace(cause, began=step if cause.began is None else min(step, cause.began))


def files_for(cause: Cause, history: History) -> list[tuple[Report, SavedFile]]:
    """The saves to try, in order. One from after the cause began is tried last, although it seemed sound."""
    found = list(itertools.islice(history.files_on_disk(resumable(history)), _MOST_FILES))
    found.sort(key=lambda pair: cause.began is not None and pair[0].step > cause.began)
    return found


def _is_new_drift(finding: Finding, history: History) -> bool:
    """Replicas that have differed in every save are a standing condition."""
    if finding.rule != _REPLICA_DRIFT or finding.is_standing:
        return False
    return any(report.step < (finding.first_step or 0) for report in history.branch)


def _first_suspect_step(finding: Finding) -> int | None:
    return None if finding.first_step is None else finding.first_step - 1
