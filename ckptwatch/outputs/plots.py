"""The curves and histograms of a save, which TensorBoard, W&B and MLflow all get under the same tags."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ckptwatch.outputs.layers import Norms, evenly_spaced, norms_of, relative, representatives
from ckptwatch.outputs.tags import LayerTags
from ckptwatch.schema.findings import RANK, Report
from ckptwatch.schema.snapshot import Capture, Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import is_among
from ckptwatch.util.names import plain_name

if TYPE_CHECKING:
    from ckptwatch.history import History

FLOAT32_MAX = float(np.finfo(np.float32).max)
_TAGS_PER_FINDING = 4
"""How many of the worst layers in each finding get plots."""


class Plotter(Protocol):
    """Takes the plots of one save."""

    def scalar(self, tag: str, value: float | None) -> None: ...

    def histogram(self, tag: str, stats: TensorStats) -> None: ...


class Bins(NamedTuple):
    """A histogram with bins of equal width."""

    counts: list[int]
    edges: list[float]
    """There is one more than there are counts."""


def bins_of(stats: TensorStats) -> Bins | None:
    """Return the histogram of a tensor's finite values, unless it has none or they exceed float32."""
    low = stats.min
    high = stats.max
    if low is None or high is None or stats.histogram is None or stats.abs_max > FLOAT32_MAX:
        return None
    counts = [stats.numel - stats.non_finite]
    if low < high:
        # Merge the bins in pairs. TensorBoard draws only 30.
        counts = (stats.histogram[::2] + stats.histogram[1::2]).tolist()
    width = (high - low) / len(counts)
    lower_edges = [low + width * index for index in range(len(counts))]
    return Bins(counts, [*lower_edges, high])


def overview(report: Report) -> dict[str, float]:
    """Return a save's figures for the whole model, by tag. Figures that are not finite are left out.

    The verdict is 0 for ok, 1 for a warning, 2 for unchecked and 3 for an error.
    """
    severities = [finding.severity for finding in report.findings]
    figures = {
        "verdict": RANK[report.verdict],
        "errors": severities.count("error"),
        "warnings": severities.count("warning"),
        "non_finite": report.non_finite,
        "global_norm": report.global_norm,
        "global_change": report.global_change,
    }
    scalars = {}
    for name, value in figures.items():
        if value is not None and math.isfinite(value):
            scalars[f"ckptwatch/{name}"] = float(value)
    return scalars


def logger_step(report: Report) -> int:
    """Return the step under which a report's events line up with the user's metrics."""
    return report.step if report.logger_step is None else report.logger_step


class LayerPlots:
    """Follows a run, and plots a bounded number of its tensors and activations at each save.

    Args:
        max_layers: The number of tensors that get plots of their own. Half as many activations do.
        tags: Spells the layers' names for the destination.
    """

    def __init__(self, max_layers: int, tags: type[LayerTags] = LayerTags) -> None:
        self._tensor_tags = tags(max_layers)
        self._activation_tags = tags(max_layers // 2)
        self._norms: dict[str | None, Norms] = {}
        """The norms of the saves that may be the next one's baseline, by id."""
        self._baselines: dict[bool, set[str | None]] = {}
        """Their ids, by `Report.live`. Saves and live checks may each have a baseline of their own."""
        self._tensor_names: list[str] = []
        """The names in the latest save. The sample of tensors is chosen anew only when they change."""
        self._ever_non_finite: set[str] = set()
        """The tags of the tensors that have held NaN or Inf. Their count is plotted from then on."""

    def read_baseline(self, history: History, snapshot: Snapshot) -> None:
        """Read the norms of a save's baseline from the history, if `track` has not seen that one."""
        baseline = snapshot.baseline
        is_recorded = baseline in history.reports or baseline in history.live_checks
        if baseline and is_recorded and baseline not in self._norms:
            self._norms[baseline] = norms_of(history.snapshot(baseline, arrays=False))

    def baseline_norms(self, snapshot: Snapshot) -> Norms:
        """Return the norms that a save's changes are relative to."""
        return self._norms.get(snapshot.baseline, {})

    def track(self, report: Report, snapshot: Snapshot) -> None:
        """Update the tags and the norms with a new save."""
        self._assign_tags(report, snapshot)
        if snapshot.scanned:
            # The next baseline is this save or, if this one has errors, the same as now.
            self._baselines[report.live] = {snapshot.baseline, report.id}
            self._norms[report.id] = norms_of(snapshot)
            needed = set().union(*self._baselines.values())
            self._norms = {save: norms for save, norms in self._norms.items() if save in needed}

    def draw(self, plotter: Plotter, report: Report, snapshot: Snapshot) -> None:
        """Add the plots of every tensor and activation that has a tag."""
        baseline_norms = self.baseline_norms(snapshot)
        saved_names = {name: snapshot.counterpart(name) for name in self._tensor_tags.tags}
        plotted = dict(snapshot.tensors.where(is_among(snapshot.tensors.names, saved_names.values())).items())
        for name, tag in self._tensor_tags.tags.items():
            saved_name = saved_names[name]
            if saved_name is None:
                continue
            stats = plotted[saved_name]
            if not stats.scanned:
                continue
            change = relative(snapshot.changes.get(saved_name), baseline_norms.get(name))
            plotter.scalar(f"ckptwatch_change/{tag}", change)
            if stats.mean is not None:
                plotter.scalar(f"ckptwatch_rms/{tag}", stats.rms)
                plotter.scalar(f"ckptwatch_max_abs/{tag}", stats.abs_max)
            # Inf that no finding names is there by design, as in an attention mask.
            is_broken = stats.nan or (stats.inf and _is_named(saved_name, report))
            if is_broken or tag in self._ever_non_finite:
                self._ever_non_finite.add(tag)
                plotter.scalar(f"ckptwatch_non_finite/{tag}", stats.non_finite)
            plotter.histogram(f"ckptwatch_values/{tag}", stats)
            spectrum = snapshot.spectra.get(saved_name)
            if spectrum:
                plotter.scalar(f"ckptwatch_spectra/{tag}/norm", spectrum.norm)
                plotter.scalar(f"ckptwatch_spectra/{tag}/stable_rank", spectrum.stable_rank)
        if snapshot.capture:
            self._draw_activations(plotter, snapshot.capture)

    def _draw_activations(self, plotter: Plotter, capture: Capture) -> None:
        for name, activation in capture.layers.items():
            tag = self._activation_tags.tags.get(plain_name(name))
            if not tag:
                continue
            prefix = f"ckptwatch_outputs/{tag}"
            plotter.scalar(f"{prefix}/rms", activation.scale)
            plotter.scalar(f"{prefix}/max_abs", activation.peak)
            plotter.scalar(f"{prefix}/dead", relative(activation.dead, activation.units))
            plotter.scalar(f"{prefix}/saturated", activation.saturated)
            if activation.stats.non_finite and not activation.masked:
                plotter.scalar(f"{prefix}/non_finite", activation.stats.non_finite)
            plotter.histogram(f"{prefix}/values", activation.stats)

    def _assign_tags(self, report: Report, snapshot: Snapshot) -> None:
        """Give tags to a sample of the layers, and to those that findings name."""
        named: list[str] = []
        for finding in report.findings:
            named += finding.tensors[:_TAGS_PER_FINDING]
        if snapshot.scanned:
            names = list(snapshot.tensors)
            if names != self._tensor_names:
                self._tensor_names = names
                self._tensor_tags.add_sample(representatives(snapshot, self._tensor_tags.sample_size))
            self._tensor_tags.add_from_findings(name for name in named if name in snapshot.tensors)
        if snapshot.capture:
            layers = snapshot.capture.layers
            self._activation_tags.add_sample(evenly_spaced(list(layers), self._activation_tags.sample_size))
            self._activation_tags.add_from_findings(name for name in named if name in layers)


def _is_named(tensor: str, report: Report) -> bool:
    return any(tensor in finding.tensors for finding in report.findings)
