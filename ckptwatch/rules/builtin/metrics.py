"""Rules on the loss and on the validation metrics."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.signals.course import SIGMAS, Course, direction_of
from ckptwatch.schema.snapshot import Metric, Snapshot

_CONFIRMS = 1 / 3
"""Validation confirms a higher training loss once it has suffered this share of `lost` itself."""
_UNTRAINED = 1.8
"""So many times `lost` takes a curve back to an untrained model's value. One evaluation then shows it."""
_OVERFIT_RISE = 2.0
"""While the training loss falls steeply, a validation loss may rise by so many times its level."""
_FALL = 0.03
"""A loss has fallen if it is lower by this share, and by more than chance."""
_STILL_FALLING = 0.005
"""A loss that has surely fallen by this share in the later half of the run is slow, but not stuck."""
_CLEAR_OF_ZERO = 2.0
"""A loss that is not so many times its noise is a difference or a rare event's, and need not fall."""
_FIRST_BATCHES = 3
"""The initial loss is the median of so many batches."""
_WARM_UP = 1.1
"""The learning rate is still warming up if it has lately grown by this factor."""
_HALF = 0.5
_GUESSING_ENDS = 0.3
"""By this share of the run, a classifier is as good as guessing."""
_WORSE_THAN_GUESSING = 1.05
"""A hard task, or a head on a frozen body, stays near the loss of guessing for long, but not above this."""
_WILD_START = 3.0
"""A first cross-entropy of so many times that of guessing comes from logits that are far too large."""
_TRAINED = 0.25
"""A model whose cross-entropy begins under this share of that of guessing has little left to learn."""
_COLLAPSED_CODE = 0.002
"""In nats. A code that is in use has far more, even as a mean over its dimensions."""
_RECONSTRUCTION = re.compile(r"recon", re.IGNORECASE)
_DIVERGENCE = re.compile(r"(^|[^a-z])kld?([^a-z]|$)", re.IGNORECASE)
_LAST_SWITCH = 0.7
"""Up to this share of the run, a curriculum may still turn to the task that is validated."""

_LOGITS_TOO_LARGE = (
    "The first logits were far too large. Check the scale of the inputs and of the initial weights, and that "
    "of an embedding that is tied to the output layer."
)
_REWEIGHT = (
    "The KL term outweighs the reconstruction. Sum both over their dimensions or average both, or let the KL "
    "term's weight warm up."
)
_NOT_GENERALISING = (
    "The model learns its training batches, but that doesn't carry over. Look for labels that leak into the "
    "inputs, for validation data that is prepared in another way, and for layers that differ in eval mode."
)


@dataclass
class NonFiniteMetric(Rule):
    """The loss or a monitored metric is NaN or Inf, though the weights are finite."""

    name = "non-finite-metric"
    advice = (
        "Check the data, and the loss's logarithms and divisions. While a monitored metric is NaN, "
        "the trainer cannot tell which save is best."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        if snapshot.loss is None and not snapshot.metrics and snapshot.scanned:
            view.skip(
                "The loss and other metrics were not checked, because none was recorded with this save."
            )
        # A bad step has been told as an incident. What it logged says nothing about the weights.
        has_bad_steps = bool(
            snapshot.steps and any(each.applied is False for each in snapshot.steps.incidents)
        )
        names = []
        for name, metric in snapshot.metrics.items():
            is_told = has_bad_steps and is_training_metric(name)
            if metric.value is None and (metric.mode or ("loss" in name.lower() and not is_told)):
                names.append(name)
        if snapshot.loss and snapshot.loss.value is None and not names:
            names = ["The training loss"]
        if names:
            verb = "is" if len(names) == 1 else "are"
            yield Evidence(f"{', '.join(names)} {verb} not finite.")


@dataclass
class WrongDirection(Rule):
    """The trainer monitors a loss or an error for its maximum, or an accuracy for its minimum."""

    name = "wrong-direction"
    advice = "The worst save counts as the best, and early stopping ends a run that improves. Swap the mode."
    needs_weights = False

    def check(self, view: View) -> Iterator[Evidence]:
        for name, metric in view.snapshot.metrics.items():
            if _has_wrong_mode(name, metric):
                better = "lower" if metric.mode == "max" else "higher"
                yield Evidence(f"{name} is monitored with the mode {metric.mode}, though {better} is better.")


def _has_wrong_mode(name: str, metric: Metric) -> bool:
    usual = direction_of(name)
    return bool(metric.mode and usual and usual != metric.mode and (metric.value or 0.0) > 0)


@dataclass
class MetricRegression(Rule):
    """The training loss or a validation metric got worse, far beyond its own noise.

    A validation metric must be back where an untrained model is, or stay bad for two evaluations. The warning
    stands for as long as the curve does. Overfitting, the bump after a warm restart or pruning, a harder task
    that leaves validation unharmed, and a loss that chases a moving target pass. The bump must end when the
    rate is low again, and an average of the weights excuses no sudden rise.
    """

    name = "metric-regression"
    advice = (
        "The weights show no fault that explains it. Check the data, its labels and its preprocessing, "
        "and the learning rate, since the last save."
    )
    can_be_planned = True
    needs_weights = False
    noise: float = option(6.0, "How many times its noise the metric must have worsened.")
    lost: float = option(0.5, "The share of its progress that it must have lost.")

    def check(self, view: View) -> Iterator[Evidence]:
        courses = view.courses
        lost = self.lost
        if courses.has_rate_restarted or view.context.just_pruned:
            lost *= _UNTRAINED
        worse = [course for course in courses.validation if self._has_regressed(view, course, lost)]
        if WrongDirection.name in view.found:  # Such a metric has improved.
            worse = [
                each for each in worse if not _has_wrong_mode(each.label, view.snapshot.metrics[each.label])
            ]
        training = courses.training
        has_risen = training and training.has_lost(lost, self.noise) and not courses.has_adversary
        if training and has_risen and (worse or self._speaks_for_model(view)):
            worse.insert(0, training)
        if worse:
            is_expected = bool(view.context.just_pruned) and self.name not in view.before
            message = "; ".join(course.describe() for course in worse) + "."
            yield Evidence(message, at_most="note" if is_expected else "error")

    def _has_regressed(self, view: View, course: Course, lost: float) -> bool:
        if course.lasting is None or _may_be_overfitting(view, course):
            return False
        return course.has_lost(_UNTRAINED * lost, self.noise) or course.lasting.has_lost(lost, self.noise)

    def _speaks_for_model(self, view: View) -> bool:
        """Whether a higher training loss means a worse model, and not a harder task."""
        courses = view.courses
        if courses.validation or view.past.metrics.keys() & _validation_names(view):
            return courses.is_borne_out is False and any(
                each.has_lost(_CONFIRMS * self.lost) for each in courses.validation
            )
        return not has_moving_target(view) or (courses.has_risen_at_once and _has_only_slow_targets(view))


@dataclass
class NoProgress(Rule):
    """The loss has not fallen since the run began, or it has while validation is as bad as at the start.

    Many bugs show only so. A cross-entropy must also get down to that of guessing. A loss that chases a
    moving target or hovers around zero passes, and so does a run that is still warming up or whose validation
    improves. The rule also finds an autoencoder whose logged KL term collapses.
    """

    name = "no-progress"
    advice = (
        "The cause is not known. Check that the labels belong to the inputs, that the inputs are scaled, and "
        "that the learning rate is neither far too high nor far too low. Then try to overfit one batch."
    )
    advice_by_cause = (_LOGITS_TOO_LARGE, _REWEIGHT, _NOT_GENERALISING)
    needs_weights = False
    min_steps: int = option(80, "The fewest batches after which the loss should have fallen.")
    after: float = option(0.2, "The share of the planned run after which it should have.")

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        loss = snapshot.loss
        courses = view.courses
        if snapshot.steps is None or loss is None or loss.initial is None or snapshot.steps.changed_at:
            return
        batches = sum(stretch.batches for stretch in courses.stretches)
        levels = courses.levels
        if batches < self.min_steps or not levels or courses.has_adversary:
            return
        now = levels[-1].loss or 0.0
        noise = statistics.median(level.noise for level in levels)
        start = max(loss.initial, levels[0].loss or 0.0)
        yield from _check_latent_code(view)
        if evidence := _check_against_guessing(view, now):
            yield evidence
        elif start - now > max(_FALL * abs(start), noise / math.sqrt(_FIRST_BATCHES)):
            yield from _check_validation(view, start, now)
        elif self._is_due(snapshot, batches) and _is_stuck(view, start, now, noise):
            yield Evidence(
                f"After {batches:,} batches the training loss is {now:.4g}, and it began at {start:.4g}."
            )

    def _is_due(self, snapshot: Snapshot, batches: int) -> bool:
        if snapshot.progress is None:  # A run of unknown length gets much longer.
            return batches >= self.min_steps / self.after**2
        return snapshot.progress >= self.after or snapshot.is_final


def _is_stuck(view: View, start: float, now: float, noise: float) -> bool:
    """Whether the loss should have fallen clearly, and there is not even a faint sign of progress."""
    # Noise may hide the progress of a model that began trained.
    is_excused = has_moving_target(view) or _is_warming_up(view) or _began_trained(view, start)
    if is_excused or start <= _CLEAR_OF_ZERO * noise:
        return False
    levels = view.courses.levels
    recent_fall = (levels[len(levels) // 2].loss or 0.0) - now
    least_fall = max(_STILL_FALLING * abs(start), SIGMAS * noise / math.sqrt(levels[-1].batches))
    is_falling = now < (1 - _FALL) * start or recent_fall > least_fall
    return not (is_falling or view.courses.has_learned or _has_validation_improved(view))


def _check_against_guessing(view: View, now: float) -> Evidence | None:
    """A cross-entropy has a scale of its own, so that a fall from a wild start doesn't pass for learning."""
    classes = view.snapshot.setup.classes if view.snapshot.setup else None
    is_due = (view.snapshot.progress or 0.0) >= _GUESSING_ENDS
    if not classes or classes < 2 or not is_due or has_moving_target(view) or _is_warming_up(view):
        return None
    guessing = math.log(classes)
    lowest = min(level.loss or 0.0 for level in view.courses.levels)
    if lowest < _WORSE_THAN_GUESSING * guessing:
        return None
    message = (
        f"The cross-entropy is {now:.4g}, while guessing among {classes:,} classes gives {guessing:.4g}."
    )
    loss = view.snapshot.loss
    if loss and loss.initial and loss.initial > _WILD_START * guessing:
        return Evidence(f"{message} It began at {loss.initial:.4g}.", advice=_LOGITS_TOO_LARGE)
    return Evidence(message)


def _began_trained(view: View, start: float) -> bool:
    classes = view.snapshot.setup.classes if view.snapshot.setup else None
    return bool(classes and start < _TRAINED * math.log(classes))


def _check_latent_code(view: View) -> Iterator[Evidence]:
    """An autoencoder logs how much its code tells of the input, as the KL term beside the reconstruction."""
    metrics = view.snapshot.metrics
    if not any(map(_RECONSTRUCTION.search, metrics)):
        return
    for name in filter(_DIVERGENCE.search, metrics):
        values = [value for _, value in view.past.metrics.get(name, ())[-2:]]
        now = metrics[name].value
        if (
            now is not None
            and len(values) == 2
            and 0 <= now < values[1] < values[0]
            and now < _COLLAPSED_CODE
        ):
            message = f"{name} has fallen to {now:.2g}, so the latent code says next to nothing of the input."
            yield Evidence(message, advice=_REWEIGHT)
            return


def has_moving_target(view: View) -> bool:
    """Whether the model makes its own data or targets, as in reinforcement learning or self-distillation."""
    steps = view.snapshot.steps
    has_labels = bool(view.snapshot.setup and view.snapshot.setup.classes)
    return bool(view.context.followers or (steps and steps.is_generated and not has_labels))


def _has_only_slow_targets(view: View) -> bool:
    """Whether the data is given, and all copies of the model are averages that move a little at each step."""
    snapshot = view.snapshot
    averages = snapshot.setup.averages if snapshot.setup else []
    is_generated = snapshot.steps is None or snapshot.steps.is_generated
    return not is_generated and bool(averages) and all(average.is_continuous for average in averages)


def is_training_metric(name: str) -> bool:
    return not any(word in name.lower() for word in ("val", "dev", "test"))


def _validation_names(view: View) -> set[str]:
    return {name for name in view.snapshot.metrics if not is_training_metric(name)}


def _check_validation(view: View, start: float, now: float) -> Iterator[Evidence]:
    """The training loss has halved, while the validation loss has never been better than the initial loss."""
    if not 0 <= now < _HALF * start or _has_validation_improved(view):
        return
    for course in view.courses.validation:
        values = [value for _, value in view.past.metrics[course.label]]
        if (
            "loss" in course.label.lower()
            and course.lasting
            and min(*values, course.now) > start * (1 - _FALL)
        ):
            message = (
                f"The training loss has fallen from {start:.4g} to {now:.4g}, but {course.label} has never "
                f"been under {min(*values, course.now):.4g}."
            )
            is_late = (view.snapshot.progress or 0.0) >= _LAST_SWITCH or view.snapshot.is_final
            yield Evidence(message, advice=_NOT_GENERALISING, at_most="error" if is_late else "note")
            return


def _has_validation_improved(view: View) -> bool:
    for course in view.courses.validation:
        first = view.past.metrics[course.label][0][1] * course.sign
        if first - max(course.now, course.level) > max(_FALL * abs(first), SIGMAS / 2 * course.noise):
            return True
        if first - course.now > max(SIGMAS * _FALL * abs(first), SIGMAS * course.noise):
            return True
    return False


def _is_warming_up(view: View) -> bool:
    rates = [stretch.lr for stretch in view.courses.stretches if stretch.lr]
    is_early = (view.snapshot.progress or 0.0) < _HALF
    return (
        is_early and bool(rates) and rates[-1] >= max(rates) and rates[-1] > _WARM_UP * rates[len(rates) // 2]
    )


def _may_be_overfitting(view: View, course: Course) -> bool:
    """Whether the training loss has halved while the validation loss rose, and that by a modest factor."""
    training = view.courses.training
    values = view.past.metrics[course.label]
    best_step = min(values, key=lambda pair: pair[1] * course.sign)[0]
    then = [stretch.loss for stretch in view.courses.levels if stretch.step <= best_step]
    if training is None or not then or course.sign < 0:
        return False
    return training.now < _HALF * (then[-1] or 0.0) and course.rise < _OVERFIT_RISE * abs(course.level)
