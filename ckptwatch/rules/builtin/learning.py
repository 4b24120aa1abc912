"""Rules on weights that should move and don't, and on weights that shouldn't and do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.builtin import stalls
from ckptwatch.rules.builtin.stall_causes import Remedy
from ckptwatch.rules.past import Interval
from ckptwatch.schema.findings import Severity
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.tables import is_among, names_where
from ckptwatch.util.names import module_of
from ckptwatch.util.text import counted, share

_DYING_STEPS = 8
"""A network that was learning has died once its gradients have been zero for so many steps in a row."""
_SLOWED = 0.01
"""A model that moved at under this share of its fastest pace was coming to rest anyway."""
_PERHAPS_FROZEN = "That is fine if you froze them. Otherwise, check their gradients and their learning rate."


@dataclass
class DeadNetwork(Rule):
    """No gradient reaches any of the network's matrices, though its loss has not been trained away."""

    name = "dead-network"
    advice = (
        "Nothing can be learned. Look for a layer whose units are all off or saturated, for weights that "
        "were initialised to zero, and for a loss that is detached or in which every label is ignored."
    )
    needs_weights = False
    severity: str = "error"

    def check(self, view: View) -> Iterator[Evidence]:
        tensors = view.snapshot.tensors
        trained = stalls.trained_parameters(view)
        is_matrix = tensors.columns.is_matrix[tensors.rows_of(trained.names)]
        if (is_matrix & (trained.gradients.updates > 0) & (trained.gradients.idle < _DYING_STEPS)).any():
            return
        records = {name: each.gradient for name, each in trained.items() if each.gradient}
        was_alive = any(each.active >= stalls.SETTLING_STEPS and each.is_zero for each in records.values())
        patience = _DYING_STEPS if was_alive else stalls.SETTLING_STEPS
        idle = {name: each.idle for name, each in records.items() if each.idle >= patience}
        matrices = [name for name in names_where(trained.names, is_matrix) if name in records]
        if not matrices or not all(name in idle for name in matrices) or stalls.has_vanished_loss(view):
            return
        is_in_use = any(records[name].active or records[name].is_zero for name in matrices)
        if len(idle) < len(records) and not is_in_use and view.courses.has_learned:
            return  # Its matrices are unused, and its vectors are the model.
        steps = min(idle[name] for name in matrices)
        kind = (
            "a gradient other than zero" if any(records[name].is_zero for name in matrices) else "a gradient"
        )
        message = f"None of the {len(matrices):,} trainable matrices has had {kind} for {steps:,} steps."
        loss = view.snapshot.loss
        if loss and loss.value == 0:
            message += " The loss is exactly zero, as when every label is ignored."
        elif loss and loss.value is None:
            message += " The loss is NaN, as is a mean over no labels."
        elif loss:
            message += f" The loss is {loss.value:.4g}."
        yield Evidence(message, list(idle))


@dataclass
class NotLearning(Rule):
    """A trainable tensor does not move. The finding says why.

    The tensor may be in no optimizer, or its gradient may be absent, zero or far under Adam's ε. Its
    learning rate may have died early, or its updates may be rounded away. Frozen layers, a converged run and
    a schedule that ends at zero pass. An idle expert gets a note, if its router has passed over such layers
    before. So does a branch that has been unused from the start, unless it is most of the model and
    untrained, or is blocked by a scale of zero. Files don't say what is trainable, so there only a model that
    has not moved at all gets a warning.
    """

    name = "not-learning"
    can_be_planned = True
    advice = (
        "The save doesn't hold the weights that are being trained, or no update reaches them. Check that the "
        "optimizer holds this model's parameters and steps, and that this model is the one being saved."
    )
    advice_by_cause = (_PERHAPS_FROZEN, *(remedy.value for remedy in Remedy))
    min_steps: int = option(3, "The fewest optimizer steps over which movement is expected.")
    dead_lr: float = option(1e-4, "The share of its peak below which a learning rate counts as dead.")
    until: float = option(0.9, "The share of the run after which the learning rate may be that low.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.snapshot.parameters is None and view.snapshot.scanned:
            view.skip(
                "ckptwatch could not tell which layers should learn, because the saved weights alone don't "
                "say which layers are frozen or get gradients."
            )
        interval = self._shortest_usable_interval(view)
        if view.snapshot.parameters is not None:
            yield from stalls.Stalls(view, interval, self.min_steps, self.dead_lr, self.until).evidence()
        elif interval:
            yield from _check_weights_alone(view, interval)

    def _shortest_usable_interval(self, view: View) -> Interval | None:
        """The interval since the baseline or, where saves follow each other closely, since an older save."""
        if view.interval and self._is_long_enough(view.interval):
            return view.interval
        for save in reversed(view.past.saves[:-1]):
            interval = Interval(save, view.snapshot)
            if self._is_long_enough(interval):
                return interval
        return None

    def _is_long_enough(self, interval: Interval) -> bool:
        epochs = (interval.start.epoch, interval.end.epoch)
        has_epoch_passed = interval.steps is None and None not in epochs and epochs[0] != epochs[1]
        return has_epoch_passed or (interval.steps or 0) >= self.min_steps


def _check_weights_alone(view: View, interval: Interval) -> Iterator[Evidence]:
    """Look for unchanged weights in a save that doesn't say which of them are trained."""
    unchanged = names_where(interval.columns.names, interval.is_unchanged)
    period = "since the save before"
    if interval.steps:
        period = f"in the {counted(interval.steps, 'step')} since step {interval.start.step:,}"
    if unchanged and interval.is_unchanged.all():
        yield Evidence(f"No weight has changed {period}.", unchanged, at_most=_cap_for_standstill(view))
        return
    baseline = view.past.baseline
    for name in unchanged:
        if baseline and baseline.changes.get(name) and name not in view.context.masked:
            message = f"{name} was moving, and has not changed {period}."
            yield Evidence(message, name, advice=_PERHAPS_FROZEN, at_most="note")


def _cap_for_standstill(view: View) -> Severity:
    """A standstill is only a note for an average, or after a slowdown, as when a schedule ends at zero."""
    intervals = view.past.intervals
    has_slowed = bool(intervals) and 0 < intervals[-1].typical_change < _SLOWED * view.past.fastest.change
    if has_slowed or (view.snapshot.averaged and view.snapshot.other_weights):
        return "note"
    return "error"


@dataclass
class FrozenChanged(Rule):
    """A parameter changed while `requires_grad` was off, or a BatchNorm statistic while its layer was idle.

    A teacher or a target network that follows trained weights passes, and so do an adapter's merge, an
    embedding with `max_norm`, and a parameter such as a codebook that has been rewritten from the start.
    """

    name = "frozen-changed"
    can_be_planned = True
    advice = (
        "Something writes to these weights in place, or the optimizer still applies momentum and weight "
        "decay to a stale gradient. Set .grad to None when you freeze a parameter."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        if view.interval is None or snapshot.averaged:
            return
        baseline = view.interval.start
        yield from _rewritten_statistics(view, baseline)
        if not snapshot.parameters:
            return
        frozen = snapshot.parameters.where(~snapshot.parameters.columns.requires_grad)
        is_frozen = is_among(view.interval.columns.names, frozen)
        for name, old, new in view.interval.pairs_where(is_frozen & ~view.interval.is_unchanged):
            now = snapshot.parameters[name]
            then = baseline.parameter(old.name)
            if not then or then.requires_grad or now.was_trainable is not False:
                continue
            if old.dtype != new.dtype or name in view.context.rewritten_by_design:
                continue
            is_stale_gradient = bool(now.group and now.has_grad)
            # What has changed in every interval so far, as a codebook does, may be meant to.
            was_at_rest = any(save.changes.get(name) == 0 for save in view.past.saves)
            change = view.interval.relative_change(name) or 0.0
            size = f" by {share(change)}" if 0 < change < math.inf else ""
            message = f"{name} is frozen, yet it has changed{size} since step {baseline.step}."
            if is_stale_gradient or was_at_rest or self.name in view.before:
                yield Evidence(message, name, change)
            elif not view.past.intervals:
                yield Evidence(message, name, change, at_most="error" if view.courses.is_harmed else "note")


def _rewritten_statistics(view: View, baseline: Snapshot) -> Iterator[Evidence]:
    """Running statistics that were at rest and have changed, though their layer has counted no batch."""
    changes = view.snapshot.changes
    for name in filter(changes.get, view.snapshot.tensors.with_leaf("running_")):
        layer = module_of(name)
        is_idle = changes.get(f"{layer}.num_batches_tracked") == 0 and baseline.changes.get(name) == 0
        if is_idle and not changes.get(f"{layer}.weight"):
            message = f"{name} has changed since step {baseline.step}, yet its layer saw no batch."
            yield Evidence(message, name)


@dataclass
class FrozenBatchNormDrift(Rule):
    """A BatchNorm layer's parameters are frozen, but its running statistics keep moving."""

    name = "batchnorm-drift"
    advice = (
        "requires_grad=False doesn't freeze statistics. If the layer should stay fixed, keep it in eval mode."
    )
    severity: str = "note"

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        if view.interval is None or not view.interval.steps:
            return
        for name, distance in snapshot.changes.items():
            if distance and name.endswith(("running_mean", "running_var")):
                scale = f"{module_of(name)}.weight"
                parameter = snapshot.parameter(scale)
                if snapshot.changes.get(scale) == 0 and not (parameter and parameter.requires_grad):
                    yield Evidence(f"{name} keeps moving, though {scale} is frozen.", name)
