"""Rules on the size of weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckptwatch.findings import Severity
from ckptwatch.names import leaf_of
from ckptwatch.rules.base import Evidence, Rule, View, option, share
from ckptwatch.stats import TensorStats

BROKEN = ("non-finite", "damaged-file")


@dataclass
class WeightExplosion(Rule):
    """A weight's RMS has grown a hundredfold over the last few saves, or is absurd in itself.

    Growth by the square root of `factor` since the last save is a warning. Tensors that start near zero,
    such as biases and LoRA's B, are measured against the model's typical matrix.
    """

    name = "weight-explosion"
    advice = (
        "Training has diverged, or something rescaled these weights. Resume from the last good save with "
        "a lower learning rate or with gradient clipping."
    )
    severity: str = "error"
    factor: float = option(100.0, "The growth in RMS that is an error.")
    max_rms: float = option(1e4, "The RMS that no weight matrix may have, even with no past to compare with.")

    def check(self, view: View) -> Iterator[Evidence]:
        if "non-finite" in view.found and len(view.found["non-finite"]) > len(view.snapshot.weights) / 4:
            return
        for name, stats in view.snapshot.weights.items():
            if stats.rms > self.max_rms and stats.is_matrix and "weight" in leaf_of(name):
                yield Evidence(f"{name} has an RMS of {stats.rms:.3g}.", name)
        if view.interval is None:
            return
        typical, steps, earlier = view.interval.typical_rms, view.interval.steps, view.interval.start.step
        is_long = steps is not None and earlier is not None and steps > 3 * earlier
        for name, old, new in view.pairs:
            floor = typical / 2 if new.is_matrix else max(typical, 0.1 if new.numel >= 16 else 1.0)
            if new.rms < math.sqrt(self.factor) * floor:
                continue
            step, least = min(_sizes(view, name), key=lambda pair: pair[1])
            if new.rms > self.factor * max(least, floor):
                yield Evidence(_story(name, least, new, step), name, new.rms / max(least, floor))
            elif new.rms > math.sqrt(self.factor) * old.rms and not is_long:
                message = _story(name, old.rms, new, earlier)
                yield Evidence(message, name, new.rms / max(old.rms, floor), at_most="warning")


@dataclass
class WeightCollapse(Rule):
    """A matrix or a normalisation scale is all zero, or has shrunk a hundredfold over the last few saves.

    Shrinking by the square root of `factor`, since the last save or in most matrices, is a warning.
    Biases and pruned tensors may decay.
    """

    name = "weight-collapse"
    advice = (
        "Weight decay is too strong for this learning rate, or something overwrote these weights. "
        "Resume from the last good save."
    )
    severity: str = "error"
    factor: float = option(100.0, "The fall in RMS that is an error.")

    def check(self, view: View) -> Iterator[Evidence]:
        if view.interval is None:
            return
        root, typical, fading = math.sqrt(self.factor), view.interval.typical_rms, []
        for name, old, new in view.pairs:
            is_scale = abs(old.mean or 0) > 2 * (old.std or 0) and new.numel > 1 and "bias" not in name
            if is_pruned(view, name) or not old.rms:
                continue
            if not (new.is_matrix or is_scale):
                if not new.rms and old.rms > typical / 10 and new.numel > 1:
                    yield Evidence(_story(name, old.rms, new, None), name, at_most="warning")
                continue
            step, most = max(_sizes(view, name), key=lambda pair: pair[1])
            if new.rms * root >= most or most < typical / 1000:
                continue
            fall, is_sudden = most / (new.rms or 1e-300), new.rms * root < old.rms
            piece = Evidence(_story(name, most, new, step), name, fall, at_most=_level(fall > self.factor))
            if is_sudden and old.rms > typical / 1000:
                yield piece
            else:
                fading.append(piece)
        # Weight decay slowly erases a layer that the model has no use for, so a few may fade.
        if len(fading) > sum(new.is_matrix for _, _, new in view.pairs) / 2:
            yield from fading


@dataclass
class WeightsZeroed(Rule):
    """Part of a weight has become exactly zero.

    Pruning passes: through `torch.nn.utils.prune`, or wherever the zeroed values were the smallest ones.
    """

    name = "weights-zeroed"
    advice = (
        "Something overwrote part of these tensors, or a copy or a gather was incomplete. "
        "Resume from the save before this one."
    )
    min_fraction: float = option(0.05, "The share of a tensor's values that must have become zero.")

    def check(self, view: View) -> Iterator[Evidence]:
        for name, old, new in view.pairs:
            count = (new.zeros or 0) - (old.zeros or 0)
            if count < max(8, self.min_fraction * new.numel) or not old.rms or is_pruned(view, name):
                continue
            # Values that weight decay or pruning brought to zero had little weight before.
            fraction = count / new.numel
            if _least_energy(old, (new.zeros or 0) / new.numel) * 1.5 + 0.2 * fraction < _lost(
                old, new, view
            ):
                message = f"{share(fraction)} of {name} has become zero ({count:,} of {new.numel:,} values)."
                yield Evidence(message, name, fraction)


@dataclass
class RankCollapse(Rule):
    """A matrix's stable rank, ‖W‖²/σ², fell steeply: one direction is taking over.

    It needs `spectra: true` in the policy. A matrix that is still growing out of its random start passes.
    """

    name = "rank-collapse"
    advice = (
        "This often comes shortly before the loss diverges. Lower the learning rate, or add weight decay."
    )
    yields_to = (*BROKEN, "divergence", "weight-explosion")
    factor: float = option(4.0, "The fall in stable rank since the last save.")

    def check(self, view: View) -> Iterator[Evidence]:
        if len(view.past.saves) < 2:
            return
        earlier, baseline = (save.spectra for save in view.past.saves[-2:])
        for name, now in view.snapshot.spectra.items():
            if name not in baseline or name not in earlier or not now.stable_rank:
                continue
            before = baseline[name].stable_rank
            if before > self.factor * now.stable_rank and earlier[name].stable_rank < 2 * before:
                message = f"The stable rank of {name} fell from {before:.3g} to {now.stable_rank:.3g}."
                yield Evidence(message, name, before / now.stable_rank)


def is_pruned(view: View, name: str) -> bool:
    parameter = (view.snapshot.parameters or {}).get(name)
    return name.endswith("_orig") or bool(parameter and parameter.pruned)


def looks_pruned(old: TensorStats, new: TensorStats, distance: float) -> bool:
    """Whether a change emptied the small values and left the large: magnitude pruning, perhaps regrown."""
    if not old.rms or new.norm > 1.1 * old.norm or not 0.7 < new.abs_max / old.abs_max < 1.4:
        return False
    emptied = _share_within(new, old.rms / 4) - _share_within(old, old.rms / 4)
    return emptied > max(0.03, 1.25 * (distance / old.norm) ** 2, 1.1 * (1 - (new.norm / old.norm) ** 2))


def _lost(old: TensorStats, new: TensorStats, view: View) -> float:
    """The share of a tensor's energy that a change can have removed."""
    changed = (view.snapshot.changes.get(new.name, math.inf) / old.norm) ** 2
    grown = max(
        [1.0, *(now.norm / was.norm for _, was, now in view.pairs[:64] if was.is_matrix and was.norm)]
    )
    return min(changed, 1 - (new.norm / old.norm / min(grown, 1.1)) ** 2)


def _bins(stats: TensorStats) -> tuple[np.ndarray, np.ndarray]:
    """The magnitude at the middle of each bin, and the bin's share of the values."""
    if stats.histogram is None or stats.min is None or stats.max is None:
        return np.array([stats.rms]), np.ones(1)
    edges = np.linspace(stats.min, stats.max, len(stats.histogram) + 1)
    return np.abs(edges[:-1] / 2 + edges[1:] / 2), stats.histogram / stats.histogram.sum()


def _share_within(stats: TensorStats, limit: float) -> float:
    if stats.histogram is None or stats.min is None or stats.max is None:
        return 0.0
    edges = np.linspace(stats.min, stats.max, len(stats.histogram) + 1)
    low, high = np.interp([-limit, limit], edges, np.append(0, np.cumsum(stats.histogram)))
    return max(float(high - low), stats.zeros or 0) / stats.numel


def _least_energy(stats: TensorStats, fraction: float) -> float:
    """The share of a tensor's energy that lies in that fraction of its values nearest to zero."""
    magnitudes, shares = _bins(stats)
    order = np.argsort(magnitudes)
    energy = np.cumsum(shares[order] * (magnitudes[order] / stats.abs_max) ** 2)
    least = float(
        np.interp(fraction, np.append(0, np.cumsum(shares[order])), np.append(0, energy)) / energy[-1]
    )
    return min(least, fraction / 3)


def _sizes(view: View, name: str) -> Iterator[tuple[int | None, float]]:
    """The tensor's RMS at each remembered save."""
    for save in view.past.saves:
        stats = save.tensors.get(save.counterpart(name) or "")
        if stats and stats.scanned and stats.numel:
            yield save.step, stats.rms


def _story(name: str, before: float, new: TensorStats, step: int | None) -> str:
    since = "" if step is None else f" since step {step:,}"
    if not new.rms:
        return f"{name} is all zero; its RMS was {before:.3g}."
    return f"The RMS of {name} has gone from {before:.3g} to {new.rms:.3g}{since}."


def _level(is_proof: bool) -> Severity:
    return "error" if is_proof else "warning"
