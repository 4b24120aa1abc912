"""Find the passes of one rank that went wrong, and tell where each began."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptwatch.monitor.steps.records import BatchValues, PassValues
from ckptwatch.monitor.steps.spikes import Spike, SpikeDetector
from ckptwatch.schema.incidents import IncidentKind, Phase
from ckptwatch.util.names import module_of, unwrapped
from ckptwatch.util.text import listing

EPISODE_GAP = 8
"""A bad step that follows another within so many steps is its aftermath, unless that one was skipped."""
_LASTING = 8
"""After so many spikes in a row have reached the weights, their level is the run's new normal."""
_RATE_LEAP = 5.0
"""A rate that is so many times its earlier peak has leapt. A warm-up doubles it at the most."""
_RATE_SETTLED = 3
"""A warm-up may begin at any tiny rate, so the first few updates set no peak that can be leapt."""
_RATE_MEMORY = 24
"""For so many steps after a leap, it is taken for the cause of a bad step."""
_MEMORIES = 64
"""For so many of the latest saves it is kept what was usual then."""
_SCALE_LEAP = 8.0
"""An input field that is so many times its largest scale so far is taken for the cause of a bad step."""


@dataclass
class Sighting:
    """What one rank saw of an incident."""

    number: int
    """The tracer's number of the batch in which it began."""
    step: int
    epoch: int | None
    batch: int | None
    phase: Phase
    kind: IncidentKind
    message: str
    applied: bool | None
    layer: str | None = None
    batch_file: str | None = None
    had_broken_weights: bool = False
    """Whether the weights were found to hold NaN or Inf before the batch."""


class _RateLeap(NamedTuple):
    at: PassValues
    peak: float
    rate: float


class IncidentFinder:
    """Gets every pass in order.

    Args:
        names: Each column's parameter.
        first_uses: For each column, when the forward pass first uses it, as far as that is known.
        may_hide_scaler: Whether the loop may have a GradScaler that ckptwatch was not told of.
    """

    def __init__(self, names: list[str], first_uses: dict[int, int], may_hide_scaler: bool) -> None:
        self.is_change_planned = False
        """While this is set, nothing counts as a spike."""
        self._names = names
        self._first_uses = first_uses
        self.may_hide_scaler = may_hide_scaler
        self._spikes = SpikeDetector()
        self._seen_columns = np.zeros(0, bool)
        self._all_are_seen = False
        self._first_overflow: tuple[BatchValues, PassValues] | None = None
        """The first of an unbroken series of passes with a finite loss and a gradient that is not."""
        self._last_bad_step: dict[IncidentKind, int] = {}
        self._spikes_in_a_row = 0
        self._lone_spike: PassValues | None = None
        """The pass before, if it spiked after a sound one and neither inputs nor rate explain that."""
        self._previous: PassValues | None = None
        self._peak_rates: dict[tuple[int, int], tuple[float, int]] = {}
        """For each optimizer and group, the highest rate so far and the number of updates."""
        self._leap: _RateLeap | None = None
        self._memories: dict[int, tuple[SpikeDetector, dict[tuple[int, int], tuple[float, int]]]] = {}
        self._largest_scales: dict[str, float] = {}
        self._masks: set[str] = set()
        """The fields that have held NaN or Inf in a sound pass, as masks and missing labels do."""

    def inspect(self, batch: BatchValues, one: PassValues, is_guarded: bool) -> Sighting | None:
        """What began at this pass, if anything did. `is_guarded` says that a bad pass will be dropped."""
        previous = self._previous
        self._previous = one
        if one.is_finite:
            self._first_overflow = None
            return self._inspect_finite(batch, one, is_guarded)
        if _is_mean_of_nothing(one, previous) and not self._broken_input(batch):
            return None
        if math.isfinite(one.loss or 0.0):
            self._first_overflow = self._first_overflow or (batch, one)
            if self._is_routine_overflow(one):
                return None
            batch, first = self._first_overflow
            if is_guarded:  # The gradients will be dropped, so the next pass begins afresh.
                self._first_overflow = None
            return self._unless_aftermath(self._non_finite(batch, first, one, is_guarded), one, is_guarded)
        return self._unless_aftermath(self._non_finite(batch, one, one, is_guarded), one, is_guarded)

    def note_updates(self, one: PassValues) -> None:
        """Call this after `inspect`, once the pass's updates are known."""
        for update in one.updates:
            for group, rate in enumerate(update.rates):
                peak, count = self._peak_rates.get((update.optimizer, group), (0.0, 0))
                has_leapt = peak > 0 and count >= _RATE_SETTLED and not rate < _RATE_LEAP * peak
                if has_leapt and not self._recent_leap(one):
                    self._leap = _RateLeap(one, peak, rate)
                self._peak_rates[update.optimizer, group] = (max(peak, rate), count + 1)

    def _is_routine_overflow(self, one: PassValues) -> bool:
        """Whether a GradScaler deals with this gradient. Once its scale is down to 1, scaling is no cause."""
        if one.scale is not None:
            return one.scale > 1
        return one.has_scaler or (self.may_hide_scaler and not one.updates)

    def restart(self) -> None:
        """A planned change has been made, so the earlier values are no measure of a spike."""
        self.is_change_planned = False
        self._spikes = SpikeDetector()
        self._largest_scales = {}

    def remember(self, step: int) -> None:
        """Keep what is usual at this save, for `go_back_to`."""
        self._memories[step] = (copy.deepcopy(self._spikes), dict(self._peak_rates))
        if len(self._memories) > _MEMORIES:
            del self._memories[min(self._memories)]

    def go_back_to(self, step: int) -> None:
        """The save at that step has been restored, so the next bad step is a new incident."""
        if step in self._memories:
            self._spikes, self._peak_rates = copy.deepcopy(self._memories[step])
        self._first_overflow = None
        self._lone_spike = None
        self._last_bad_step.clear()
        self._leap = None

    def _inspect_finite(self, batch: BatchValues, one: PassValues, is_guarded: bool) -> Sighting | None:
        if self._has_new_gradients(one):
            self._spikes.restart_gradients()
        spike = self._spikes.check(one.loss, one.norm, self._recent_leap(one) is not None)
        if self.is_change_planned:
            spike = None
        self._spikes_in_a_row = self._spikes_in_a_row + 1 if spike else 0
        if self._lone_spike and not spike:
            self._spikes.add_hard_batch(self._lone_spike.loss, self._lone_spike.norm)
        self._lone_spike = None
        sighting = None
        if spike:
            sighting = self._spike(batch, one, spike, is_guarded)
            if self._spikes_in_a_row == 1 and sighting.phase in ("forward", "backward"):
                self._lone_spike = one
            sighting = self._unless_aftermath(sighting, one, is_guarded)
        if not spike or (self._spikes_in_a_row >= _LASTING and not is_guarded):
            self._spikes.add(one.loss, one.norm)
            self._note_sound_inputs(batch)
        return sighting

    def _has_new_gradients(self, one: PassValues) -> bool:
        """Whether a parameter has a gradient other than zero for the first time."""
        if len(self._seen_columns) != len(one.norms):
            added = len(one.norms) - len(self._seen_columns)
            self._seen_columns = np.append(self._seen_columns, np.zeros(added, bool))
            self._all_are_seen = False
        if self._all_are_seen:
            return False
        is_new = (one.norms > 0) & ~self._seen_columns
        if not is_new.any():
            return False
        self._seen_columns |= is_new
        self._all_are_seen = bool(self._seen_columns.all())
        return True

    def _note_sound_inputs(self, batch: BatchValues) -> None:
        for name, scale in batch.scales.items():
            if not math.isfinite(scale):
                self._masks.add(name)
            elif scale > self._largest_scales.get(name, 0.0):
                self._largest_scales[name] = scale

    def _unless_aftermath(self, sighting: Sighting, one: PassValues, is_guarded: bool) -> Sighting | None:
        """A spike may turn into NaN, which is news. Otherwise one episode is one incident."""
        if is_guarded:
            return sighting
        earlier = [self._last_bad_step.get(kind) for kind in ("non-finite", sighting.kind)]
        self._last_bad_step[sighting.kind] = one.step
        if sighting.applied is False and sighting.phase == "input":  # The weights are sound, so it is new.
            return sighting
        if any(step is not None and 0 <= one.step - step <= EPISODE_GAP for step in earlier):
            return None
        return sighting

    def _non_finite(
        self, batch: BatchValues, one: PassValues, last: PassValues, is_guarded: bool
    ) -> Sighting:
        """`one` is the pass at which it began, and `last` the one at which it is noticed."""
        applied = _reaches_weights(last, is_guarded or last.has_scaler)
        has_bad_loss = one.loss is not None and not math.isfinite(one.loss)
        effect = (
            f"the loss was {_word(one.loss)}" if has_bad_loss else f"the gradient norm was {_word(one.norm)}"
        )
        if cause := self._broken_input(batch) or self._oversized_input(batch):
            return _sighting(one, "input", "non-finite", f"{cause}, and {effect}.", applied)
        if leap := self._take_leap(one):
            return _leap_sighting(leap, one, "non-finite", effect)
        if has_bad_loss:
            remark = ", although the batch held no NaN or Inf" if self._is_all_finite(batch) else ""
            return _sighting(one, "forward", "non-finite", f"In the forward pass {effect}{remark}.", applied)

        columns = np.flatnonzero(~np.isfinite(one.norms)).tolist()
        message = f"In the backward pass {effect}"
        if one.loss is not None:
            message += f", although the loss was {one.loss:.4g}"
        sighting = _sighting(one, "backward", "non-finite", f"{message}.", applied)
        sighting.layer = self._nearest_to_output(columns)
        if sighting.layer:
            sighting.message += (
                f" Of the modules with such a gradient, {sighting.layer} is nearest the output."
            )
        return sighting

    def _spike(self, batch: BatchValues, one: PassValues, spike: Spike, is_guarded: bool) -> Sighting:
        effects = []
        if spike.loss_limit is not None:
            effects.append(f"the loss leapt to {one.loss:.3g} from at most {spike.loss_limit:.3g}")
        if spike.gradient_limit is not None:
            effects.append(
                f"the gradient norm leapt to {one.norm:.3g} from at most {spike.gradient_limit:.3g}"
            )
        effect = ", and ".join(effects)
        applied = _reaches_weights(one, is_guarded)
        if cause := self._oversized_input(batch):
            return _sighting(one, "input", "spike", f"{cause}, and {effect}.", applied)
        if leap := self._take_leap(one):
            return _leap_sighting(leap, one, "spike", effect)
        if spike.loss_limit is not None or spike.gradient_limit is None:
            return _sighting(one, "forward", "spike", f"In the forward pass {effect}.", applied)

        sighting = _sighting(one, "backward", "spike", f"In the backward pass {effect}.", applied)
        # Where a spike passes through several modules, their sizes don't tell in which it began.
        modules = {
            module_of(self._names[column]) for column in np.flatnonzero(one.norms > spike.gradient_limit)
        }
        if len(modules) == 1 and (layer := unwrapped(modules.pop())):
            sighting.layer = layer
            sighting.message += f" Only the gradient of {layer} did."
        return sighting

    def _recent_leap(self, one: PassValues) -> _RateLeap | None:
        if self._leap and 0 <= one.step - self._leap.at.step <= _RATE_MEMORY:
            return self._leap
        return None

    def _take_leap(self, one: PassValues) -> _RateLeap | None:
        """A leap is the cause of the first bad step after it, and is told only once."""
        leap = self._recent_leap(one)
        self._leap = None
        return leap

    def _is_all_finite(self, batch: BatchValues) -> bool:
        values = batch.fingerprints.values()
        return bool(values) and all(np.isfinite(fingerprint).all() for fingerprint in values)

    def _broken_input(self, batch: BatchValues) -> str | None:
        for field in batch.batch.fields:
            samples = np.flatnonzero(~np.isfinite(batch.fingerprints[field.name])).tolist()
            if not samples or field.name in self._masks:
                continue
            if not field.has_samples:
                return f"{field.name} held NaN or Inf"
            noun = "sample" if len(samples) == 1 else "samples"
            return f"{field.name} held NaN or Inf in {noun} {listing(list(map(str, samples)))}"
        return None

    def _oversized_input(self, batch: BatchValues) -> str | None:
        for field in batch.batch.fields:
            largest = self._largest_scales.get(field.name)
            scale = batch.scales.get(field.name, 0.0)
            if not largest or not scale > _SCALE_LEAP * largest or field.name in self._masks:
                continue
            cause = f"{field.name} had a root mean square of {scale:.3g} instead of at most {largest:.3g}"
            sizes = np.abs(batch.fingerprints[field.name])
            if field.has_samples and sizes.max() > sizes.sum() * 0.9 and len(sizes) > 2:
                cause += f", because of sample {sizes.argmax()}"
            return cause
        return None

    def _nearest_to_output(self, columns: list[int]) -> str | None:
        """The module that the forward pass reached last. None unless the order of those is known."""
        if len({module_of(self._names[column]) for column in columns}) > 1:
            if not all(column in self._first_uses for column in columns):
                return None
            last_use = max(self._first_uses[column] for column in columns)
            columns = [column for column in columns if self._first_uses[column] == last_use]
        modules = {module_of(self._names[column]) for column in columns}
        if len(modules) != 1:
            return None
        return unwrapped(modules.pop()) or None


def _is_mean_of_nothing(one: PassValues, previous: PassValues | None) -> bool:
    """Whether a NaN loss has added nothing to the gradients, as when all of a batch's labels are ignored."""
    if not math.isnan(one.loss or 0.0) or one.norm is None or not math.isfinite(one.norm):
        return False
    is_accumulated = previous is not None and previous.step == one.step and previous.norm == one.norm
    return one.norm == 0 or is_accumulated


def _reaches_weights(one: PassValues, is_dropped: bool) -> bool | None:
    if is_dropped:
        return False
    if one.updates or one.batch.is_accumulating:
        return one.norm is not None or None
    return None


def _sighting(one: PassValues, phase: Phase, kind: IncidentKind, text: str, applied: bool | None) -> Sighting:
    batch = one.batch
    return Sighting(batch.number, one.step, batch.epoch, batch.index, phase, kind, text, applied)


def _leap_sighting(leap: _RateLeap, one: PassValues, kind: IncidentKind, effect: str) -> Sighting:
    message = (
        f"The learning rate leapt to {leap.rate:.3g} from at most {leap.peak:.3g}. "
        f"At step {one.step:,} {effect}."
    )
    return _sighting(leap.at, "update", kind, message, applied=True)


def _word(value: float | None) -> str:
    return "NaN" if value is None or math.isnan(value) else "infinite"
