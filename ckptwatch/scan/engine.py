"""Cut tensors into tasks for the kernel: large ones are split, small ones batched.

The cuts depend on a tensor's size alone and merge in order, so a result is the same for any number of
threads, and for a tensor in memory and in a file.
"""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckptwatch.checkpoint.tensor import CHUNK, ArrayTensor, Scratch, Tensor, row_major_strides
from ckptwatch.dtypes import DType
from ckptwatch.progress import Meter
from ckptwatch.scan import kernel, pool
from ckptwatch.scan.tally import Header, Tally, pattern_table
from ckptwatch.stats import TensorStats

_SMALL = 1 << 16
_BATCH = 256
_FOLD = 16 * CHUNK
"""Partial results are merged at multiples of this, which bounds their memory."""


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
        return self.name, tensor.shard.whole, tensor.stored_dtype.name, int(np.prod(tensor.shard.whole))


Result = TensorStats | Tally
"""A shard's result is a `Tally`, to be merged with those of the other shards."""


def scan(items: Sequence[Item], threads: int | None = None, meter: Meter | None = None) -> list[Result]:
    """One result per item. Tied tensors are read once; unreadable ones get a record without statistics."""
    kernel.compiled()
    meter = meter or Meter()
    first: dict[Hashable, int] = {}
    sources = [
        first.setdefault((it.tensor.identity, it.detailed), i) if it.tensor.identity else i
        for i, it in enumerate(items)
    ]
    todo = {i: item for i, item in enumerate(items) if sources[i] == i and not item.tensor.unreadable}
    meter.start(sum(item.tensor.numel for item in todo.values()))
    results: dict[int, Result] = {}
    run = _Run(todo)
    workers = 1 if meter.total < CHUNK else threads or pool.default_threads()
    for finish, values in pool.in_order(run.tasks(), workers):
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


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.scratch, self.batch, self.dense = Scratch(), Scratch(), pattern_table()


class _Run:
    def __init__(self, items: dict[int, Item]) -> None:
        self._items, self._buffers = items, _Buffers()
        self._pieces: list[Tally] = []

    def tasks(self) -> Iterator[Callable[[], _Done]]:
        batches: dict[tuple[DType, bool], list[int]] = defaultdict(list)
        sizes: dict[tuple[DType, bool], int] = defaultdict(int)
        for index, item in self._items.items():
            tensor = item.tensor
            if 0 < tensor.numel <= _SMALL and tensor.shard is None:
                kind = (tensor.dtype, item.detailed)
                batches[kind].append(index)
                sizes[kind] += tensor.numel
                if len(batches[kind]) == _BATCH or sizes[kind] > CHUNK - _SMALL:
                    del sizes[kind]
                    yield functools.partial(self._scan_batch, batches.pop(kind))
                continue
            # Long calls matter beside a write, which holds the GIL for long stretches.
            step = _FOLD if isinstance(tensor, ArrayTensor) and tensor._flat is not None else tensor.chunk
            for start in range(0, max(tensor.numel, 1), step):
                yield functools.partial(self._scan_range, index, start, min(step, tensor.numel - start))
        for batch in batches.values():
            yield functools.partial(self._scan_batch, batch)

    def _scan_batch(self, indices: list[int]) -> _Done:
        items, buffers = [self._items[index] for index in indices], self._buffers
        dtype, runs = items[0].tensor.dtype, np.zeros((len(items), 3), np.int64)
        runs[:, 1] = np.cumsum([item.tensor.numel for item in items])
        runs[1:, 0] = runs[:-1, 1]
        raw = buffers.batch.take(int(runs[-1, 1]), dtype.raw)
        for item, (start, stop, _) in zip(items, runs.tolist(), strict=True):
            raw[start:stop] = item.tensor.read(0, stop - start, buffers.scratch)
        tally = Tally.of(
            raw, dtype, runs, np.arange(len(items) + 1, dtype=np.int64), items[0].detailed, buffers.dense
        )
        results: dict[int, Result] = dict(
            zip(indices, tally.finish([item.header for item in items]), strict=True)
        )
        return lambda: results, len(raw)

    def _scan_range(self, index: int, start: int, count: int) -> _Done:
        item, buffers = self._items[index], self._buffers
        tensor = item.tensor
        raw = tensor.read(start, count, buffers.scratch) if count else np.empty(0, tensor.dtype.raw)
        tally = Tally.of(raw, tensor.dtype, *_layout(tensor, start, count), item.detailed, buffers.dense)
        return functools.partial(self._collect, index, start + count, tally), count

    def _collect(self, index: int, stop: int, tally: Tally) -> dict[int, Result]:
        item = self._items[index]
        self._pieces.append(tally)
        if stop % _FOLD == 0 or stop == item.tensor.numel:
            self._pieces = [Tally.merged(self._pieces)]
        if stop < item.tensor.numel:
            return {}
        whole = self._pieces.pop()
        return {index: whole if item.tensor.shard else whole.finish([item.header])[0]}


def _layout(tensor: Tensor, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The runs and parts of a flat range, with each run's position in the whole tensor."""
    part_starts = np.arange(start, start + max(count, 1), CHUNK, dtype=np.int64)
    starts = positions = part_starts
    if tensor.shard is not None and count:
        whole, length = tensor.shard.whole, 1
        for size, whole_size in zip(tensor.shape[::-1], whole[::-1], strict=True):
            length *= size
            if size != whole_size:
                break
        starts = np.union1d(part_starts, np.arange(-(-start // length) * length, start + count, length))
        corners = np.unravel_index(starts, tensor.shape) if whole else ()
        steps = zip(corners, tensor.shard.offsets, row_major_strides(whole), strict=True)
        positions = sum(((corner + at) * stride for corner, at, stride in steps), np.zeros_like(starts))
    runs = np.stack([starts - start, np.append(starts[1:] - start, count), positions], axis=1)
    return runs, np.append(np.searchsorted(starts, part_starts), len(starts)).astype(np.int64)
