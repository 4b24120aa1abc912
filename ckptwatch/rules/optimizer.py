"""Rules on the optimizer's state."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.values import SECOND_MOMENTS
from ckptwatch.snapshot import OptimizerState, Snapshot


@dataclass
class OptimizerReset(Rule):
    """The optimizer has forgotten its past: a step counter restarted, or a moment fell faster than it decays."""

    name = "optimizer-reset"
    advice = (
        "The optimizer was rebuilt, or a resume did not restore its state, so the next updates are too large. "
        "Resume with fit(ckpt_path=...) from a full save before this one."
    )
    yields_to = ("non-finite", "non-finite-optimizer", "structure-changed", "damaged-file")

    def check(self, view: View) -> Iterator[Evidence]:
        now, earlier = view.snapshot, _with_state(view)
        if now.optimizer_state is None or not earlier or not (states := earlier[-1].optimizer_state):
            return
        then = earlier[-1]
        if not now.optimizer_state:
            yield Evidence(f"The optimizer's state is empty; at step {then.step} it was not.", list(states))
        pairs = [
            (name, states[name], new)
            for name, new in now.optimizer_state.items()
            if name in states and _shapes(states[name]) == _shapes(new)
        ]
        # A counter also lags where a layer is frozen or unused for a while, so a lag counts only if all do.
        lagging = [_lags(old, new, then, now) for _, old, new in pairs]
        for name, old, new in pairs:
            if old.step is None or new.step is None:
                continue
            if new.step < old.step or all(lagging):
                message = f"The optimizer's step counter for {name} reads {new.step:,.0f}, "
                yield Evidence(message + f"after {old.step:,.0f} at step {then.step}.", name, 1)
            elif (was := _second_moment(old)) and (moment := _second_moment(new)) is not None:
                group = now.groups.get(new.group or "")
                if (
                    group
                    and group.beta2
                    and 0.7 * was * group.beta2 ** (new.step - old.step) > max(moment, 1e-30)
                ):
                    message = (
                        f"The optimizer's second moment for {name} fell from {was:.3g} to {moment:.3g}, "
                    )
                    yield Evidence(message + "faster than it can decay.", name)


def _lags(old: OptimizerState, new: OptimizerState, then: Snapshot, now: Snapshot) -> bool:
    """Whether a counter that kept up with the run so far has counted no more than the steps since."""
    groups = then.groups.get(old.group or ""), now.groups.get(new.group or "")
    start, end = (groups[0].steps, groups[1].steps) if groups[0] and groups[1] else (None, None)
    if start is None or end is None:
        start, end = then.step, now.step
    if start is None or end is None or old.step is None or new.step is None:
        return False
    return old.step >= max(0.9 * start, 0.2 * (end - start), 10) and 0 < new.step <= end - start


@dataclass
class RunawayMoments(Rule):
    """The gradients that the optimizer sees have grown steeply in most tensors, and the loss has not improved."""

    name = "runaway-moments"
    advice = (
        "Gradients are piling up or exploding. Check that zero_grad() runs before every backward pass, "
        "then the scale of the loss and of the data."
    )
    yields_to = ("non-finite", "non-finite-optimizer", "divergence", "weight-explosion", "optimizer-reset")
    factor: float = option(5.0, "The growth of the typical mean square gradient, over its recent maximum.")

    def check(self, view: View) -> Iterator[Evidence]:
        now, earlier = view.snapshot, _with_state(view)
        if not earlier or _has_improved(view):
            return
        growths = {}
        for name, state in (now.optimizer_state or {}).items():
            energy = _energy(now, state)
            past = [_energy(save, old) for save in earlier if (old := (save.optimizer_state or {}).get(name))]
            if energy and past and (reference := max(past[:-2] or past[:1])):
                # Momentum is one noisy gradient, where a second moment is the mean of hundreds.
                growths[name] = energy / reference / (1 if _second_moment(state) else 10)
        if growths and statistics.median_low(growths.values()) > self.factor:
            grown = sorted((n for n in growths if growths[n] > self.factor), key=lambda n: -growths[n])
            message = f"The optimizer's moments have run away in {len(grown):,} of {len(growths):,} tensors"
            yield Evidence(
                f"{message}, most of all in {grown[0]} ({growths[grown[0]]:.3g}× their past).", grown
            )


def _has_improved(view: View) -> bool:
    """Gradients also grow when a model leaves a plateau, but then its loss falls."""
    losses = [save.loss.value for save in view.past.saves if save.loss and save.loss.value is not None]
    loss = view.snapshot.loss
    if not losses or loss is None or loss.value is None:
        return False
    return loss.value < min(losses)


def _with_state(view: View) -> list[Snapshot]:
    return [save for save in view.past.saves if save.optimizer_state is not None]


def _shapes(state: OptimizerState) -> list[tuple[int, ...]]:
    return [stats.shape for stats in state.slots.values()]


def _second_moment(state: OptimizerState) -> float | None:
    return next((state.slots[slot].mean for slot in SECOND_MOMENTS if slot in state.slots), None)


def _energy(save: Snapshot, state: OptimizerState) -> float:
    """The mean square gradient, as the optimizer remembers it."""
    second, group = _second_moment(state), save.groups.get(state.group or "")
    if second is None:
        momentum = state.slots.get("momentum_buffer")
        return momentum.rms * momentum.rms if momentum else 0.0
    return second / (1 - group.beta2**state.step) if group and group.beta2 and state.step else second
