"""Scan all that a checkpoint holds, and sort the results into a snapshot.

These are two steps, `measure` and `snapshot_of`, so that ranks can exchange their results in between.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptwatch.checkpoint import Checkpoint, Tensor
from ckptwatch.checkpoint.base import scalar
from ckptwatch.checkpoint.flat import unique_name
from ckptwatch.checkpoint.host_state import COUNTER, HostState
from ckptwatch.checkpoint.tensors.base import ties_among
from ckptwatch.scan import training_facts
from ckptwatch.scan.engine import Result, Scanned, scan_columns
from ckptwatch.scan.hyperparameters import hyperparameters_of
from ckptwatch.scan.items import Item
from ckptwatch.scan.plan import Place, ScanPlan
from ckptwatch.scan.quantized import KnownLayers, describe_undecoded, quantization_of
from ckptwatch.scan.schedules import setup_of
from ckptwatch.scan.spectra import spectrum
from ckptwatch.scan.tally import Header, Tally
from ckptwatch.schema.columns import StatsColumns
from ckptwatch.schema.snapshot import Damage, Snapshot, Spectrum
from ckptwatch.schema.stats import TensorStats
from ckptwatch.schema.tables import OptimizerTable, StatsTable
from ckptwatch.util.errors import DamagedCheckpointError
from ckptwatch.util.progress import Meter
from ckptwatch.util.text import listing

Results = dict[Place, Result]
"""What one process has found, in a form that can be sent to another."""


class Measurement(NamedTuple):
    """A checkpoint's tensors, and what a scan has found in them."""

    plan: ScanPlan
    scanned: Scanned

    @classmethod
    def combined(cls, plan: ScanPlan, parts: Sequence[Results]) -> Measurement:
        """Put the results of all processes together."""
        records = []
        for place, item in zip(plan.places(), plan.items, strict=True):
            records.append(_combined(item, [results[place] for results in parts if place in results]))
        return cls(plan, Scanned(StatsColumns.of(records), {}))

    def results(self) -> Results:
        return dict(zip(self.plan.places(), self.scanned.results(), strict=True))


def measure(
    checkpoint: Checkpoint,
    threads: int | None = None,
    meter: Meter | None = None,
    known: KnownLayers | None = None,
    arrays: bool = True,
) -> Measurement:
    """Scan every tensor that this process holds.

    With `known`, a frozen layer is not decoded again. Without `arrays`, no fingerprint or histogram is kept.
    """
    plan = ScanPlan(checkpoint, arrays)
    if known:
        return Measurement(plan, known.scan(plan, threads, meter))
    return Measurement(plan, scan_columns(plan.columns(), threads, meter))


def snapshot_of(measurement: Measurement, others: Sequence[Results] = (), spectra: bool = False) -> Snapshot:
    """Make the snapshot.

    Args:
        measurement: What this process has found.
        others: What the other processes have found, if they hold shards of the tensors.
        spectra: Whether to read the matrices again, for their largest singular values.
    """
    plan = measurement.plan
    checkpoint = plan.checkpoint
    if others or measurement.scanned.tallies:
        measurement = Measurement.combined(plan, [measurement.results(), *others])
    columns = measurement.scanned.columns
    first_other = len(plan.weights)
    first_slot = first_other + len(plan.others)
    weights = StatsTable(list(plan.weights), columns.section(0, first_other))
    other_columns = columns.section(first_other, first_slot)
    slot_columns = columns.section(first_slot, len(columns))

    not_checked = list(checkpoint.contents.unread)
    if not columns.scanned.all():
        not_checked += _unread_remarks(plan.items)
    if spectra and any(tensor.shard for tensor in plan.weights.values()):
        not_checked.append(
            "ckptwatch could not measure the spectra of sharded matrices, because no rank holds them whole."
        )
    return Snapshot(
        step=checkpoint.step,
        epoch=checkpoint.epoch,
        tensors=weights,
        ties=ties_among(plan.weights),
        other_weights=StatsTable(list(plan.others), other_columns),
        # Lightning's weight averaging saves the average as the weights, and the trained ones under this key.
        averaged="current_model_state" in checkpoint.others,
        groups=training_facts.groups(checkpoint),
        optimizer_state=_optimizer_state(plan, slot_columns) if checkpoint.optimizers else None,
        metrics=training_facts.metrics(checkpoint),
        progress=training_facts.progress(checkpoint),
        spectra=_spectra(plan.weights, weights) if spectra else {},
        damage=damage_records(checkpoint.contents.damage),
        quantized=quantization_of(checkpoint),
        undecoded=describe_undecoded(checkpoint),
        setup=setup_of(checkpoint),
        hyperparameters=hyperparameters_of(checkpoint),
        not_checked=not_checked,
    )


def damage_records(errors: Iterable[DamagedCheckpointError]) -> list[Damage]:
    return [Damage(str(error), error.tensors) for error in errors]


def _combined(item: Item, results: list[Result]) -> TensorStats:
    """One record from the results of all processes. Shards are merged, and otherwise the first counts.

    Unless every value was scanned, the record has no statistics but the NaN and Inf that were seen.
    """
    tallies = [result for result in results if isinstance(result, Tally)]
    if tallies:
        header = item.header
        tally = Tally.merged(tallies)
        reals_per_value = 2 if item.tensor.dtype.kind == "complex" else 1
        if tally.count == header.numel * reals_per_value:
            return tally.finish(header)
        if tally.count:
            part = tally.finish(
                Header(header.name, header.shape, header.dtype, tally.count // reals_per_value)
            )
            if part.non_finite:
                return TensorStats(*header, nan=part.nan, inf=part.inf)
    elif results and isinstance(results[0], TensorStats):
        return results[0]
    return TensorStats(*item.header)


def _optimizer_state(plan: ScanPlan, slots: StatsColumns) -> OptimizerTable:
    """The state by each parameter's name."""
    groups: dict[str, str | None] = {}
    steps: list[float | None] = []
    for number, optimizer in enumerate(plan.checkpoint.optimizers):
        owners = training_facts.owners(optimizer, number)
        for key in optimizer.state:
            name, group = owners.get(key) or (training_facts.fallback_name(key, number), None)
            if name in groups:  # Two optimizers share the parameter.
                name = unique_name(f"{name} (optimizer {number})", groups)
            groups[name] = group
        if isinstance(optimizer.state, HostState):
            steps += optimizer.state.steps
        else:
            steps += [scalar(slots.get(COUNTER)) for slots in optimizer.state.values()]
    return OptimizerTable(list(groups), list(groups.values()), steps, plan.slot_counts(), slots)


def _spectra(tensors: Mapping[str, Tensor], weights: StatsTable) -> dict[str, Spectrum]:
    spectra = {}
    for name, stats in weights.items():
        tensor = tensors[name]
        is_whole_matrix = stats.is_matrix and tensor.dtype.kind == "float" and not tensor.shard
        if is_whole_matrix and stats.l2 and not stats.non_finite:
            spectra[name] = spectrum(tensor, stats)
    return spectra


def _unread_remarks(items: Iterable[Item]) -> list[str]:
    """A line for `not_checked` for each reason why tensors could not be read."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for item in items:
        if item.tensor.unreadable and not item.tensor.scheme:  # A quantized layer is reported by itself.
            names_by_reason[item.tensor.unreadable].append(item.name)
    remarks = []
    for reason, names in names_by_reason.items():
        distinct_names = list(dict.fromkeys(names))  # Every parameter's slots have the same names.
        remarks.append(f"ckptwatch could not read {listing(distinct_names)}, because {reason}.")
    return remarks
