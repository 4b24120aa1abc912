"""An optimizer's state in the host's memory, as columns. It is three quarters of the tensors in a save."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from ckptwatch.checkpoint.base import scalar
from ckptwatch.checkpoint.flat import Node
from ckptwatch.checkpoint.tensors.memory import HostTensors

COUNTER = "step"
"""The slot that is read as a number, and is not scanned."""


@dataclass(frozen=True, eq=False)
class HostState(Mapping[Hashable, dict[str, Node]]):
    """It stands in for `Optimizer.state`, and makes a `Tensor` only for a slot that is asked for."""

    parameters: list[Hashable]
    """The keys of the state."""
    steps: list[float | None]
    """Each parameter's counter."""
    slot_counts: list[int]
    """How many other slots each parameter has."""
    slot_names: list[str]
    slots: HostTensors
    """Those slots of all parameters, end to end."""

    @classmethod
    def of(cls, state: dict[Hashable, Node]) -> HostState | None:
        """None unless each parameter has only ordinary tensors under names, and perhaps a counter."""
        entries = list(state.values())
        if set(map(type, entries)) != {dict}:
            return None
        names = [name for entry in entries for name in entry if name != COUNTER]
        slots = HostTensors.of([slot for entry in entries for name, slot in entry.items() if name != COUNTER])
        steps = _numbers([entry.get(COUNTER) for entry in entries])
        if slots is None or steps is None or set(map(type, names)) != {str}:
            return None
        return cls(list(state), steps, [len(entry) - (COUNTER in entry) for entry in entries], names, slots)

    def __getitem__(self, key: Hashable) -> dict[str, Node]:
        row, first_slot = self._places[key]
        rows = range(first_slot, first_slot + self.slot_counts[row])
        return {COUNTER: self.steps[row]} | {self.slot_names[each]: self.slots[each] for each in rows}

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    @functools.cached_property
    def _places(self) -> dict[Hashable, tuple[int, int]]:
        return dict(
            zip(self.parameters, enumerate(itertools.accumulate([0, *self.slot_counts])), strict=False)
        )


def _numbers(counters: list[Node]) -> list[float | None] | None:
    """None unless each is absent, a number, or a single float in the host's memory."""
    import torch

    numbers: list[float | None] = []
    for counter in counters:
        if (
            type(counter) is torch.Tensor
            and counter.is_cpu
            and not counter.ndim
            and counter.is_floating_point()
        ):
            numbers.append(counter.item())
        elif counter is None or type(counter) in (int, float):
            numbers.append(scalar(counter))
        else:
            return None
    return numbers
