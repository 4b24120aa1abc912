"""What a scan does for quantized layers, beyond reading their decoded values."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ckptwatch.checkpoint import Checkpoint, Tensor
from ckptwatch.checkpoint.quantized.layer import DecodedLayer, QuantizedLayer
from ckptwatch.scan.engine import Scanned, scan, scan_columns
from ckptwatch.scan.items import Item
from ckptwatch.scan.plan import ScanPlan
from ckptwatch.schema.snapshot import Quantization
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.progress import Meter
from ckptwatch.util.text import counted, listing


class KnownLayers:
    """Remembers the last save's quantized layers, so that one that has not changed is not decoded again.

    The stored bytes are still read at every save. A layer is known by their digests, so a changed bit in a
    frozen layer shows.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[TensorStats, str | None]] = {}
        """Each layer's statistics and its fault."""

    def scan(self, plan: ScanPlan, threads: int | None, meter: Meter | None) -> Scanned:
        """The same as `scan_columns`, from memory where that has the answer."""
        layers = {}
        for index, layer in enumerate((*plan.weights.values(), *plan.others.values())):
            if not isinstance(layer, DecodedLayer) or layer.unreadable:
                continue
            if not any(part.shard for part in layer.inputs.values()):
                layers[index] = layer
        if not layers:
            return scan_columns(plan.columns(), threads, meter)

        items = plan.items
        keys: dict[int, Hashable] = {}
        for index, digests in zip(layers, _digests_of(list(layers.values()), threads, meter), strict=True):
            keys[index] = (items[index].detailed, layers[index].recipe, digests)
        new = [index for index in range(len(items)) if keys.get(index) not in self._known]
        results = dict(zip(new, scan([items[index] for index in new], threads, meter), strict=True))

        known = {}
        for index, key in keys.items():
            if index not in results:
                stats, layers[index].defect = self._known[key]
                results[index] = replace(stats, name=items[index].name)
            result = results[index]
            assert isinstance(result, TensorStats)  # Only a shard gives anything else.
            known[key] = (result, layers[index].defect)
        self._known = known
        return Scanned.of(items, [results[index] for index in range(len(items))])


def _digests_of(layers: list[DecodedLayer], threads: int | None, meter: Meter | None) -> list[Hashable]:
    """For each layer, the name, the shape, the type and the digest of all its parts."""
    parts = []
    for layer in layers:
        parts += [Item(name, part, detailed=False) for name, part in layer.inputs.items()]
    described = []
    for stats in scan(parts, threads, meter):
        assert isinstance(stats, TensorStats)
        described.append((stats.name, stats.shape, stats.dtype, stats.digest))
    remaining = iter(described)
    return [tuple(itertools.islice(remaining, len(layer.inputs))) for layer in layers]


def quantization_of(checkpoint: Checkpoint) -> dict[str, Quantization]:
    """Each quantized tensor's scheme and fault. This reads the scales, unless `KnownLayers` has done so."""
    found = {}
    for name, tensor in _all_weights(checkpoint):
        if tensor.scheme:
            fault = tensor.defect if isinstance(tensor, QuantizedLayer) else None
            found[name] = Quantization(tensor.scheme, fault)
    return found


def describe_undecoded(checkpoint: Checkpoint) -> str | None:
    """A sentence that says why some quantized weights cannot be judged, though nothing is wrong with them."""
    reasons = {}
    for name, tensor in checkpoint.tensors.items():
        is_broken = isinstance(tensor, QuantizedLayer) and tensor.fault
        if tensor.scheme and tensor.unreadable and not is_broken:
            reasons[name] = tensor.unreadable
    if reasons:
        layers = f"{counted(len(reasons), 'quantized layer')} ({listing(list(reasons))})"
        return f"ckptwatch could not decode {layers}, because {next(iter(reasons.values()))}."
    if checkpoint.unknown_scheme:
        return (
            f"The config names the quantization scheme '{checkpoint.unknown_scheme}', which ckptwatch "
            "doesn't know. So it cannot tell what the stored values stand for."
        )
    return None


def _all_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    yield from checkpoint.tensors.items()
    for key, tensors in checkpoint.others.items():
        for name, tensor in tensors.items():
            yield f"{key}.{name}", tensor
