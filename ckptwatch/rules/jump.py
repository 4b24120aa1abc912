"""Rules on how far weights moved, against the learning rate and their own past."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptwatch.rules.base import Evidence, Rule, View, option, share
from ckptwatch.rules.past import Interval, whole_sketch
from ckptwatch.rules.scale import is_pruned, looks_pruned
from ckptwatch.stats import TensorStats

_BOUNDED = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam", "NAdam", "Adamax", "Lion")
"""Optimizers that move a value by about one learning rate a step at most."""
_ADAM_BOUND = 1.6
"""RMS change over the summed learning rate. Healthy runs reach 1.05."""


@dataclass(frozen=True)
class _Move:
    old: TensorStats
    new: TensorStats
    distance: float
    excess: float | None
    """The distance over the most that the tensor's past would explain."""
    pace: float
    """The RMS change, over the summed learning rate where that is known."""
    over_bound: float
    """The RMS change over the most that the optimizer could have done."""

    @property
    def relative(self) -> float:
        return self.distance / self.old.norm if self.old.norm else math.inf

    @property
    def cosine(self) -> float:
        cosine = self.new.cosine(self.old, self.distance)
        return 1.0 if cosine is None else cosine


@dataclass
class WeightJump(Rule):
    """A tensor moved much further than training explains: it was reinitialised, permuted or overwritten.

    Its movement is compared with its own last few, scaled by the summed learning rate and the steps, with
    the other tensors', and with what Adam can do at all. Only the tensors that moved most are named, since
    their neighbours react. Unfrozen layers, layers that start at zero, and pruning pass.
    """

    name = "weight-jump"
    advice = (
        "Something other than the optimizer wrote to these tensors: look for a re-initialisation, a partial "
        "load or an in-place edit. If they all moved, look for a spike in the learning rate or the gradients. "
        "Resume from the save before this one."
    )
    yields_to = ("divergence", "rollback", "resume-mismatch", "runaway-moments")
    factor: float = option(3.0, "The movement over the most that the tensor's past explains.")
    min_change: float = option(0.02, "The relative change below which nothing counts as a jump.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.interval is None:
            return
        moves = {name: move for name, old, new in view.pairs if (move := _measure(view, name, old, new))}
        if not moves:
            return
        crowd = _Crowd(list(moves.values()))
        jumped = {name: move for name, move in moves.items() if self._is_jump(move, crowd)}
        named = {name for names in view.found.values() for name in names}
        if any(name in view.found for name in ("non-finite", "weight-explosion", "weight-collapse")):
            jumped = {name: move for name, move in jumped.items() if move.over_bound > 1}
        scores = {
            name: crowd.surprise(move) for name, move in moves.items() if name in jumped or name in named
        }
        worst = max(scores.values(), default=0.0)
        for name, move in jumped.items():
            if move.over_bound > 1 or _is_replaced(move) or scores[name] >= worst / 2:
                yield Evidence(
                    _story(name, move, view.interval), name, scores[name] * (1 + move.new.is_matrix)
                )

    def _is_jump(self, move: _Move, crowd: _Crowd) -> bool:
        if move.relative < self.min_change or looks_pruned(move.old, move.new, move.distance):
            return False
        if move.excess is None:
            slack = self.factor / 3
            return move.over_bound > slack or (slack < 2 and _is_replaced(move) and crowd.cosine > 0.8)
        if move.over_bound > 1 and move.excess > self.factor:
            return True
        if _is_replaced(move) and move.excess > self.factor / 2:
            return True
        if move.new.numel < 8:
            return False
        if (
            move.new.is_matrix
            and move.excess > self.factor
            and move.relative > 0.5
            and move.old.rms > crowd.rms / 2
        ):
            return True
        alone = move.excess / max(crowd.excess, 1.0)
        is_large = move.relative > 0.2 and move.new.is_matrix
        return alone > self.factor * (1 if is_large else 3) and move.pace > 2 * crowd.pace


class _Crowd:
    """How the model as a whole moved."""

    def __init__(self, moves: list[_Move]) -> None:
        matrices = [move for move in moves if move.new.is_matrix] or moves
        self.excess = statistics.median_low([move.excess for move in moves if move.excess] or [1.0])
        self.pace = statistics.median_low(move.pace for move in moves)
        self.cosine = statistics.median_high(move.cosine for move in matrices)
        self.rms = statistics.median_low(move.old.rms for move in matrices)

    def surprise(self, move: _Move) -> float:
        return move.excess or move.pace / (self.pace or 1.0)


def _measure(view: View, name: str, old: TensorStats, new: TensorStats) -> _Move | None:
    distance, interval = view.snapshot.changes.get(name), view.interval
    if not distance or interval is None or is_pruned(view, name) or old.dtype != new.dtype:
        return None
    rms_change, over_bound = distance / math.sqrt(new.numel), 0.0
    group, lr_sum, _ = interval.group(name) or (None, 0.0, 0)
    if group and group.optimizer in _BOUNDED and not view.snapshot.averaged:
        bound = lr_sum * (_ADAM_BOUND + (group.weight_decay or 0.0) * old.rms)
        over_bound = rms_change / bound if bound else math.inf
    expected = expected_distance(view, name)
    excess = distance / expected if expected else None
    return _Move(old, new, distance, excess, rms_change / (lr_sum or 1.0), over_bound)


def expected_distance(view: View, name: str) -> float | None:
    """The furthest that the tensor would have moved, going by any of its last few intervals."""
    assert view.interval is not None
    now, steps, most, is_latest = view.interval.group(name), view.interval.steps, 0.0, True
    for interval in reversed(view.past.intervals):
        then = interval.end.counterpart(name) or ""
        distance, parameter = interval.end.changes.get(then), (interval.end.parameters or {}).get(then)
        if not distance or then in interval.flagged or (parameter and parameter.was_trainable is None):
            continue
        time = max(steps, 1) / interval.steps if steps is not None and interval.steps else 1.0
        scale = max(time, math.sqrt(max(time, 0.0)))
        if now and (past := interval.group(then)) and past[1] and time > 0:
            # Movement grows with the summed rate if it is steady, and with its root if it is a random walk.
            rate = now[1] / past[1]
            by_rate = max(rate, rate / math.sqrt(time), math.sqrt(rate))
            # An average keeps moving after the learning rate has dropped.
            lags = view.snapshot.averaged
            scale = max(by_rate, scale if lags else min(time, 1.0) if is_latest else 0.0)
        most, is_latest = max(most, distance * scale), False
    return most or None


def _is_replaced(move: _Move) -> bool:
    """Whether little of the old values is left, though the tensor has not outgrown them."""
    return (
        move.new.numel >= 128
        and move.new.is_matrix
        and move.cosine < 0.35
        and move.new.rms < 1.5 * move.old.rms
    )


def _story(name: str, move: _Move, interval: Interval) -> str:
    size = (
        f"by {share(move.relative)} of its norm"
        if move.old.norm
        else f"from zero to an RMS of {move.new.rms:.3g}"
    )
    since = "" if interval.start.step is None else f" since step {interval.start.step:,}"
    if move.excess:
        reason = f"{move.excess:.3g}× as far as its own past explains"
    elif 1 < move.over_bound < math.inf:
        reason = f"{move.over_bound:.3g}× as far as the optimizer could have moved it"
    else:
        reason = "which training does not explain"
    return f"{name} moved {size}{since}, {reason} (cosine {move.cosine:.2f})."


@dataclass
class Rollback(Rule):
    """The model is much nearer to an earlier save than to the last one, though the step count went on."""

    name = "rollback"
    advice = (
        "Old weights were loaded into the running model, and the training since then is lost. Look for a "
        "load_state_dict in a hook or a callback, and resume from the save before this one."
    )
    yields_to = ("non-finite", "weight-explosion", "weight-collapse", "structure-changed", "resume-mismatch")
    ratio: float = option(0.6, "The distance to the earlier save over the distance to the last one.")

    def check(self, view: View) -> Iterator[Evidence]:
        trail, baseline = view.past.trail, view.past.baseline
        if len(trail) < 2 or baseline is None or whole_sketch(baseline) is None:
            return
        moved = [name for name, _, _ in view.pairs if view.snapshot.changes.get(name)]
        whole = whole_sketch(view.snapshot)
        if whole is None or not moved or any(is_pruned(view, name) for name in moved):
            return
        distances = [float(np.linalg.norm(whole - sketch)) for _, sketch in trail]
        nearest = int(np.argmin(distances[:-1]))
        ratio = distances[nearest] / distances[-1] if distances[-1] else 1.0
        expected = math.hypot(*(expected_distance(view, name) or 0.0 for name in moved))
        # A cyclic schedule also returns towards where it was, but at its usual pace.
        if ratio < self.ratio / 6 or (ratio < self.ratio and distances[-1] > 1.2 * expected):
            message = (
                f"The weights are back near those of step {trail[nearest][0]:,}: the distance to them is "
                f"{share(ratio)} of the distance to step {trail[-1][0]:,}."
            )
            yield Evidence(message, moved)
