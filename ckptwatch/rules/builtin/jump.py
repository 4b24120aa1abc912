"""The rule on how far weights moved, compared with the learning rate and with their own past."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.signals.movement import Move, Movement
from ckptwatch.util.text import share

_NEAR_ZERO = 0.1
"""A tensor under this share of the typical RMS began near zero, so any move is large beside its norm."""
_FACTOR = 3.0
"""In healthy runs a matrix outruns its past and its peers by up to about twice."""
_MIN_CHANGE = 0.02
_FAR = 0.2
"""A matrix that has moved by this share of its norm can have harmed the model."""
_SMALL_MOVE_FACTOR = 3.0
"""A vector, or a matrix that has moved less, is noisier, and must be so many times more surprising."""
_FEWEST_VALUES = 8
"""The movement of fewer values than this is no signal."""
_STANDS_OUT = 2.0
"""A matrix stands out if its relative change is so many times the typical one, and `_FAR` twice over."""
_TURNED = 0.9
"""A matrix that keeps this cosine with its old values has mostly grown, as a head does early in a run."""
_REACTION = 1.5
"""A tensor whose move is so many times less surprising than the worst is taken to be reacting to that."""

_OVERWRITTEN = (
    "Something other than the optimizer wrote to these tensors. Look for a re-initialisation, a partial load "
    "or an in-place edit."
)


@dataclass
class WeightJump(Rule):
    """A tensor moved much further than training explains: it was reinitialised, permuted or overwritten.

    Its movement is compared with its own past, scaled by the learning rate, and with the other tensors'. A
    surprise alone is a note. It is a warning if the optimizer cannot have done it, if the loss suffered, or
    if there is no loss to tell. Unfrozen layers, layers that start at zero, and pruning pass.
    """

    name = "weight-jump"
    advice = (
        "The cause is not known. Look for a re-initialisation, a partial load or an in-place edit, and for a "
        "change in the data or the learning rate."
    )
    advice_by_cause = (_OVERWRITTEN,)
    can_be_planned = True
    factor: float = option(_FACTOR, "How many times further than its past explains a tensor must move.")
    min_change: float = option(_MIN_CHANGE, "The relative change below which nothing counts as a jump.")

    def check(self, view: View) -> Iterator[Evidence]:
        movement = view.movement
        if movement is None:
            return
        jumps = _find_jumps(view, movement, self.factor, self.min_change)
        strays = view.context.former_followers
        is_certain = any(movement.is_impossible(move) or move.new.name in strays for move in jumps)
        # After damage, the rest of the model reacts for a while. Only what is impossible is news then.
        is_news = is_certain or (view.courses.is_harmed is not False and not view.past.was_harmed)
        for move in jumps:
            yield Evidence(
                _describe(move, movement),
                move.new.name,
                _surprise(move, movement),
                advice=_OVERWRITTEN if is_certain else None,
                at_most="error" if is_news else "note",
            )


def has_local_damage(view: View) -> bool:
    """Whether a few tensors were overwritten, now or earlier, which explains a worse loss."""
    previous = view.past.previous
    if previous and any(each.harms_weights and each.rule != "divergence" for each in previous.findings):
        return True
    movement = view.movement
    if movement is None or view.courses.rates.growth > _FACTOR:
        return False
    jumps = [move for move in _find_jumps(view, movement, _FACTOR, _MIN_CHANGE) if move.new.is_matrix]
    if not jumps:
        return False
    is_lone = any((movement.over_peers(move) or 0.0) > _SMALL_MOVE_FACTOR * _FACTOR for move in jumps)
    return len(jumps) <= movement.moved_matrices / 2 and (is_lone or any(map(movement.is_impossible, jumps)))


def _find_jumps(view: View, movement: Movement, factor: float, min_change: float) -> list[Move]:
    """The surprising moves, without those that only react to a worse one."""
    # Unless the loss has suffered, nothing is a surprise that the tensor's own past explains.
    least_over_past = 0.0 if view.courses.is_harmed else min(factor, 1.0)
    candidates = movement.moves_beyond(min_change, least_over_past)
    jumps = [move for move in candidates if _is_surprising(move, view, movement, factor)]
    impossible = [move for move in jumps if movement.is_impossible(move)]
    if impossible:
        return impossible
    worst = max((_surprise(move, movement) for move in jumps), default=0.0)
    return [move for move in jumps if _surprise(move, movement) >= worst / _REACTION]


def _is_surprising(move: Move, view: View, movement: Movement, factor: float) -> bool:
    over_peers = movement.over_peers(move)
    if factor > 2 * _FACTOR:  # The user wants to hear only of what is that far beyond the tensor's past.
        return (move.over_past or move.over_bound or 0.0) > factor
    if movement.is_impossible(move):
        return True
    is_far = move.is_large_matrix and move.relative > _FAR
    has_turned = move.cosine < _TURNED
    if (
        is_far
        and view.courses.is_harmed
        and ((has_turned and _stands_out(move, movement)) or move.is_emptied)
    ):
        return True
    if move.over_past is None or over_peers is None or move.new.numel < _FEWEST_VALUES:
        return False
    if is_far:
        return (over_peers > factor and move.over_past > 1) or _is_model_wide(move, view, movement, factor)
    return min(over_peers, move.over_past) > _SMALL_MOVE_FACTOR * factor and _stands_out(move, movement)


def _stands_out(move: Move, movement: Movement) -> bool:
    """Whether it has changed out of all proportion to the other matrices, without starting near zero."""
    interval = movement.interval
    others = [change for name, change in interval.matrix_changes.items() if name != move.new.name]
    if not others or move.old.rms < _NEAR_ZERO * interval.typical_rms:
        return False
    least = _STANDS_OUT * max(statistics.median_high(others), _FAR if move.is_large_matrix else 0.0)
    return move.relative > least


def _is_model_wide(move: Move, view: View, movement: Movement, factor: float) -> bool:
    """In bare files, a divergence shows only so: the whole model is much faster than it has ever been."""
    interval = movement.interval
    fastest = view.past.fastest
    is_fastest = interval.typical_change > factor * fastest.change * interval.distance_factor(fastest.steps)
    return is_fastest and (move.over_past or 0.0) > 2 * factor


def _surprise(move: Move, movement: Movement) -> float:
    surprise = movement.over_peers(move) or move.relative
    return surprise if move.new.is_matrix else surprise / 2


def _describe(move: Move, movement: Movement) -> str:
    name = move.new.name
    if move.old.norm:
        message = f"{name} moved by {share(move.relative)} of its norm"
    else:
        message = f"{name} moved from zero to an RMS of {move.new.rms:.3g}"
    if movement.interval.start.step is not None:
        message += f" since step {movement.interval.start.step:,}"
    if move.has_shrunk:
        reason = f"and shrank to {share(move.new.norm / move.old.norm)} of its size"
    elif move.over_bound and 1 < move.over_bound < math.inf:
        reason = f"{move.over_bound:.3g}× as far as the optimizer could have moved it"
    elif move.over_past and move.over_past > 1:
        reason = f"{move.over_past:.3g}× as far as its own past explains"
    else:
        reason = f"while the typical matrix moved by {share(movement.interval.typical_change)}"
    return f"{message}, {reason} (cosine {move.cosine:.2f})."
