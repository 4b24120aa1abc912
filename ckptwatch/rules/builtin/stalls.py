"""Find the trainable tensors that do not learn, and decide how much that matters."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ckptwatch.rules.base import Evidence, View
from ckptwatch.rules.builtin.stall_causes import (
    Remedy,
    StallCause,
    least_gradient,
    why_no_gradient,
    why_rounded_away,
    why_unchanged,
)
from ckptwatch.rules.past import Interval
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.findings import Severity
from ckptwatch.schema.parameters import Parameter, ParameterTable
from ckptwatch.schema.snapshot import Group
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import StatsTable, is_among, names_where
from ckptwatch.util.names import module_of
from ckptwatch.util.text import counted, listing, share

SETTLING_STEPS = 20
"""Behind gates that start at zero, gradients take some steps to arrive."""
_MOST = 0.5
"""A stall of this share of the trainable values is the model's, and not a branch's."""
_RUNS_ALWAYS = 0.8
"""A layer that had a gradient in a smaller share of the steps runs for some inputs only."""
_FEWEST_GAPS = 2
"""One step without a gradient may be the first, behind a gate that starts at zero."""
_VANISHED = 1e-3
"""A loss that has sunk to this share of its start has nothing more to teach."""
_AT_REST = 0.01
"""A loss that varies by less than this share from step to step sees the same data with the same weights."""
_PLATEAU = 0.05
"""A loss had levelled out if the later half of its time at a working rate brought this share of its fall."""
_WORKING_RATE = 0.01
"""A rate above this share of its peak can still lower the loss."""
_TROUGH_STEPS = 0.05
"""A cyclic schedule's rate is next to nothing for less than this share of the run."""
_UNIFORM_PEAK = 1.08 * math.sqrt(3)
"""The largest magnitude of uniform values over their RMS, with a margin. Training soon exceeds it."""


class Stalls:
    """The evidence of `not-learning`, for a save that says how each parameter is trained.

    Args:
        view: The save and its past.
        interval: One that is long enough to expect movement in, if there is one.
        min_steps: The fewest steps that a stall must have lasted.
        dead_lr: The share of its peak under which a learning rate is dead.
        until: The share of the run after which it may be.
    """

    def __init__(
        self, view: View, interval: Interval | None, min_steps: int, dead_lr: float, until: float
    ) -> None:
        self._view = view
        self._interval = interval
        self._min_steps = min_steps
        self._dead_lr = dead_lr
        self._is_late = interval is not None and (interval.start.progress or 0.0) >= until
        self._trained = trained_parameters(view)
        groups = view.snapshot.groups
        self._dead_groups = {key for key, group in groups.items() if self._has_dead_rate(key, group)}

    def evidence(self) -> Iterator[Evidence]:
        reasons_by_remedy: dict[Remedy | None, dict[str, str]] = defaultdict(dict)
        unused = []
        for name, parameter in self._suspects().items():
            cause = self._find_cause(name, parameter)
            if cause and name in self._view.context.unused and cause.remedy is not Remedy.NOT_IN_OPTIMIZER:
                unused.append(name)
            elif cause:
                reasons_by_remedy[cause.remedy][name] = cause.reason
        if unused and (self._view.snapshot.step or 0) >= SETTLING_STEPS:
            yield from self._check_unused(unused)
        if Remedy.ROUNDED_AWAY not in reasons_by_remedy:
            yield from self._check_rounding()

        tensors = self._view.snapshot.tensors
        for remedy, reasons in reasons_by_remedy.items():
            # A bias ahead of a normalisation has no gradient to speak of, so such vectors alone are no stall.
            is_of_gradient = remedy in (Remedy.ZERO_GRADIENT, Remedy.UNDER_EPSILON)
            if is_of_gradient and not any(tensors[name].is_matrix for name in reasons):
                continue
            is_most = self._share_of(list(reasons)) >= _MOST
            for name, reason in reasons.items():
                message = f"{name} has not learned since step {self._since(name):,}: it {reason}."
                cap = self._cap(name, remedy, is_most)
                if cap:
                    yield Evidence(message, name, tensors[name].is_matrix, remedy and remedy.value, cap)

    def _suspects(self) -> ParameterTable:
        """The trained parameters, without those that plainly learn.

        Such a one has changed, at a live rate, and had a gradient at the latest step that is not tiny.
        """
        snapshot = self._view.snapshot
        trained = self._trained
        if self._interval and snapshot.averaged:  # An average may move although the live weights rest.
            return trained
        numel = snapshot.tensors.columns.numel[snapshot.tensors.rows_of(trained.names)]
        least_by_live_group = {
            key: least_gradient(each) for key, each in snapshot.groups.items() if key not in self._dead_groups
        }
        least = np.array([least_by_live_group.get(key, math.inf) for key in trained.columns.group])
        is_learning = (trained.gradients.idle == 0) & (trained.gradients.norm / np.sqrt(numel) >= least)
        if self._interval:
            changed = names_where(self._interval.columns.names, ~self._interval.is_unchanged)
            is_learning &= is_among(trained.names, changed)
        return trained.where(~is_learning)

    def _find_cause(self, name: str, parameter: Parameter) -> StallCause | None:
        snapshot = self._view.snapshot
        interval = self._interval
        progress = interval.group(name) if interval else None
        group = snapshot.groups.get(parameter.group or "")
        if group and not group.lr_peak and any(other.lr_peak for other in snapshot.groups.values()):
            return None  # A rate that has always been zero, while others learn, freezes its layers.
        if parameter.group is None and parameter.has_grad and not snapshot.changes.get(name):
            is_proven = interval is not None and _is_unchanged(interval, name)
            return StallCause("is in no optimizer", Remedy.NOT_IN_OPTIMIZER) if is_proven else None
        if group and parameter.group in self._dead_groups:
            reason = f"has a learning rate of {group.lr:.2g}, after a peak of {group.lr_peak:.2g}"
            return None if self._is_late else StallCause(reason, Remedy.DEAD_LR)
        if parameter.gradient is None and not (interval and (progress is None or progress.steps)):
            return None
        if name in self._view.context.rewritten_by_design:
            return None
        if cause := why_no_gradient(snapshot, name, parameter, self._min_steps):
            # A parameter without a gradient that changes all the same is updated by the user's own code.
            is_written = cause.remedy is Remedy.NO_GRADIENT and name in self._view.context.unused
            return None if is_written and snapshot.changes.get(name) else cause
        if interval and progress and progress.steps and not self._is_late and _is_unchanged(interval, name):
            return why_unchanged(interval, name, parameter, progress) if self._has_updated(interval) else None
        return None

    def _cap(self, name: str, remedy: Remedy | None, is_most: bool) -> Severity | None:
        """The cap on the severity, or None if the stall is nothing to speak of."""
        record = self._trained[name].gradient
        if remedy is Remedy.NOT_IN_OPTIMIZER:
            return "error"
        if remedy is Remedy.DEAD_LR:
            return None if self._had_levelled_out() else "error"
        if has_vanished_loss(self._view) or (remedy is None and self._has_come_to_rest()):
            return None
        if remedy is Remedy.UNDER_EPSILON and not is_most:
            return "note"  # Weight decay starves the layers that a model has no use for.
        if remedy in (Remedy.NO_GRADIENT, Remedy.ZERO_GRADIENT) and record and not is_most:
            runs_always = record.active >= max(_RUNS_ALWAYS * (record.updates - record.idle), self._min_steps)
            has_faded = remedy is Remedy.ZERO_GRADIENT and self._has_decayed_layer
            if not runs_always or has_faded or self._is_bypassed or self._has_taken_over(record.idle):
                return "note"
        elif remedy is Remedy.NO_GRADIENT and record and self._has_taken_over(record.idle):
            return "note"
        return "error"

    def _check_unused(self, names: list[str]) -> Iterator[Evidence]:
        """A branch that has never been used is a note, unless it looks blocked or is most of the model."""
        tensors = self._view.snapshot.tensors
        matrices = [name for name in names if tensors[name].is_matrix]
        # With neither a gradient nor an optimizer, they are fixed on purpose, as a target network is.
        if not any(self._trained[name].group for name in matrices):
            return
        names = sorted(names, key=lambda name: not tensors[name].is_matrix)
        layers = listing(list(dict.fromkeys(module_of(name) or name for name in matrices)))
        scale = next(filter(self._is_zero_scale, names), None)
        if scale:
            message = f"{scale} is a scale that is all zero, so it and {layers} have never had a gradient."
            yield Evidence(message, [scale, *names], advice=Remedy.ZERO_SCALE.value)
            return
        unused_share = self._share_of(names)
        message = (
            f"{counted(len(names), 'trainable tensor')}, with {share(unused_share)} of the trainable values, "
            f"have never had a gradient: those of {layers}."
        )
        has_blank_factor = any(tensors[name].scanned and not tensors[name].abs_max for name in matrices)
        is_untrained = has_blank_factor or all(_looks_initial(tensors[name], tensors) for name in matrices)
        if unused_share >= _MOST and is_untrained:
            yield Evidence(
                f"{message} They still have their initial values.", names, advice=Remedy.NO_GRADIENT.value
            )
        else:
            yield Evidence(message, names, advice=Remedy.UNUSED.value, at_most="note")

    def _check_rounding(self) -> Iterator[Evidence]:
        """One table of large values, as an embedding is, may stay behind. Most of the model may not."""
        snapshot = self._view.snapshot
        dtypes = self._trained.columns.dtype.tolist()
        narrow = [dtype for dtype in set(dtypes) if dtype and dtype_named(dtype).bits == 16]
        suspects = self._trained.where(is_among(dtypes, narrow))
        causes = {name: why_rounded_away(snapshot, name, each) for name, each in suspects.items()}
        reasons = {name: cause.reason for name, cause in causes.items() if cause}
        if len(reasons) > 1 and self._share_of(list(reasons)) >= _MOST:
            for name, reason in reasons.items():
                yield Evidence(f"{name} {reason}.", name, advice=Remedy.ROUNDED_AWAY.value)

    def _is_zero_scale(self, name: str) -> bool:
        """A layer whose only weight is a vector multiplies by it. With a gradient of zero, it is in use."""
        tensors = self._view.snapshot.tensors
        stats = tensors[name]
        record = self._trained[name].gradient
        is_scale = len(stats.shape) == 1 and name.endswith(("weight", "scale", "gamma"))
        return is_scale and stats.scanned and not stats.abs_max and bool(record and record.is_zero)

    def _since(self, name: str) -> int:
        record = self._trained[name].gradient
        if record and record.idle >= self._min_steps:
            return max((self._view.snapshot.step or 0) - record.idle, 0)
        return (self._interval.start.step or 0) if self._interval else 0

    def _share_of(self, names: list[str]) -> float:
        tensors = self._view.snapshot.tensors
        numel = tensors.columns.numel
        return float(numel[tensors.rows_of(names)].sum() / numel[tensors.rows_of(self._trained.names)].sum())

    def _has_updated(self, interval: Interval) -> bool:
        """Whether no step was dropped, as a GradScaler may have done with all."""
        since = interval.start.step or 0
        return not any(each.dropped for each in self._view.courses.stretches if each.step > since)

    @functools.cached_property
    def _has_decayed_layer(self) -> bool:
        """Whether weight decay has erased a matrix, and with it the gradient of those around it."""
        snapshot = self._view.snapshot
        sizes = [snapshot.tensors[name].rms for name in self._trained if snapshot.tensors[name].is_matrix]
        has_decay = any(group.weight_decay for group in snapshot.groups.values())
        return has_decay and bool(sizes) and min(sizes) < _VANISHED * max(sizes)

    @functools.cached_property
    def _is_bypassed(self) -> bool:
        """Whether each layer that has gone idle is one of several that a router chooses from.

        Such a layer has a twin that still trains, and one of its kind has been passed over before. A block
        that is detached has twins too, but had a gradient at every step until then.
        """
        tensors = self._view.snapshot.tensors
        active: set[tuple[str, tuple[int, ...]]] = set()
        idle: set[tuple[str, tuple[int, ...]]] = set()
        routed: set[tuple[str, tuple[int, ...]]] = set()
        for name, parameter in self._trained.items():
            if record := parameter.gradient:
                kind = (re.sub(r"\d+", "", name), tensors[name].shape)
                if record.active:
                    (idle if record.idle >= self._min_steps else active).add(kind)
                gaps = record.updates - record.idle - record.active
                if gaps >= _FEWEST_GAPS or not record.active:
                    routed.add(kind)
        first = next(iter(self._trained.values())).gradient
        is_cut = first is not None and first.idle >= self._min_steps  # A cut stops the first layer too.
        return idle <= active & routed and not is_cut

    def _has_come_to_rest(self) -> bool:
        """Whether the loss has fallen and now stays the same, as when a line search has found a minimum."""
        loss = self._view.snapshot.loss
        if loss is None or loss.value is None or loss.spread is None or loss.initial is None:
            return False
        return loss.value < loss.initial and loss.spread < _AT_REST * abs(loss.value)

    def _has_taken_over(self, idle: int) -> bool:
        """Whether another layer began to train just when this one stopped, as in a second phase."""
        records = [each.gradient for each in self._trained.values() if each.gradient]
        began = [each for each in records if each.active and not each.idle and each.active < each.updates]
        return any(abs(each.active - idle) <= self._min_steps for each in began)

    def _has_dead_rate(self, key: str, group: Group) -> bool:
        """Whether the group's rate has been negligible for longer than the trough of a cyclic schedule."""
        view = self._view
        dead_steps = 0
        for interval in (
            (view.interval, *reversed(view.past.intervals)) if view.interval and self._interval else ()
        ):
            progress = interval.groups.get(key)
            if progress is None or progress.lr_sum > self._dead_lr * (group.lr_peak or 0.0) * progress.steps:
                return dead_steps > _TROUGH_STEPS * (group.steps or 0)
            dead_steps += progress.steps
        return dead_steps > 0

    def _had_levelled_out(self) -> bool:
        """Whether the rate was lowered bit by bit, and only once the loss had all but stopped falling."""
        stretches = [
            each for each in self._view.courses.stretches if each.lr is not None and each.loss is not None
        ]
        if not stretches or not self._view.courses.has_learned:
            return False
        peak = max(each.lr or 0.0 for each in stretches)
        working = [each for each in stretches if (each.lr or 0.0) > _WORKING_RATE * peak]
        fading = [each for each in stretches if 0 < (each.lr or 0.0) <= _WORKING_RATE * peak]
        if not working or not fading:
            return False
        midway = next(each for each in working if each.step >= working[-1].step / 2)
        final = fading[-1].loss or 0.0
        return (midway.loss or 0.0) - final < _PLATEAU * (
            (stretches[0].loss or 0.0) - final
        ) + midway.noise / 2


def trained_parameters(view: View) -> ParameterTable:
    """The parameters that have been trainable ever since the last save. Tied ones count once."""
    snapshot = view.snapshot
    parameters = snapshot.parameters or ParameterTable.of({})
    left_out = {*snapshot.ties, *snapshot.tensors.where(snapshot.tensors.columns.numel == 0)}
    is_trainable = parameters.columns.requires_grad & parameters.columns.was_trainable.astype(bool)
    return parameters.where(is_trainable & ~is_among(parameters.names, left_out))


def has_vanished_loss(view: View) -> bool:
    """Whether the loss has sunk to nothing bit by bit. One leap means that something scaled it down."""
    loss = view.snapshot.loss
    if not loss or loss.value is None or not loss.initial or abs(loss.value) > _VANISHED * abs(loss.initial):
        return False
    values = [abs(each.loss) for each in view.courses.stretches if each.loss is not None]
    on_the_way = [value for value in values if _VANISHED**2 < value / abs(loss.initial) < _PLATEAU]
    return len(on_the_way) > 1 or not view.snapshot.steps


def _looks_initial(stats: TensorStats, tensors: StatsTable) -> bool:
    """Whether a matrix is as torch initialises it: uniform, of unit variance, or with a constant bias."""
    bias = tensors.get(f"{module_of(stats.name)}.bias")
    if bias and bias.numel > 1 and bias.min == bias.max:
        return True
    return stats.scanned and (stats.abs_max < _UNIFORM_PEAK * stats.rms or abs(stats.rms - 1) < _PLATEAU)


def _is_unchanged(interval: Interval, name: str) -> bool:
    if interval.end.averaged:  # An average may rest while training goes on, so only the live weights count.
        live_name = f"current_model_state.{name}"
        old = interval.start.other_weights.get(live_name)
        new = interval.end.other_weights.get(live_name)
    else:
        old = interval.before(name)
        new = interval.end.tensors[name]
    return old is not None and new is not None and old.digest == new.digest
