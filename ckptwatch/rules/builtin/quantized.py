"""The rule on quantized layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View, option
from ckptwatch.rules.builtin.values import count_non_finite
from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.names import leaf_of

_CODES_RMS = 1 / 16
"""Scaled FP8 codes fill their type's range, and their RMS is above this share of it. No weight's is."""


@dataclass
class BrokenQuantization(Rule):
    """A quantized layer lacks a part, has a bad scale, or is empty.

    A scale is bad if it is NaN or Inf, negative where its scheme allows no sign, zero under codes that hold
    something, or so large that the weights are absurd. FP8 weights that were only cast, and have no scales,
    pass.
    """

    name = "broken-quantization"
    advice = (
        "The layer was damaged when it was quantized, converted or copied, and further training won't mend "
        "it. Inspect the checkpoint that it was made from. If that is sound, quantize it again, or fetch "
        "this one again."
    )
    severity: str = "error"
    max_magnitude: float = option(1e4, "The magnitude that no decoded weight may have.")

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        for name, layer in snapshot.quantized.items():
            stats = snapshot.tensors.get(name) or snapshot.other_weights.get(name)
            fault = layer.fault or (stats and self._fault_in_values(stats))
            if fault:
                yield Evidence(f"The quantized layer {name} is broken: {fault}.", name)
        is_float8 = [dtype.startswith("float8_e") for dtype in snapshot.weights.columns["dtype"].tolist()]
        for name, stats in snapshot.weights.where(is_float8).items():
            if name not in snapshot.quantized and _holds_bare_codes(stats):
                message = (
                    f"The quantized layer {name} is broken: its scale is missing. Its values fill the range "
                    f"of {stats.dtype}, with an RMS of {stats.rms:.3g}, as only codes do."
                )
                yield Evidence(message, name)

    def _fault_in_values(self, stats: TensorStats) -> str | None:
        if not stats.scanned or not stats.is_matrix:
            return None
        if stats.non_finite:
            return f"its scales or codes give {count_non_finite(stats)} among its {stats.numel:,} values"
        if stats.zeros == stats.numel and "lora_B" not in stats.name:  # An adapter begins as zeros.
            return f"it is empty, as all its {stats.numel:,} values decode to zero"
        if stats.abs_max > self.max_magnitude:
            return f"its scales give it values of up to {stats.abs_max:.3g}"
        return None


def _holds_bare_codes(stats: TensorStats) -> bool:
    if not stats.is_matrix or leaf_of(stats.name) != "weight":
        return False
    largest = dtype_named(stats.dtype).largest
    return stats.abs_max == largest and stats.rms > _CODES_RMS * largest
