"""How each parameter is trained, as a record for one and as a table for all."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptwatch.schema.columns import objects
from ckptwatch.schema.tables import Table, names_where


@dataclass(frozen=True)
class GradientRecord:
    """What one parameter's gradient was at the updates of its optimizer, since the job began."""

    updates: int
    """The number of those updates."""
    active: int
    """In how many it had a gradient other than zero."""
    idle: int
    """How many of the latest in a row were without such a gradient."""
    is_zero: bool
    """Whether it had a gradient of zero at the latest update, as opposed to a true one or none."""
    norm: float | None
    """The mean over the latest few dozen updates, or None if it had no gradient at all in them."""


@dataclass(frozen=True)
class Parameter:
    """How a tensor is trained. Only the live model knows this, so a snapshot of a file has none."""

    requires_grad: bool
    """Whether the tensor was trainable at the time of the save."""
    group: str | None = None
    """Its parameter group, as a key of `Snapshot.groups`. It is None if no optimizer holds the tensor."""
    has_grad: bool | None = None
    """Whether it had a gradient at any of the steps that were sampled since the last save."""
    was_trainable: bool | None = None
    """Whether `requires_grad` was set at those steps. It is None if that varied, or if none was sampled."""
    dtype: str | None = None
    """Its dtype in the live model. The save may have cast it to another."""
    pruned: bool = False
    """Whether `torch.nn.utils.prune` manages it."""
    renormed: bool = False
    """Whether it belongs to an embedding with `max_norm`, whose forward pass rewrites it."""
    gradient: GradientRecord | None = None
    """What its gradient was from step to step, if the steps were traced and an optimizer holds it."""


class GradientColumns(NamedTuple):
    """The fields of `GradientRecord` as arrays. A row without `updates` stands for no record."""

    updates: np.ndarray
    active: np.ndarray
    idle: np.ndarray
    is_zero: np.ndarray
    norm: np.ndarray
    """NaN stands for None."""

    @classmethod
    def blank(cls, count: int) -> GradientColumns:
        updates, active, idle = np.zeros((3, count), int)
        return cls(updates, active, idle, np.zeros(count, bool), np.full(count, np.nan))

    def take(self, rows: np.ndarray) -> GradientColumns:
        return GradientColumns(*(column[rows] for column in self))


class ParameterColumns(NamedTuple):
    """The other fields of `Parameter` as arrays. Those that may be None hold Python's objects."""

    requires_grad: np.ndarray
    group: np.ndarray
    has_grad: np.ndarray
    was_trainable: np.ndarray
    dtype: np.ndarray
    pruned: np.ndarray
    renormed: np.ndarray


class ParameterTable(Table[Parameter]):
    """A `Parameter` for each name, read like a dict."""

    def __init__(self, names: list[str], columns: ParameterColumns, gradients: GradientColumns) -> None:
        super().__init__(names)
        self.columns = columns
        self.gradients = gradients

    @classmethod
    def of(cls, records: Mapping[str, Parameter]) -> ParameterTable:
        if isinstance(records, ParameterTable):
            return records
        parameters = records.values()
        columns = ParameterColumns(
            requires_grad=np.array([each.requires_grad for each in parameters], bool),
            group=objects([each.group for each in parameters]),
            has_grad=objects([each.has_grad for each in parameters]),
            was_trainable=objects([each.was_trainable for each in parameters]),
            dtype=objects([each.dtype for each in parameters]),
            pruned=np.array([each.pruned for each in parameters], bool),
            renormed=np.array([each.renormed for each in parameters], bool),
        )
        traced = [each.gradient or GradientRecord(0, 0, 0, False, None) for each in parameters]
        gradients = GradientColumns(
            updates=np.array([each.updates for each in traced], int),
            active=np.array([each.active for each in traced], int),
            idle=np.array([each.idle for each in traced], int),
            is_zero=np.array([each.is_zero for each in traced], bool),
            norm=np.array([each.norm for each in traced], float),
        )
        return cls(list(records), columns, gradients)

    def take(self, rows: np.ndarray, names: list[str]) -> ParameterTable:
        """Those rows under those names."""
        columns = ParameterColumns(*(column[rows] for column in self.columns))
        return ParameterTable(names, columns, self.gradients.take(rows))

    def where(self, mask: np.ndarray) -> ParameterTable:
        """The parameters for which a condition holds."""
        return self if mask.all() else self.take(mask, names_where(self.names, mask))

    def _record(self, row: int) -> Parameter:
        updates, active, idle, is_zero, norm = (column.item(row) for column in self.gradients)
        gradient = GradientRecord(updates, active, idle, is_zero, None if math.isnan(norm) else norm)
        fields = [column.item(row) for column in self.columns]
        return Parameter(*fields, gradient if updates else None)  # type: ignore[call-arg]
