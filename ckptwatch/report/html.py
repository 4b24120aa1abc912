"""A run as one HTML file that needs no network."""

from __future__ import annotations

import math
from dataclasses import dataclass
from importlib import resources
from typing import Any

from ckptwatch import __version__, names, paths
from ckptwatch.checking import load_run
from ckptwatch.checkpoint.detect import SUFFIXES
from ckptwatch.collect.arrays import as_output_error
from ckptwatch.errors import OutputError, import_extra
from ckptwatch.findings import RANK, Report, RunReport, SavedFile, Verdict
from ckptwatch.policy import PolicySource
from ckptwatch.progress import Cancelled, Meter, Progress
from ckptwatch.records import Record, plain
from ckptwatch.report.pictures import RAMP
from ckptwatch.report.series import Series
from ckptwatch.report.story import Episode, Story
from ckptwatch.report.text import number
from ckptwatch.rules.base import share

_EPISODES = 100
_EVIDENCE_ROWS = 5
_METRICS = 50


@dataclass(frozen=True)
class ReportFile(Record):
    """A page that was written, and what its top says. It can be used as a path."""

    path: str
    size: int
    run: str
    verdict: Verdict
    first_bad_step: int | None
    first_warning_step: int | None
    last_good: SavedFile | None
    last_clean: SavedFile | None
    other_runs: list[str]

    def __fspath__(self) -> str:
        return self.path


def write_report(
    run: paths.PathLike,
    output: paths.PathLike,
    *,
    run_id: str | None = None,
    policy: PolicySource = None,
    key: str | None = None,
    progress: Progress | None = None,
    cancelled: Cancelled | None = None,
) -> ReportFile:
    """Write the page for `run`: a history folder, a log folder above one, or a folder of checkpoints.

    With a `policy`, a history's saves are judged again. The file appears whole or not at all.
    """
    template, target, series = _template(), _target(output), Series()
    meter = Meter(progress, cancelled)
    found = load_run(run, run=run_id, policy=policy, key=key, on_save=series.add, meter=meter).summary()
    page = template.render(_context(found, series)).encode(errors="backslashreplace")
    meter.silent().advance(0)
    with as_output_error(target):
        paths.write_bytes(target, page)
    return ReportFile(
        target,
        len(page),
        found.run,
        found.verdict,
        found.first_bad_step,
        found.first_warning_step,
        found.last_good,
        found.last_clean,
        found.other_runs,
    )


def _template() -> Any:
    jinja2, plotly = (import_extra(name, "report", "The HTML report") for name in ("jinja2", "plotly"))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ckptwatch.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(number=_number, share=_share, text=names.printable, counted=names.counted)
    environment.globals.update(
        version=__version__,
        asset=lambda name: (resources.files("ckptwatch.report") / "page" / name).read_text("utf-8"),
        plotly=lambda: (resources.files(plotly) / "package_data" / "plotly.min.js").read_text("utf-8"),
    )
    return environment.get_template("report.html")


def _target(output: paths.PathLike) -> str:
    target = paths.normal(output)
    with as_output_error(target):
        found = paths.stat(target)
    if found and found.is_dir:
        raise OutputError(f"{paths.shown(target)} is a folder. Name a file, such as report.html.")
    if target.endswith(SUFFIXES):
        raise OutputError(f"{paths.shown(target)} is named like a checkpoint. Name an .html file.")
    return target


def _context(run: RunReport, series: Series) -> dict[str, Any]:
    branch, story = run.branch, Story()
    episodes: dict[int, Episode] = {}
    unchecked: dict[str, list[Report]] = {}
    for report in branch:
        story = story.after(report)
        episodes.update((id(episode.finding), episode) for episode in story.ongoing)
        for line in report.not_checked:
            unchecked.setdefault(line, []).append(report)
    ranked = sorted(episodes.values(), key=lambda episode: -RANK[episode.finding.severity])
    abandoned = set(run.abandoned)
    return {
        "run": run,
        "branch": branch,
        "abandoned": [save for save in run.saves if save.id in abandoned],
        "story": story,
        "episodes": [(episode, _evidence(episode, series)) for episode in ranked[:_EPISODES]],
        "episode_count": len(ranked),
        "unchecked": list(unchecked.items()),
        "series": series,
        "data": _data(branch, series),
    }


def _evidence(episode: Episode, series: Series) -> list[tuple[str, list[tuple[str, str]]]]:
    """The worst tensors, at the save before the finding began and at the one where it did."""
    rows = []
    for name in episode.finding.tensors[:_EVIDENCE_ROWS]:
        row = series.row(name)
        if row is not None and (now := series.at(episode.first.id, row)):
            before = series.at(episode.first.parent, row)
            rows.append((name, list(zip(_derived(before or now), _derived(now), strict=True))))
    return rows


def _derived(values: dict[str, float]) -> list[str]:
    """The change, the RMS, the largest magnitude, and the count of NaN and Inf."""
    rms, peak = math.hypot(values["mean"], values["std"]), max(abs(values["min"]), abs(values["max"]))
    count = None if math.isnan(values["non_finite"]) else int(values["non_finite"])
    return [_share(values["change"]), _number(rms), _number(peak), _number(count)]


def _number(value: float | None) -> str:
    return "–" if value is None or math.isnan(value) else number(value)


def _share(value: float | None) -> str:
    return "–" if value is None or math.isnan(value) else share(value)


def _data(branch: list[Report], series: Series) -> dict[str, Any]:
    """What the page's scripts draw."""
    metrics = list(dict.fromkeys(name for save in branch for name in save.metrics))[:_METRICS]
    curves = {name: [save.metrics.get(name) for save in branch] for name in metrics}
    if any(save.loss is not None for save in branch):
        curves = {"training loss": [save.loss for save in branch]} | curves
    headers = series.headers
    return {
        "ramp": RAMP,
        "saves": [
            {
                "step": save.step,
                "verdict": save.verdict,
                "rules": list(dict.fromkeys(item.rule for item in save.findings)),
                "change": plain(save.global_change),
                "norm": plain(save.global_norm),
                "flagged": {level: _flagged(save, level, series) for level in ("warning", "error")},
            }
            for save in branch
        ],
        "curves": plain([(names.printable(name), values) for name, values in curves.items()]),
        "tensors": [(names.printable(h.name), h.shape, h.dtype, h.is_matrix) for h in headers],
        "order": sorted(range(len(headers)), key=lambda row: names.natural_key(headers[row].name)),
        "series": series.packed(branch),
    }


def _flagged(save: Report, level: str, series: Series) -> list[int]:
    """The rows that findings of this severity name, as starts and ends of runs, which is short."""
    rows = {series.row(name) for item in save.findings if item.severity == level for name in item.tensors}
    starts = {row for row in rows if row is not None}
    return sorted(starts ^ {row + 1 for row in starts})
