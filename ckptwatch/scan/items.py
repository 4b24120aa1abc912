"""The tensors that a scan is to read: one by one, and as columns."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ckptwatch.checkpoint.tensors.base import Tensor
from ckptwatch.checkpoint.tensors.memory import HostTensors
from ckptwatch.scan.tally import Header
from ckptwatch.schema.columns import Fields, objects

ITEM_ROW = np.dtype(
    [
        ("size", "i8"),  # How many values there are to read. A shard has fewer than its `numel`.
        ("address", "i8"),
        ("original", "i8"),  # The first row that needs the very same scan. That is mostly its own.
        *((flag, "?") for flag in ("is_readable", "is_shard", "detailed", "keeps_arrays")),
    ]
)


@dataclass(slots=True)
class Item:
    """A tensor to scan."""

    name: str
    tensor: Tensor
    detailed: bool = True
    """Whether it gets a histogram, quantiles and a fingerprint."""
    keeps_arrays: bool = True
    """If not, the histogram and the fingerprint are dropped at once. They take up to 5 kB."""

    @property
    def header(self) -> Header:
        """The first fields of its record. For a shard, they describe the whole tensor."""
        tensor = self.tensor
        if tensor.shard is None:
            return Header(self.name, tensor.shape, tensor.stored_dtype.name, tensor.numel)
        whole = tensor.shard.whole
        return Header(self.name, whole, tensor.stored_dtype.name, math.prod(whole))


@dataclass(frozen=True)
class ItemColumns:
    """Many items, with a row for each. The scan is planned from these arrays."""

    headers: Fields
    """The fields of `Item.header`."""
    dtypes: np.ndarray
    """The `DType` in which each is read."""
    rows: np.ndarray
    """An `ITEM_ROW` for each."""
    tensor: Callable[[int], Tensor]
    """Gives the tensor of a row. A small one that has an address is never asked for."""

    @classmethod
    def of(cls, items: Sequence[Item]) -> ItemColumns:
        tensors = [item.tensor for item in items]
        rows = np.zeros(len(items), ITEM_ROW)
        rows["size"] = [tensor.numel for tensor in tensors]
        rows["address"] = [tensor.address for tensor in tensors]
        rows["original"] = _first_of_each_tie(items)
        rows["is_readable"] = [not tensor.unreadable for tensor in tensors]
        rows["is_shard"] = [tensor.shard is not None for tensor in tensors]
        rows["detailed"] = [item.detailed for item in items]
        rows["keeps_arrays"] = [item.keeps_arrays for item in items]
        headers = {
            "name": objects([item.name for item in items]),
            "shape": objects([tensor.shape for tensor in tensors]),
            "dtype": objects([tensor.stored_dtype.name for tensor in tensors]),
            "numel": rows["size"].copy(),
        }
        for row in np.flatnonzero(rows["is_shard"]).tolist():
            _, headers["shape"][row], _, headers["numel"][row] = items[row].header
        return cls(headers, objects([tensor.dtype for tensor in tensors]), rows, tensors.__getitem__)

    @classmethod
    def of_slots(cls, names: list[str], tensors: HostTensors) -> ItemColumns:
        """For tensors that need no details, and are not looked through for ties."""
        rows = np.zeros(len(names), ITEM_ROW)
        rows["size"] = tensors.sizes
        rows["address"] = tensors.addresses
        rows["original"] = np.arange(len(names))
        rows["is_readable"] = True
        headers = {
            "name": objects(names),
            "shape": objects(tensors.shapes),
            "dtype": objects(list(map(operator.attrgetter("name"), tensors.dtypes))),
            "numel": rows["size"].copy(),
        }
        return cls(headers, objects(tensors.dtypes), rows, tensors.__getitem__)

    @classmethod
    def joined(cls, parts: Sequence[ItemColumns]) -> ItemColumns:
        """The parts, end to end."""
        counts = [len(part.rows) for part in parts]
        first_rows = [0, *itertools.accumulate(counts)][:-1]
        part_numbers = np.arange(len(parts)).repeat(counts)

        def tensor(row: int) -> Tensor:
            number = part_numbers[row]
            return parts[number].tensor(row - first_rows[number])

        rows = np.concatenate([part.rows for part in parts])
        rows["original"] += np.repeat(first_rows, counts)
        headers = {name: np.concatenate([part.headers[name] for part in parts]) for name in Header._fields}
        return cls(headers, np.concatenate([part.dtypes for part in parts]), rows, tensor)


def _first_of_each_tie(items: Sequence[Item]) -> Sequence[int]:
    identities = [item.tensor.identity for item in items]
    if len(set(identities)) == len(items):
        return range(len(items))
    first_rows: dict[Hashable, int] = {}
    return [
        first_rows.setdefault((identity, items[row].detailed), row) if identity else row
        for row, identity in enumerate(identities)
    ]
