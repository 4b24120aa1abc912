"""What to do about an incident, and how to find out what is not known."""

from __future__ import annotations

from ckptwatch.monitor.steps.finder import Sighting
from ckptwatch.policy import Policy
from ckptwatch.schema.incidents import Incident

_ADVICE = {
    "input": "Look at that batch and at its preprocessing, and repair or leave out such samples.",
    "forward": "Look for a logarithm, a root, a division or an exponential of a value out of its range.",
    "backward": (
        "Look for an operation whose slope is infinite, such as a root or a norm at zero, between that "
        "module and the loss. torch.autograd.detect_anomaly() names it."
    ),
    "update": "Look at the scheduler, and at any code that sets the learning rate.",
}
_SPIKE_ADVICE = {
    "forward": (
        "Look at that batch's labels, and at any code that changes the weights or the loss. If the loss or "
        "the task has changed on purpose, call expect() before that."
    ),
    "backward": "Look for an operation whose slope is very steep. Clipping the gradients limits the harm.",
}
_BROKEN_WEIGHTS = (
    "The batch is not the cause. Look for code that writes to those weights, and for NaN or Inf in the "
    "optimizer's state for them."
)
_UNKNOWN_LAYER = "The module in which it began is not known."
_HOW_TO_FIND_LAYER = "With on_bad_step: raise, ckptwatch runs the batch again on sound weights to name it."
_HOW_TO_KEEP_BATCH = "With steps.keep_batch: true, ckptwatch writes the batch to a file."


def incident_of(sighting: Sighting, rank: int | None, policy: Policy, is_guarded: bool) -> Incident:
    """`is_guarded` says that each pass was looked at before its update."""
    advice = [_ADVICE[sighting.phase]]
    if sighting.had_broken_weights:
        advice = [_BROKEN_WEIGHTS]
    elif sighting.kind == "spike":
        advice = [_SPIKE_ADVICE.get(sighting.phase, advice[0])]
    elif sighting.layer is None and sighting.phase == "forward" and not is_guarded:
        advice = [_UNKNOWN_LAYER, _HOW_TO_FIND_LAYER]
    elif sighting.layer is None and sighting.phase == "backward":
        advice = [_UNKNOWN_LAYER, "torch.autograd.detect_anomaly() names the operation."]
    if sighting.phase == "input" and not policy.steps.keep_batch:
        advice.append(_HOW_TO_KEEP_BATCH)
    return Incident(
        step=sighting.step,
        epoch=sighting.epoch,
        batch=sighting.batch,
        rank=rank,
        phase=sighting.phase,
        layer=sighting.layer,
        action=policy.on_bad_step,
        message=sighting.message,
        advice=" ".join(advice),
        kind=sighting.kind,
        applied=sighting.applied,
        batch_file=sighting.batch_file,
    )
