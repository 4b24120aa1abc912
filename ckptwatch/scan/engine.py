"""Cut tensors into tasks for the kernel: large ones are split, small ones batched.

The cuts depend on a tensor's size alone and merge in order, so a result is the same for any number of
threads, and for a tensor in memory and in a file.
"""

from __future__ import annotations

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptwatch.checkpoint.tensor import CHUNK, Scratch, Tensor, row_major_strides
from ckptwatch.dtypes import DType
from ckptwatch.progress import Meter
from ckptwatch.scan import native, pool
from ckptwatch.scan.tally import Header, Scanner, Tally, address_of
from ckptwatch.stats import TensorStats

_PART = 8 * CHUNK
"""A larger tensor is cut at multiples of this."""
_BATCH = 256
"""The tensors of one task."""
_TINY = 4096
"""Up to here, copying a tensor that has no address costs less than a call of its own."""
_RUNS = 4096
"""The runs of one call, for a shard with short rows."""
_FOLD = 16
"""So many parts are merged at once, which bounds their memory."""


@dataclass(slots=True)
class Item:
    """A tensor to scan. Without `detailed` it gets no histogram, quantiles or fingerprint."""

    name: str
    tensor: Tensor
    detailed: bool = True

    @property
    def header(self) -> Header:
        tensor = self.tensor
        if tensor.shard is None:
            return self.name, tensor.shape, tensor.stored_dtype.name, tensor.numel
        return self.name, tensor.shard.whole, tensor.stored_dtype.name, math.prod(tensor.shard.whole)


Result = TensorStats | Tally
"""A shard's result is a `Tally`, to be merged with those of the other shards."""


def scan(items: Sequence[Item], threads: int | None = None, meter: Meter | None = None) -> list[Result]:
    """One result per item. Tied tensors are read once; unreadable ones get a record without statistics."""
    native.load()
    meter = meter or Meter()
    first: dict[Hashable, int] = {}
    sources = [
        first.setdefault((it.tensor.identity, it.detailed), i) if it.tensor.identity else i
        for i, it in enumerate(items)
    ]
    distinct = {i: item for i, item in enumerate(items) if sources[i] == i and not item.tensor.unreadable}
    meter.start(sum(item.tensor.numel for item in distinct.values()))
    results: dict[int, Result] = {}
    run = _Run(distinct)
    workers = 1 if meter.total < CHUNK else threads or pool.default_threads()
    for finish, values in pool.in_order(run.tasks(meter.total, workers), workers):
        results.update(finish())
        meter.advance(values)
    return [
        _for_item(item, results.get(source), source == i)
        for i, (item, source) in enumerate(zip(items, sources, strict=True))
    ]


def _for_item(item: Item, result: Result | None, is_own: bool) -> Result:
    if result is None:
        return TensorStats(*item.header)
    return result if is_own or isinstance(result, Tally) else replace(result, name=item.name)


_Done = tuple[Callable[[], dict[int, Result]], int]
"""From a worker: what is left to do in order on the caller's thread, and how many values were read."""
_Kind = tuple[DType, bool, bool, bool]
"""What the tensors of one batch have in common."""


class _Buffers(threading.local):
    """Made on first use, as the thread that hands out the tasks may never need its own."""

    @functools.cached_property
    def work(self) -> np.ndarray:
        return Scanner.memory()

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch()


class _Run:
    def __init__(self, items: dict[int, Item]) -> None:
        self._items, self._buffers = items, _Buffers()
        self._parts: list[Tally] = []

    def tasks(self, total: int, threads: int) -> Iterator[Callable[[], _Done]]:
        """Tiny tensors in memory go first: they hold the GIL, and at the end would run alone."""
        tiny = {i: it for i, it in self._items.items() if it.tensor.address and it.tensor.numel <= _TINY}
        yield from self._tasks(tiny, total, threads)
        yield from self._tasks({i: it for i, it in self._items.items() if i not in tiny}, total, threads)

    def _tasks(self, items: dict[int, Item], left: int, threads: int) -> Iterator[Callable[[], _Done]]:
        """Batches shrink as fewer values are `left`, so that the threads finish together."""
        batches: dict[_Kind, list[int]] = defaultdict(list)
        sizes: dict[_Kind, int] = defaultdict(int)
        for index, item in items.items():
            tensor = item.tensor
            left -= tensor.numel
            if tensor.numel > _PART or tensor.shard is not None:
                for start in range(0, max(tensor.numel, 1), _PART):
                    yield functools.partial(self._scan_part, index, start, min(start + _PART, tensor.numel))
                continue
            kind = (tensor.dtype, item.detailed, tensor.numel <= _TINY, not tensor.address)
            batches[kind].append(index)
            sizes[kind] += tensor.numel
            if len(batches[kind]) == _BATCH or sizes[kind] >= min(
                max(left // (2 * threads), CHUNK), 4 * _PART
            ):
                del sizes[kind]
                yield functools.partial(self._scan_batch, batches.pop(kind))
        for batch in batches.values():
            yield functools.partial(self._scan_batch, batch)

    def _scan_batch(self, indices: list[int]) -> _Done:
        items = [self._items[index] for index in indices]
        scanner = Scanner(self._buffers.work, items[0].tensor.dtype, items[0].detailed, len(items), True)
        tensors = [item.tensor for item in items]
        sizes = [tensor.numel for tensor in tensors]
        if tensors[0].address:
            scanner.add(_whole_rows([tensor.address for tensor in tensors], sizes))
        elif sizes[0] <= _TINY:
            data = b"".join([t.read(0, t.numel, self._buffers.scratch).tobytes() for t in tensors if t.numel])
            offsets = (np.cumsum(sizes) - sizes) * tensors[0].dtype.itemsize
            scanner.add(_whole_rows(address_of(np.frombuffer(data, np.uint8)) + offsets, sizes))
        else:
            for row, tensor in enumerate(tensors):
                for start, raw in self._chunks(tensor, 0, tensor.numel):
                    scanner.add([(address_of(raw), len(raw), start, row, tensor.numel)])
        records = scanner.records([item.header for item in items])
        results: dict[int, Result] = dict(zip(indices, records, strict=True))
        return lambda: results, sum(sizes)

    def _scan_part(self, index: int, start: int, stop: int) -> _Done:
        item = self._items[index]
        scanner = Scanner(self._buffers.work, item.tensor.dtype, item.detailed, 1, False)
        for first, raw in self._chunks(item.tensor, start, stop):
            for runs in _runs(item.tensor, first, raw, stop - start):
                scanner.add(runs)
        return functools.partial(self._collect, index, stop, scanner.tally()), stop - start

    def _chunks(self, tensor: Tensor, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        if start == stop:
            yield start, np.empty(0, tensor.dtype.raw)
        step = _PART if tensor.address else tensor.chunk
        for first in range(start, stop, step):
            yield (
                first,
                np.ascontiguousarray(tensor.read(first, min(step, stop - first), self._buffers.scratch)),
            )

    def _collect(self, index: int, stop: int, tally: Tally) -> dict[int, Result]:
        item = self._items[index]
        self._parts.append(tally)
        if len(self._parts) == _FOLD or stop == item.tensor.numel:
            self._parts = [Tally.merged(self._parts)]
        if stop < item.tensor.numel:
            return {}
        whole = self._parts.pop()
        return {index: whole if item.tensor.shard else whole.finish(item.header)}


def _runs(tensor: Tensor, start: int, raw: np.ndarray, row_size: int) -> Iterator[Any]:
    """Tables of runs for `raw`, the values from `start` on. A column shard has a run for each of its rows."""
    if tensor.shard is None or not tensor.shape or not len(raw):
        yield [(address_of(raw), len(raw), start, 0, row_size)]
        return
    whole, length, stop = tensor.shard.whole, 1, start + len(raw)
    for size, whole_size in zip(tensor.shape[::-1], whole[::-1], strict=True):
        length *= size
        if size != whole_size:
            break
    firsts = range(start // length * length, stop, length)
    for batch in (firsts[at : at + _RUNS] for at in range(0, len(firsts), _RUNS)):
        bounds = np.clip(np.arange(batch.start, batch[-1] + length + 1, length), start, stop)
        corners = np.unravel_index(bounds[:-1], tensor.shape)
        steps = zip(corners, tensor.shard.offsets, row_major_strides(whole), strict=True)
        positions = sum((corner + at) * stride for corner, at, stride in steps)
        addresses = address_of(raw) + (bounds[:-1] - start) * raw.itemsize
        yield _table(addresses, np.diff(bounds), positions, 0, row_size)


def _whole_rows(addresses: Any, sizes: list[int]) -> np.ndarray:
    return np.array([addresses, sizes, [0] * len(sizes), range(len(sizes)), sizes], np.int64).T


def _table(*columns: Any) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), axis=1)
