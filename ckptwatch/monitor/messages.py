"""The sentences that tell a verdict, and which file to resume from."""

from __future__ import annotations

from ckptwatch.schema.findings import Finding, Report, ResumeChoice
from ckptwatch.schema.incidents import Incident
from ckptwatch.util import paths
from ckptwatch.util.text import printable


def describe(finding: Finding) -> str:
    """What was found, and what to do."""
    title = f"{finding.severity.upper()} {finding.rule} at step {finding.step}"
    lines = [f"{title}: {printable(finding.message)}"]
    if onset := finding.onset:
        layer = f", in {printable(onset.layer)}" if onset.layer else ""
        lines.append(f"It began at {onset.place}{layer}.")
    lines.append(printable(finding.advice))
    if finding.accept:
        lines.append(f"If this is intended, add to the policy: {printable(finding.accept)}")
    return "\n  ".join(lines)


def verdict_sentence(report: Report, cause: Finding | None = None) -> str:
    """The verdict and its cause, by default the main one, as a clause."""
    subject = "live check" if report.live else "save"
    sentence = f"the {subject} at step {report.step} has the verdict {report.verdict}"
    if not report.findings:
        return sentence
    cause = cause or report.findings[0]
    return f"{sentence} ({cause.rule}: {printable(cause.message)})"


def describe_incident(incident: Incident) -> str:
    """What went wrong at a step, and what to do."""
    if incident.kind == "recovery":
        return f"RECOVERY at {incident.place}: {printable(incident.message)}\n  {printable(incident.advice)}"
    lines = [f"BAD STEP at {incident.place}: {printable(incident.message)}"]
    if incident.applied is False and incident.action == "skip":
        lines[0] += " The step was skipped."
    elif incident.applied is False:
        lines[0] += " Its update has not been made."
    lines.append(printable(incident.advice))
    if incident.batch_file:
        lines.append(f"The batch is in {paths.shown(incident.batch_file)}")
    return "\n  ".join(lines)


def incident_sentence(incident: Incident) -> str:
    """The incident, as a clause."""
    return f"{incident.place} went wrong. {printable(incident.message)}"


def resume_advice(choice: ResumeChoice | None) -> str:
    """Indented lines that name the file to resume from, and say why it is that one."""
    if choice is None:
        return "  The save to resume from could not be looked up."
    if choice.file is None:
        return f"  There is {choice.lack}. {choice.reason}"
    return f"  Resume from: {paths.shown(choice.file.path)} (step {choice.file.step:,})\n  {choice.reason}"
