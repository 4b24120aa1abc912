"""Tell why one trainable tensor does not learn, from its gradient and the optimizer's state."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from ckptwatch.rules.past import GroupProgress, Interval
from ckptwatch.rules.signals.moments import remembered_gradient
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.parameters import Parameter
from ckptwatch.schema.snapshot import Group, Snapshot
from ckptwatch.schema.stats import QUANTILES

_GAPS = 8
"""A layer that runs for some inputs only has stopped once it has been idle for so many of its usual gaps."""
_FADED = 1e-4
"""A first moment under this share of the remembered gradient has had nothing added to it for long."""
_UNDER_EPSILON = 0.1
"""At this share of ε, an adaptive optimizer's steps have shrunk tenfold."""
_TROUGH = 0.01
"""Under this share of its peak, the learning rate is meant to do next to nothing."""
_LARGE_ADAM_STEP = 1.0
"""Of the rate. Adam's steps reach this only while a gradient keeps its sign, and are mostly a fifth of it."""
_WARMING_UP = 1.2
"""A rate of so many times its mean since the last save is still rising."""


class Remedy(enum.Enum):
    """The advice for each known cause. Tensors with the same remedy become one finding."""

    NOT_IN_OPTIMIZER = (
        "Add these parameters to the optimizer, and build it after any layer is replaced. "
        "If they are meant to stay fixed, set requires_grad=False."
    )
    NO_GRADIENT = (
        "Look for a detach(), a no_grad() or a branch that skips these layers. "
        "If they are unused on purpose, set requires_grad=False."
    )
    ZERO_GRADIENT = (
        "Look for dead or saturated units next to these layers, or for a hook that clears their gradients."
    )
    ZERO_SCALE = (
        "Initialise this scale to one. Look for an initialisation that skips it or fills it with zeros."
    )
    UNUSED = "That is fine for a branch that this configuration doesn't use. Otherwise, look for a detach()."
    DEAD_LR = "Check the scheduler: its length, and whether it steps per batch or per epoch."
    ROUNDED_AWAY = "Keep the weights in float32 and use mixed precision, or raise the learning rate."
    UNDER_EPSILON = (
        "The updates vanish. Lower the optimizer's eps, or find what scales the loss or these gradients down."
    )


@dataclass(frozen=True)
class StallCause:
    """Why a tensor does not learn."""

    reason: str
    """The rest of a sentence that begins with "it"."""
    remedy: Remedy | None
    """None where the cause is not known, so that the rule's own advice applies."""


NO_GRADIENT = StallCause("gets no gradient", Remedy.NO_GRADIENT)
ZERO_GRADIENT = StallCause("has a gradient of zero", Remedy.ZERO_GRADIENT)


def why_no_gradient(snapshot: Snapshot, name: str, parameter: Parameter, min_steps: int) -> StallCause | None:
    """The cause, if the tensor's gradient has been absent, zero or too small to count for a while."""
    record = parameter.gradient
    if record is None:  # The steps were not traced, so the samples and the moments have to tell.
        if parameter.has_grad is False:
            return NO_GRADIENT
        state = snapshot.optimizer_state.get(name) if snapshot.optimizer_state else None
        first = state and (state.slots.get("exp_avg") or state.slots.get("momentum_buffer"))
        gradient = remembered_gradient(snapshot, name)
        if first and first.rms <= _FADED * (gradient or 0.0):
            return ZERO_GRADIENT
    else:
        usual_gap = (record.updates - record.idle) / record.active if record.active else 1
        if record.idle >= (max(min_steps, 1) if usual_gap < 2 else _GAPS * usual_gap):
            return ZERO_GRADIENT if record.is_zero else NO_GRADIENT
        gradient = record.norm and record.norm / math.sqrt(snapshot.tensors[name].numel)

    group = snapshot.groups.get(parameter.group or "")
    if gradient and group and gradient < least_gradient(group):
        reason = f"has gradients of about {gradient:.2g}, far under the optimizer's ε of {group.eps:.2g}"
        return StallCause(reason, Remedy.UNDER_EPSILON)
    return None


def least_gradient(group: Group) -> float:
    """The RMS of a gradient below which an adaptive optimizer's steps fade. It is 0 for other optimizers."""
    return _UNDER_EPSILON * group.eps if group.eps and group.beta2 else 0.0


def why_unchanged(
    interval: Interval, name: str, parameter: Parameter, progress: GroupProgress
) -> StallCause | None:
    """The cause for a tensor that has a gradient and is exactly as it was, or None if that is harmless."""
    if parameter.gradient and parameter.gradient.idle >= progress.steps:
        return None  # It runs for few inputs, and had none in this interval.
    new = interval.end.tensors[name]
    dtype = dtype_named(new.dtype)
    mean_lr = progress.lr_sum / progress.steps
    is_in_trough = mean_lr < _TROUGH * (progress.group.lr_peak or 0.0)
    is_warming_up = (progress.group.lr or 0.0) > _WARMING_UP * mean_lr
    if is_in_trough or is_warming_up or (parameter.dtype != new.dtype and not new.is_matrix):
        return None  # A save in another dtype is a rounded copy, so the live weights may well be moving.
    spacing = new.rms * 2.0**-dtype.mantissa
    if parameter.dtype == new.dtype and (dtype.bits <= 16 or (new.is_matrix and mean_lr < spacing)):
        reason = f"is {new.dtype}, in which its updates at a rate of {mean_lr:.2g} are rounded away"
        return StallCause(reason, Remedy.ROUNDED_AWAY)
    if new.is_matrix:
        return StallCause("has a gradient and a learning rate, yet is exactly as it was", None)
    return None


def why_rounded_away(snapshot: Snapshot, name: str, parameter: Parameter) -> StallCause | None:
    """The cause, if most of a 16-bit matrix's values are too large for Adam's steps, though the rest move.

    Optimizers of other classes may round at random, or carry the error over.
    """
    stats = snapshot.tensors[name]
    group = snapshot.groups.get(parameter.group or "")
    dtype = dtype_named(stats.dtype)
    if dtype.bits != 16 or parameter.dtype != stats.dtype or not stats.is_matrix or not stats.quantiles:
        return None
    if group is None or group.optimizer not in ("Adam", "AdamW") or not group.lr_peak or not group.lr_sum:
        return None
    if (group.lr or 0.0) >= group.lr_peak > _WARMING_UP * group.lr_sum / (group.steps or 1):
        return None
    quantiles = dict(zip(QUANTILES, stats.quantiles, strict=True))
    typical_value = (quantiles[0.75] - quantiles[0.25]) / 2
    half_spacing = typical_value * 2.0 ** -(dtype.mantissa + 1)
    if half_spacing < _LARGE_ADAM_STEP * group.lr_peak:
        return None
    reason = (
        f"is {stats.dtype}, in which most of its updates at a rate of {group.lr_peak:.2g} are rounded away"
    )
    return StallCause(reason, Remedy.ROUNDED_AWAY)
