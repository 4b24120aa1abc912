"""The rule on tensors that hold no trained or initial values at all."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptwatch.rules.base import Evidence, Rule, View
from ckptwatch.rules.builtin.values import is_constant_by_name
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.names import leaf_of

_SAME_FILLER = 0.01
"""Copies of one fill value agree to within this share, even after some training."""
_LARGEST_ORDINARY = 1e3
"""A tensor without a larger magnitude needs no closer look."""
_LAYER_VECTORS = ("weight", "bias", "gamma", "beta")
_LARGEST_IN_VECTOR = 1e6
"""The biases and normalisation scales of trained models reach a few hundred."""
_SHORT_VECTOR = 16
_LARGEST_IN_SHORT_VECTOR = 1e12
"""The bias of a regression with fewer outputs than `_SHORT_VECTOR` is as large as its targets."""
_LARGEST_IN_ANY = 1e20
"""A tensor of unknown purpose may hold counts or timestamps. Beyond this, float32 cannot even square it."""
_DIVERGED_RMS = 1e4
"""If most matrices are beyond this, the whole model has blown up, and other rules say so."""

# Random bits spread a float's exponent evenly. These bounds are powers of the type's largest value, with
# what random bits give in brackets.
_RANDOM_PEAK = 0.8
"""The largest magnitude is above this (1)."""
_RANDOM_TAILS = 0.45
"""The quantiles at 1% and at 99% are above this in magnitude (0.96)."""
_RANDOM_QUARTILE = 0.3
"""One of the quartiles is below this in magnitude (0)."""
_RANDOM_MEDIAN = -0.25
"""The median is below this in magnitude (−1)."""
_RANDOM_NON_FINITE = 0.15
"""The share of NaN and Inf is below this. Random bits give 3% in float16, and 0.4% in wider exponents."""


@dataclass
class JunkValues(Rule):
    """A tensor is full of absurd values or of random bit patterns, from the first save that has it.

    Masks, running extremes and a huge negative value that fills part of a tensor pass. Values that become
    huge during a run are left to the rules on outliers and explosions.
    """

    name = "junk-values"
    advice = (
        "Such values come from memory that was never initialised, as when a layer is built on the meta "
        "device and no checkpoint supplies it, or from bytes that were read at the wrong place or in the "
        "wrong type. Initialise or load these tensors, and save again."
    )
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        baseline = view.past.baseline
        suspects = snapshot.tensors.where(snapshot.tensors.columns.abs_max > _LARGEST_ORDINARY)
        has_blown_up = bool(suspects) and _has_blown_up(snapshot)
        for name, stats in suspects.items():
            if not stats.is_float or name in snapshot.ties or name in view.context.switched_off:
                continue
            if _is_random_bits(stats):
                message = (
                    f"{name} looks like random bits: its values spread over the whole range of {stats.dtype}."
                )
            elif _is_absurd(name, stats, snapshot) and not has_blown_up:
                message = f"{name} is full of absurd values, up to a magnitude of {stats.abs_max:.3g}."
            else:
                continue
            was_sound = baseline is not None and baseline.counterpart(name) and self.name not in view.before
            if not was_sound:
                yield Evidence(message, name, stats.numel)


def _is_random_bits(stats: TensorStats) -> bool:
    dtype = dtype_named(stats.dtype)
    # Every pattern of a float8 is an ordinary code.
    if not stats.quantiles or dtype.kind != "float" or dtype.bits <= 8:
        return False
    lowest, _, lower_quartile, median, upper_quartile, _, highest = stats.quantiles
    return (
        stats.abs_max > dtype.largest**_RANDOM_PEAK
        and min(-lowest, highest) > dtype.largest**_RANDOM_TAILS
        and min(abs(lower_quartile), abs(upper_quartile)) < dtype.largest**_RANDOM_QUARTILE
        and abs(median) < dtype.largest**_RANDOM_MEDIAN
        and stats.non_finite < _RANDOM_NON_FINITE * stats.numel
    )


def _is_absurd(name: str, stats: TensorStats, snapshot: Snapshot) -> bool:
    """Whether more than a few stray values are beyond anything that such a tensor can hold."""
    bulk = stats.abs_max if stats.bulk_max is None else stats.bulk_max
    if bulk <= _LARGEST_IN_VECTOR or snapshot.is_buffer(name) or is_constant_by_name(name):
        return False
    limit = _LARGEST_IN_ANY
    if leaf_of(name).endswith(_LAYER_VECTORS) and not stats.is_matrix:
        limit = _LARGEST_IN_SHORT_VECTOR if stats.numel < _SHORT_VECTOR else _LARGEST_IN_VECTOR
    # One huge negative number among ordinary ones rules out some classes or positions.
    is_filler = abs(stats.max or 0.0) < _LARGEST_IN_VECTOR and math.isclose(
        bulk, stats.abs_max, rel_tol=_SAME_FILLER
    )
    return bulk > limit and not is_filler


def _has_blown_up(snapshot: Snapshot) -> bool:
    """Whether most layers' matrices are huge or not finite, as after a divergence."""
    weights = snapshot.weights
    is_named = np.array(["weight" in leaf_of(name) for name in weights], bool)
    matrices = weights.columns.take(weights.columns.is_matrix & is_named)
    ruined = np.count_nonzero((matrices.non_finite > 0) | (matrices.rms > _DIVERGED_RMS))
    return bool(ruined > len(matrices) / 2)
