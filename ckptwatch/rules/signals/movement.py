"""How far each weight has moved, against what the optimizer could do, its own past and its peers."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from typing import NamedTuple

import numpy as np

from ckptwatch.rules.context import Context
from ckptwatch.rules.past import GroupProgress, Interval, Past
from ckptwatch.rules.signals.moments import remembered_gradient
from ckptwatch.rules.signals.pruning import emptied_share, energy_lost
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import ABSENT, is_among, names_where

_SMALLEST_FRESH = 0.3
"""Training grows a matrix, so one that is initialised anew may have only this share of its RMS."""
_LEAST_DAMPING = 1e-3
"""A momentum of 1 would divide by zero."""
_ADAM_LIKE = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam", "NAdam", "Adamax", "Adagrad", "Lion")
_LARGEST_STEPS = {**dict.fromkeys(_ADAM_LIKE, 1.6), "RMSprop": 12.0}
"""The most that a matrix's RMS change can be, over the summed learning rate. Healthy Adam reaches 1.05."""
_VECTOR_FACTOR = 2.2
"""All the gradients of a small tensor may leap at once, and Adam then takes larger steps for a while."""
_UNEVEN_SURGE = 1.3
"""The moment's mean is that of the largest gradients, and the small ones may have grown by more."""
_SURGE_FROM_ZERO = 4.0
"""Steady gradients after gradients of zero give the steps of a moment whose logarithm grows by this."""
_LARGE = 128
"""The angle or the shrinking of a matrix with fewer values than this may be chance."""
_REPLACED = 0.35
"""Little of a matrix's old values is left if its cosine with them is under this."""
_OUTGROWN = 1.5
"""A matrix that has grown by this factor has outgrown its old values, and was not replaced."""
_STEADY = 0.8
"""A model is steady if its typical matrix has at least this cosine with its old values."""
_SHRUNK = 0.6
"""A matrix has shrunk if less than this share is left of the norm that weight decay would have left."""
_EMPTIED = 0.25
"""A matrix was emptied if this share of its values went to zero, with most of their energy."""
_SLOWEST_PEERS = 0.4
"""A model slows down by itself, most at first. Peers that are slower than this set no stricter measure."""
_RECENT_INTERVALS = 3


class Move(NamedTuple):
    """One tensor's movement since the baseline."""

    old: TensorStats
    new: TensorStats
    distance: float
    over_past: float | None
    """The distance over the most that the tensor's past would explain, or None if it has no past."""
    over_bound: float | None
    """The distance over the most that the optimizer could have done, if that is known."""
    least_norm: float | None
    """The share of its norm that weight decay would have left, if that is known."""

    @property
    def relative(self) -> float:
        """The distance over the old norm."""
        return self.distance / self.old.norm if self.old.norm else math.inf

    @property
    def cosine(self) -> float:
        """The cosine between the old values and the new ones, or 1 if one of them is zero."""
        cosine = self.new.cosine(self.old, self.distance)
        return 1.0 if cosine is None else cosine

    @property
    def is_large_matrix(self) -> bool:
        return self.new.is_matrix and self.new.numel >= _LARGE

    @property
    def is_replaced(self) -> bool:
        """Whether little of the old values is left, though the tensor has not outgrown them."""
        has_like_size = _SMALLEST_FRESH * self.old.rms < self.new.rms < _OUTGROWN * self.old.rms
        return self.is_large_matrix and self.cosine < _REPLACED and has_like_size

    @property
    def has_shrunk(self) -> bool:
        """Whether it has lost more of its norm than weight decay explains."""
        return self.is_large_matrix and self.new.norm < _SHRUNK * (self.least_norm or 0.0) * self.old.norm

    @property
    def is_emptied(self) -> bool:
        """Whether values of every size went to zero without weight decay, and may be growing back."""
        if not self.is_large_matrix or not self.old.rms or (self.least_norm or 0.0) < _STEADY:
            return False
        lost = energy_lost(self.old, self.new)
        return lost > _STEADY * _EMPTIED and _EMPTIED < emptied_share(self.old, self.new) < lost / _STEADY


class Movement:
    """The moves of one interval, without those that the context explains."""

    def __init__(self, interval: Interval, past: Past, context: Context) -> None:
        self.interval = interval
        self._past = past
        self._context = context

    @functools.cached_property
    def moved(self) -> list[str]:
        """The names of the weights that have moved."""
        return names_where(self.interval.columns.names, self._has_moved)

    @property
    def moved_matrices(self) -> int:
        """How many of those are matrices."""
        return int(np.count_nonzero(self._has_moved & self.interval.columns.new.is_matrix))

    @property
    def expected_distance(self) -> float:
        """The furthest that they would have moved together, going by their past."""
        return math.hypot(*np.nan_to_num(self._expected_distances[self._has_moved], posinf=math.inf).tolist())

    def move_of(self, name: str) -> Move | None:
        """None unless that weight has moved."""
        row = self._rows.get(name)
        if row is None or not self._has_moved[row]:
            return None
        columns = self.interval.columns
        return self._measure(row, columns.old.record(row), columns.new.record(row))

    def moves_beyond(self, relative: float, over_past: float) -> list[Move]:
        """The moves of at least that share of the old norm, and beyond that `over_past` if they have one."""
        columns = self.interval.columns
        with np.errstate(all="ignore"):
            is_beyond = self._has_moved & (columns.distance / columns.old.norm >= relative)
        if not is_beyond.any():
            return []
        has_no_past = np.isnan(self._over_past)
        return self._moves_where(is_beyond & (has_no_past | (self._over_past > over_past)))

    @functools.cached_property
    def speedup(self) -> float | None:
        """The typical matrix's change over what was usual in the last few intervals. None without any."""
        interval = self.interval
        earlier = self._past.intervals[-_RECENT_INTERVALS:]
        usual = [old.typical_change * interval.distance_factor(old.steps) for old in earlier]
        if not any(usual):
            return None
        return interval.typical_change / statistics.median_high(filter(None, usual))

    def over_peers(self, move: Move) -> float | None:
        """How far the tensor has outrun its own past, over how far its peers have outrun theirs."""
        if move.over_past is None:
            return None
        return move.over_past / max(self._peers_over_past, _SLOWEST_PEERS)

    def is_impossible(self, move: Move) -> bool:
        """Whether the optimizer cannot have done this, even in answer to a fault elsewhere."""
        if (move.over_bound or 0.0) > 1 and (move.over_past is None or move.over_past > 1):
            return True
        is_overwritten = move.is_replaced or move.has_shrunk or move.is_emptied
        return is_overwritten and self._is_news(move) and self._is_steady

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        """Each weight's row in the interval's columns, which the arrays here follow too."""
        return {name: row for row, name in enumerate(self.interval.columns.names)}

    @functools.cached_property
    def _has_moved(self) -> np.ndarray:
        names, old, new, distance = self.interval.columns
        is_explained = is_among(names, self._context.rewritten_by_design)
        return np.asarray((distance > 0) & (old["dtype"] == new["dtype"]) & ~is_explained)

    @functools.cached_property
    def _over_past(self) -> np.ndarray:
        expected = self._expected_distances
        with np.errstate(all="ignore"):
            return np.where(expected > 0, self.interval.columns.distance / expected, np.nan)

    @functools.cached_property
    def _peers_over_past(self) -> float:
        peers = self._over_past[self._has_moved & (self._over_past > 0)]
        return float(statistics.median_low(peers.tolist() or [1.0]))

    @functools.cached_property
    def _is_steady(self) -> bool:
        """Over many steps, a whole model may forget where it was."""
        matrices = self._moves_where(self._has_moved & self.interval.columns.new.is_matrix)
        others = sorted(move.cosine for move in matrices)[1:]
        return not others or statistics.median_high(others) > _STEADY

    def _is_news(self, move: Move) -> bool:
        """A matrix with little gradient and much decay, or with tiny values, may be renewed all the time."""
        could_have_decayed = move.over_bound is not None and move.least_norm is None
        return not could_have_decayed and (move.over_past is None or move.over_past > 1)

    def _moves_where(self, mask: np.ndarray) -> list[Move]:
        rows = np.flatnonzero(mask).tolist()
        pairs = self.interval.pairs_where(mask)
        return [self._measure(row, old, new) for row, (_, old, new) in zip(rows, pairs, strict=True)]

    def _measure(self, row: int, old: TensorStats, new: TensorStats) -> Move:
        columns = self.interval.columns
        progress = self.interval.group(columns.names[row])
        distance = columns.distance.item(row)
        bound = self._largest_distance(progress, old)
        over_bound = None
        if bound is not None:
            over_bound = distance / bound if bound else math.inf
        over_past = None if math.isnan(self._over_past[row]) else self._over_past.item(row)
        return Move(old, new, distance, over_past, over_bound, self._least_norm(progress, old))

    def _largest_distance(self, progress: GroupProgress | None, old: TensorStats) -> float | None:
        if progress is None or progress.group.optimizer not in _LARGEST_STEPS or self.interval.end.averaged:
            return None
        largest_step = max(_LARGEST_STEPS[progress.group.optimizer], self._step_in_surge(progress, old.name))
        if not old.is_matrix:
            largest_step *= _VECTOR_FACTOR
        decay = (progress.group.weight_decay or 0.0) * old.rms
        return progress.lr_sum * (largest_step + decay) * math.sqrt(old.numel)

    def _step_in_surge(self, progress: GroupProgress, name: str) -> float:
        """Adam's largest mean step, over its rate, while its second moment lags behind growing gradients.

        The moment averages over `memory` steps. A step whose square is 1 + x raises its logarithm by about
        x / `memory`, so the logarithm's growth bounds the mean square of the steps.
        """
        before = remembered_gradient(self.interval.start, name)
        now = remembered_gradient(self.interval.end, name)
        beta2 = progress.group.beta2
        if before is None or now is None or now <= before or not (beta2 and progress.steps):
            return 0.0
        memory = (1 - beta2 ** (progress.group.steps or 0)) / (1 - beta2)
        growth = 2 * math.log(now / before) if before else _SURGE_FROM_ZERO
        return _UNEVEN_SURGE * math.sqrt(1 + growth * memory / progress.steps)

    def _least_norm(self, progress: GroupProgress | None, old: TensorStats) -> float | None:
        if progress:
            group = progress.group
            if not group.weight_decay:
                return 1.0
            if group.optimizer in ("AdamW", "SGD"):
                momentum = group.beta1 or 0.0 if group.optimizer == "SGD" else 0.0
                return math.exp(-progress.lr_sum * group.weight_decay / max(1 - momentum, _LEAST_DAMPING))
            return None  # Adam scales such decay with the gradient, so it can take a weight to zero.
        if not self._past.intervals:
            return None
        # The decay is not known, so allow for a few times as much as in the interval before.
        last = self._past.intervals[-1]
        older = last.before(old.name) if old.name in last.end.tensors else None
        if older is None or not older.norm:
            return None
        return min(old.norm / older.norm, 1.0) ** (
            _RECENT_INTERVALS * self.interval.distance_factor(last.steps)
        )

    @functools.cached_property
    def _expected_distances(self) -> np.ndarray:
        """The furthest that each weight would have moved, going by any of its last intervals. Or else NaN."""
        names = self.interval.columns.names
        groups = self.interval.end.groups_by_row[self.interval.end.tensors.rows_of(names)]
        furthest = np.full(len(names), np.nan)
        for earlier in reversed(self._past.intervals):
            old_rows = earlier.end.rows_of_counterparts(names)
            rows = np.flatnonzero(old_rows != ABSENT)
            old_rows = old_rows[rows]
            is_latest = np.isnan(furthest[rows])
            cases = zip(
                groups[rows].tolist(),
                earlier.end.groups_by_row[old_rows].tolist(),
                is_latest.tolist(),
                strict=True,
            )
            scale = functools.cache(functools.partial(self._scale, earlier))
            factors = np.fromiter(itertools.starmap(scale, cases), float, len(rows))
            with np.errstate(all="ignore"):
                furthest[rows] = np.fmax(furthest[rows], earlier.usual_distances[old_rows] * factors)
        return furthest

    def _scale(self, earlier: Interval, group: str, earlier_group: str, is_latest: bool) -> float:
        """How many times further a tensor may move now than in an earlier interval.

        Args:
            earlier: That interval.
            group: The key of the tensor's parameter group now, or an empty string.
            earlier_group: The same in that interval.
            is_latest: Whether it is the last interval in which the tensor moved as usual.
        """
        current = self.interval
        progress = current.groups.get(group)
        old_progress = earlier.groups.get(earlier_group)
        time_ratio = 1.0
        if current.steps is not None and earlier.steps:
            time_ratio = max(current.steps, 1) / earlier.steps
        by_time = current.distance_factor(earlier.steps)
        if not (progress and old_progress and old_progress.lr_sum and time_ratio > 0):
            return by_time
        # Movement grows with the summed rate if it is steady, and with its root in a random walk.
        lr_ratio = progress.lr_sum / old_progress.lr_sum
        by_lr = max(lr_ratio, lr_ratio / math.sqrt(time_ratio), math.sqrt(lr_ratio))
        if current.end.averaged:  # An average keeps moving after the learning rate has dropped.
            return max(by_lr, by_time)
        return max(by_lr, min(time_ratio, 1.0)) if is_latest else by_lr
