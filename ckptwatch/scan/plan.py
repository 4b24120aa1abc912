"""List the tensors of a checkpoint that are to be scanned."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping

from ckptwatch.checkpoint import Checkpoint, Tensor
from ckptwatch.checkpoint.flat import Node
from ckptwatch.checkpoint.host_state import COUNTER, HostState
from ckptwatch.checkpoint.tensors.wrapper import replicas_among, with_wrappers_opened
from ckptwatch.scan.items import Item, ItemColumns

Place = tuple[int, Hashable, str]
"""Identifies a tensor of a checkpoint, alike on every rank. It has one of three forms:

- `(WEIGHTS, None, name)` for a tensor of the chosen weights,
- `(OTHERS, None, name)` for one of a further set of weights, or for a replica,
- `(number of the optimizer, key of the parameter, slot)` for optimizer state.
"""

WEIGHTS = -1
OTHERS = -2


class ScanPlan:
    """The chosen weights, which alone are scanned in detail, then further ones, then optimizers' slots.

    Args:
        checkpoint: The checkpoint.
        arrays: Whether the weights' fingerprints and histograms are to be kept.
    """

    def __init__(self, checkpoint: Checkpoint, arrays: bool = True) -> None:
        self.checkpoint = checkpoint
        self.weights = with_wrappers_opened(checkpoint.tensors)
        self.others = dict(replicas_among(checkpoint.tensors))
        for key, tensors in checkpoint.others.items():
            self.others.update({f"{key}.{name}": tensor for name, tensor in _as_scanned(tensors).items()})

        self._arrays = arrays
        self._slots: list[HostState | list[list[Item]]] = []
        """For each optimizer, the slots of each entry in its state."""
        for optimizer in checkpoint.optimizers:
            state = optimizer.state
            self._slots.append(
                state if isinstance(state, HostState) else list(map(_items_of, state.values()))
            )

    @functools.cached_property
    def items(self) -> list[Item]:
        items = self._weight_items()
        for slots in self._slots:
            entries = map(_items_of, slots.values()) if isinstance(slots, HostState) else slots
            items += itertools.chain.from_iterable(entries)
        return items

    def columns(self) -> ItemColumns:
        """The same as `items`."""
        parts = [ItemColumns.of(self._weight_items())]
        for slots in self._slots:
            if isinstance(slots, HostState):
                parts.append(ItemColumns.of_slots(slots.slot_names, slots.slots))
            else:
                parts.append(ItemColumns.of(list(itertools.chain.from_iterable(slots))))
        return ItemColumns.joined(parts)

    def slot_counts(self) -> list[int]:
        """For each entry in the state of each optimizer, how many of the items are its slots."""
        counts: list[int] = []
        for slots in self._slots:
            counts += slots.slot_counts if isinstance(slots, HostState) else map(len, slots)
        return counts

    def places(self) -> list[Place]:
        """The place of each item."""
        holders: list[tuple[int, Hashable]] = [(WEIGHTS, None)] * len(self.weights)
        holders += [(OTHERS, None)] * len(self.others)
        counts = iter(self.slot_counts())
        for number, optimizer in enumerate(self.checkpoint.optimizers):
            for key in optimizer.state:
                holders += [(number, key)] * next(counts)
        return [(*holder, item.name) for holder, item in zip(holders, self.items, strict=True)]

    def _weight_items(self) -> list[Item]:
        items = [Item(name, tensor, True, self._arrays) for name, tensor in self.weights.items()]
        return items + [Item(name, tensor, False) for name, tensor in self.others.items()]


def _items_of(slots: dict[str, Node]) -> list[Item]:
    """The tensors of one parameter's optimizer state. The step counter is read as a number instead."""
    items = []
    is_plain = True
    for slot, value in slots.items():
        if slot != COUNTER and isinstance(value, Tensor):
            items.append(Item(slot, value, False))
            is_plain = is_plain and not value.parts and not value.replicas
    if is_plain:
        return items
    tensors = _as_scanned({item.name: item.tensor for item in items})
    return [Item(slot, tensor, False) for slot, tensor in tensors.items()]


def _as_scanned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {**with_wrappers_opened(tensors), **replicas_among(tensors)}
