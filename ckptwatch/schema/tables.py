"""A snapshot's records by name. They are held as columns, and can be read like a dict."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ckptwatch.schema.columns import StatsColumns, objects
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.names import leaf_of

Row = TypeVar("Row")

ABSENT = -1
"""The row of a name that a table doesn't have."""


class Table(Mapping[str, Row]):
    """Records by name. Looking up one name makes one record. `values` and `items` make them all."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def rows_of(self, names: list[str]) -> np.ndarray:
        """The row of each name, or `ABSENT`."""
        if names == self.names:  # From save to save, this is the rule.
            return np.arange(len(names))
        return np.fromiter(map(self._rows.get, names, itertools.repeat(ABSENT)), np.intp, len(names))

    def __getitem__(self, name: str) -> Row:
        return self._record(self._rows[name])

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return repr(self._as_dict)

    def __or__(self, other: Mapping[str, Row]) -> dict[str, Row]:
        return self._as_dict | dict(other.items())

    def __ror__(self, other: Mapping[str, Row]) -> dict[str, Row]:
        return dict(other) | self._as_dict

    def copy(self) -> dict[str, Row]:
        return dict(self._as_dict)

    def keys(self) -> KeysView[str]:
        return self._rows.keys()

    def values(self) -> ValuesView[Row]:
        return self._as_dict.values()

    def items(self) -> ItemsView[str, Row]:
        return self._as_dict.items()

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return dict(zip(self.names, itertools.count()))

    @functools.cached_property
    def _as_dict(self) -> dict[str, Row]:
        return dict(zip(self.names, self._records(), strict=True))

    def _record(self, row: int) -> Row:
        raise NotImplementedError

    def _records(self) -> Iterable[Row]:
        return map(self._record, range(len(self)))


class StatsTable(Table[TensorStats]):
    """A `TensorStats` for each name, read like a dict."""

    def __init__(self, names: list[str], columns: StatsColumns) -> None:
        super().__init__(names)
        self.columns = columns

    @classmethod
    def of(cls, records: Mapping[str, TensorStats] | None = None) -> StatsTable:
        if isinstance(records, StatsTable):
            return records
        records = records or {}
        return cls(list(records), StatsColumns.of(list(records.values())))

    def where(self, mask: np.ndarray | Sequence[bool]) -> StatsTable:
        """The tensors for which a condition holds."""
        mask = np.asarray(mask, bool)
        if mask.all():
            return self
        return StatsTable(names_where(self.names, mask), self.columns.take(mask))

    def ending_with(self, suffix: str) -> StatsTable:
        """The tensors whose names end so."""
        candidates = self._containing(suffix)
        return candidates.where([name.endswith(suffix) for name in candidates])

    def with_leaf(self, prefix: str) -> StatsTable:
        """The tensors whose names have a last part that begins so, such as `running_`."""
        candidates = self._containing(prefix)
        return candidates.where([leaf_of(name).startswith(prefix) for name in candidates])

    def _containing(self, text: str) -> StatsTable:
        if text not in self._all_names:  # That is the rule, and is found in one call.
            return self.where(np.zeros(len(self), bool))
        return self.where([text in name for name in self.names])

    @functools.cached_property
    def _all_names(self) -> str:
        return "".join(self.names)

    def _record(self, row: int) -> TensorStats:
        return self.columns.record(row)

    def _records(self) -> list[TensorStats]:
        return self.columns.records()


@dataclass(frozen=True)
class OptimizerState:
    """What an optimizer holds for one parameter."""

    group: str | None
    """The parameter's group, as a key of `Snapshot.groups`."""
    step: float | None
    """The optimizer's own count of this parameter's updates, if it keeps one."""
    slots: dict[str, TensorStats]
    """The statistics of `exp_avg`, `momentum_buffer` and the like, without fingerprints and histograms."""


class OptimizerTable(Table[OptimizerState]):
    """An `OptimizerState` for each parameter, read like a dict.

    Args:
        names: The parameters.
        groups: Each one's `OptimizerState.group`.
        steps: Each one's `OptimizerState.step`.
        slot_counts: How many slots each has.
        slots: All their slots, end to end. Each has its own name, such as `exp_avg`.
    """

    def __init__(
        self,
        names: list[str],
        groups: list[str | None],
        steps: list[float | None],
        slot_counts: list[int],
        slots: StatsColumns,
    ) -> None:
        super().__init__(names)
        self.groups = groups
        self.steps = steps
        self.slot_counts = slot_counts
        self.slots = slots

    @classmethod
    def of(cls, records: Mapping[str, OptimizerState]) -> OptimizerTable:
        if isinstance(records, OptimizerTable):
            return records
        states = records.values()
        return cls(
            names=list(records),
            groups=[state.group for state in states],
            steps=[state.step for state in states],
            slot_counts=[len(state.slots) for state in states],
            slots=StatsColumns.of([stats for state in states for stats in state.slots.values()]),
        )

    @property
    def slot_owners(self) -> np.ndarray:
        """For each of `slots`, the name of its parameter."""
        return np.asarray(objects(self.names)[self._owners])

    def slots_where(self, mask: np.ndarray) -> Iterator[tuple[str, TensorStats]]:
        """Those of `slots` for which a condition holds, each after its parameter's name."""
        return zip(self.slot_owners[mask].tolist(), self.slots.take(mask).records(), strict=True)

    def by_parameter(self, slot_names: Sequence[str], values: np.ndarray) -> np.ndarray:
        """For each parameter, the value of the first of the named slots that it has, or else NaN.

        Args:
            slot_names: The slots to look for.
            values: A value for each of `slots`.
        """
        chosen = np.full(len(self), np.nan)
        for slot_name in reversed(slot_names):
            is_that_slot = self.slots["name"] == slot_name
            chosen[self._owners[is_that_slot]] = values[is_that_slot]
        return chosen

    @functools.cached_property
    def _owners(self) -> np.ndarray:
        """For each of `slots`, the row of its parameter."""
        return np.arange(len(self)).repeat(self.slot_counts)

    @functools.cached_property
    def _first_slots(self) -> list[int]:
        return [0, *itertools.accumulate(self.slot_counts)]

    def _record(self, row: int) -> OptimizerState:
        slots = map(self.slots.record, range(self._first_slots[row], self._first_slots[row + 1]))
        return OptimizerState(self.groups[row], self.steps[row], {stats.name: stats for stats in slots})

    def _records(self) -> Iterable[OptimizerState]:
        self.slots.records()  # Making them all at once is faster.
        return super()._records()


def is_among(names: list[str], chosen: Collection[str | None]) -> np.ndarray:
    """For each of the names, whether it is one of the chosen."""
    if not chosen:
        return np.zeros(len(names), bool)
    return np.fromiter(map(set(chosen).__contains__, names), bool, len(names))


def names_where(names: list[str], mask: np.ndarray) -> list[str]:
    """The names for which a condition holds."""
    return list(itertools.compress(names, mask.tolist()))
