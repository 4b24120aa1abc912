"""What an optimizer's moments tell of a tensor's gradients."""

from __future__ import annotations

import math

from ckptwatch.schema.snapshot import Snapshot


def remembered_gradient(snapshot: Snapshot, name: str) -> float | None:
    """The root mean square of the gradient, by Adam's second moment."""
    state = snapshot.optimizer_state.get(name) if snapshot.optimizer_state else None
    second = state.slots.get("exp_avg_sq") if state else None
    if state is None or second is None or second.mean is None or not state.step:
        return None
    group = snapshot.groups.get(state.group or "")
    bias_correction = 1 - ((group and group.beta2) or 0.0) ** state.step
    return math.sqrt(max(second.mean, 0.0) / bias_correction)
