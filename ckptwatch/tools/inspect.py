"""`inspect`: a checkpoint's statistics and health, from every one of its values."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ckptwatch.checkpoint import Checkpoint, Source, open_checkpoint
from ckptwatch.policy import Policy, PolicySource, load_policy
from ckptwatch.rules import RULES
from ckptwatch.rules.engine import judge
from ckptwatch.rules.past import Past
from ckptwatch.scan.engine import scan
from ckptwatch.scan.items import Item
from ckptwatch.scan.source import scan_source
from ckptwatch.schema.findings import Finding, Report, Verdict
from ckptwatch.schema.records import Record
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import TensorStats
from ckptwatch.tools.summary.description import describe
from ckptwatch.tools.summary.kind import kind_from_hint
from ckptwatch.tools.summary.records import Description
from ckptwatch.tools.summary.sorting import HEADER_SORTS, STATISTIC_SORTS, check_sort, sort_tensors
from ckptwatch.util import paths
from ckptwatch.util.errors import DamagedCheckpointError
from ckptwatch.util.names import Patterns, as_patterns, matcher
from ckptwatch.util.progress import Cancelled, Meter, Progress


@dataclass(frozen=True)
class Decade(Record):
    """The tensors whose mean absolute value lies within one power of ten."""

    exponent: int
    """The range runs from 10^exponent to just below ten times that."""
    tensor_count: int
    """How many tensors lie in the range."""


@dataclass(frozen=True)
class Magnitudes(Record):
    """How the mean absolute value, `abs_mean`, is distributed over the floating-point tensors."""

    min: float
    """The smallest `abs_mean`."""
    median: float
    """The median `abs_mean`."""
    max: float
    """The largest `abs_mean`."""
    all_zero: int
    """How many tensors hold nothing but zeros."""
    decades: list[Decade]
    """The powers of ten that hold at least one tensor, in ascending order."""


@dataclass(frozen=True, kw_only=True)
class Inspection(Description):
    """What `inspect` returns. It has all the fields of `Description` too."""

    verdict: Verdict
    """`ok`, `warning`, `error` or `unchecked`."""
    findings: list[Finding]
    """What the rules found, the most severe first."""
    not_checked: list[str]
    """What could not be checked, and why."""
    non_finite: int | None
    """How many values in the model's tensors are NaN or Inf."""
    global_norm: float | None
    """The L2 norm of all weights, without buffers."""
    magnitudes: Magnitudes | None = field(repr=False)
    """How large the tensors' values are, or None if no floating-point tensor was scanned."""
    tensors: list[TensorStats] = field(repr=False)
    """The statistics of the selected tensors, in the requested order."""

    def _in_notebook(self) -> dict[str, object]:
        health = {"verdict": self.verdict, "findings": self.findings, "not_checked": self.not_checked}
        return {**health, **super()._in_notebook(), "tensors": self.tensors}


def inspect(
    source: Source,
    policy: PolicySource = None,
    *,
    key: str | None = None,
    hint: str | None = None,
    tensors: Patterns | None = None,
    sort: str | None = None,
    split: bool = False,
    arrays: bool = True,
    progress: Progress | None = None,
    cancelled: Cancelled | None = None,
) -> Inspection:
    """Read every value of a checkpoint, and judge it by the rules that need no earlier save.

    Damage is reported as a finding, and not raised as an exception.

    Args:
        source: A path, a URL, a `state_dict` or a module.
        policy: A preset's name, the path of a YAML file, or a mapping. By default it is the default policy.
        key: Where in the checkpoint the weights are, such as `"ema"`. By default ckptwatch finds them.
        hint: The kind of model, in place of the guess. It takes the same values as in `summarize`.
        tensors: Name patterns that select the tensors to list. The verdict and the totals still cover the
            whole checkpoint.
        sort: The order of the listed tensors: `"name"`, `"size"`, `"nan"`, `"inf"`, `"zeros"`, `"min"`,
            `"max"`, `"mean"`, `"std"`, `"abs_mean"` or `"l2"`. Numbers descend, except for `"min"`.
        split: Whether the processes that torchrun started share the scan. Each of them must then make
            this call.
        arrays: Whether the tensors keep their `histogram` and the fingerprint that `distance` needs. These
            take up to 5 kB for each tensor.
        progress: A function that is called with the work done and the total.
        cancelled: A function that returns true when the call should stop.

    Returns:
        The verdict, its findings, the tensors' statistics, and what else the checkpoint records.

    Raises:
        CheckpointError: The checkpoint doesn't exist, or is not in a format that ckptwatch reads.
        UsageError: The policy, `hint` or `sort` is not valid, or a pattern matches no tensor.
        CancelledError: `cancelled` returned true.
    """
    hinted_kind = kind_from_hint(hint)
    patterns = as_patterns(tensors)
    check_sort(sort, (*HEADER_SORTS, *STATISTIC_SORTS))
    if patterns:
        _check_patterns(source, key, patterns)

    meter = Meter(progress, cancelled)
    checkpoint, snapshot, report = judge_alone(
        source, load_policy(policy), key=key, meter=meter, split=split, arrays=arrays
    )

    stats: dict[str, TensorStats] = {}
    if checkpoint is None:
        assert isinstance(source, str | os.PathLike)  # Only a file can be too damaged to open.
        description = _describe_unopened(source)
    else:
        stats = snapshot.tensors.copy() or _stats_from_headers(checkpoint)
        description = describe(checkpoint, hinted_kind, stats)

    listed = list(stats.values()) if tensors is None else _matching(stats, patterns)
    if checkpoint is not None and snapshot.scanned:
        listed += _scan_parts(checkpoint, patterns, meter)
    distinct = [tensor for name, tensor in stats.items() if name not in snapshot.ties]
    non_finite = None
    if snapshot.scanned:  # Unlike a run's count, this one includes masks, as the table of tensors does.
        non_finite = sum(tensor.non_finite for tensor in snapshot.tensors.values())
    return Inspection(
        **vars(description),
        verdict=report.verdict,
        findings=report.findings,
        not_checked=report.not_checked,
        non_finite=non_finite,
        global_norm=report.global_norm,
        magnitudes=_magnitudes(distinct),
        tensors=sort_tensors(listed, sort),
    )


def judge_alone(
    source: Source,
    policy: Policy,
    *,
    key: str | None = None,
    meter: Meter | None = None,
    split: bool = False,
    arrays: bool = True,
) -> tuple[Checkpoint | None, Snapshot, Report]:
    """Scan one checkpoint and judge it without a history. The checkpoint is None if it cannot be opened."""
    # Without a history no built-in rule reads the arrays, but a user's own may.
    arrays = arrays or any(type(setting.rule) not in RULES for setting in policy.settings)
    checkpoint, snapshot = scan_source(
        source, spectra=policy.spectra, key=key, meter=meter, split=split, arrays=arrays
    )
    blank = Report(
        id="",
        parent=None,
        step=snapshot.step or 0,
        epoch=snapshot.epoch,
        path=checkpoint.path if checkpoint else None,
        verdict="unchecked",
    )
    report = judge(snapshot, Past(), policy.settings, blank)

    # A report must have a step, but the findings need not claim step 0 for a checkpoint that states none.
    findings = [replace(finding, step=snapshot.step, first_step=snapshot.step) for finding in report.findings]
    return checkpoint, snapshot, replace(report, findings=findings)


def _check_patterns(source: Source, key: str | None, patterns: list[str]) -> None:
    """Raise `PatternError` for a pattern that matches nothing, so that a typo doesn't cost a whole scan.

    A damaged checkpoint is let through, because there the name may be right and its tensor lost.
    """
    with contextlib.suppress(DamagedCheckpointError):
        checkpoint = open_checkpoint(source, key)
        checkpoint.require_readable()
        checkpoint.tensors.select(patterns)


def _matching(stats: dict[str, TensorStats], patterns: list[str]) -> list[TensorStats]:
    """Select tensors pattern by pattern. Unlike `select`, accept a pattern whose tensors were lost."""
    selected = {}
    for pattern in patterns:
        for name in filter(matcher(pattern), stats):
            selected[name] = stats[name]
    return list(selected.values())


def _scan_parts(checkpoint: Checkpoint, patterns: list[str], meter: Meter) -> list[TensorStats]:
    """The statistics of the stored parts of quantized layers that the patterns ask for by name."""
    names = dict.fromkeys(name for pattern in patterns for name in checkpoint.tensors.parts_matching(pattern))
    if not names:
        return []
    results = scan([Item(name, checkpoint.tensors[name]) for name in names], meter=meter.silent())
    return [result for result in results if isinstance(result, TensorStats)]


def _stats_from_headers(checkpoint: Checkpoint) -> dict[str, TensorStats]:
    """Give each tensor's shape and type without statistics, for when damage has ended the scan."""
    stats = {}
    for name, tensor in checkpoint.tensors.items():
        stats[name] = TensorStats(name, tensor.shape, tensor.stored_dtype.name, tensor.numel)
    return stats


def _describe_unopened(source: str | os.PathLike[str]) -> Description:
    """Give the path and the size of a checkpoint that is too damaged to open."""
    path = paths.normal(source)
    entry = paths.stat(path)
    if entry is None or entry.is_dir:
        return Description(path=path)
    return Description(path=path, size=entry.size)


def _magnitudes(tensors: Iterable[TensorStats]) -> Magnitudes | None:
    means = []
    for tensor in tensors:
        if tensor.is_float and tensor.abs_mean is not None and math.isfinite(tensor.abs_mean):
            means.append(tensor.abs_mean)
    if not means:
        return None

    counts = Counter(math.floor(math.log10(mean)) for mean in means if mean > 0)
    return Magnitudes(
        min=min(means),
        median=statistics.median(means),
        max=max(means),
        all_zero=means.count(0.0),
        decades=[Decade(exponent, count) for exponent, count in sorted(counts.items())],
    )
