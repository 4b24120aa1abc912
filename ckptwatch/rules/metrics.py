"""Rules on the loss and on monitored metrics."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option, share
from ckptwatch.snapshot import Snapshot

_VALIDATION_LOSS = re.compile(r"(val|eval|dev).*loss|loss.*(val|eval|dev)", re.IGNORECASE)
_TRAINING_LOSS = re.compile(r"(train(ing)?[_/.]?)?loss([_/.]train)?(_epoch)?", re.IGNORECASE)


@dataclass(frozen=True)
class _Curve:
    """A metric, signed so that lower is better."""

    label: str
    sign: int
    start: float
    past: list[float]
    now: float
    noise: float
    room: float = 0.0
    """A rise that is no regression, whatever the noise."""

    @property
    def level(self) -> float:
        """Where it had got to."""
        return min(self.past)

    @property
    def rise(self) -> float:
        return self.now - self.level

    def story(self) -> str:
        now, level, start = (value * self.sign for value in (self.now, self.level, self.start))
        return f"{self.label} went from {level:.4g} to {now:.4g}; it began the run at {start:.4g}."


@dataclass
class Divergence(Rule):
    """The training loss is back where it began or beyond, and the weights have moved far: the run is lost.

    It needs a single loss, so runs with several optimizers, such as GANs, are left out.
    """

    name = "divergence"
    advice = (
        "The learning rate is too high, or a bad batch threw the model off. Resume from the last good save "
        "with a lower learning rate or with gradient clipping."
    )
    yields_to = ("non-finite", "weight-explosion", "weight-collapse", "outlier-value")
    severity: str = "error"
    lost: float = option(0.75, "The share of its progress that the loss must have lost.")
    min_change: float = option(0.25, "The relative change of the whole model that counts as far.")

    def check(self, view: View) -> Iterator[Evidence]:
        curve, interval = _training_loss(view), view.interval
        if curve is None or interval is None or _is_pruning(view):
            return
        progress = curve.start - curve.level
        if curve.rise < max(self.lost * progress, 4 * curve.noise, abs(curve.level) / 2):
            return
        # The damage may have begun in an interval that ended with a mere warning.
        recent = [
            interval,
            *(i for i in view.past.intervals[-2:] if _loss(i.end) > curve.level + progress / 5),
        ]
        change, worst = max(((i.global_change or 0.0, i) for i in recent), key=lambda pair: pair[0])
        moved = [n for n in worst.end.weights if (worst.relative_change(n) or 0.0) > self.min_change]
        is_widespread = len(moved) >= sum(bool(worst.end.changes.get(n)) for n in worst.end.weights) / 2
        if (change > self.min_change and is_widespread) or curve.now > 10 * abs(curve.start) > 0:
            yield Evidence(f"{curve.story()} The weights moved by {share(change)}.", moved)


@dataclass
class NonFiniteMetric(Rule):
    """The loss or a monitored metric is NaN or Inf, though the weights are finite."""

    name = "non-finite-metric"
    advice = (
        "Check the data, and the loss's logarithms and divisions. While a monitored metric is NaN, "
        "ModelCheckpoint and EarlyStopping cannot rank saves."
    )
    yields_to = ("non-finite", "negative-variance", "weight-explosion", "outlier-value", "divergence")

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        if snapshot.loss is None and not snapshot.metrics and snapshot.scanned:
            view.skip("the loss and other metrics: none is recorded")
        names = [
            n for n, m in snapshot.metrics.items() if m.value is None and (m.mode or "loss" in n.lower())
        ]
        if snapshot.loss and snapshot.loss.value is None and not names:
            names = ["The training loss"]
        if names:
            yield Evidence(f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not finite.")


@dataclass
class MetricRegression(Rule):
    """The training loss, a validation loss or a monitored metric got worse, far beyond its own noise.

    Slow overfitting, the bump after a warm restart, and the losses of a GAN pass.
    """

    name = "metric-regression"
    advice = (
        "The weights show no fault that explains it. Check the data, its labels and its preprocessing, "
        "and the learning rate, since the last save."
    )
    yields_to = (
        *NonFiniteMetric.yields_to,
        "weight-collapse",
        "resume-mismatch",
        "rollback",
        "weights-zeroed",
        "runaway-moments",
        "weight-jump",
    )
    noise: float = option(6.0, "How many times its noise the metric must have worsened.")
    lost: float = option(0.5, "The share of its progress that it must have lost.")

    def check(self, view: View) -> Iterator[Evidence]:
        if _is_pruning(view):
            return
        for curve in filter(None, (_training_loss(view), *_watched(view))):
            floor = abs(curve.level) * (0.25 if curve.sign < 0 else 0.5)
            lost = self.lost * max(curve.start - curve.level, curve.room)
            if curve.rise > max(self.noise * curve.noise, lost, floor):
                yield Evidence(curve.story())


def _is_adversarial(snapshot: Snapshot) -> bool:
    return len({key.partition("/")[0] for key in snapshot.groups}) > 1


def _is_pruning(view: View) -> bool:
    return any(parameter.pruned for parameter in (view.snapshot.parameters or {}).values())


def _loss(snapshot: Snapshot) -> float:
    return snapshot.loss.value if snapshot.loss and snapshot.loss.value is not None else float("-inf")


def _training_loss(view: View) -> _Curve | None:
    snapshot = view.snapshot
    if _is_adversarial(snapshot):
        return None
    if snapshot.loss is None:
        name = next((name for name in snapshot.metrics if _TRAINING_LOSS.fullmatch(name)), None)
        return _logged(view, name, 1) if name else None
    losses = [save.loss for save in view.past.saves if save.loss and save.loss.value is not None]
    past = [loss.value for loss in losses if loss.value is not None]
    if not past or snapshot.loss.value is None:
        return None
    start = past[0] if snapshot.loss.initial is None else snapshot.loss.initial
    noise = statistics.median_low(loss.spread or 0.0 for loss in losses) / 2
    return _Curve("The training loss", 1, start, past, snapshot.loss.value, max(noise, _scatter(past[:-1])))


def _watched(view: View) -> Iterator[_Curve | None]:
    for name, metric in view.snapshot.metrics.items():
        if name in ("step", "epoch", "global_step") or _TRAINING_LOSS.fullmatch(name):
            continue
        if metric.mode or (_VALIDATION_LOSS.search(name) and not _is_adversarial(view.snapshot)):
            yield _logged(view, name, -1 if metric.mode == "max" else 1)


def _logged(view: View, name: str, sign: int) -> _Curve | None:
    now = view.snapshot.metrics[name].value
    values = [
        m.value * sign for save in view.past.saves if (m := save.metrics.get(name)) and m.value is not None
    ]
    past = [value for value, _ in itertools.groupby(values)]  # A metric repeats until it is computed anew.
    if now is None or len(past) < 2:
        return None
    start, loss = view.past.first_metrics.get(name, past[0] * sign) * sign, view.snapshot.loss
    level = statistics.median_low(past[-3:])
    # The first save may come late, when most of the progress has been made.
    room = 2 * max(start - level, abs(level)) if sign > 0 else 0.0
    if "loss" in name.lower() and loss and loss.initial is not None:
        room = max(min(room, loss.initial), loss.initial - level)
    return _Curve(name, sign, start, [level], now * sign, _scatter(past), room)


def _scatter(values: list[float]) -> float:
    """The noise of a falling curve, from the steps that went up."""
    rises = [later - earlier for earlier, later in itertools.pairwise(values) if later > earlier]
    return statistics.median_low(rises) if rises else 0.0
