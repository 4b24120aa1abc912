"""Open a source, scan it and verify its checksums."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ckptwatch.checkpoint import Checkpoint, Source, open_checkpoint
from ckptwatch.scan import torchrun
from ckptwatch.scan.quantized import KnownLayers
from ckptwatch.scan.rivals import with_hidden_weights
from ckptwatch.scan.snapshots import damage_records, measure, snapshot_of
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.util.errors import DamagedCheckpointError
from ckptwatch.util.progress import Meter


def scan_source(
    source: Source,
    *,
    spectra: bool = False,
    key: str | None = None,
    meter: Meter | None = None,
    split: bool = False,
    known: KnownLayers | None = None,
    arrays: bool = True,
    on_open: Callable[[Checkpoint], object] | None = None,
) -> tuple[Checkpoint | None, Snapshot]:
    """Scan every value and verify the checksums. Damage goes into the snapshot, and other errors are raised.

    Args:
        source: The path or URL of a checkpoint, a `state_dict`, or a module.
        spectra: Whether to measure each matrix's largest singular value too.
        key: The dotted path to the weights within the checkpoint.
        meter: Reports progress, and can cancel the scan.
        split: Whether the processes of a torchrun job share the work. Each gets the whole result.
        known: The quantized layers of the run's last save, which need not be decoded again.
        arrays: Whether the fingerprints and histograms are needed. They take most of a snapshot's memory.
        on_open: Gets the checkpoint before it is scanned, as to name the optimizer's state.

    Returns:
        The checkpoint, or None if it was too damaged to open, and its snapshot.
    """
    try:
        checkpoint = open_checkpoint(source, key)
    except DamagedCheckpointError as error:
        return None, Snapshot(damage=damage_records([error]))
    if on_open:
        on_open(checkpoint)
    try:
        if split and torchrun.world_size() > 1:
            measurement, damage = torchrun.measure_together(checkpoint, meter)
        else:
            measurement = measure(checkpoint, meter=meter, known=known, arrays=arrays)
            damage = damage_records(checkpoint.verify())
        snapshot = snapshot_of(measurement, spectra=spectra)
        snapshot = with_hidden_weights(snapshot, checkpoint, meter.silent() if meter else Meter())
    except DamagedCheckpointError as error:
        return checkpoint, Snapshot(checkpoint.step, checkpoint.epoch, damage=damage_records([error]))
    return checkpoint, replace(snapshot, damage=[*snapshot.damage, *damage])
