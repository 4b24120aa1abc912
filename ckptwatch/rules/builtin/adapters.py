"""The rule on adapters that leave their base model as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ckptwatch.rules.base import Evidence, Rule, View
from ckptwatch.schema.adapters import AdapterFactor, adapter_factor
from ckptwatch.schema.parameters import Parameter
from ckptwatch.util.text import counted, listing

_Factors = dict[str, AdapterFactor]
"""Factors by the names of their tensors."""


@dataclass
class AdapterInert(Rule):
    """An adapter changes no layer after training, as when every LoRA B matrix is still zero.

    It knows LoRA and its variants, LoHa, LoKr, VeRA, OFT, IA³ and others, by the names that PEFT, diffusers
    and kohya-ss give their tensors. It is a note if only some of the layers are unchanged.
    """

    name = "adapter-inert"
    advice = (
        "The model with this adapter behaves exactly like its base. Check that the adapter's parameters "
        "require gradients, are in the optimizer and are the ones being saved."
    )

    def check(self, view: View) -> Iterator[Evidence]:
        snapshot = view.snapshot
        if snapshot.step is not None and snapshot.step <= 1:  # Warm-up may start at a learning rate of zero.
            return
        columns = snapshot.weights.columns
        if not any(map(adapter_factor, snapshot.weights.where(columns.lowest == columns.highest))):
            return  # Only a constant factor can be neutral.
        layers: dict[str, _Factors] = defaultdict(dict)
        for name in snapshot.weights:
            factor = adapter_factor(name)
            if factor:
                layers[factor.layer][name] = factor

        inert: _Factors = {}
        inert_layers = 0
        for factors in layers.values():
            neutral = {name: factor for name, factor in factors.items() if _is_neutral(view, name, factor)}
            if {factor.term for factor in neutral.values()} == {factor.term for factor in factors.values()}:
                inert |= neutral
                inert_layers += 1
        if not inert:
            return

        states = dict.fromkeys(
            f"{each.role} is all {'ones' if each.neutral else 'zero'}" for each in inert.values()
        )
        cause = _why_inert(list(filter(None, map(snapshot.parameter, inert))))
        message = (
            f"The adapter does nothing in {inert_layers:,} of its {counted(len(layers), 'layer')}, "
            f"where {listing(list(states))}.{cause}"
        )
        yield Evidence(message, list(inert), at_most="error" if inert_layers == len(layers) else "note")


def _is_neutral(view: View, name: str, factor: AdapterFactor) -> bool:
    stats = view.snapshot.weights[name]
    return not stats.non_finite and stats.min == stats.max == factor.neutral


def _why_inert(parameters: list[Parameter]) -> str:
    """A further sentence for the message, if the cause is known."""
    if not parameters:
        return ""
    if not any(parameter.requires_grad for parameter in parameters):
        return " They are frozen."
    if not any(parameter.group for parameter in parameters):
        return " No optimizer holds them."
    if all(parameter.has_grad is False for parameter in parameters):
        return " They get no gradient."
    return ""
