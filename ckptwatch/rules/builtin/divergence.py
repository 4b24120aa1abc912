"""The rule that ties a loss that has shot up to what the weights did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.builtin.jump import has_local_damage
from ckptwatch.rules.builtin.metrics import has_moving_target
from ckptwatch.rules.signals.course import SIGMAS, Course
from ckptwatch.util.text import share

_VIOLENT_SPEEDUP = 4.0
_VIOLENT_CHANGE = 5.0
"""A movement is violent at so many times the model's usual pace, and so many times `min_change`."""
_RATE_LEAP = 5.0
"""It also is if the learning rate has risen to so many times its earlier peak."""
_RISING_RATE = 1.1
"""A loss that climbs while the rate rises past its earlier peak by this factor shows that rate's limit."""
_VIOLENT_SETBACK = 1 / 3
"""After a violent movement, this share of `lost` is enough. The error also stands down to it."""
_UNTRAINED = 0.9
"""A curve that has lost this share of its progress is as bad as an untrained model's."""
_RUNAWAY = 20.0
_HOPELESS = 1000.0
"""A loss of so many times the initial one is a warning by itself, and of so many times an error."""
_SMALLEST_START = 0.1
"""An initial loss nearer to zero than this gives no scale."""


@dataclass
class Divergence(Rule):
    """The loss has lost most of its progress, and the whole model has moved with it.

    A smaller setback counts after a spike, a leap in the learning rate, or a movement far beyond the usual.
    The error stands until the loss has recovered. A harder task that leaves validation unharmed, a warm
    restart and pruning pass. Where the loss need not fall, as in a GAN, only a violent movement counts.
    """

    name = "divergence"
    advice = (
        "The learning rate is too high, or bad batches threw the model off. Check the data around this step, "
        "and resume with gradient clipping or with a lower rate, set after the optimizer's state is loaded."
    )
    can_be_planned = True
    severity: str = "error"
    lost: float = option(0.6, "The share of its progress that the loss must have lost.")
    min_change: float = option(0.1, "The relative change of the typical matrix that counts as far.")

    def check(self, view: View) -> Iterator[Evidence]:
        courses = view.courses
        for course in filter(None, (courses.training, *courses.validation, *courses.adversaries)):
            if self._has_diverged(view, course):
                yield Evidence(_describe(view, course), _moved_weights(view))
                return
        yield from _check_against_start(view)

    def _has_diverged(self, view: View, course: Course) -> bool:
        courses = view.courses
        setback = _VIOLENT_SETBACK * self.lost
        if self.name in view.before:
            return course.has_lost(setback, sigmas=0) and not courses.is_borne_out
        if not course.has_lost(setback, SIGMAS / 2) or courses.is_borne_out or has_local_damage(view):
            return False
        if self._was_violent(view, course):
            return True
        if course is not courses.training or view.snapshot.loss is None or not course.has_progressed:
            return False
        if courses.has_adversary or courses.has_rate_restarted or view.context.just_pruned:
            return False
        # Unless validation or a rising rate confirms it, a higher loss may be a harder task.
        is_confirmed = any(each.has_lost(setback) for each in courses.validation)
        if not courses.validation and not has_moving_target(view):
            is_confirmed = courses.rates.growth > _RISING_RATE
        return is_confirmed and course.has_lost(self.lost) and _change_since(view, course) > self.min_change

    def _was_violent(self, view: View, course: Course) -> bool:
        # An adversary's loss is often at its best early in the warm-up.
        growth = view.courses.rates.leap if view.courses.has_adversary else view.courses.rates.growth
        if growth > _RATE_LEAP and course.has_lost(0.0):
            return True
        steps = view.snapshot.steps
        if steps and course.has_lost(self.lost):
            spikes = [each for each in steps.incidents if each.kind == "spike" and each.applied]
            if any(each.step >= course.level_step - steps.stretches[-1].batches for each in spikes):
                return True
        movement = view.movement
        if movement is None or view.courses.has_rate_restarted or view.context.just_pruned:
            return False
        is_far = movement.interval.typical_change > _VIOLENT_CHANGE * self.min_change
        if movement.speedup is None:
            return is_far and course.has_lost(2 * _UNTRAINED) and not view.courses.has_adversary
        return is_far and movement.speedup > _VIOLENT_SPEEDUP


def _check_against_start(view: View) -> Iterator[Evidence]:
    """A run that diverges at once has no progress to lose."""
    loss = view.snapshot.loss
    courses = view.courses
    if not loss or not loss.initial or loss.initial < _SMALLEST_START or courses.has_adversary:
        return
    growth = min(loss.value or 0.0, loss.latest or 0.0) / loss.initial
    if not growth > _RUNAWAY or courses.is_borne_out:
        return
    # Local damage explains a high loss when it is found, but not one that is hopeless a save later.
    is_beyond_damage = growth > _HOPELESS and view.past.was_harmed
    if is_beyond_damage or not has_local_damage(view):
        message = f"The training loss is {loss.value:.4g}, though it began the run at {loss.initial:.4g}."
        yield Evidence(message, _moved_weights(view), at_most="error" if growth > _HOPELESS else "warning")


def _change_since(view: View, course: Course) -> float:
    """How far the typical matrix has moved in the intervals since the curve was at its level."""
    intervals = [*view.past.intervals, view.interval] if view.interval else []
    return sum(each.typical_change for each in intervals if (each.end.step or 0) > course.level_step)


def _moved_weights(view: View) -> list[str]:
    """The furthest first."""
    if view.interval is None:
        return []
    changes = view.interval.matrix_changes
    moved = [name for name in view.snapshot.weights if view.snapshot.changes.get(name)]
    return sorted(moved, key=lambda name: -changes.get(name, 0.0))


def _describe(view: View, course: Course) -> str:
    message = course.describe()
    loss = view.snapshot.loss
    if loss and loss.initial == course.start:
        message += f" (it began the run at {course.start:.4g})"
    if change := _change_since(view, course):
        message += f", and the typical matrix moved by {share(change)}"
    message += "."
    growth = max(view.courses.rates.growth, view.courses.rates.leap)  # The first may see only part of a leap.
    if growth > 2:
        message += f" The learning rate rose to {growth:.3g}× its earlier peak."
    uncleared = max((group.uncleared or 0 for group in view.snapshot.groups.values()), default=0)
    if uncleared > 1:
        message += f" zero_grad() has not run for {uncleared:,} steps."
    return message
