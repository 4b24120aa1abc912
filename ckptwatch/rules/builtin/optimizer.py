"""Rules on the optimizer's state."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptwatch.rules.base import Evidence, NameSource, Rule, View, option
from ckptwatch.rules.builtin.values import SECOND_MOMENTS
from ckptwatch.schema.findings import DAMAGE_RULES
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.steps import StepSummary
from ckptwatch.schema.tables import ABSENT, OptimizerState, OptimizerTable, is_among, names_where

_SEEN_SHARE = 0.2
"""A counter that has seen under this share of an interval's steps shows too little of its pace."""
_PILING_SAVES = 3
"""Moments that pile up grow slowly, so they are held against those of so many saves before."""
_DECAY_MARGIN = 0.7
"""A second moment under this share of what its decay leaves cannot be explained by rounding."""
_UNDERFLOW = 1e-30
"""Near this, a second moment loses its precision in float32."""
_KEPT_UP = 0.9
_FEWEST_STEPS = 10
"""A counter has kept up with the run if it has counted that share of its steps, and at least so many."""
_PILE_UP = 200.0
_COHERENT = 0.8
"""Uncleared gradients grow the moments so many times within three saves, and give them this mean over RMS."""

_RUINED_MOMENTS = (
    "One huge gradient has inflated the second moments, so these tensors will hardly move for thousands of "
    "steps. Resume from before it, with gradient clipping."
)


@dataclass
class OptimizerReset(Rule):
    """The optimizer has forgotten its past: a counter restarted, or a moment fell faster than it decays."""

    name = "optimizer-reset"
    can_be_planned = True
    names_from = NameSource.OPTIMIZER
    advice = (
        "The optimizer was rebuilt, or a resume did not restore its state, so the next updates are too "
        "large. Load the optimizer's state too."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        now = view.snapshot
        earlier = _saves_with_optimizer(view)
        if now.optimizer_state is None or not earlier:
            return
        then = earlier[-1]
        old_states = then.optimizer_state
        if not old_states:
            return
        if not now.optimizer_state:
            message = f"The optimizer's state is empty, though at step {then.step} it was not."
            yield Evidence(message, list(old_states))
        states = now.optimizer_state
        # An absent row reads as the last one below, and `is_shared` leaves out what follows from that.
        old_rows = old_states.rows_of(states.names)
        is_shared = (old_rows != ABSENT) & ~is_among(states.names, view.context.merged)

        def alike(mask: np.ndarray) -> Iterator[tuple[str, OptimizerState, OptimizerState]]:
            for name in names_where(states.names, mask):
                if _shapes(old_states[name]) == _shapes(states[name]):
                    yield name, old_states[name], states[name]

        # A counter also lags where a layer is frozen or unused for a while, so a lag counts only if all do.
        all_lag = all(_lags(old, new, then, now) for _, old, new in alike(is_shared))
        decay_rates = _decay_rates(now, states)
        with np.errstate(all="ignore"):
            steps = np.array(states.steps, float) - np.array(old_states.steps, float)[old_rows]
            least = _DECAY_MARGIN * _second_moments(old_states)[old_rows] * decay_rates**steps
        has_fallen = (least > np.maximum(_second_moments(states), _UNDERFLOW)) & (decay_rates > 0)
        is_counted = is_shared & ~np.isnan(steps)
        has_restarted = all_lag | (steps < 0)
        for name, old, new in alike(is_counted & has_restarted):
            message = (
                f"The optimizer's step counter for {name} reads {new.step:,.0f}, "
                f"after {old.step:,.0f} at step {then.step}."
            )
            yield Evidence(message, name, score=1)
        for name, old, new in alike(is_counted & has_fallen & ~has_restarted):
            message = (
                f"The optimizer's second moment for {name} fell from {_second_moment(old):.3g} to "
                f"{_second_moment(new):.3g}, faster than it can decay."
            )
            yield Evidence(message, name)


def _lags(old: OptimizerState, new: OptimizerState, then: Snapshot, now: Snapshot) -> bool:
    """Whether a counter that kept up with the run so far has counted no more than the steps since."""
    old_group = then.groups.get(old.group or "")
    new_group = now.groups.get(new.group or "")
    start = then.step
    end = now.step
    if old_group and new_group and old_group.steps is not None and new_group.steps is not None:
        start = old_group.steps
        end = new_group.steps
    if start is None or end is None or old.step is None or new.step is None:
        return False
    had_kept_up = old.step >= max(_KEPT_UP * start, _SEEN_SHARE * (end - start), _FEWEST_STEPS)
    return had_kept_up and 0 < new.step <= end - start


@dataclass
class RunawayMoments(Rule):
    """Gradients pile up, because `zero_grad` never runs, or the optimizer's moments have exploded.

    During training, ckptwatch sees whether gradients are cleared. In files, the sign is that Adam's moments
    keep growing in one direction. Gradients that grow while the loss improves pass.
    """

    name = "runaway-moments"
    names_from = NameSource.OPTIMIZER
    advice = (
        "Gradients are piling up or exploding. Check that zero_grad() runs before every backward pass, "
        "then the scale of the loss and of the data."
    )
    advice_by_cause = (_RUINED_MOMENTS,)
    shares_tensors = True
    needs_weights = False
    factor: float = option(1e4, "A tensor's mean square gradient over the largest that any had recently.")
    min_steps: int = option(3, "For how many steps in a row gradients must have gone uncleared.")

    def check(self, view: View) -> Iterator[Evidence]:
        now = view.snapshot
        for key, group in now.groups.items():
            if (group.uncleared or 0) >= self.min_steps:
                parameters = now.parameters.items() if now.parameters else ()
                names = [name for name, each in parameters if each.group == key and each.has_grad]
                message = f"zero_grad() has not run for {group.uncleared:,} steps, so the gradients add up."
                yield Evidence(message, names)
        if any(group.uncleared for group in now.groups.values()):
            return
        earlier = _saves_with_optimizer(view)
        if now.steps:
            yield from self._find_ruined_moments(now, now.steps)
        elif earlier and not view.before & DAMAGE_RULES and not _has_improved(view):
            yield from list(self._find_explosions(now, earlier)) or _find_pile_up(now, earlier)

    def _find_ruined_moments(self, now: Snapshot, steps: StepSummary) -> Iterator[Evidence]:
        """After a spike, Adam divides each ordinary gradient by the memory of the huge one."""
        spikes = [each for each in steps.incidents if each.kind == "spike" and each.applied]
        norms = [each.grad_norm for each in steps.stretches if each.grad_norm]
        if not spikes or not norms:
            return
        # Each tensor is held against the whole model's norm, so that one with tiny gradients passes.
        usual = max(statistics.median(norms), norms[-1])
        for name, mean_square in _mean_square_gradients(now).items():
            squared_norm = mean_square * now.tensors[name].numel if name in now.tensors else 0.0
            if squared_norm > self.factor * usual**2:
                message = (
                    f"Since the spike at step {spikes[-1].step:,}, the optimizer remembers a gradient norm "
                    f"of {math.sqrt(squared_norm):.3g} for {name}. The model's usual norm is {usual:.3g}."
                )
                yield Evidence(message, name, mean_square, advice=_RUINED_MOMENTS)

    def _find_explosions(self, now: Snapshot, earlier: list[Snapshot]) -> Iterator[Evidence]:
        recent: list[float] = []
        for save in earlier:
            recent.extend(_mean_square_gradients(save).values())
        largest = max(recent, default=0.0)
        for name, mean_square in _mean_square_gradients(now).items():
            if mean_square > self.factor * largest > 0:
                message = (
                    f"The optimizer remembers gradients of about {math.sqrt(mean_square):.3g} for {name}. "
                    f"Before, no tensor's were above {math.sqrt(largest):.3g}."
                )
                yield Evidence(message, name, mean_square)


def _find_pile_up(now: Snapshot, earlier: list[Snapshot]) -> Iterator[Evidence]:
    """Look in the moments for gradients that are never cleared, where training was not watched."""
    if len(earlier) < 2 or any(save.loss for save in earlier):
        return
    before = _mean_square_gradients(earlier[-_PILING_SAVES:][0])
    after = _mean_square_gradients(now)
    growths = {name: after[name] / before[name] for name in after if before.get(name)}
    growth = statistics.median_low(growths.values() or [0.0])
    if growth > _PILE_UP and min(_gradient_coherence(now), _gradient_coherence(earlier[-1])) > _COHERENT:
        message = f"The optimizer's moments have grown {growth:.3g}×, and keep pointing the same way."
        yield Evidence(message, sorted(growths, key=lambda name: -growths[name]))


def _gradient_coherence(save: Snapshot) -> float:
    """The typical gradient's mean over its RMS. It is near 1 for a sum of gradients, which hardly changes."""
    mean_squares = _mean_square_gradients(save)
    ratios = []
    for name, state in (save.optimizer_state or {}).items():
        if "exp_avg" in state.slots and mean_squares[name] > 0:
            ratios.append(state.slots["exp_avg"].rms / math.sqrt(mean_squares[name]))
    return statistics.median_low(ratios or [0.0])


def _has_improved(view: View) -> bool:
    """Whether the loss has fallen. Gradients also grow when a model leaves a plateau, which is no fault."""
    losses = [save.loss.value for save in view.past.saves if save.loss and save.loss.value is not None]
    loss = view.snapshot.loss
    if not losses or loss is None or loss.value is None:
        return False
    return 0 <= loss.value < min(losses) or loss.value < min(0, losses[0])


def _saves_with_optimizer(view: View) -> list[Snapshot]:
    return [save for save in view.past.saves if save.optimizer_state is not None]


def _shapes(state: OptimizerState) -> list[tuple[int, ...]]:
    return [stats.shape for stats in state.slots.values()]


def _second_moment(state: OptimizerState) -> float | None:
    """The mean of the second moment, if the optimizer has one."""
    for slot in SECOND_MOMENTS:
        if slot in state.slots:
            return state.slots[slot].mean
    return None


def _second_moments(states: OptimizerTable) -> np.ndarray:
    """The same for each parameter, with NaN for None."""
    return states.by_parameter(SECOND_MOMENTS, states.slots["mean"])


def _decay_rates(save: Snapshot, states: OptimizerTable) -> np.ndarray:
    """The decay of each parameter's second moment, or 0 if it is not known."""
    rates = {key: group.beta2 for key, group in save.groups.items()}
    return np.array([rates.get(key or "") or 0.0 for key in states.groups])


def _mean_square_gradients(save: Snapshot) -> dict[str, float]:
    """Each parameter's mean square gradient, as the optimizer remembers it."""
    states = save.optimizer_state
    if not states:
        return {}
    steps = np.array([step or math.inf for step in states.steps])
    momentum = states.by_parameter(["momentum_buffer"], states.slots.rms)
    with np.errstate(all="ignore"):
        by_adam = _second_moments(states) / (1 - _decay_rates(save, states) ** steps)  # Its bias correction.
        by_momentum = np.where(np.isnan(momentum), 0.0, momentum * momentum)
    return dict(zip(states, np.where(np.isnan(by_adam), by_momentum, by_adam).tolist(), strict=True))
