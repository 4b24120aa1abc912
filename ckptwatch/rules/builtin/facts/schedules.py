"""A scheduler is stepped, at the pace that it was made for, and the learning rate stays positive."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptwatch.rules.base import Evidence, View
from ckptwatch.rules.builtin.facts.base import SetupRule
from ckptwatch.rules.signals.course import direction_of
from ckptwatch.schema.parameters import ParameterTable
from ckptwatch.schema.setup import Plan, Rate, Schedule, Setup
from ckptwatch.util.text import counted

_MIN_NEGATIVE_STEPS = 3
"""A schedule whose length was rounded down overshoots by a step or two, at next to no rate."""
_MIN_NEGATIVE_SHARE = 0.01
"""Of the peak rate. A smaller overshoot moves nothing that matters."""
_MIN_IDLE_EPOCHS = 2
"""A scheduler may be stepped at the start or at the end of an epoch, so one epoch proves nothing."""
_MIN_IDLE_SHARE = 0.3
"""Of the run. Some loops step their scheduler only every few epochs."""
_IDLE_EPOCHS_WITHOUT_PLAN = 10
"""The same, where the run's length is unknown or is only a bound for early stopping."""
_IDLE_STEPS = 32
"""A scheduler that counts in steps is stepped well within this many, even with accumulation."""
_MIN_STEPS_PER_EPOCH = 4
"""With fewer, counting in steps and counting in epochs can't be told apart, and differ little."""
_LONGEST_WARM_UP_OF_A_TRIAL = 20
"""A warm-up of up to this many epochs may outlast a trial run that was cut short on purpose."""
_LONGEST_WARM_UP_IN_EPOCHS = 200
"""Longer than that of any published recipe."""
_SAME_LENGTH = 0.1
"""Two lengths within this share of each other were computed from the same figure."""
_MIN_TICKS_PER_STEP = 1.5
"""Halfway between once and twice."""
_MIN_PACE_STEPS = 8
"""Enough steps that being one tick ahead or behind doesn't change the pace."""
_LONGEST_WARM_UP_SHARE = 0.3
"""Of the run. A rate that still rises after this much is no warm-up as anyone plans it."""
_LOW_SHARE = 0.5
"""Of the base rate. A warm-up that ends the run under it has cost most of the training."""
_MIN_DEAD_SHARE = 0.2
"""Of the steps so far. The trough of a cyclic schedule is far shorter."""
_LONGEST_TRIAL = 200
"""A run of fewer steps may only try whether the code works."""
_SAME_VALUE = 1e-6
"""A logged metric has been rounded to float32."""
_OWN_RATE = 3.0
"""Groups whose rates differ by this factor were meant to learn at different paces."""

_SHORTEN_WARM_UP = "Unless this is a trial of a longer run, give the warm-up a small share of the steps."
_SCALE_GROUPS = "The schedule overwrites every group's rate. Let it multiply each group's own rate instead."
_CALL_STEP = (
    "Call scheduler.step() in the training loop. With manual optimization, no trainer does that for you."
)
_STEP_PER_STEP = (
    "Step it after every optimizer step (in Lightning, return it with interval='step'), or give its lengths "
    "in epochs."
)
_STEP_PER_EPOCH = "If it was written for epochs, step it once per epoch, or give its lengths in steps."
_STEP_ONCE = "Step it once for each optimizer step, and not for each accumulated batch or each process."
_REBUILD = "Build the scheduler again whenever the optimizer is replaced, and load its state into it."
_MATCH_MODE = (
    "Give both the true direction. With the wrong one, the rate is lowered while the metric improves."
)


@dataclass
class NegativeRate(SetupRule):
    """A learning rate has fallen below zero, so that the optimizer climbs the loss.

    A rate that was negative from the start passes, and so does a schedule that ends a step past zero.
    """

    name = "negative-lr"
    advice = (
        "The schedule is shorter than the run, and goes on falling. Give it the run's true length or clamp "
        "it at zero, and resume from a save from before the rate passed zero."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        setup = view.snapshot.setup
        if setup is None or not any(setup.rates):
            yield from _negative_in_saves(view)
            return
        for rate in filter(None, setup.rates):
            if rate.negative_steps >= _MIN_NEGATIVE_STEPS and -rate.lowest > _MIN_NEGATIVE_SHARE * rate.peak:
                yield Evidence(
                    f"The learning rate has been negative for {counted(rate.negative_steps, 'step')}, down "
                    f"to {rate.lowest:.3g}, after a peak of {rate.peak:.3g}."
                )


def _negative_in_saves(view: View) -> Iterator[Evidence]:
    """A save holds the rate of the step to come. So it takes two saves to show that one was ever applied."""
    for key, group in view.snapshot.groups.items():
        earlier = [save.groups[key].lr or 0.0 for save in view.past.saves if key in save.groups]
        if group.lr is None or not earlier or earlier[-1] >= 0:
            continue
        was_positive = max(earlier) > 0 or earlier[-1] != group.lr
        if was_positive and -group.lr > _MIN_NEGATIVE_SHARE * max(*earlier, 0.0):
            yield Evidence(f"The learning rate is {group.lr:.3g}, and was negative at the save before too.")


@dataclass
class ScheduleMismatch(SetupRule):
    """A scheduler is never stepped, is stepped at the wrong pace, or doesn't reach the optimizer in use.

    The pace is wrong if lengths that fit the run's steps are counted in epochs, or the other way round. A
    short trial of a long schedule passes, and so does a cyclic one. The rule also finds a plateau scheduler
    with the wrong mode, and a schedule that overwrites the groups' own rates. Files show only a scheduler
    that is never stepped.
    """

    name = "schedule-mismatch"
    advice = _CALL_STEP
    advice_by_cause = (
        _STEP_PER_STEP,
        _STEP_PER_EPOCH,
        _STEP_ONCE,
        _REBUILD,
        _MATCH_MODE,
        _SCALE_GROUPS,
        _SHORTEN_WARM_UP,
    )

    def check_setup(self, setup: Setup, view: View) -> Iterator[Evidence]:
        if not setup.rates:
            yield from _idle_in_saves(setup, view)
        yield from _flattened_rates(setup)
        for schedule in setup.schedules:
            if schedule.is_detached:
                message = f"{schedule.name} sets the learning rate of an optimizer that is no longer in use."
                yield Evidence(message, advice=_REBUILD)
            elif schedule.optimizer is not None and (rate := setup.rates[schedule.optimizer]):
                evidence = (
                    _never_stepped(schedule, rate, setup.plan, view.snapshot.epoch)
                    or _too_slow(schedule, rate, setup.plan)
                    or _stepped_several_times(schedule, rate, setup.plan, view.snapshot.progress)
                    or _too_fast(schedule, rate, setup.plan)
                    or _outlasts_run(schedule, rate, setup.plan)
                    or _wrong_direction(schedule, view)
                )
                if evidence:
                    yield replace(evidence, tensors=_driven_by(schedule, view))


def _driven_by(schedule: Schedule, view: View) -> list[str]:
    parameters = view.snapshot.parameters or ParameterTable.of({})
    prefix = f"{schedule.optimizer}/"
    return [name for name, parameter in parameters.items() if (parameter.group or "").startswith(prefix)]


def _idle_in_saves(setup: Setup, view: View) -> Iterator[Evidence]:
    now = view.snapshot
    then = view.past.baseline
    if then is None or then.setup is None or not now.groups or (now.epoch or 0) < _IDLE_EPOCHS_WITHOUT_PLAN:
        return
    has_same_rates = [group.lr for group in then.groups.values()] == [
        group.lr for group in now.groups.values()
    ]
    if has_same_rates and then.epoch != now.epoch and not any(each.position for each in setup.schedules):
        for old, new in zip(then.setup.schedules, setup.schedules, strict=False):
            if old.state == new.state and not new.starts_late:
                yield Evidence(f"The scheduler in {new.name} has never been stepped, by epoch {now.epoch:,}.")


def _never_stepped(schedule: Schedule, rate: Rate, plan: Plan, epoch: int | None) -> Evidence | None:
    if not schedule.is_untouched or rate.changes or schedule.interval or schedule.starts_late:
        return None
    epochs = rate.steps / plan.steps_per_epoch if plan.steps_per_epoch else None
    if epochs is None and not schedule.position:  # It has not moved in the epochs before a resume either.
        epochs = epoch
    needed_epochs = min(_MIN_IDLE_SHARE * (plan.epochs or math.inf), _IDLE_EPOCHS_WITHOUT_PLAN)
    is_overdue = epochs is not None and epochs >= max(needed_epochs, _MIN_IDLE_EPOCHS)
    if not is_overdue and not (_counts_in_steps(schedule, plan) and rate.steps >= _IDLE_STEPS):
        return None
    return Evidence(
        f"{schedule.name} has not been stepped in {counted(rate.steps, 'optimizer step')}, so the learning "
        f"rate has stayed at {rate.latest:.3g}."
    )


def _counts_in_steps(schedule: Schedule, plan: Plan) -> bool:
    """Whether its lengths make sense only as numbers of steps."""
    if plan.steps_per_epoch is not None and plan.steps_per_epoch < _MIN_STEPS_PER_EPOCH:
        return False
    longest_in_epochs = _LONGEST_WARM_UP_IN_EPOCHS
    if plan.epochs:
        longest_in_epochs = max(plan.epochs, _LONGEST_WARM_UP_OF_A_TRIAL)
    return (schedule.warm_up or 0) > longest_in_epochs or _is_same_length(schedule.length, plan.steps)


def _is_same_length(first: int | None, second: int | None) -> bool:
    return bool(first and second and abs(first - second) <= max(1, _SAME_LENGTH * second))


def _too_slow(schedule: Schedule, rate: Rate, plan: Plan) -> Evidence | None:
    ticks = schedule.ticks
    if ticks is None or rate.steps < _MIN_STEPS_PER_EPOCH * (ticks + 1):
        return None
    if schedule.interval == "epoch":
        opening = f"{schedule.name} is stepped once per epoch"
    elif schedule.interval is None and ticks > 0:
        opening = (
            f"{schedule.name} has been stepped {counted(ticks, 'time')} in {rate.steps:,} optimizer steps"
        )
    else:
        return None

    if _counts_in_steps(schedule, plan):
        if schedule.length:
            length = f"it is made for {schedule.length:,} steps"
        else:
            length = f"its warm-up takes {schedule.warm_up:,} steps"
        run = f", in a run of {counted(plan.epochs, 'epoch')}" if plan.epochs else ""
        return Evidence(f"{opening}, though {length}{run}.", advice=_STEP_PER_STEP)
    if _never_warms_up(schedule, rate, plan, plan.epochs):
        message = (
            f"{opening}, and is still warming up after {rate.steps:,} of the run's {plan.steps:,} steps. The "
            f"rate is {rate.latest:.3g}, and its base {schedule.base_rate:.3g}."
        )
        return Evidence(message, advice=_STEP_PER_STEP)
    return None


def _never_warms_up(schedule: Schedule, rate: Rate, plan: Plan, all_ticks: int | None) -> bool:
    """A schedule that is a function of the user's own declares no lengths, and shows only by its course."""
    if not plan.steps or not schedule.base_rate or schedule.position != schedule.ticks:
        return False
    has_only_risen = rate.rises == rate.changes >= max((schedule.ticks or 0) - 1, 1)
    is_late = rate.steps >= _LONGEST_WARM_UP_SHARE * plan.steps
    if not has_only_risen or not is_late:
        return False
    rise_per_tick = (rate.latest - rate.first) / rate.rises
    ticks = all_ticks or (rate.rises + 1) * plan.steps / rate.steps
    return rate.first + rise_per_tick * ticks < _LOW_SHARE * schedule.base_rate


def _outlasts_run(schedule: Schedule, rate: Rate, plan: Plan) -> Evidence | None:
    if (plan.steps or 0) < _LONGEST_TRIAL or (schedule.ticks or 0) + 1 < rate.steps:
        return None
    if not _never_warms_up(schedule, rate, plan, plan.steps):
        return None
    message = (
        f"The warm-up of {schedule.name} is far longer than the run. After {rate.steps:,} of its "
        f"{plan.steps:,} steps the rate is {rate.latest:.3g}, and its base {schedule.base_rate:.3g}."
    )
    return Evidence(message, advice=_SHORTEN_WARM_UP)


def _stepped_several_times(
    schedule: Schedule, rate: Rate, plan: Plan, progress: float | None
) -> Evidence | None:
    if not schedule.ticks or not schedule.position or not schedule.length or rate.steps < _MIN_PACE_STEPS:
        return None
    if schedule.ticks < _MIN_TICKS_PER_STEP * rate.steps:
        return None
    # A schedule that was stretched to make up for its pace keeps up with the run.
    share_done = schedule.position / schedule.length
    is_ahead = progress is not None and share_done > _MIN_TICKS_PER_STEP * progress
    has_overrun = share_done > 1 + _SAME_LENGTH
    if not has_overrun and not (is_ahead and _is_same_length(schedule.length, plan.steps)):
        return None
    pace = round(schedule.ticks / rate.steps)
    message = (
        f"{schedule.name} is stepped about {pace:,} times for each optimizer step, so its "
        f"{schedule.length:,} steps last for only {schedule.length // pace:,} of those."
    )
    return Evidence(message, advice=_STEP_ONCE)


def _too_fast(schedule: Schedule, rate: Rate, plan: Plan) -> Evidence | None:
    if schedule.ticks is None or schedule.position is None:
        return None
    keeps_step = rate.steps >= _MIN_PACE_STEPS and schedule.ticks + 1 >= rate.steps
    if schedule.interval != "step" and not keeps_step:
        return None
    opening = f"{schedule.name} is stepped at every optimizer step"

    if end := _end_in_epochs(schedule, plan):
        message = (
            f"{opening}, so it has run its course after {end:,} of the run's {plan.steps:,} steps. That "
            f"length fits the run's {plan.epochs:,} epochs."
        )
        return Evidence(message, advice=_STEP_PER_EPOCH)
    living_steps = rate.steps - rate.dead_steps
    saw_it_begin = schedule.position <= schedule.ticks + 1
    has_died_early = saw_it_begin and 2 * living_steps < (plan.steps or rate.steps)
    if has_died_early and rate.dead_steps >= max(_MIN_DEAD_SHARE * rate.steps, _MIN_PACE_STEPS):
        message = (
            f"{opening}, and had taken the learning rate from {rate.peak:.3g} to next to nothing after "
            f"{counted(living_steps, 'step')}."
        )
        return Evidence(message, advice=_STEP_PER_EPOCH)
    return None


def _end_in_epochs(schedule: Schedule, plan: Plan) -> int | None:
    """Where the schedule ends, if that fits the run's number of epochs."""
    if not plan.epochs or (plan.steps_per_epoch or 0) < _MIN_STEPS_PER_EPOCH:
        return None
    if schedule.last_milestone and plan.epochs / 2 <= schedule.last_milestone <= plan.epochs:
        return schedule.last_milestone
    # A cycle of one epoch is a schedule that people do choose.
    if _is_same_length(schedule.length, plan.epochs) and schedule.length != plan.steps_per_epoch:
        return schedule.length
    return None


def _wrong_direction(schedule: Schedule, view: View) -> Evidence | None:
    name = schedule.metric or _metric_with_value(schedule.best, view)
    metric = view.snapshot.metrics.get(name or "")
    if name is None or metric is None or schedule.mode is None:
        return None
    opening = f"{schedule.name} follows {name} with mode='{schedule.mode}'"
    if metric.mode and metric.mode != schedule.mode:
        message = (
            f"{opening}, while the run picks its best save or stops by the same metric with "
            f"mode='{metric.mode}'. One of the two is wrong."
        )
        return Evidence(message, advice=_MATCH_MODE)
    if direction_of(name) not in (None, schedule.mode) and (metric.value or 0.0) > 0:
        better = "lower" if schedule.mode == "max" else "higher"
        return Evidence(f"{opening}, though {better} is better.", advice=_MATCH_MODE)
    return None


def _metric_with_value(value: float | None, view: View) -> str | None:
    """A scheduler that the user's code steps shows its metric only by the best value that it has seen."""
    for name, course in view.past.metrics.items():
        if value and any(math.isclose(value, logged, rel_tol=_SAME_VALUE) for _, logged in course):
            return name
    return None


def _flattened_rates(setup: Setup) -> Iterator[Evidence]:
    for rate in filter(None, setup.rates):
        if rate.flattened and rate.flattened >= _OWN_RATE and rate.steps >= _MIN_PACE_STEPS and rate.peak:
            message = (
                f"The parameter groups were set up with rates that differ {rate.flattened:.3g}×, but every "
                "step has given all of them the same rate."
            )
            yield Evidence(message, advice=_SCALE_GROUPS)
