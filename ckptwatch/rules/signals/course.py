"""The course of the training loss and of the validation metrics, and whether they show harm.

Every curve is held against its own past by one method, `Course.has_lost`.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckptwatch.rules.past import Past
from ckptwatch.rules.signals.rates import Rates
from ckptwatch.schema.snapshot import Loss, Snapshot
from ckptwatch.schema.steps import Stretch

SIGMAS = 4.0
"""A change must be so many times a curve's noise to be more than chance."""
_LEAST_RISE = 0.2
"""A rise under this share of the curve's level is never a setback, however quiet the curve is."""
_LEAST_PROGRESS = 0.1
"""A curve that has fallen by less than this share of its start has made no progress to measure a rise by."""
_SETBACK = 0.1
"""Losing this share of its progress is harm, if something else points to a fault as well."""
_HOLDS = 0.05
"""A validation metric within this share of an earlier value has not got worse."""

_LEVEL_BATCHES = 24
"""The training loss's level is a mean over at least so many batches, where the run has had as many."""
_FEWEST_BATCHES = 8
"""Fewer batches than this tell neither the level of the loss nor its noise."""
_RECENT_BATCHES = 12
"""The loss now is the median of so many batches, which therefore are no part of its past."""
_MEDIAN_NOISE = 0.5
"""That median varies by at most about this share of one batch's noise, even if the tails are heavy."""
_BAD_START = 10.0
"""A first loss that is so many times the loss a dozen batches later only shows a badly scaled start."""
_NEAR_ZERO = 0.01
_FROM_ZERO = 0.25
"""A loss that began under the first value, and under this share of its best level since, is no measure of
quality. It is a surrogate or a penalty, as in policy optimization."""
_LEVEL_VALUES = 3
"""A logged metric's level is the median of so many of its latest values."""
_UNSEEN_PROGRESS = 4.0
"""A first save may come late, so an untrained model's loss is guessed at so many times the progress seen."""
_UNTRAINED_SCORE = 0.3
"""An untrained model is guessed to have at most this share of a score that should rise."""
_TROUGH = 1 / 3
"""Under this share of its peak, a rate is too low to hold the loss up."""
_NO_BUMP = 0.4
"""A restart doesn't explain a loss that has still lost this share of its progress at so low a rate."""
_AT_ONCE = 0.8
"""A rise came at once if two stretches hold this share of it."""

_TRAINING_LOSS = re.compile(r"(train(ing)?[_/.]?)?loss([_/.]train)?(_epoch)?", re.IGNORECASE)
_VALIDATION = re.compile(r"(^|[^a-z])(val|valid|validation|eval|dev)([^a-z]|loss|acc|$)", re.IGNORECASE)
_FALLS = re.compile(
    r"loss|(^|[^a-z])(err|error|r?mse|mae|mape|nll|ppl|perplexity|wer|cer)([^a-z]|$)", re.IGNORECASE
)
_RISES = re.compile(
    r"(^|[^a-z])(acc\d?|accuracy|f1|auc|auroc|m?iou|dice|recall|bleu|psnr|reward)([^a-z]|$)", re.IGNORECASE
)
_NEGATED = re.compile(r"(^|[^a-z])(neg|negative|minus)", re.IGNORECASE)


@dataclass(frozen=True)
class Course:
    """One curve. Its values are multiplied by `sign`, so that lower is always better."""

    label: str
    """What a message calls it."""
    sign: int
    """It is -1 for a metric that should rise, and otherwise 1."""
    start: float
    """The value for an untrained model. It is a guess unless the run's first batches were seen."""
    level: float
    """The value that training had reached."""
    level_step: int
    """When it was last at that level."""
    now: float
    noise: float
    """How much the value varies by chance."""
    lasting: Course | None = None
    """For a logged metric, the same with only the part of the rise that its last two values share."""

    @property
    def rise(self) -> float:
        """How much worse it has become."""
        return self.now - self.level

    @property
    def has_progressed(self) -> bool:
        """Whether it had clearly improved on an untrained model's value."""
        return self.start - self.level > max(2 * self.noise, _LEAST_PROGRESS * abs(self.start))

    def has_lost(self, share: float, sigmas: float = SIGMAS) -> bool:
        """Whether it has lost that share of its progress, by that many times its noise."""
        progress = self.start - self.level if self.has_progressed else 2 * abs(self.level)
        return self.rise > max(share * progress, sigmas * self.noise, _LEAST_RISE * abs(self.level))

    def describe(self) -> str:
        """The change as a sentence, without its full stop."""
        return f"{self.label} went from {self.level * self.sign:.4g} to {self.now * self.sign:.4g}"


class Courses:
    """The curves of one run, up to one save."""

    def __init__(self, snapshot: Snapshot, past: Past) -> None:
        self._snapshot = snapshot
        self._past = past

    @functools.cached_property
    def stretches(self) -> list[Stretch]:
        """The run's course since its last planned change. An older history has only its saves to go by."""
        if steps := self._snapshot.steps:
            return [stretch for stretch in steps.stretches if stretch.step > (steps.changed_at or -1)]
        return [_stretch_at(save) for save in (*self._past.saves, self._snapshot) if save.loss]

    @functools.cached_property
    def training(self) -> Course | None:
        """The training loss, from the traced batches or else from the logged metrics."""
        if self._snapshot.loss is not None:
            return self._traced_course(self._snapshot.loss)
        name = next(filter(_TRAINING_LOSS.fullmatch, self._snapshot.metrics), None)
        return self._logged_course(name, sign=1) if name else None

    @functools.cached_property
    def validation(self) -> list[Course]:
        """The validation metrics whose direction is known, and those that the trainer monitors."""
        courses = []
        for name, metric in self._snapshot.metrics.items():
            if name in ("step", "epoch", "global_step") or _TRAINING_LOSS.fullmatch(name):
                continue
            mode = metric.mode
            if mode is None and _VALIDATION.search(name) and not (self.has_adversary and "loss" in name):
                mode = direction_of(name)
            if mode and (course := self._logged_course(name, sign=-1 if mode == "max" else 1)):
                courses.append(course)
        return courses

    @functools.cached_property
    def has_adversary(self) -> bool:
        """Whether several optimizers each have a loss of their own, as in a GAN, so that none need fall."""
        if steps := self._snapshot.steps:
            return steps.objectives > 1
        return len({key.partition("/")[0] for key in self._snapshot.groups}) > 1

    @functools.cached_property
    def adversaries(self) -> list[Course]:
        """With an adversary, all logged losses. The trace has only one of them, and none need fall."""
        if not self.has_adversary:
            return []
        names = [name for name in self._snapshot.metrics if "loss" in name.lower()]
        return list(filter(None, (self._logged_course(name, sign=1) for name in names)))

    @functools.cached_property
    def is_borne_out(self) -> bool | None:
        """Whether validation is no worse than when the training loss was at its best.

        A higher training loss then means a harder task. It is None without a validation since.
        """
        since = self.training.level_step if self.training else 0
        verdicts = []
        for course in self.validation:
            if "train" in course.label:
                continue
            values = self._past.metrics.get(course.label, ())
            then = [value * course.sign for step, value in values if step <= since] or [course.level]
            is_fresh = any(step > since for step, _ in values) or course.now != values[-1][1] * course.sign
            if is_fresh:
                level = max(then[-1], statistics.median_high(then[-_LEVEL_VALUES:]))
                verdicts.append(course.now - level < max(course.noise, _HOLDS * abs(level)))
        return all(verdicts) if verdicts else None

    @functools.cached_property
    def carried_over(self) -> float | None:
        """The share of the training loss's progress that the validation loss has made too, if known."""
        training = self.training
        losses = [course.now for course in self.validation if "loss" in course.label.lower()]
        if training is None or not training.has_progressed or not losses:
            return None
        return (training.start - min(losses)) / (training.start - training.level)

    @functools.cached_property
    def is_harmed(self) -> bool | None:
        """Whether any curve has had a setback since the baseline. None if there is no curve to tell."""
        training = None if self.has_adversary or self.has_rate_restarted else self.training
        if any(course.has_lost(_SETBACK) for course in self.validation):
            return True
        if training is None:
            return False if self.validation or self.training else None
        if training.has_lost(_SETBACK) and self.is_borne_out:  # The task has become harder.
            return False
        since = self._past.baseline.step or 0 if self._past.baseline else 0
        peak = max([training.now, *(each.loss for each in self.stretches if each.step > since and each.loss)])
        # The peak may have come before the loss was at its best, so it is held against the level of its time.
        level = min((each.loss or 0.0 for each in self.levels if each.step <= since), default=training.start)
        has_peaked = replace(training, level=level, now=peak).has_lost(_SETBACK)
        return (has_peaked or training.has_lost(_SETBACK)) and peak > self._usual_peak(since)

    @functools.cached_property
    def has_learned(self) -> bool | None:
        """Whether the training loss or validation has clearly improved at some time. None if unknown."""
        loss = self._snapshot.loss
        levels = self.levels
        if loss is None or loss.initial is None or not levels:
            return None
        noise = statistics.median(level.noise for level in levels)
        lowest = min(level.loss or 0.0 for level in levels)
        return loss.initial - lowest > max(_LEAST_PROGRESS * abs(loss.initial), noise)

    @functools.cached_property
    def rates(self) -> Rates:
        """The learning rate, before and since the loss was at its best."""
        if self._snapshot.steps:
            rates = [(each.step, each.lr) for each in self.stretches]
        else:
            rates = [(save.step or 0, _rate_at(save)) for save in (*self._past.saves, self._snapshot)]
        courses = [self.training] if self.training else self.validation
        since = min((course.level_step for course in courses), default=0)
        known = [(step, rate) for step, rate in rates if rate is not None]
        before = [rate for step, rate in known if step <= since]
        return Rates(before, [rate for step, rate in known if step > since])

    @functools.cached_property
    def has_rate_restarted(self) -> bool:
        """Whether a warm restart, which sets the loss back, may explain a higher loss."""
        return self.rates.has_come_back_up and not self._is_bad_in_trough

    @functools.cached_property
    def has_risen_at_once(self) -> bool:
        """Whether the training loss made most of its rise in one leap, which no slow average can cause."""
        training = self.training
        if training is None:
            return False
        since = [each.loss for each in self.stretches if each.step >= training.level_step and each.loss]
        # The leap may fall in the middle of a stretch.
        leaps = (later - earlier for earlier, later in zip(since, since[2:], strict=False))
        return max(leaps, default=0.0) > _AT_ONCE * (max([training.now, *since]) - training.level)

    @functools.cached_property
    def levels(self) -> list[Stretch]:
        """The mean loss over the latest batches, at the end of each stretch at which there are enough."""
        return list(self._levels_of(self.stretches))

    @functools.cached_property
    def _is_bad_in_trough(self) -> bool:
        """Whether the rate has been down again since the loss was at its best, without the loss following."""
        training = self.training
        known = [each for each in self.stretches if each.lr is not None and each.loss is not None]
        if training is None or not known:
            return False
        peak = max(each.lr or 0.0 for each in known)
        troughs = [
            each for each in known if (each.lr or 0.0) < _TROUGH * peak and each.step > training.level_step
        ]
        return bool(troughs) and replace(training, now=troughs[-1].loss or 0.0).has_lost(_NO_BUMP)

    def _levels_of(self, stretches: Sequence[Stretch]) -> Iterator[Stretch]:
        known = [each for each in stretches if each.loss is not None]
        needed = min(_LEVEL_BATCHES if self._snapshot.steps else 1, sum(each.batches for each in known))
        for end in range(1, len(known) + 1):
            begin = end - 1
            batches = known[begin].batches
            while begin and batches < needed:
                begin -= 1
                batches += known[begin].batches
            window = known[begin:end]
            if batches >= needed:
                loss = sum((each.loss or 0.0) * each.batches for each in window) / batches
                yield Stretch(
                    window[-1].step, batches, loss, statistics.fmean([each.noise for each in window])
                )

    def _usual_peak(self, step: int) -> float:
        """The highest loss of the few stretches up to that step. A loss may swing, as on sorted data."""
        losses = [each.loss for each in self.stretches if each.step <= step and each.loss is not None]
        return max(losses[-_LEVEL_VALUES:], default=-math.inf)

    def _traced_course(self, loss: Loss) -> Course | None:
        earlier = list(self.stretches)
        recent_batches = 0
        while earlier and recent_batches < (_RECENT_BATCHES if self._snapshot.steps else 1):
            recent_batches += earlier.pop().batches
        levels = list(self._levels_of(earlier))
        if loss.value is None or not levels or levels[0].batches < _FEWEST_BATCHES:
            return None
        best = min(levels, key=lambda each: each.loss or 0.0)
        level = best.loss or 0.0
        up_to_best = [each for each in earlier if each.step <= best.step and each.loss is not None]
        noise = max(
            _MEDIAN_NOISE * best.noise,
            _noise_of([each.loss or 0.0 for each in up_to_best[-_FEWEST_BATCHES:]]),
        )
        level_step = max(each.step for each in levels if (each.loss or 0.0) <= level + noise / 2)

        now = loss.value
        # Three bad batches in a row may be chance, so they must rise further than the median of twelve.
        if loss.latest is not None and loss.latest > now + SIGMAS * best.noise:
            now = loss.latest
            noise = max(best.noise, noise)
        start = up_to_best[0].loss or 0.0
        is_whole_run = not (self._snapshot.steps and self._snapshot.steps.changed_at)
        if is_whole_run and loss.initial is not None:
            start = loss.initial
            if loss.early is not None and start > _BAD_START * loss.early > _BAD_START * level > 0:
                start = loss.early
        if abs(start) < min(_NEAR_ZERO, _FROM_ZERO * abs(level)):
            return None
        return Course("The training loss", 1, start, level, level_step, now, noise)

    def _logged_course(self, name: str, sign: int) -> Course | None:
        logged = self._snapshot.metrics[name].value
        values = [(step, value * sign) for step, value in self._past.metrics.get(name, ())]
        if logged is None or not values:
            return None
        now = logged * sign
        course = self._course_from(name, sign, values, now)
        # A logged value repeats from save to save until it is computed anew.
        if values[-1][1] == now:
            values.pop()
        previous = self._past.previous.metrics.get(name) if self._past.previous else None
        if (
            previous is not None
            and previous * sign != now
            and (not values or previous * sign != values[-1][1])
        ):
            values.append((0, previous * sign))  # It was left out of the past because it drew a finding.
        if len(values) < 2:
            return course
        return replace(course, lasting=self._course_from(name, sign, values[:-1], min(now, values[-1][1])))

    def _course_from(self, name: str, sign: int, values: list[tuple[int, float]], now: float) -> Course:
        """Estimate a logged metric's start, level and noise from its earlier values."""
        past = [value for _, value in values]
        first = past[0]
        level = statistics.median_high(past[-_LEVEL_VALUES:])
        loss = self._snapshot.loss
        if sign < 0:
            start = max(first, level + (1 - _UNTRAINED_SCORE) * abs(level))
        elif "loss" in name.lower() and loss and loss.initial is not None:
            start = max(first, loss.initial, level + abs(level) / 2)
        else:
            start = level + _UNSEEN_PROGRESS * max(first - level, abs(level))
        noise = _noise_of(past)
        is_one_batch = _TRAINING_LOSS.fullmatch(name) or "train" in name
        if is_one_batch and not name.endswith("_epoch"):  # A few single batches hardly show their spread.
            recent = past[-2 * _LEVEL_VALUES :]
            noise = max(
                max(recent) - min(recent), max(map(abs, recent)) * (2 / len(recent)) ** 3, abs(first) / SIGMAS
            )
        return Course(name, sign, start, level, values[-1][0], now, noise)


def direction_of(name: str) -> str | None:
    """`min` or `max` if the metric's name is one that the field uses for an error or for a score."""
    falls = _FALLS.search(name)
    rises = _RISES.search(name)
    if _NEGATED.search(name) or bool(falls) == bool(rises):
        return None
    return "min" if falls else "max"


def _stretch_at(save: Snapshot) -> Stretch:
    assert save.loss is not None
    loss = save.loss
    return Stretch(save.step or 0, loss.batches or _RECENT_BATCHES, loss.value, loss.spread or 0.0)


def _rate_at(save: Snapshot) -> float | None:
    return max((group.lr for group in save.groups.values() if group.lr is not None), default=None)


def _noise_of(values: list[float]) -> float:
    """The noise of a falling curve, estimated from the steps that went up."""
    rises = [later - earlier for earlier, later in itertools.pairwise(values) if later > earlier]
    return statistics.median_low(rises) if rises else 0.0
