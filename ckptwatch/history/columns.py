"""A list of like values as JSON, a field at a time. docs/stored-formats.md describes the result.

A snapshot holds several records for each tensor. Taken one by one, they cost more time than the save itself,
and so does writing their floats as decimal text. Here every step handles a whole column in one call.
"""

from __future__ import annotations

import base64
import functools
import itertools
import math
import operator
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptwatch.schema.columns import StatsColumns, is_known
from ckptwatch.schema.parameters import GradientRecord, Parameter, ParameterTable
from ckptwatch.schema.records import Json
from ckptwatch.schema.stats import SCALAR_FIELDS, TensorStats
from ckptwatch.schema.tables import OptimizerState, OptimizerTable, StatsTable, Table

Hint = Any
"""A type annotation, as `typing.get_type_hints` gives it."""

_SHORT = 8
"""Up to this many scalars stay a plain list, which people can read."""
_MOST_DISTINCT = 256
"""One byte can pick among this many values."""
_FLOAT = np.dtype("<f8")
_TABLES: dict[Hint, Hint] = {
    StatsTable: dict[str, TensorStats],
    ParameterTable | None: dict[str, Parameter] | None,
    OptimizerTable | None: dict[str, OptimizerState] | None,
}
"""What a snapshot's tables are read as."""


class RowArrays(NamedTuple):
    """The arrays of each `TensorStats` in a snapshot. They have a file of their own, which may be gone."""

    sketch: list[np.ndarray | None]
    histogram: list[np.ndarray | None]


def pack(values: Sequence[object], rows: list[StatsColumns]) -> Json:
    """The column that holds these values, which all belong to one field.

    Args:
        values: Scalars, containers, tables or dataclasses, any of which may be None.
        rows: Gets the tensors' statistics among them, so that the caller can store their arrays.
    """
    kinds = set(map(type, values))
    if all(issubclass(kind, str | int | float | None) for kind in kinds) and len(values) <= _SHORT:
        return _plain(values)
    if kinds - {types.NoneType} in ({str}, {int}, {bool}, set()):
        return _pack_repetitive(values)
    if types.NoneType in kinds:
        present = [value for value in values if value is not None]
        flags = _pack_repetitive([value is not None for value in values])
        return {"present": flags, "values": pack(present, rows)}
    if all(issubclass(kind, float) for kind in kinds):
        return _pack_numbers(np.array(values, _FLOAT))
    if all(issubclass(kind, str | int | float) for kind in kinds):
        return _plain(values)
    if all(issubclass(kind, dict | list | tuple | frozenset) for kind in kinds):
        return _pack_containers(values, rows)
    if kinds == {TensorStats}:
        return _pack_stats(StatsColumns.of(typing.cast(Sequence[TensorStats], values)), rows)
    if isinstance(values[0], Table):
        # Only a snapshot has tables, and it is packed alone.
        (table,) = typing.cast(Sequence[Table[object]], values)
        return {"lengths": [len(table)], "keys": table.names, "items": _pack_rows(table, rows)}
    return _pack_records(values, rows)


def _plain(scalars: Sequence[object]) -> list[Json]:
    """JSON has no NaN or Inf, so those become text."""
    return [str(each) if isinstance(each, float) and not math.isfinite(each) else each for each in scalars]


def _pack_repetitive(scalars: Sequence[object]) -> Json:
    most = min(_MOST_DISTINCT, len(scalars) // 2)
    if len(scalars) <= _SHORT or len(set(scalars[: most + 1])) > most:  # Names give themselves away early.
        return scalars
    distinct = dict.fromkeys(scalars)
    if len(distinct) > most:
        return scalars
    code_of = {value: code for code, value in enumerate(distinct)}
    codes = bytes(map(code_of.__getitem__, scalars)) if len(distinct) > 1 else bytes(len(scalars))
    return {"distinct": list(distinct), "codes": _text_of(codes)}


def _pack_numbers(numbers: np.ndarray) -> Json:
    """The same forms as for a list of floats, of tuples of floats, or of integers or flags."""
    if numbers.ndim > 1:
        lengths = np.full(len(numbers), numbers.shape[1])
        return {"lengths": _pack_numbers(lengths), "items": _pack_numbers(numbers.ravel())}
    if len(numbers) <= _SHORT:
        return _plain(numbers.tolist())
    if numbers.dtype.kind == "f":
        return {"floats": _text_of(numbers.astype(_FLOAT, copy=False).tobytes())}
    distinct = numbers[:1] if numbers.min() == numbers.max() else np.unique(numbers)
    if len(distinct) > _MOST_DISTINCT:
        return numbers.tolist()
    codes = np.searchsorted(distinct, numbers).astype(np.uint8)
    return {"distinct": distinct.tolist(), "codes": _text_of(codes.tobytes())}


def _pack_containers(containers: Sequence[Any], rows: list[StatsColumns]) -> Json:
    column = {"lengths": _pack_repetitive(list(map(len, containers)))}
    members: Iterable[Iterable[object]] = containers
    if isinstance(containers[0], dict):
        column["keys"] = pack(_joined(containers), rows)
        members = map(dict.values, containers)
    elif isinstance(containers[0], frozenset):
        members = map(sorted, containers)
    column["items"] = pack(_joined(members), rows)
    return column


def _pack_records(records: Sequence[Any], rows: list[StatsColumns]) -> Json:
    names = stored_fields(records[0].__class__)
    return {"fields": {name: pack(list(map(operator.attrgetter(name), records)), rows) for name in names}}


def _pack_rows(table: Table[object], rows: list[StatsColumns]) -> Json:
    """What `pack` would make of the table's records."""
    if isinstance(table, StatsTable):
        return _pack_stats(table.columns, rows)
    if isinstance(table, ParameterTable):
        is_traced = table.gradients.updates > 0
        gradients = {"fields": _pack_fields(GradientRecord, table.gradients.take(is_traced))}
        fields = _pack_fields(Parameter, table.columns)
        return {"fields": {**fields, "gradient": {"present": _pack_numbers(is_traced), "values": gradients}}}
    assert isinstance(table, OptimizerTable)
    slots = {
        "lengths": _pack_repetitive(table.slot_counts),
        "keys": _pack_repetitive(table.slots["name"].tolist()),
        "items": _pack_stats(table.slots, rows),
    }
    return {"fields": {"group": pack(table.groups, rows), "step": pack(table.steps, rows), "slots": slots}}


def _pack_stats(columns: StatsColumns, rows: list[StatsColumns]) -> Json:
    if not len(columns):
        return []
    first_row = sum(map(len, rows))
    rows.append(columns)
    return {
        "first_row": first_row,
        "fields": _pack_fields(TensorStats, map(columns.__getitem__, SCALAR_FIELDS)),
    }


def _pack_fields(cls: type, columns: Iterable[np.ndarray]) -> dict[str, Json]:
    """The columns are those of the first fields of `cls`, in their order."""
    return dict(zip(stored_fields(cls), map(_pack_array, columns), strict=False))


def _pack_array(column: np.ndarray) -> Json:
    """For a field of a table, which holds no statistics of its own."""
    if column.dtype.kind == "O":
        return pack(column.tolist(), [])
    is_present = is_known(column)
    if is_present.all():
        return _pack_numbers(column)
    return {"present": _pack_numbers(is_present), "values": _pack_numbers(column[is_present])}


def _joined(members: Iterable[Iterable[object]]) -> list[object]:
    return list(itertools.chain.from_iterable(members))


def _text_of(data: bytes) -> str:
    return base64.b64encode(data).decode()


def unpack(hint: Hint, column: Json, arrays: RowArrays | None = None) -> list[Any]:
    """The inverse of `pack`. No count in the column is trusted, so the result is bounded by the file's size.

    Args:
        hint: The type of the values.
        column: What `pack` returned.
        arrays: The arrays of the rows, unless they are gone or not wanted.

    Raises:
        ValueError: The column is damaged. That may also show as a `TypeError` or a `LookupError`.
    """
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    if isinstance(column, list):
        return _checked(hint, column)
    if "distinct" in column:
        return list(map(_checked(hint, column["distinct"]).__getitem__, base64.b64decode(column["codes"])))
    if "floats" in column:
        return list(np.frombuffer(base64.b64decode(column["floats"]), _FLOAT).tolist())
    if "present" in column:
        flags = unpack(bool, column["present"])
        present = iter(_counted(unpack(hint, column["values"], arrays), flags.count(True)))
        return [next(present) if flag is True else None for flag in flags]
    if "lengths" in column:
        return _unpack_containers(hint, column, arrays)
    return _unpack_records(hint, column, arrays)


def _checked(hint: Hint, scalars: list[Json]) -> list[Any]:
    """Integers stay as they are where floats belong, since a tensor's extremes may need all 64 bits."""
    if hint is float:
        return [each if each is None or isinstance(each, int) else float(each) for each in scalars]
    if hint in (str, int, bool):
        return scalars
    allowed = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
    for each in scalars:
        if each is not None and each not in allowed:
            raise ValueError("a field has a value of the wrong kind")
    return scalars


def _unpack_containers(hint: Hint, column: Json, arrays: RowArrays | None) -> list[Any]:
    container: Hint = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if container is dict:
        keys = unpack(arguments[0], column["keys"])
        items = list(zip(keys, unpack(arguments[1], column["items"], arrays), strict=True))
    else:
        items = unpack(arguments[0], column["items"], arrays)
    lengths = unpack(int, column["lengths"])
    _counted(items, sum(lengths))
    remaining = iter(items)
    return [container(itertools.islice(remaining, length)) for length in lengths]


def _unpack_records(cls: Hint, column: Json, arrays: RowArrays | None) -> list[Any]:
    fields = unpack_fields(cls, column, arrays)
    if cls is TensorStats and arrays is not None:
        rows = slice(column["first_row"], column["first_row"] + len(fields["name"]))
        fields["sketch"] = arrays.sketch[rows]
        fields["histogram"] = arrays.histogram[rows]
    return [cls(**dict(zip(fields, row, strict=True))) for row in zip(*fields.values(), strict=True)]


def unpack_fields(cls: type, column: Json, arrays: RowArrays | None = None) -> dict[str, list[Any]]:
    """The values of each known field in a column of records, without making the records."""
    stored = column["fields"]
    hints = stored_fields(cls)
    return {name: unpack(hint, stored[name], arrays) for name, hint in hints.items() if name in stored}


def _counted(values: list[Any], count: int) -> list[Any]:
    if len(values) != count:
        raise ValueError(f"a column has {len(values)} values where {count} belong")
    return values


@functools.cache
def stored_fields(cls: type) -> dict[str, Hint]:
    """The type of each field of a dataclass that goes into JSON."""
    hints = typing.get_type_hints(cls)
    if cls is TensorStats:
        return {name: hints[name] for name in SCALAR_FIELDS}
    return {name: _TABLES.get(hint, hint) for name, hint in hints.items()}
