"""Records as JSON, with their arrays in safetensors. docs/stored-formats.md describes the result."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import operator
import types
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy

from ckptwatch.checkpoint.formats.safetensors_file import header_of
from ckptwatch.checkpoint.tensors.base import Shape
from ckptwatch.history import columns
from ckptwatch.history.columns import RowArrays, stored_fields
from ckptwatch.schema.columns import NO_COUNT, StatsColumns
from ckptwatch.schema.dtypes import DTYPES, DType
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.stats import BINS, SCALAR_FIELDS, TensorStats
from ckptwatch.schema.trace import Curves, LayerNorms, Trace

T = TypeVar("T")

RECORD_FORMAT = 1
SNAPSHOT_FORMAT = 2
"""Format 1 has a row for each tensor, and format 2 a column for each field."""

_SCALARS = (str, int)
_COLUMNS = list(SCALAR_FIELDS)
_row_of = operator.attrgetter(*_COLUMNS)


class TensorRows(NamedTuple):
    """A snapshot's model tensors as plain rows, which are much quicker to read than records."""

    columns: list[str]
    """The names of fields of `TensorStats`."""
    rows: Sequence[Sequence[Any]]
    changes: dict[str, float]
    baseline: str | None


def dump_record(record: object) -> bytes:
    """A dataclass without tensors' statistics as JSON. `decode` reads it."""
    return _dumps({"format": RECORD_FORMAT, **encode(record)})


def _dumps(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":"), check_circular=False).encode()


def dump_snapshot(snapshot: Snapshot) -> tuple[bytes, bytes]:
    """The snapshot's scalars as JSON, and its fingerprints and histograms as safetensors."""
    rows: list[StatsColumns] = []
    column = columns.pack([snapshot], rows)
    row_count = sum(map(len, rows))
    return _dumps({"format": SNAPSHOT_FORMAT, "row_count": row_count, "snapshot": column}), _dump_arrays(rows)


def _dump_arrays(rows: list[StatsColumns]) -> bytes:
    """The library's writer would take the fingerprints as one array, and then copy that twice more."""
    sketches = [sketch for each in rows for sketch in each["sketch"].tolist() if sketch is not None]
    histograms = [histogram for each in rows for histogram in each["histogram"].tolist()]
    counts = _end_to_end(histograms, np.int64).reshape(-1, BINS)
    others = {
        "sketch_sizes": _end_to_end([each.sketch_sizes for each in rows], np.int32),
        "histograms": counts.astype(np.min_scalar_type(counts.max(initial=0))),
        "has_histogram": np.array([each is not None for each in histograms], bool),
    }
    layout: dict[str, tuple[DType, Shape]] = {"sketches": (DTYPES["float32"], (sum(map(len, sketches)),))}
    layout |= {name: (DTYPES[array.dtype.name], array.shape) for name, array in others.items()}
    values = [np.ascontiguousarray(sketch, np.float32).data for sketch in sketches]
    return b"".join([header_of(layout, {}), *values, *(array.data for array in others.values())])


def _end_to_end(arrays: Sequence[np.ndarray | None], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *[each for each in arrays if each is not None]])


def row_count(content: dict[str, Any]) -> int:
    """How many tensors a snapshot's parsed JSON describes."""
    return len(content["rows"]) if content["format"] == 1 else int(content["row_count"])


def load_arrays(data: bytes, count: int) -> RowArrays:
    """Split a file of arrays into the parts of its `count` tensors."""
    stored = safetensors.numpy.load(data)
    sizes = stored["sketch_sizes"].tolist()
    if len(sizes) != count:
        raise ValueError(f"it describes {len(sizes)} tensors, and its snapshot {count}")
    histograms = stored["histograms"].astype(np.int64, copy=False)
    arrays = RowArrays([], [])
    sketch_start = 0
    histogram_index = 0
    for size, has_histogram in zip(sizes, stored["has_histogram"], strict=True):
        sketch = None
        if size != NO_COUNT:
            sketch = stored["sketches"][sketch_start : sketch_start + size]
            sketch_start += size
        histogram = None
        if has_histogram:
            histogram = histograms[histogram_index]
            histogram_index += 1
        arrays.sketch.append(sketch)
        arrays.histogram.append(histogram)
    return arrays


def load_snapshot(content: dict[str, Any], arrays: RowArrays | None) -> Snapshot:
    """The inverse of `dump_snapshot`, from its parsed JSON and the result of `load_arrays`."""
    if content["format"] == 1:
        return _load_format_1(content, arrays)
    (snapshot,) = columns.unpack(Snapshot, content["snapshot"], arrays)
    return typing.cast(Snapshot, snapshot)


def _load_format_1(content: dict[str, Any], arrays: RowArrays | None) -> Snapshot:
    table = []
    for index, row in enumerate(content["rows"]):
        fields = dict(zip(content["columns"], row, strict=True))
        fields["shape"] = tuple(fields["shape"])
        if fields["quantiles"]:
            fields["quantiles"] = tuple(fields["quantiles"])
        if arrays is not None:
            fields["sketch"] = arrays.sketch[index]
            fields["histogram"] = arrays.histogram[index]
        table.append(TensorStats(**fields))
    return decode(Snapshot, content["snapshot"], table)


def load_tensor_rows(content: dict[str, Any]) -> TensorRows:
    """The part of a snapshot's parsed JSON that describes the model's tensors."""
    tree = content["snapshot"]
    if content["format"] == 1:
        rows = [content["rows"][index] for index in tree["tensors"].values()]
        return TensorRows(content["columns"], rows, tree["changes"], tree["baseline"])
    (changes,) = columns.unpack(dict[str, float], tree["fields"]["changes"])
    (baseline,) = columns.unpack(str, tree["fields"]["baseline"])
    tensors = tree["fields"]["tensors"]["items"]
    if not tensors:
        return TensorRows(_COLUMNS, [], changes, baseline)
    fields = columns.unpack_fields(TensorStats, tensors)
    return TensorRows(list(fields), list(zip(*fields.values(), strict=True)), changes, baseline)


def tensor_rows_of(snapshot: Snapshot) -> TensorRows:
    """What `load_tensor_rows` would give once the snapshot is stored."""
    rows = list(map(_row_of, snapshot.tensors.values()))
    return TensorRows(_COLUMNS, rows, snapshot.changes, snapshot.baseline)


def dump_trace(trace: Trace) -> bytes:
    """The trace's arrays as safetensors. The layers' names are among them, as the bytes of a JSON list."""
    arrays = {name: np.ascontiguousarray(values) for name, values in vars(trace.curves).items()}
    arrays["layers"] = np.frombuffer(json.dumps(trace.layer_norms.layers).encode(), np.uint8)
    arrays["layer_step"] = np.ascontiguousarray(trace.layer_norms.step)
    arrays["layer_norms"] = np.ascontiguousarray(trace.layer_norms.norms)
    return safetensors.numpy.save(arrays)


def load_trace(data: bytes) -> Trace:
    """The inverse of `dump_trace`."""
    arrays = safetensors.numpy.load(data)
    layers = json.loads(arrays["layers"].tobytes())
    curves = Curves(**{field.name: arrays[field.name] for field in dataclasses.fields(Curves)})
    return Trace(curves, LayerNorms(layers, arrays["layer_step"], arrays["layer_norms"]))


def encode(value: Any) -> Any:
    """Plain JSON values, with an object for each dataclass."""
    if value is None or isinstance(value, _SCALARS):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        value = sorted(value)
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return {name: encode(getattr(value, name)) for name in stored_fields(value.__class__)}


def decode(cls: type[T], value: Any, table: Sequence[TensorStats] = ()) -> T:
    """The inverse of `encode`, guided by the type hints of `cls`. A missing field gets its default.

    In a snapshot of format 1, an index into `table` stands for a tensor's statistics.
    """
    return typing.cast(T, _decode(cls, value, table))


def _decode(hint: Any, value: Any, table: Sequence[TensorStats]) -> Any:
    if value is None or hint is str or hint is int or hint is bool:
        return value
    if hint is float:
        return float(value)
    if hint is TensorStats:
        return table[value]
    origin, arguments = _parts(hint)
    if origin in (types.UnionType, typing.Union):
        return _decode(arguments[0], value, table)
    if origin is dict:
        return {key: _decode(arguments[1], item, table) for key, item in value.items()}
    if origin in (list, tuple, frozenset):
        return origin(_decode(arguments[0], item, table) for item in value)
    if origin is typing.Literal:
        if value not in arguments:
            raise ValueError(f"{value!r} is not one of {arguments}")
        return value
    stored = {name: field_hint for name, field_hint in stored_fields(hint).items() if name in value}
    return hint(**{name: _decode(field_hint, value[name], table) for name, field_hint in stored.items()})


@functools.cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(hint), typing.get_args(hint)
