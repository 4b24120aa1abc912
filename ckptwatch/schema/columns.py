"""The statistics of many tensors as arrays, for models with thousands of them.

The kernel fills such columns, the rules' signals are worked out from them, and the history stores them. A
`TensorStats` is made only for a tensor that someone asks about.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.stats import BINS, QUANTILES, TensorStats, is_matrix_shape

Key = TypeVar("Key", bound=Hashable)

Fields = dict[str, np.ndarray]
"""An array for each field of `TensorStats`, with a row for each tensor."""

FIELDS = tuple(each.name for each in dataclasses.fields(TensorStats))
NO_COUNT = -1
_COUNTS = ("numel", "nan", "inf", "zeros", "mantissa_bits")
"""These fields are int64, with `NO_COUNT` for None."""
_FLOATS = ("mean", "std", "abs_mean", "l2", "bulk_max", "sketch_unit")
"""These are float64, with NaN for None, and so is `quantiles`. All other fields hold Python's objects."""


class StatsColumns:
    """Some tensors' statistics. Each property has a row for each, and means what it does in `TensorStats`.

    Args:
        fields: They must not change afterwards.
    """

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._selected = fields
        """The fields at `_rows`, as far as they have been asked for."""
        self._rows = np.arange(len(fields["name"]))
        """The rows of `_fields` that belong here. Selections share the fields and the records."""
        self._records = np.empty(len(self._rows), object)
        """The records that have been made so far, by their row in `_fields`."""

    @classmethod
    def of(cls, records: Sequence[TensorStats]) -> StatsColumns:
        """The columns of these records, in their order."""
        columns = cls({name: _column_of(name, map(operator.attrgetter(name), records)) for name in FIELDS})
        columns._records = objects(records)
        return columns

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, field: str) -> np.ndarray:
        """One field as it is held, which must not be changed. See `is_known` for what stands for None."""
        if field not in self._selected:
            self._selected[field] = self._fields[field][self._rows]
        return self._selected[field]

    def take(self, rows: np.ndarray) -> StatsColumns:
        """Some of the rows, which are given as indices or as a mask."""
        chosen = self._rows[rows]
        if np.array_equal(chosen, self._rows):
            return self  # So what has been worked out is not lost.
        selection = object.__new__(StatsColumns)
        selection._fields = self._fields
        selection._selected = {}
        selection._records = self._records
        selection._rows = chosen
        return selection

    def section(self, start: int, stop: int) -> StatsColumns:
        """A copy of a range of rows, which keeps the arrays of no other rows alive."""
        return StatsColumns({name: self[name][start:stop].copy() for name in FIELDS})

    def without_arrays(self) -> StatsColumns:
        """A copy without the fingerprints and histograms."""
        nothing = np.empty(len(self), object)
        return StatsColumns({name: self[name] for name in FIELDS} | {"sketch": nothing, "histogram": nothing})

    def record(self, row: int) -> TensorStats:
        place = self._rows[row]
        if self._records[place] is None:
            self._records[place] = TensorStats(*[_value_at(self._fields[name], place) for name in FIELDS])
        stats: TensorStats = self._records[place]
        return stats

    def records(self) -> list[TensorStats]:
        """This is several times as fast as asking for each `record`."""
        missing = self._rows[~self._records[self._rows].astype(bool)]
        if len(missing):
            values = {name: _values_of(column[missing]) for name, column in self._fields.items()}
            self._records[missing] = objects(_records_from(len(missing), values))
        return list(self._records[self._rows].tolist())

    @functools.cached_property
    def scanned(self) -> np.ndarray:
        return self["digest"].astype(bool)

    @functools.cached_property
    def numel(self) -> np.ndarray:
        return self["numel"].astype(float)

    @functools.cached_property
    def non_finite(self) -> np.ndarray:
        return np.asarray(np.maximum(self["nan"], 0) + np.maximum(self["inf"], 0))

    @functools.cached_property
    def zeros(self) -> np.ndarray:
        """It is 0 where it is unknown."""
        return np.asarray(np.maximum(self["zeros"], 0))

    @functools.cached_property
    def is_float(self) -> np.ndarray:
        kinds = _by_distinct(lambda name: dtype_named(name).kind, self["dtype"], str)
        return np.asarray((kinds == "float") | (kinds == "complex") | ((kinds == "opaque") & self.scanned))

    @functools.cached_property
    def is_matrix(self) -> np.ndarray:
        return _by_distinct(is_matrix_shape, self["shape"], bool)

    @functools.cached_property
    def rms(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(np.hypot(_or_zero(self["mean"]), _or_zero(self["std"])))

    @functools.cached_property
    def norm(self) -> np.ndarray:
        without_l2 = np.where(np.isnan(self["mean"]), 0.0, np.inf)
        return np.where(np.isnan(self["l2"]), without_l2, self["l2"])

    @functools.cached_property
    def lowest(self) -> np.ndarray:
        """`min` as floats, with NaN for None."""
        return self["min"].astype(float)

    @functools.cached_property
    def highest(self) -> np.ndarray:
        """`max` as floats, with NaN for None."""
        return self["max"].astype(float)

    @functools.cached_property
    def abs_max(self) -> np.ndarray:
        return _or_zero(np.maximum(np.abs(self.lowest), np.abs(self.highest)))

    @functools.cached_property
    def sketch_sizes(self) -> np.ndarray:
        """The length of each fingerprint, or `NO_COUNT`."""
        return np.array(
            [NO_COUNT if each is None else len(each) for each in self["sketch"].tolist()], np.int32
        )

    def share_within(self, limits: np.ndarray) -> np.ndarray:
        """The share of each tensor's values whose magnitude is below its limit. NaN without a histogram.

        The values count as evenly spread within each bin, apart from the zeros.
        """
        unknown = np.full(BINS, np.nan)
        histograms = [unknown if each is None else each for each in self["histogram"].tolist()]
        counts = np.array(histograms, float).reshape(-1, BINS)
        before_each_bin = counts.cumsum(axis=1) - counts
        rows = np.arange(len(counts))

        def count_below(limit: np.ndarray) -> np.ndarray:
            share = np.where(limit >= self.highest, 1.0, (limit - self.lowest) / (self.highest - self.lowest))
            position = BINS * np.clip(share, 0.0, 1.0)
            bins = np.minimum(_or_zero(position).astype(int), BINS - 1)
            return np.asarray(before_each_bin[rows, bins] + counts[rows, bins] * (position - bins))

        with np.errstate(all="ignore"):
            return np.asarray(np.maximum(count_below(limits) - count_below(-limits), self.zeros) / self.numel)


def blank_fields(count: int) -> Fields:
    """The fields of so many tensors of which nothing is known yet."""
    fields = {name: _column_of(name, [None]).repeat(count, axis=0) for name in FIELDS}
    fields["sketch_unit"][:] = 1.0
    return fields


def is_known(column: np.ndarray) -> np.ndarray:
    """Which rows of a field of numbers don't stand for None."""
    if column.dtype.kind == "i":
        return np.asarray(column != NO_COUNT)
    return np.asarray(~np.isnan(column if column.ndim == 1 else column[:, 0]))


def objects(values: Collection[object]) -> np.ndarray:
    """A flat array of the values themselves. `np.array` would look into tuples and arrays."""
    return np.fromiter(values, object, len(values))


def _records_from(count: int, values: Mapping[str, Iterable[object]]) -> list[TensorStats]:
    """This fills one field at a time, which is three times as fast as calling a frozen class for each."""
    records = list(map(object.__new__, itertools.repeat(TensorStats, count)))
    for name in FIELDS:
        deque(map(vars(TensorStats)[name].__set__, records, values[name]), maxlen=0)
    return records


def _column_of(field: str, values: Iterable[Any]) -> np.ndarray:
    if field in _FLOATS:
        return np.array(list(values), float)
    if field in _COUNTS:
        return np.array([NO_COUNT if value is None else value for value in values], np.int64)
    if field == "quantiles":
        rows = [value or (np.nan,) * len(QUANTILES) for value in values]
        return np.array(rows, float).reshape(len(rows), len(QUANTILES))
    return objects(list(values))


def _values_of(column: np.ndarray) -> list[Any]:
    """A field's values as a record has them."""
    values = column.tolist()
    if column.dtype.kind == "O":
        return list(values)
    if column.ndim > 1:
        values = map(tuple, values)
    return [value if known else None for value, known in zip(values, is_known(column).tolist(), strict=True)]


def _value_at(column: np.ndarray, row: int) -> Any:
    """One of `_values_of`."""
    if column.ndim > 1:
        return None if math.isnan(column[row, 0]) else tuple(column[row].tolist())
    value = column.item(row)
    kind = column.dtype.kind
    return None if (kind == "f" and math.isnan(value)) or (kind == "i" and value == NO_COUNT) else value


def _by_distinct(function: Callable[[Key], object], column: np.ndarray, dtype: type) -> np.ndarray:
    """Apply a function to a column of objects, once for each distinct value."""
    values = column.tolist()
    codes = {value: code for code, value in enumerate(set(values))}
    results: np.ndarray = np.array(list(map(function, codes)), dtype)
    return np.asarray(results[np.fromiter(map(codes.__getitem__, values), np.intp, len(values))])


def _or_zero(column: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(column), 0.0, column)
