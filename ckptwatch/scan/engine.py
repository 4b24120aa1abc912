"""Cut tensors into tasks for the kernel. Large tensors are split into parts, and small ones are batched.

The cuts depend on a tensor's size alone, and parts are merged in order. So a result is the same for any
number of threads, and for a tensor in memory and in a file.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckptwatch.checkpoint.tensors.base import CHUNK, Scratch, Tensor
from ckptwatch.scan import backends
from ckptwatch.scan.items import Item, ItemColumns
from ckptwatch.scan.runs import address_of, runs_of_part, runs_of_whole_tensors, single_run
from ckptwatch.scan.tally import Rows, Tally, working_memory
from ckptwatch.schema.columns import Fields, StatsColumns, blank_fields
from ckptwatch.schema.dtypes import DType
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util.progress import Meter
from ckptwatch.util.threads import default_threads, in_order

_PART_SIZE = 8 * CHUNK
"""A larger tensor is cut into parts of this many values, which threads scan independently."""
_PARTS_PER_MERGE = 16
"""A tensor's parts are merged whenever there are this many, which bounds their memory."""
_TINY_SIZE = 4096
"""Up to this many values, copying a tensor that has no address costs less than a kernel call of its own."""
_BATCH_SIZE = 1024
"""The statistics of this many tensors are finished at once, because that has a fixed cost."""
_MAX_TASK_SIZE = 4 * _PART_SIZE
"""A task takes no further tensor of its batch once it has this many values."""


Result = TensorStats | Tally
"""The result for a shard is a `Tally`, which is to be merged with those of the other shards."""


class Scanned(NamedTuple):
    """The results of a scan."""

    columns: StatsColumns
    """A row for each item. That of a shard, or of an unreadable tensor, has only its header."""
    tallies: dict[int, Tally]
    """The results for the shards, by their rows."""

    @classmethod
    def of(cls, items: Sequence[Item], results: Sequence[Result]) -> Scanned:
        """The inverse of `results`."""
        records = []
        tallies = {}
        for row, result in enumerate(results):
            if isinstance(result, Tally):
                tallies[row] = result
                result = TensorStats(*items[row].header)
            records.append(result)
        return cls(StatsColumns.of(records), tallies)

    def results(self) -> list[Result]:
        return [self.tallies.get(row, stats) for row, stats in enumerate(self.columns.records())]


def scan(items: Sequence[Item], threads: int | None = None, meter: Meter | None = None) -> list[Result]:
    """The same as `scan_columns`, with one result for each item."""
    return scan_columns(ItemColumns.of(items), threads, meter).results()


def scan_columns(items: ItemColumns, threads: int | None = None, meter: Meter | None = None) -> Scanned:
    """Tied tensors are read once, and unreadable ones get no statistics."""
    meter = meter or Meter()
    originals = items.rows["original"]
    is_tie = originals != np.arange(len(originals))
    to_read = np.flatnonzero(items.rows["is_readable"] & ~is_tie)
    total = int(items.rows["size"][to_read].sum())
    backends.chooser.expect(total, len(to_read))
    if total < CHUNK:  # Starting threads would take longer than the scan.
        threads = 1
    threads = threads or default_threads()
    backends.chooser.current()  # Threads that found the kernel still loading would go on with NumPy.

    meter.start(total)
    scheduler = _Scheduler(items, total, threads)
    for done in in_order(scheduler.tasks(to_read), threads):
        if done.finish is not None:
            done.finish()
        meter.advance(done.values_read)

    ties = np.flatnonzero(is_tie)
    for column in scheduler.fields.values():
        column[ties] = column[originals[ties]]
    return Scanned(StatsColumns(scheduler.fields | items.headers), scheduler.tallies)


_Finish = Callable[[], None]
"""Takes in the results that a task has completed. The caller's thread runs it."""


class _TaskOutcome(NamedTuple):
    values_read: int
    finish: _Finish | None


_Task = Callable[[], _TaskOutcome]


class _BatchKind(NamedTuple):
    """What the tensors of one batch have in common, so that they can all be scanned in one way."""

    dtype: DType
    detailed: bool
    keeps_arrays: bool
    is_tiny: bool
    has_address: bool


class _ScanBuffers(threading.local):
    """One thread's memory. It is made on first use, as the thread that hands out tasks may need none."""

    _work: np.ndarray | None = None

    def work(self) -> np.ndarray:
        if self._work is None or self._work["is_open"][0]:  # A read may have failed in the middle of a row.
            self._work = working_memory()
        return self._work

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch()


class _Scheduler:
    """Makes the tasks of one scan. Any thread may run them, but their outcomes must be finished in order."""

    def __init__(self, items: ItemColumns, total: int, threads: int) -> None:
        self.fields = blank_fields(len(items.rows))
        """Gets the statistics of the whole tensors."""
        self.tallies: dict[int, Tally] = {}
        """Gets the results for the shards."""
        self._items = items
        self._threads = threads
        self._values_left = total
        """The values for which no task has been made yet."""
        self._buffers = _ScanBuffers()
        self._parts: list[Tally] = []
        """The finished parts of the large tensor whose turn it is."""

    def tasks(self, indices: np.ndarray) -> Iterator[_Task]:
        """Those that read the items of these indices."""
        rows = self._items.rows[indices]
        is_split = (rows["size"] > _PART_SIZE) | rows["is_shard"]
        for index, size in zip(indices[is_split].tolist(), rows["size"][is_split].tolist(), strict=True):
            yield from self._part_tasks(index, size)
        # Tiny tensors go first, so that they are finished while the threads scan the larger ones.
        for kind, alike in sorted(self._by_kind(indices[~is_split]), key=lambda pair: not pair[0].is_tiny):
            for start in range(0, len(alike), _BATCH_SIZE):
                yield from self._batch_tasks(kind, alike[start : start + _BATCH_SIZE])

    def _by_kind(self, indices: np.ndarray) -> Iterator[tuple[_BatchKind, np.ndarray]]:
        rows = self._items.rows[indices]
        flags = np.array(
            [rows["detailed"], rows["keeps_arrays"], rows["size"] <= _TINY_SIZE, rows["address"] != 0]
        )
        dtypes = self._items.dtypes[indices]
        is_left = np.ones(len(indices), bool)
        while is_left.any():
            first = is_left.argmax()
            is_alike = (flags == flags[:, first, None]).all(axis=0) & (dtypes == dtypes[first])
            yield _BatchKind(dtypes[first], *flags[:, first].tolist()), indices[is_alike]
            is_left &= ~is_alike

    def _part_tasks(self, index: int, numel: int) -> Iterator[_Task]:
        self._values_left -= numel
        for start in range(0, max(numel, 1), _PART_SIZE):  # Even an empty shard needs a tally.
            yield functools.partial(self._scan_part, index, start, min(start + _PART_SIZE, numel))

    def _batch_tasks(self, kind: _BatchKind, indices: np.ndarray) -> Iterator[_Task]:
        """Divide a batch among tasks, which each fill some of its rows. The last finishes them all."""
        rows = Rows.for_tensors(kind.dtype, kind.detailed, len(indices))

        def finish() -> None:
            self._fill(indices, rows.fields(kind.keeps_arrays))

        values_before = np.append(0, self._items.rows["size"][indices].cumsum())
        start = 0
        while start < len(indices):
            stop = min(
                int(values_before.searchsorted(values_before[start] + self._task_size())), len(indices)
            )
            is_last = stop == len(indices)
            yield functools.partial(
                self._scan_whole, kind, indices[start:stop], rows, start, finish if is_last else None
            )
            self._values_left -= int(values_before[stop] - values_before[start])
            start = stop

    def _fill(self, indices: np.ndarray, found: Fields) -> None:
        for name, column in found.items():
            self.fields[name][indices] = column

    def _task_size(self) -> int:
        """Tasks shrink as fewer values are left, so that the threads all finish at about the same time."""
        half_of_a_share = self._values_left // (2 * self._threads)
        return min(max(half_of_a_share, CHUNK), _MAX_TASK_SIZE)

    def _scan_whole(
        self, kind: _BatchKind, indices: np.ndarray, rows: Rows, first_row: int, finish: _Finish | None
    ) -> _TaskOutcome:
        backend = backends.chooser.current()
        work = self._buffers.work()
        sizes = self._items.rows["size"][indices]
        tensors = map(self._items.tensor, indices.tolist())
        if kind.has_address:
            addresses = self._items.rows["address"][indices]
            rows.add(backend, work, runs_of_whole_tensors(addresses, sizes, first_row))
        elif kind.is_tiny:
            scratch = self._buffers.scratch
            copies = [tensor.read(0, tensor.numel, scratch).tobytes() for tensor in tensors if tensor.numel]
            joined = np.frombuffer(b"".join(copies), np.uint8)
            offsets = (np.cumsum(sizes) - sizes) * kind.dtype.itemsize
            rows.add(backend, work, runs_of_whole_tensors(address_of(joined) + offsets, sizes, first_row))
        else:
            for row, tensor in enumerate(tensors, first_row):
                for position, raw in self._read_chunks(tensor, 0, tensor.numel):
                    rows.add(backend, work, single_run(raw, position, row, tensor.numel))
        return _TaskOutcome(int(sizes.sum()), finish)

    def _scan_part(self, index: int, start: int, stop: int) -> _TaskOutcome:
        tensor = self._items.tensor(index)
        backend = backends.chooser.current()
        work = self._buffers.work()
        rows = Rows.for_part(tensor.dtype, self._items.rows["detailed"].item(index))
        for position, raw in self._read_chunks(tensor, start, stop):
            for runs in runs_of_part(tensor, position, raw, stop - start):
                rows.add(backend, work, runs)
        finish = functools.partial(self._finish_part, index, stop, rows.tally(work))
        return _TaskOutcome(stop - start, finish)

    def _read_chunks(self, tensor: Tensor, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """The values from `start` to `stop` in contiguous arrays, each after its flat position."""
        if start == stop:
            yield start, np.empty(0, tensor.dtype.raw)
        step = _PART_SIZE if tensor.address else tensor.chunk
        for position in range(start, stop, step):
            raw = tensor.read(position, min(step, stop - position), self._buffers.scratch)
            yield position, np.ascontiguousarray(raw)

    def _finish_part(self, index: int, stop: int, tally: Tally) -> None:
        """Take in the part that ends at `stop`. Only the tensor's last part gives a result."""
        item = self._items.rows[index]
        self._parts.append(tally)
        if stop < item["size"]:
            if len(self._parts) == _PARTS_PER_MERGE:
                self._parts = [Tally.merged(self._parts)]
            return
        whole = Tally.merged(self._parts)
        self._parts = []
        if item["is_shard"]:
            self.tallies[index] = whole
        else:
            self._fill(np.array([index]), whole.fields(item["keeps_arrays"]))
