"""The rule on a model that went back to earlier weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.past import Past
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.text import share

_SWING_STEPS = 8
"""Within so few steps, a high learning rate makes weights swing back and forth."""
_UNUSUALLY_FAST = 1.2
"""A cyclic schedule also returns towards where it was, but at no more than so many times its usual pace."""
_UNMISTAKABLE = 1 / 6
"""At this share of `ratio`, the weights are so near an earlier save that their pace doesn't matter."""


class _Return(NamedTuple):
    step: int
    """That of the earlier save that the weights are nearest to."""
    distance: float
    distance_to_last: float


@dataclass
class Rollback(Rule):
    """The model is much nearer to an earlier save than to the last one, though the step count went on.

    Going back to the save with the best validation is a note. A model that is replaced by its average passes.
    """

    name = "rollback"
    advice = (
        "Old weights were loaded into the running model, and the training since then is lost. Look for a "
        "load_state_dict that runs during training."
    )
    can_be_planned = True
    ratio: float = option(0.6, "The distance to the earlier save over the distance to the last one.")

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        movement = view.movement
        if movement is None or len(movement.interval.columns.names) != len(snapshot.weights):
            return
        found = _nearest_earlier(snapshot, view.past)
        if (
            found is None
            or not found.distance_to_last
            or not view.before.isdisjoint((self.name, "divergence"))
        ):
            return
        ratio = found.distance / found.distance_to_last
        if not (ratio < self.ratio and movement.moved):
            return
        if ratio and snapshot.step is not None and snapshot.step - found.step < _SWING_STEPS:
            return
        expected = movement.expected_distance
        is_unusually_fast = found.distance_to_last > _UNUSUALLY_FAST * expected
        is_near = is_unusually_fast and not _holds_its_average(snapshot)
        if is_near or ratio < _UNMISTAKABLE * self.ratio:
            message = (
                f"The weights are back near those of step {found.step:,}: the distance to them is "
                f"{share(ratio)} of the distance to step {view.past.fingerprints[-1][0]:,}."
            )
            is_to_best = _validated_best(view, found.step)
            if is_to_best:
                message += " That save had the best validation."
            yield Evidence(message, movement.moved, at_most="note" if is_to_best else "error")


def was_reloaded(snapshot: Snapshot, past: Past) -> bool:
    """Whether a save after the end of training holds an earlier save's weights, such as the best."""
    baseline = past.baseline
    if not snapshot.is_final or baseline is None:
        return False
    if snapshot.digests == baseline.digests:
        previous = past.previous  # A model that stood still before is not excused by its last save.
        return previous is None or previous.verdict == "ok"
    found = _nearest_earlier(snapshot, past)
    return found is not None and found.distance < found.distance_to_last / 2


def _nearest_earlier(snapshot: Snapshot, past: Past) -> _Return | None:
    if len(past.fingerprints) < 2 or past.baseline is None or past.baseline.fingerprint is None:
        return None
    fingerprint = snapshot.fingerprint
    if fingerprint is None:
        return None
    distances = [float(np.linalg.norm(fingerprint - old)) for _, old in past.fingerprints]
    nearest = int(np.argmin(distances[:-1]))
    return _Return(past.fingerprints[nearest][0], distances[nearest], distances[-1])


def _holds_its_average(snapshot: Snapshot) -> bool:
    """Whether the model has been replaced by its average, which lies among the earlier saves."""
    averages = snapshot.setup.averages if snapshot.setup else []
    return any(each.values and each.values == each.twin_values and not each.is_alias for each in averages)


def _validated_best(view: View, step: int) -> bool:
    for course in view.courses.validation:
        values = view.past.metrics[course.label]
        if min(values, key=lambda pair: pair[1] * course.sign)[0] == step:
            return True
    return False
