"""Rules on values that no healthy model holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptwatch.rules.base import Evidence, NameSource, Rule, View, option
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.names import leaf_of, module_of

SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
"""What optimizers call their running mean of the squared gradient."""

TRACE_THE_SOURCE = (
    "The file doesn't show how this came about. If it was converted, merged or quantized, inspect its "
    "source and repeat that step. If training wrote it, 'ckptwatch check' finds the last sound save."
)
"""The advice for broken values in a file that may never have been near an optimizer."""

_REQUANTIZE = (
    "A scale breaks in quantizing, when a block is all zero or calibration overflows or never reaches the "
    "layer. Quantize again from the original weights."
)
_AVOID_FLOAT16 = (
    "float16 ends at 65,504, and a cast turns larger values into Inf. Convert the original weights again, "
    "to bfloat16 or with these tensors left in float32."
)
_RECOMPUTE_STATISTICS = (
    "The layer's statistics saw a batch that was not finite, and its weights are unharmed. Reset them and "
    "compute them again, as torch.optim.swa_utils.update_bn does."
)
_SCALE_NAME = re.compile(
    r"(weight|input|output|act|[kv])_(global_)?scale(_inv|_2)?|scale_weight|scales|absmax|SCB"
)
"""The names that quantization schemes give their scales. A plain `scale` may be a trained parameter."""
_MASK_NAME = re.compile(r"(mask|mask_cache|masked_bias|alibi|causal\w*)$")
_EXTREME_NAME = re.compile(r"(^|_)(min|max|best|lowest|highest)(_|$)")
"""The names of running minima and maxima, which start at Inf."""
_MASKED_SHARE = 0.1
"""A matrix of zeros and at least this share of Inf is a mask."""
_OVERFLOWS_SQUARED = 1e15
"""A value so many times the rest makes a variance behind it overflow float32."""
_ORDINARY = 3.0
_HUGE = 100.0
"""No magnitude under the first is an outlier, and one over the second can be an extreme one."""
_BEYOND_DOUBT = 1e6
"""At so many times `factor`, an outlier needs no earlier save to show that it is new."""
_LEAST_SCALE = 0.1
"""A tensor that was nearer to zero than this is measured as if it had this size."""


@dataclass
class NonFinite(Rule):
    """A weight or a buffer holds NaN or Inf.

    Inf passes in attention masks, in quantization observers that have seen no data, and in other buffers
    that were built with it. A BatchNorm variance that overflowed because of one huge weight is only a
    note, and so is Inf in a vector that is saved beside the model and is no part of any.
    """

    name = "non-finite"
    advice = (
        "Training overflowed or divided by zero. Check the data and the loss where it began, and resume with "
        "gradient clipping or with a lower rate, set after the optimizer's state is loaded."
    )
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        broken = {}
        for table in (snapshot.tensors, snapshot.other_weights):
            for name, stats in table.where(table.columns.non_finite > 0).items():
                if is_broken(name, stats, view):
                    broken[name] = stats
        if not broken:
            return
        only_variances = all(name.endswith("running_var") and not stats.nan for name, stats in broken.items())
        is_side_effect = only_variances and any(map(_has_absurd_value, snapshot.weights.values()))
        weights = [name for name in broken if name in snapshot.weights]
        if len(set(map(module_of, weights))) > 1 and len(weights) > len(snapshot.weights) / 2:
            # One step spreads a NaN to every layer, so the first of them says nothing of where it began.
            message = f"NaN or Inf has spread to {len(weights):,} of the {len(snapshot.weights):,} weights."
            yield Evidence(message, list(broken), advice=TRACE_THE_SOURCE if view.is_bare else None)
            return
        for name, stats in broken.items():
            message = f"{name} has {count_non_finite(stats)} among its {stats.numel:,} values."
            score = name in snapshot.tensors  # The model's own tensors come before further copies.
            advice = _advice_for_bare_file(name, stats, bool(weights)) if view.is_bare else None
            is_harmless = is_side_effect or (not stats.nan and _is_outside_any_model(name, snapshot))
            yield Evidence(message, name, score, advice, at_most="note" if is_harmless else "error")


def _advice_for_bare_file(name: str, stats: TensorStats, has_broken_weights: bool) -> str:
    """Advice by the likely cause. The rule's own would send the reader to a training run."""
    leaf = leaf_of(name)
    if _SCALE_NAME.fullmatch(leaf):
        return _REQUANTIZE
    if stats.dtype == "float16" and not stats.nan:
        return _AVOID_FLOAT16
    if leaf.startswith("running_") and not has_broken_weights:
        return _RECOMPUTE_STATISTICS
    return TRACE_THE_SOURCE


def _is_outside_any_model(name: str, snapshot: Snapshot) -> bool:
    """Whether this is a vector under a key of the file that holds nothing like a layer's tensors."""
    stats = snapshot.other_weights.get(name)
    if stats is None or len(stats.shape) != 1:
        return False
    key = name.partition(".")[0]
    for other_name, other in snapshot.other_weights.items():
        is_in_model = _name_in_model(other_name, snapshot) != other_name
        is_like_a_weight = is_in_model or len(other.shape) > 1 or other_name.endswith(("weight", "bias"))
        if is_like_a_weight and other_name.startswith(f"{key}."):
            return False
    return True


def is_constant_by_name(name: str) -> bool:
    """Whether the name is that of a mask or a running extreme, which may be built with any value."""
    leaf = leaf_of(name)
    return bool(_MASK_NAME.search(leaf) or _EXTREME_NAME.search(leaf))


def is_broken(name: str, stats: TensorStats, view: View) -> bool:
    """Whether the tensor holds NaN, or Inf that it wasn't built with."""
    if not stats.non_finite or name in view.context.switched_off:
        return False
    return bool(stats.nan) or not _is_inf_by_design(name, stats, view)


def count_non_finite(stats: TensorStats) -> str:
    """The tensor's NaN and Inf values in words, such as "3 NaN and 1 Inf"."""
    counts = []
    if stats.nan:
        counts.append(f"{stats.nan:,} NaN")
    if stats.inf:
        counts.append(f"{stats.inf:,} Inf")
    return " and ".join(counts)


def _has_absurd_value(stats: TensorStats) -> bool:
    return stats.bulk_max is not None and stats.abs_max > _OVERFLOWS_SQUARED * max(stats.bulk_max, 1.0)


def _is_inf_by_design(name: str, stats: TensorStats, view: View) -> bool:
    snapshot = view.snapshot
    leaf = leaf_of(name)
    if name in snapshot.other_weights:
        name = _name_in_model(name, snapshot)
    parameter = snapshot.parameter(name)
    if (parameter and parameter.requires_grad) or leaf.startswith("running_"):
        return False
    if _MASK_NAME.search(leaf):
        return True
    old = view.past.baseline.tensors.get(name) if view.past.baseline else None
    if old and old.numel and not old.inf:
        return False
    is_like_a_mask = (
        len(stats.shape) > 1 and stats.abs_max == 0 and _MASKED_SHARE <= (stats.inf or 0) / stats.numel < 1
    )
    return name in snapshot.buffers or bool(_EXTREME_NAME.search(leaf)) or is_like_a_mask


def _name_in_model(name: str, snapshot: Snapshot) -> str:
    """The model's name for a tensor of a further copy of the weights, which has a prefix such as `ema.`."""
    parts = name.split(".")
    for start in range(1, len(parts)):
        suffix = ".".join(parts[start:])
        if suffix in snapshot.tensors:
            return suffix
    return name


@dataclass
class NonFiniteOptimizer(Rule):
    """The optimizer's state holds NaN or Inf, though the weights may look fine."""

    name = "non-finite-optimizer"
    names_from = NameSource.OPTIMIZER
    advice = (
        "A gradient overflowed. These parameters will stop learning or turn NaN, also after a resume. "
        "Resume with gradient clipping."
    )
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        states = view.snapshot.optimizer_state
        if states is None and view.snapshot.scanned:
            view.skip("The optimizer's state was not checked, because the save holds none.")
        for name, slot in states.slots_where(states.slots.non_finite > 0) if states else ():
            count = f"{count_non_finite(slot)} among its {slot.numel:,} values"
            yield Evidence(f"The optimizer's {slot.name} for {name} has {count}.", name)


@dataclass
class NegativeVariance(Rule):
    """A normalisation layer's running variance, or the optimizer's second moment, is below zero."""

    name = "negative-variance"
    names_from = NameSource.OPTIMIZER
    advice = "Its square root will be NaN. The tensor was corrupted, or merged by extrapolation."
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        variances = view.snapshot.tensors.ending_with("running_var")
        for name, stats in variances.where(variances.columns.lowest < 0).items():
            yield Evidence(f"{name} goes down to {stats.min:.3g}.", name, stats.abs_max)
        if states := view.snapshot.optimizer_state:
            is_second_moment = np.isin(states.slots["name"], SECOND_MOMENTS)
            for name, slot in states.slots_where(is_second_moment & (states.slots.lowest < 0)):
                yield Evidence(f"The optimizer's {slot.name} for {name} goes down to {slot.min:.3g}.", name)


@dataclass
class OutlierValue(Rule):
    """A few values far exceed the rest of their tensor, as after a flipped exponent bit.

    It is an error if they are new since the baseline or beyond any doubt, and otherwise a warning. The
    heavy tails of trained models stay far below the threshold.
    """

    name = "outlier-value"
    advice = (
        "Lone huge values come from faulty memory or storage, or from a stray write, not from training. "
        "Test the hardware if it happens again."
    )
    severity: str = "error"
    factor: float = option(1000.0, "The largest magnitude over that of the rest of the tensor.")
    growth: float = option(30.0, "A smaller such ratio will do if the largest magnitude also grew this much.")

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        in_parameters = []
        in_buffers = []
        columns = snapshot.tensors.columns
        with np.errstate(over="ignore", invalid="ignore"):
            least_outlier = np.maximum(_ORDINARY, columns["bulk_max"] * min(self.growth, self.factor))
        for name, stats in snapshot.tensors.where(
            columns.is_float & (columns.abs_max > least_outlier)
        ).items():
            evidence = None if name in snapshot.ties else self._check_tensor(view, name, stats)
            if evidence and snapshot.is_buffer(name):
                in_buffers.append(evidence)
            elif evidence:
                in_parameters.append(evidence)
        # A huge weight makes the statistics of the next BatchNorm huge too.
        yield from in_parameters or in_buffers

    def _check_tensor(self, view: View, name: str, stats: TensorStats) -> Evidence | None:
        peak = stats.abs_max
        bulk = stats.bulk_max or 0.0
        if _MASK_NAME.search(leaf_of(name)) or name in view.context.switched_off:
            return None
        message = f"{name} has a value of magnitude {peak:.3g}, while the rest stay within {bulk:.3g}."
        if peak > _BEYOND_DOUBT * self.factor * max(bulk, 1.0):
            return Evidence(message, name, peak)
        if view.interval and view.interval.typical_change > 1:  # Divergence leaves such values too.
            return None
        old = view.interval.before(name) if view.interval else None
        is_new = old is not None and peak > self.growth * max(old.abs_max, bulk, _LEAST_SCALE)
        is_extreme = peak > max(self.factor * bulk, _HUGE)
        if view.snapshot.is_buffer(name):
            if is_new and is_extreme and leaf_of(name).startswith("running_"):
                return Evidence(message, name, peak, at_most="warning")
            return None
        if is_new and is_extreme:
            return Evidence(message, name, peak)
        if is_new or (is_extreme and not old):
            return Evidence(message, name, peak, at_most="warning")
        return None
