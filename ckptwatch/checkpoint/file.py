"""Ranged reads from one file, local or remote."""

from __future__ import annotations

import io
import json
import os
import time
from typing import Any

from ckptwatch import paths
from ckptwatch.checkpoint import limits
from ckptwatch.errors import CheckpointError, DamagedCheckpointError, FileChangedError, LimitError

_ATTEMPTS = 4


class File:
    """Holds no descriptor and maps nothing: a mapped file that is rewritten kills the process."""

    def __init__(self, entry: paths.Entry) -> None:
        self.path, self.size, self._version = entry.path, entry.size, entry.version
        self.name = paths.name(entry.path)
        self._fs = paths.filesystem(entry.path) if paths.is_url(entry.path) else None

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset < 0 or offset + len(out) > self.size:
            raise self.truncated(offset + len(out))
        if not len(out):
            return
        if self._fs is not None:
            out[:] = self._fetch(offset, len(out))
            return
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(offset)
                while len(out) and (count := file.readinto(out)):
                    out = out[count:]
                if len(out) or paths.version_of(os.fstat(file.fileno())) != self._version:
                    raise self._changed()
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error

    def read(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes."""
        data = bytearray(max(0, min(count, self.size - offset)))
        if data:
            self.read_into(offset, memoryview(data))
        return bytes(data)

    def stream(self, start: int = 0, size: int | None = None) -> io.BufferedReader:
        """A range of the file as a seekable file object."""
        return io.BufferedReader(_Range(self, start, self.size - start if size is None else size), 1 << 16)

    def json(self) -> dict[str, Any]:
        if self.size > limits.HEADER_BYTES:
            raise LimitError(
                f"{self.name} is past the limit of {limits.HEADER_BYTES:,} bytes for JSON files."
            )
        try:
            content = json.loads(self.read(0, self.size))  # From bytes, it detects UTF-16 and a BOM.
        except (ValueError, RecursionError) as error:
            raise self.corrupt(f"it is not valid JSON ({error})") from None
        if not isinstance(content, dict):
            raise self.corrupt("it does not hold a JSON object")
        return content

    def confirm_unchanged(self) -> None:
        entry = paths.stat(self.path)
        if entry is None or entry.version != self._version:
            raise self._changed()

    def truncated(self, needed: int | None = None) -> DamagedCheckpointError:
        sizes = (
            f"it has {self.size:,} of {needed:,} bytes" if needed else f"it ends after {self.size:,} bytes"
        )
        return DamagedCheckpointError(
            f"{self.name} is truncated: {sizes}. The write or the download was cut short."
        )

    def corrupt(self, reason: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.name} is corrupt: {reason}.")

    def _changed(self) -> FileChangedError:
        return FileChangedError(
            f"{self.path} changed or vanished while it was being read. Try again once the writer has finished."
        )

    def _fetch(self, offset: int, count: int) -> bytes:
        assert self._fs is not None
        failure: object = "the reply was short"
        for attempt in range(_ATTEMPTS):
            time.sleep(0.1 * (2**attempt - 1))
            try:
                data = self._fs.cat_file(self.path, start=offset, end=offset + count)
            except Exception as error:  # Every store's client has errors of its own.
                failure = error
            else:
                if len(data) == count:
                    return bytes(data)
        self.confirm_unchanged()
        raise CheckpointError(
            f"Cannot read {self.path} after {_ATTEMPTS} attempts: {failure}. Check the connection and try again."
        )


class _Range(io.RawIOBase):
    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            self._file.read_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count
