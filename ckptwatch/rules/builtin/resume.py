"""Rules on what a resume would load, or has loaded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View
from ckptwatch.util.text import counted, listing

_STALE_SHARE = 0.25
"""A file that is behind by less than this share of the run costs little to resume from."""


@dataclass
class ResumeMismatch(Rule):
    """When training resumed, some weights differed from the file that it resumed from, or were not in it."""

    name = "resume-mismatch"
    can_be_planned = True
    needs_weights = False
    advice = (
        "The resume restored only part of the model, or something re-initialised it afterwards. Load "
        "strictly, and initialise weights before loading them. Then resume again."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        names = view.snapshot.resume_mismatch
        if names:
            count = counted(len(names), "tensor")
            message = f"Training resumed with {count} unlike the checkpoint's: {listing(names)}."
            yield Evidence(message, names, is_standing=_has_only_grown(view, names))


def _has_only_grown(view: View, names: list[str]) -> bool:
    """Whether the file had nothing for those tensors, and the model has taken all that it had."""
    saved = view.past.baseline
    if saved is None or any(map(saved.counterpart, names)):
        return False
    return all(map(view.snapshot.counterpart, saved.weights))


@dataclass
class ReplicaDrift(Rule):
    """Parameters that should be the same on every rank differ. Buffers may differ."""

    name = "replica-drift"
    shares_tensors = True
    advice = (
        "The save holds rank 0's copy only. Look for an update that bypasses gradient synchronisation, such "
        "as an in-place edit on one rank, or for faulty hardware. Resuming makes the replicas alike again."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        names = view.snapshot.drifted
        if names:
            count = counted(len(names), "parameter")
            message = f"The ranks disagree on {count}: {listing(names)}."
            yield Evidence(message, names, is_standing=_is_drift_by_method(view, names))


def _is_drift_by_method(view: View, drifted: list[str]) -> bool:
    """Whether the ranks keep updating those tensors apart, as in local SGD or with an average on one rank."""
    snapshot = view.snapshot
    baseline = view.past.baseline
    unshared_at = snapshot.steps.unshared_at if snapshot.steps else None
    if baseline and unshared_at and unshared_at > (baseline.step or 0):
        return True
    parameters = snapshot.parameters.items() if snapshot.parameters else ()
    untrained = {name for name, each in parameters if not (each.requires_grad and each.group)}
    names = [snapshot.counterpart(name) or name for name in drifted]
    return all(name in untrained and snapshot.changes.get(name) for name in names)


@dataclass
class StaleLast(Rule):
    """`last.ckpt` is several saves behind the run, so that resuming from it would repeat work."""

    name = "stale-last"
    advice = (
        "This file is probably rewritten only when a metric improves. Write it at every save, or resume "
        "from a newer file."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        for stale in view.snapshot.stale_last:
            message = f"{stale.name} holds step {stale.step:,}, while the run reached step {stale.reached:,}."
            yield Evidence(message)


def is_stale(held: int, reached: int, written: Sequence[int]) -> bool:
    """Whether a file is behind by two of its usual gaps, and by a quarter of the run.

    Args:
        held: The step that the file holds.
        reached: The step that the run has reached.
        written: The steps at which saves were written, which tell the usual gap.
    """
    gaps = [later - earlier for earlier, later in itertools.pairwise(sorted({0, *written}))]
    return bool(gaps) and reached - held >= max(2 * min(gaps), _STALE_SHARE * reached)
