"""One run's records on disk: immutable files, each renamed into place."""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from safetensors import SafetensorError

from ckptwatch.history import codec
from ckptwatch.history.files import Copy
from ckptwatch.schema.findings import Report
from ckptwatch.schema.snapshot import Snapshot
from ckptwatch.schema.trace import Trace
from ckptwatch.util import paths
from ckptwatch.util.errors import HistoryError
from ckptwatch.util.threads import in_order

_SAVE_ID = re.compile(r"[0-9a-f]+")
_STEM = re.compile(r"(\d{6,12})-[0-9a-f]+")
"""A file's name without its extension: the number of the write, and the id of the save."""
_REMOTE_THREADS = 16
_LONGEST_ALIAS = 200
"""A longer one would not fit into the name of a file."""
_PARSING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    SafetensorError,
)


class Part(enum.Enum):
    """A run's subfolders, in the order of writing, so that a record never precedes what it refers to."""

    ARRAYS = "arrays"
    SNAPSHOTS = "snapshots"
    TRACES = "traces"
    RECORDS = "records"


@dataclass(frozen=True)
class SaveRecord:
    """One write. A later record of the same save replaces its report and adds a file."""

    report: Report
    copy: Copy | None = None
    snapshot: str | None = None
    """The stem of the snapshot's files."""


@dataclass(frozen=True)
class LostRecord:
    """A record that cannot be read."""

    save: str
    step: int | None
    """From the save's snapshot, if that has survived."""
    reason: str


class _NewerFormatError(HistoryError):
    """Unlike damage, this affects every record, and an upgrade cures it."""


class Store:
    """Reads and writes the files under `<root>/runs/<run>`."""

    def __init__(self, root: str, run: str) -> None:
        self.folder = paths.join(root, "runs", run)
        self._seen: set[str] = set()
        self._next_number = 0
        self._sizes: dict[Part, dict[str, int]] = {}

    def stems(self) -> list[str]:
        """The stems of the records, in the order of writing."""
        names = paths.children(paths.join(self.folder, Part.RECORDS.value))
        stems = [name.removesuffix(".json") for name in names]
        return sorted(filter(_STEM.fullmatch, stems), key=lambda stem: (_number_of(stem), stem))

    def read_new(self) -> Iterator[SaveRecord | LostRecord]:
        """The records that this store has neither read nor written yet."""
        stems = [stem for stem in self.stems() if stem not in self._seen]
        tasks = (functools.partial(self._read_or_describe, stem) for stem in stems)
        for stem, record in zip(stems, in_order(tasks, self._threads), strict=True):
            self._seen.add(stem)
            self._next_number = max(self._next_number, _number_of(stem) + 1)
            yield record

    def time_of(self, stem: str) -> float:
        """When that record was made. For one that cannot be read, the time of its file."""
        try:
            return self._read_record(stem).report.time or 0.0
        except HistoryError:
            entry = paths.stat(self._path(Part.RECORDS, stem))
            return entry.modified if entry else 0.0

    def read_snapshot(self, stem: str, with_arrays: bool) -> Snapshot | None:
        """None if the snapshot has been thinned out. Its arrays may have been, too."""
        with self._reading(Part.SNAPSHOTS, stem) as path:
            try:
                content = _parse(path, codec.SNAPSHOT_FORMAT)
            except FileNotFoundError:
                return None
            if not with_arrays:
                return codec.load_snapshot(content, None)
            row_count = codec.row_count(content)
        arrays = None
        with self._reading(Part.ARRAYS, stem) as path, contextlib.suppress(FileNotFoundError):
            arrays = codec.load_arrays(paths.read_bytes(path), row_count)
        with self._reading(Part.SNAPSHOTS, stem):
            return codec.load_snapshot(content, arrays)

    def read_tensor_rows(self, stem: str) -> codec.TensorRows | None:
        """None if the snapshot has been thinned out."""
        with self._reading(Part.SNAPSHOTS, stem) as path, contextlib.suppress(FileNotFoundError):
            return codec.load_tensor_rows(_parse(path, codec.SNAPSHOT_FORMAT))
        return None

    def new_stem(self, save: str) -> str:
        stem = f"{self._next_number:06}-{save}"
        self._next_number += 1
        return stem

    def write_snapshot(self, stem: str, snapshot: Snapshot) -> None:
        scalars, arrays = codec.dump_snapshot(snapshot)
        self._write(Part.ARRAYS, stem, arrays)
        self._write(Part.SNAPSHOTS, stem, scalars)

    def write_record(self, stem: str, record: SaveRecord) -> None:
        self._write(Part.RECORDS, stem, codec.dump_record(record))
        self._seen.add(stem)

    def write_trace(self, name: str, trace: Trace) -> None:
        """Unlike the other files, a trace is replaced as its job goes on."""
        self._write(Part.TRACES, name, codec.dump_trace(trace))

    def read_trace(self, name: str) -> Trace | None:
        """None if the trace has been thinned out."""
        with self._reading(Part.TRACES, name) as path, contextlib.suppress(FileNotFoundError):
            return codec.load_trace(paths.read_bytes(path))
        return None

    def add_alias(self, alias: str) -> None:
        """Record another name of the run, such as its id in a logger."""
        paths.write_bytes(self._alias_path(alias), b"")

    def has_alias(self, alias: str) -> bool:
        return (
            len(quote(alias, errors="replace")) <= _LONGEST_ALIAS
            and paths.stat(self._alias_path(alias)) is not None
        )

    def sizes(self, part: Part) -> dict[str, int]:
        """The size of each of that part's files, by stem. The folder is listed only once."""
        if part not in self._sizes:
            entries = paths.children(paths.join(self.folder, part.value))
            self._sizes[part] = {name.partition(".")[0]: entry.size for name, entry in entries.items()}
            self._sizes[part].pop("", None)  # Hidden files are writes in progress.
        return self._sizes[part]

    def size(self, *parts: Part) -> int:
        return sum(sum(self.sizes(part).values()) for part in parts)

    def drop(self, part: Part, stem: str) -> None:
        if self.sizes(part).pop(stem, None) is not None:
            paths.remove(self._path(part, stem))

    def adopt(self, other: Store) -> None:
        """Take over what another folder has of this run, by hard links where they work."""
        folders = [(other.folder, self.folder)]
        for part in Part:
            folders.append((paths.join(other.folder, part.value), paths.join(self.folder, part.value)))
        for source, target in folders:
            present = paths.children(target)
            tasks = [
                functools.partial(paths.duplicate, entry.path, paths.join(target, name), link=True)
                for name, entry in paths.children(source).items()
                if not entry.is_dir and name not in present and not name.startswith(".")
            ]
            list(in_order(tasks, max(self._threads, other._threads)))
        self._sizes.clear()

    @property
    def _threads(self) -> int:
        return _REMOTE_THREADS if paths.is_url(self.folder) else 1

    def _path(self, part: Part, stem: str) -> str:
        extension = "safetensors" if part in (Part.ARRAYS, Part.TRACES) else "json"
        return paths.join(self.folder, part.value, f"{stem}.{extension}")

    def _alias_path(self, alias: str) -> str:
        return paths.join(self.folder, "alias=" + quote(alias, safe="", errors="replace"))

    def _write(self, part: Part, stem: str, data: bytes) -> None:
        paths.write_bytes(self._path(part, stem), data)
        self.sizes(part)[stem] = len(data)

    def _read_record(self, stem: str) -> SaveRecord:
        with self._reading(Part.RECORDS, stem) as path:
            record = codec.decode(SaveRecord, _parse(path, codec.RECORD_FORMAT))
            # These become parts of file names.
            ids = record.report.id + (record.report.trace or "")
            if (
                not record.report.id
                or not _SAVE_ID.fullmatch(ids)
                or not _STEM.fullmatch(record.snapshot or stem)
            ):
                raise ValueError("it has an invalid id")
            return record

    def _read_or_describe(self, stem: str) -> SaveRecord | LostRecord:
        try:
            return self._read_record(stem)
        except _NewerFormatError:
            raise
        except HistoryError as error:
            step = None
            with contextlib.suppress(HistoryError):
                snapshot = self.read_snapshot(stem, with_arrays=False)
                step = snapshot.step if snapshot else None
            return LostRecord(save_id_of(stem), step, str(error))

    @contextlib.contextmanager
    def _reading(self, part: Part, stem: str) -> Iterator[str]:
        """Gives the file's path, and reports whatever goes wrong in the body as that file's fault."""
        path = self._path(part, stem)
        try:
            yield path
        except OSError as error:
            raise HistoryError(f"Cannot read {paths.shown(path)}: {error.strerror or error}.") from error
        except _PARSING_ERRORS as error:
            raise HistoryError(
                f"The history is damaged at {paths.shown(path)} ({error}). "
                "Restore that file from a copy, or delete it to go on without it."
            ) from error


def save_id_of(stem: str) -> str:
    return stem.partition("-")[2]


def _number_of(stem: str) -> int:
    return int(stem.partition("-")[0])


def _parse(path: str, newest_format: int) -> dict[str, Any]:
    content = json.loads(paths.read_bytes(path))
    if content["format"] > newest_format:
        raise _NewerFormatError(f"{paths.shown(path)} was written by a newer ckptwatch. Upgrade to read it.")
    return dict(content)
