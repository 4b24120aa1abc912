"""Rules on the size of weights."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.builtin.values import TRACE_THE_SOURCE
from ckptwatch.rules.past import Interval
from ckptwatch.rules.signals.course import SIGMAS
from ckptwatch.rules.signals.pruning import lost_large_values, new_zeros
from ckptwatch.schema.findings import Severity
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.names import leaf_of
from ckptwatch.util.text import share

_LONG_INTERVAL = 3
"""Weights may well grow severalfold in an interval of so many times the run before it."""
_SMALL_VECTOR = 16
_LEAST_VECTOR_RMS = 0.1
"""A bias may start at zero, so it is measured as if it had this RMS, or 1 if it has fewer than 16 values."""
_NEGLIGIBLE = 1e-3
"""A tensor whose RMS is under this share of the typical matrix's has nothing left to lose."""
_LOST = 0.5
"""A collapse is an error if the loss has lost this share of its progress."""
_FEWEST_ZEROS = 8
"""Fewer new zeros than this may be chance."""


@dataclass
class WeightExplosion(Rule):
    """A weight's RMS has grown a hundredfold over the last few saves, or is absurdly large.

    Growth by the square root of `factor` since the last save is a warning, or an error if most matrices
    share it. Tensors that start near zero, such as biases and LoRA's B, are measured against the model's
    typical matrix. BatchNorm statistics get a warning if they alone grew by `factor` squared.
    """

    name = "weight-explosion"
    can_be_planned = True
    advice = (
        "Training has diverged, or something rescaled these weights. Resume with gradient clipping or with "
        "a lower rate, set after the optimizer's state is loaded."
    )
    severity: str = "error"
    factor: float = option(100.0, "The growth in RMS that is an error.")
    max_rms: float = option(1e4, "The RMS that no weight matrix may have, even at the first save.")

    def check(self, view: View) -> Iterator[Evidence]:
        advice = TRACE_THE_SOURCE if view.is_bare else None
        weights = view.snapshot.weights
        for name, stats in weights.where(weights.columns.rms > self.max_rms).items():
            if stats.is_matrix and "weight" in leaf_of(name):
                yield Evidence(f"{name} has an RMS of {stats.rms:.3g}.", name, advice=advice)
        if view.interval:
            grown = list(self._grown_weights(view, view.interval))
            yield from grown or self._grown_statistics(view, view.interval)

    def _grown_weights(self, view: View, interval: Interval) -> Iterator[Evidence]:
        warning_factor = math.sqrt(self.factor)
        start = interval.start.step
        # Weights may well grow severalfold in an interval that is much longer than the run before it.
        is_long = interval.steps is not None and start is not None and interval.steps > _LONG_INTERVAL * start
        is_above_any_floor = interval.columns.new.rms >= warning_factor * (interval.typical_rms / 2)
        for name, old, new in interval.pairs_where(is_above_any_floor):
            floor = _least_rms_to_compare(new, interval.typical_rms)
            if new.rms < warning_factor * floor:
                continue
            step, least = min(_earlier_rms(view, name), key=lambda pair: pair[1])
            if new.rms > self.factor * max(least, floor):
                yield Evidence(_describe(name, least, new, step), name, new.rms / max(least, floor))
            elif new.rms > warning_factor * old.rms and not is_long:
                cap = _error_if(interval.typical_change > warning_factor - 1)
                if cap == "warning" and _is_harmless_training(view, name):
                    cap = "note"
                yield Evidence(_describe(name, old.rms, new, start), name, new.rms / floor, at_most=cap)

    def _grown_statistics(self, view: View, interval: Interval) -> Iterator[Evidence]:
        running = view.snapshot.tensors.with_leaf("running_")
        for name, new in running.where(running.columns.rms > self.factor**2 * _LEAST_VECTOR_RMS).items():
            old = interval.before(name)
            if old is None or not new.rms > self.factor**2 * max(old.rms, _LEAST_VECTOR_RMS):
                continue
            if max(interval.matrix_changes.values(), default=0.0) < 1:  # No weight explains it.
                yield Evidence(_describe(name, old.rms, new, interval.start.step), name, at_most="warning")


def _is_harmless_training(view: View, name: str) -> bool:
    """Whether the optimizer can have made the tensor's move, and the loss has not suffered."""
    move = view.movement.move_of(name) if view.movement else None
    is_possible = move is not None and move.over_bound is not None and move.over_bound <= 1
    return is_possible and view.courses.is_harmed is False


def _least_rms_to_compare(stats: TensorStats, typical_rms: float) -> float:
    """The RMS that stands in for a smaller one, since a tensor that starts near zero may grow manyfold."""
    if stats.is_matrix:
        return typical_rms / 2
    if stats.numel >= _SMALL_VECTOR:
        return max(typical_rms, _LEAST_VECTOR_RMS)
    return max(typical_rms, 1.0)


@dataclass
class WeightCollapse(Rule):
    """A matrix or a normalisation scale is all zero, or has shrunk a hundredfold over the last few saves.

    Shrinking by the square root of `factor`, since the last save or in most matrices, is a warning, or an
    error if the loss has lost its progress. Biases and pruned tensors may decay, and so may every matrix
    while the loss holds.
    """

    name = "weight-collapse"
    can_be_planned = True
    advice = "Weight decay is too strong for this learning rate, or something overwrote these weights."
    severity: str = "error"
    factor: float = option(100.0, "The fall in RMS that is an error.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.interval is None or "divergence" in view.before:
            return
        warning_factor = math.sqrt(self.factor)
        typical_rms = view.interval.typical_rms
        sudden: list[Evidence] = []
        gradual: list[Evidence] = []
        shrunk_matrices = 0
        columns = view.interval.columns
        has_fallen = columns.new.rms < view.past.largest_rms(columns.names) / warning_factor
        for name, old, new in view.interval.pairs_where(has_fallen):
            if name in view.context.rewritten_by_design or not old.rms:
                continue
            is_scale = abs(old.mean or 0) > 2 * (old.std or 0) and new.numel > 1 and "bias" not in name
            if not (new.is_matrix or is_scale):
                if not new.rms and old.rms > _LEAST_VECTOR_RMS * typical_rms and new.numel > 1:
                    yield Evidence(_describe(name, old.rms, new, None), name, at_most="warning")
                continue
            step, most = max(_earlier_rms(view, name), key=lambda pair: pair[1])
            if new.rms * warning_factor >= most or most < _NEGLIGIBLE * typical_rms:
                continue
            fall = most / (new.rms or sys.float_info.min)
            evidence = Evidence(
                _describe(name, most, new, step), name, fall, at_most=_error_if(fall > self.factor)
            )
            is_sudden = new.rms * warning_factor < old.rms and old.rms > _NEGLIGIBLE * typical_rms
            if is_sudden and not _may_have_decayed(view, name):
                sudden.append(evidence)
            else:
                gradual.append(evidence)
            shrunk_matrices += new.is_matrix

        # Weight decay slowly erases a layer that the model has no use for, so a few may shrink gradually.
        is_widespread = shrunk_matrices > columns.new.is_matrix.sum() / 2
        loss = view.courses.training
        is_harmed = any(each.has_lost(_LOST) for each in filter(None, (loss, *view.courses.validation)))
        loss_holds = loss is not None and loss.start - loss.now > SIGMAS * loss.noise and not is_harmed
        reported = sudden
        if is_widespread and not loss_holds:
            reported = sudden + gradual
        for evidence in reported:
            yield replace(evidence, at_most="error") if is_harmed else evidence


@dataclass
class WeightsZeroed(Rule):
    """Part of a weight has become exactly zero.

    Pruning passes, if it goes through `torch.nn.utils.prune` or zeroes the smallest values.
    """

    name = "weights-zeroed"
    can_be_planned = True
    advice = "Something overwrote part of these tensors, or a copy or a gather was incomplete."
    min_fraction: float = option(0.05, "The share of a tensor's values that must have become zero.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.interval is None:
            return
        columns = view.interval.columns
        for name, old, new in view.interval.pairs_where(
            columns.new.zeros >= columns.old.zeros + _FEWEST_ZEROS
        ):
            count = new_zeros(old, new)
            if count < self.min_fraction * new.numel or not old.rms:
                continue
            if name in view.context.rewritten_by_design or _may_have_decayed(view, name):
                continue
            fraction = count / new.numel
            if lost_large_values(old, new, view.snapshot.changes.get(name, math.inf)):
                message = f"{share(fraction)} of {name} has become zero ({count:,} of {new.numel:,} values)."
                yield Evidence(message, name, fraction)


@dataclass
class RankCollapse(Rule):
    """A matrix's stable rank, ‖W‖²/σ², fell steeply: one direction is taking over.

    It needs `spectra: true` in the policy. A matrix that is still growing out of its random start passes.
    """

    name = "rank-collapse"
    can_be_planned = True
    advice = (
        "This often comes shortly before the loss diverges. Lower the learning rate, or add weight decay."
    )
    factor: float = option(4.0, "The fall in stable rank since the last save.")

    def check(self, view: View) -> Iterator[Evidence]:
        if len(view.past.saves) < 2:
            return
        older = view.past.saves[-2].spectra
        baseline = view.past.saves[-1].spectra
        for name, now in view.snapshot.spectra.items():
            if name not in baseline or name not in older or not now.stable_rank:
                continue
            before = baseline[name].stable_rank
            was_steady = older[name].stable_rank < 2 * before
            if was_steady and before > self.factor * now.stable_rank:
                message = f"The stable rank of {name} fell from {before:.3g} to {now.stable_rank:.3g}."
                yield Evidence(message, name, before / now.stable_rank)


def _may_have_decayed(view: View, name: str) -> bool:
    """Whether the optimizer's weight decay can have taken the tensor to zero, at no cost to the loss."""
    move = view.movement.move_of(name) if view.movement else None
    if move is None or view.courses.is_harmed is not False or (move.over_bound or 0.0) > 1:
        return False
    return not move.has_shrunk and (move.least_norm is None or move.least_norm < _LOST)


def _earlier_rms(view: View, name: str) -> Iterator[tuple[int | None, float]]:
    """The step and the tensor's RMS at each remembered save."""
    for save in view.past.saves:
        stats = save.tensors.get(save.counterpart(name) or "")
        if stats and stats.scanned and stats.numel:
            yield save.step, stats.rms


def _describe(name: str, old_rms: float, new: TensorStats, step: int | None) -> str:
    if not new.rms:
        return f"{name} is all zero, though its RMS was {old_rms:.3g}."
    since = "" if step is None else f" since step {step:,}"
    return f"The RMS of {name} has gone from {old_rms:.3g} to {new.rms:.3g}{since}."


def _error_if(is_certain: bool) -> Severity:
    return "error" if is_certain else "warning"
