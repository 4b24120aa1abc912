"""From a checkpoint to a snapshot, and to a verdict on it alone."""

from __future__ import annotations

from dataclasses import replace

from ckptwatch.checkpoint import Checkpoint, Source, open_checkpoint
from ckptwatch.errors import DamagedCheckpointError
from ckptwatch.examine import split as splitting
from ckptwatch.examine.measuring import measure, snapshot_of
from ckptwatch.findings import Report
from ckptwatch.policy import Policy
from ckptwatch.progress import Meter
from ckptwatch.rules.engine import judge
from ckptwatch.rules.past import Past
from ckptwatch.snapshot import Damage, Snapshot


def examine(
    source: Source, policy: Policy, *, key: str | None = None, meter: Meter | None = None, split: bool = False
) -> tuple[Checkpoint | None, Snapshot]:
    """Scan every value and verify the checksums. Damage goes into the snapshot; other errors are raised.

    With `split`, the processes of a torchrun job share the work, and each gets the whole result.
    """
    checkpoint = None
    try:
        checkpoint = open_checkpoint(source, key)
        if split and splitting.world_size() > 1:
            results, damage = splitting.measure_together(checkpoint, meter)
        else:
            results = measure(checkpoint, meter=meter)
            damage = [Damage(str(error), error.tensors) for error in checkpoint.verify()]
        snapshot = snapshot_of(checkpoint, [results], policy.spectra)
        return checkpoint, replace(snapshot, damage=[*snapshot.damage, *damage])
    except DamagedCheckpointError as error:
        step, epoch = (checkpoint.step, checkpoint.epoch) if checkpoint else (None, None)
        return checkpoint, Snapshot(step, epoch, damage=[Damage(str(error), error.tensors)])


def judge_alone(
    source: Source, policy: Policy, *, key: str | None = None, meter: Meter | None = None, split: bool = False
) -> tuple[Checkpoint | None, Snapshot, Report]:
    """The verdict on one checkpoint, by the rules that need no past."""
    checkpoint, snapshot = examine(source, policy, key=key, meter=meter, split=split)
    path = checkpoint.path if checkpoint else None
    blank = Report("", None, snapshot.step or 0, snapshot.epoch, path, "unchecked")
    report = judge(snapshot, Past(), policy.settings, blank)
    findings = [replace(item, step=snapshot.step, first_step=snapshot.step) for item in report.findings]
    return checkpoint, snapshot, replace(report, findings=findings)
