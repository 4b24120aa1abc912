"""Rules on what layers return for the probe input. Each layer is compared with its own history."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, NameSource, Rule, View, option
from ckptwatch.rules.builtin.layer_history import LayerHistory, comparable_captures, layer_histories
from ckptwatch.rules.builtin.values import count_non_finite
from ckptwatch.schema.dtypes import DTYPES
from ckptwatch.schema.findings import Severity
from ckptwatch.schema.snapshot import Activation

_FLOAT16_MAX = DTYPES["float16"].largest
_RECENT_SAVES = 3
"""So many saves show a layer's usual range, without reaching back into another stage of training."""
_NEARING = 0.25
"""Only a peak that has reached this share of the limit is worth extrapolating."""
_MIN_COUNT = 8
"""Fewer units, samples or values than this say too little."""
_WIDE = 32
_SAMPLES_PER_UNIT = 4
"""A layer with fewer units than the first needs so many samples, or most of them are silent by chance."""
_PLAIN_BACKGROUND = 0.95
"""A generator's final tanh is meant to reach its ends for a plain background, in up to this share."""
_NEXT_TO_NONE = 0.01
_FEW = 0.1
"""Shares of a layer's units or values that still pass a gradient."""
_STEADY = 0.85
"""A measure is steady if it keeps this share of its value from one save to the next."""
_DROP_WHEN_STEADY = 0.62
_DROP = 0.25
_LEAST_DROP = 0.2
"""The active share has dropped abruptly if so little of it is left, and the drop is at least so large."""
_GROWING = 1.2
_RECOVERED = 1.5
"""A measure is growing, or has clearly come back up, once it has risen by these factors."""
_STEADY_PEAK = 1.05
"""A peak that has grown by less than this over the last few saves is in no danger."""
_LASTING_STEPS = 50
"""A language model's output is nearly constant for fewer steps than this, early in training."""
_SMALL_OUTPUT = 0.02
"""An output with a smaller RMS is measured as if it had this one, since it may have started at zero."""


@dataclass
class NonFiniteActivation(Rule):
    """A layer's output holds NaN or Inf. The first such layer to run is named.

    It is an error if it reaches the model's output, and a note if broken weights explain it. Masks of -Inf
    pass, and so does a layer whose NaN the model has always discarded.
    """

    name = "non-finite-activation"
    names_from = NameSource.ACTIVATIONS
    advice = (
        "Look in this layer for an overflow, a division by zero, or the root or logarithm of a negative "
        "number. In float16, switch to bfloat16."
    )
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        capture = view.snapshot.capture
        if capture is None:
            return
        for remark in capture.not_checked:
            view.skip(remark)
        earlier = comparable_captures(view)
        if not earlier and any(save.capture for save in view.past.saves):
            view.skip(
                "The activations were not compared with earlier saves, because the probe input has changed."
            )
        if not capture.finite_input:
            view.skip(
                "NaN in the activations could not be judged, because the probe input itself holds NaN or Inf."
            )
        old_layers = earlier[-1][1] if earlier else {}
        reaches_output = capture.finite_input and not capture.finite_result
        previous = view.past.previous.findings if view.past.previous else []
        flagged = {name for each in previous if each.rule == self.name for name in each.tensors}
        for name, layer in capture.layers.items():
            if not layer.stats.non_finite:
                continue
            old = old_layers.get(name)
            is_new = old is not None and not old.stats.non_finite
            is_mask_turned_nan = old is not None and old.masked and not layer.masked
            if is_new or is_mask_turned_nan or ((reaches_output or name in flagged) and not layer.masked):
                cap: Severity = "error"
                if not (reaches_output and capture.weights == "saved"):
                    cap = "note" if layer.masked else "warning"
                yield Evidence(_describe_non_finite(name, layer), name, at_most=cap)
                return


def _describe_non_finite(name: str, layer: Activation) -> str:
    stats = layer.stats
    message = (
        f"{name} is the first layer whose output is not finite: it has {count_non_finite(stats)} among "
        f"{stats.numel:,} {stats.dtype} values."
    )
    if layer.got_non_finite:
        message += " Its input has some too, from an operation that is not watched."
    return message


@dataclass
class DeadUnits(Rule):
    """Most of a layer's ReLU, GELU or SiLU units have stopped responding to any sample of the probe input.

    Healthy training makes layers sparse slowly, so the living units must have dropped abruptly, or to very
    few. Without a past, only a layer with no living unit counts.
    """

    name = "dead-units"
    can_be_planned = True
    names_from = NameSource.ACTIVATIONS
    advice = (
        "Dead units get no gradient and seldom recover. Too large an update is the usual cause: use a "
        "lower learning rate, warm-up or gradient clipping."
    )
    min_fraction: float = option(0.5, "The share of a layer's units that must be dead.")

    def check(self, view: View) -> Iterator[Evidence]:
        for history in layer_histories(view, self, _dead_share):
            if not _has_stopped_passing_gradient(history, self.min_fraction):
                continue
            layer = history.layer
            place = "after" if layer.before_gate else "of"
            shares = f"{history.now:.0%}"
            if history.past:
                shares += f"; {history.describe_past(min(history.past), '.0%')}"
            message = (
                f"{layer.dead:,} of the {layer.units:,} units {place} {history.name} are dead ({shares})."
            )
            yield history.evidence(message)


def _dead_share(layer: Activation) -> float | None:
    if layer.dead is None or not layer.units or layer.units < _MIN_COUNT:
        return None
    if layer.stats.numel < _SAMPLES_PER_UNIT * layer.units and layer.units < _WIDE:
        return None
    return layer.dead / layer.units


@dataclass
class Saturation(Rule):
    """Most values of a tanh, a sigmoid, a ReLU6 or a recurrent layer have moved to the function's flat ends.

    As with dead units, the change must be abrupt or nearly complete. A model's final sigmoid passes.
    """

    name = "saturation"
    can_be_planned = True
    names_from = NameSource.ACTIVATIONS
    advice = (
        "Hardly any gradient passes a saturated layer. Its input has grown too large: lower the learning "
        "rate, add weight decay, or normalise that input."
    )
    min_fraction: float = option(0.5, "The share of a layer's values that must be saturated.")

    def check(self, view: View) -> Iterator[Evidence]:
        for history in layer_histories(view, self, _saturated_share):
            layer = history.layer
            threshold = self.min_fraction
            if layer.prediction:
                threshold = max(threshold, _PLAIN_BACKGROUND)
            if not _has_stopped_passing_gradient(history, threshold):
                continue
            place = history.name
            if layer.before_gate:
                place = f"the {layer.gate} after {history.name}"
            message = f"{history.now:.0%} of the values of {place} are saturated"
            if history.past:
                message += f" ({history.describe_past(min(history.past), '.0%')})"
            yield history.evidence(f"{message}.")


def _saturated_share(layer: Activation) -> float | None:
    is_confidence = layer.prediction and layer.gate == "sigmoid"
    if is_confidence or layer.stats.numel < _WIDE:
        return None
    return layer.saturated


def _has_stopped_passing_gradient(history: LayerHistory, threshold: float) -> bool:
    """Whether the share of a layer's units or values that still pass a gradient has collapsed."""
    if history.now < threshold:
        return False
    active = 1 - history.now
    past = [1 - value for value in history.past]
    if history.was_flagged and active < _RECOVERED * min(past, default=0.0) + _NEXT_TO_NONE:
        return True
    if not past:
        return active < _NEXT_TO_NONE and history.layer.stats.numel >= _MIN_COUNT * (history.layer.units or 1)
    was_steady = len(past) > 1 and past[-1] > _STEADY * past[-2]
    abrupt_ratio = _DROP_WHEN_STEADY if was_steady else _DROP
    if past[-1] - active > _LEAST_DROP and active < past[-1] * abrupt_ratio:
        return True
    return active < min(_FEW, _LEAST_DROP * max(past))


@dataclass
class ConstantOutput(Rule):
    """A layer's output is nearly the same for all samples of the probe input.

    Layers that never varied, such as position embeddings, pass. A language model's output is nearly
    constant early in training, so the fall must be total, end a steady stretch, or last for three saves.
    """

    name = "constant-output"
    can_be_planned = True
    names_from = NameSource.ACTIVATIONS
    advice = (
        "The representation has collapsed, so later layers cannot tell samples apart. Check for a loss that "
        "a constant satisfies, for a gate or a scale at zero, and for too high a learning rate."
    )
    max_variation: float = option(
        0.01, "The variation between samples, over their size, that counts as none."
    )
    factor: float = option(20.0, "How many times larger the variation must have been at a recent save.")

    def check(self, view: View) -> Iterator[Evidence]:
        # A few huge constant features lower the relative variation alone, so the absolute one must fall too.
        varying_less = set()
        for history in layer_histories(view, self, _absolute_variation):
            if history.now < max(history.past, default=0.0) / 2:
                varying_less.add(history.name)
        for history in layer_histories(view, self, _relative_variation):
            most = max(history.past, default=0.0)
            was_larger = most > max(self.factor * history.now, self.max_variation)
            has_fallen = was_larger and history.name in varying_less
            has_collapsed = history.was_flagged or (has_fallen and self._is_more_than_a_dip(history))
            if has_collapsed and history.now < self.max_variation:
                message = f"The output of {history.name} varies by {history.now:.2%} between samples"
                if has_fallen:
                    message += f" ({history.describe_past(most, '.0%')})"
                yield history.evidence(f"{message}.")

    def _is_more_than_a_dip(self, history: LayerHistory) -> bool:
        """Whether the fall is total, ends a steady stretch, or has lasted."""
        if history.now < _NEXT_TO_NONE * self.max_variation:
            return True
        recent = history.past[-_RECENT_SAVES:]
        if len(recent) < _RECENT_SAVES:
            return False
        was_steady = min(recent) > max(_STEADY**2 * max(recent), self.factor * history.now)
        steps_between = (history.steps[-1] or 0) - (history.steps[-2] or 0)
        has_lasted = max(recent[1:]) < self.max_variation and steps_between >= _LASTING_STEPS
        return was_steady or has_lasted


def _relative_variation(layer: Activation) -> float | None:
    return None if _is_probability(layer) else layer.variation


def _absolute_variation(layer: Activation) -> float | None:
    if layer.variation is None:
        return None
    return layer.variation * (layer.stats.abs_mean or 0.0)


@dataclass
class Float16Limit(Rule):
    """In a run that computes in float16, a layer's output nears 65,504, beyond which it becomes Inf.

    A smaller peak counts if two more saves at its present growth would take it there. A high peak that has
    been steady is a note.
    """

    name = "float16-limit"
    names_from = NameSource.ACTIVATIONS
    advice = "Switch to bfloat16, or keep this layer in float32, before it overflows."
    fraction: float = option(0.5, "The share of float16's range that the largest magnitude must reach.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.snapshot.capture is None or not view.snapshot.capture.float16:
            return
        limit = self.fraction * _FLOAT16_MAX
        for history in layer_histories(view, self, _peak_in_float16):
            peak = history.now
            past = history.past
            will_overflow = bool(past) and peak > _NEARING * limit and peak**3 > _FLOAT16_MAX * past[-1] ** 2
            if not (peak > limit or will_overflow):
                continue
            message = f"The output of {history.name} reaches {peak:,.0f}"
            if past:
                message += f" ({history.describe_past(past[-1], ',.0f')})"
            cap: Severity = "error"
            if len(past) > 1 and peak < _STEADY_PEAK * min(past):  # The peak has been steady.
                cap = "note"
            yield history.evidence(f"{message}, and float16 ends at 65,504.", cap)


def _peak_in_float16(layer: Activation) -> float | None:
    """The peak of an output that is float16, or that autocast may cast to float16 next.

    A loss, a mask and an output that is too large already are never cast.
    """
    could_be_cast = layer.stats.numel > 1 and (layer.peak or 0) < (1 - _NEXT_TO_NONE) * _FLOAT16_MAX
    if layer.stats.dtype == "float16" or could_be_cast:
        return layer.peak
    return None


@dataclass
class ActivationJump(Rule):
    """The RMS of a layer's output has leapt out of its recent range, upwards or downwards.

    Outputs grow fast early in a run, so the leap must also dwarf the layer's change in the interval before.
    Losses, probabilities and outputs that start at zero pass.
    """

    name = "activation-jump"
    can_be_planned = True
    names_from = NameSource.ACTIVATIONS
    advice = (
        "Something rescaled this layer or its input: a large update, a changed normalisation statistic, or "
        "state outside the weights."
    )
    factor: float = option(8.0, "The change in RMS, beyond the range of the last few saves.")

    def check(self, view: View) -> Iterator[Evidence]:
        # When training leaves a plateau, outputs grow to an ordinary scale and begin to tell samples apart.
        left_plateau = set()
        for history in layer_histories(view, self, _relative_variation):
            if history.past and history.now > _RECOVERED * history.past[-1]:
                left_plateau.add(history.name)
        for history in layer_histories(view, self, _scale):
            if self._has_leapt(history.now, history.past, history.name in left_plateau):
                last = history.describe_past(history.past[-1], ".3g")
                message = f"The RMS of the output of {history.name} went from {last} to {history.now:.3g}."
                yield history.evidence(message)

    def _has_leapt(self, now: float, past: list[float], left_plateau: bool) -> bool:
        if not past or not all(past[-2:]):
            return False
        if len(past) == 1:
            return now > self.factor**2 * max(past[0], 1.0)
        is_growing = left_plateau or past[-1] > _GROWING * past[-2]
        floor = 1.0 if is_growing else _SMALL_OUTPUT
        rise = now / max(*past, floor)
        fall = min(past[-_RECENT_SAVES:]) / (now or sys.float_info.min)
        leap = max(rise, fall)
        return leap > self.factor and math.log(leap) > 2 * abs(math.log(past[-1] / past[-2]))


def _scale(layer: Activation) -> float | None:
    if _is_probability(layer) or layer.stats.numel < _MIN_COUNT:
        return None
    return layer.scale


def _is_probability(layer: Activation) -> bool:
    return layer.prediction and layer.gate in ("sigmoid", "softmax") and not layer.before_gate
