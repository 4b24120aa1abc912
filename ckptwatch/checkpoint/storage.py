"""Runs of bytes that tensors are views of, and their checksums."""

from __future__ import annotations

import functools
import struct
import threading
import zipfile
import zlib
from typing import IO

from ckptwatch.checkpoint.file import File

_CHUNK = 1 << 22


class Storage:
    """A range of a file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size

    def read_into(self, offset: int, out: memoryview) -> None:
        self.file.read_into(self.start + offset, out)

    def is_intact(self) -> bool:
        return True


class ZipStorage(Storage):
    """An entry of a zip archive. Reads note their CRC, so that verifying needs no second pass."""

    def __init__(self, file: File, base: int, info: zipfile.ZipInfo, spool: Spool) -> None:
        super().__init__(file, -1, info.file_size)
        self._base, self._info, self._spool = base, info, spool
        self._seen: dict[int, tuple[int, int]] = {}
        self._intact: bool | None = True if info.CRC == 0 else None  # 0 means that none was recorded.

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._info.compress_type != zipfile.ZIP_STORED:
            self._spool.read_into(self._info, offset, out)
        else:
            if self.start < 0:
                self.start = self._data_start()
            super().read_into(offset, out)
        if self._intact is None and len(out) and (len(out) >= 4096 or offset + len(out) == self.size):
            self._seen[offset] = (len(out), zlib.crc32(out))

    def is_intact(self) -> bool:
        """Whether the CRC matches. Reads only what no earlier read covered."""
        if self._intact is None:
            self._intact = self._crc() == self._info.CRC
            self._seen.clear()
        return self._intact

    def _crc(self) -> int:
        crc = position = 0
        while position < self.size:
            if position not in self._seen:
                gap = memoryview(bytearray(min(_CHUNK, self.size - position)))
                self.read_into(position, gap)
            length, part = self._seen[position]
            crc = (_multiply(_shift(length), crc) if crc else 0) ^ part
            position += length
        return crc

    def _data_start(self) -> int:
        offset = self._base + self._info.header_offset
        header = self.file.read(offset, 30) if offset >= 0 else b""
        if len(header) < 30 or header[:4] != b"PK\x03\x04":
            raise self.file.corrupt(f"the record {self._info.filename} is not where the directory says")
        return offset + 30 + sum(struct.unpack("<HH", header[26:]))


class Spool:
    """Compressed entries cannot be read at an offset, so each is unpacked once into a temporary file."""

    def __init__(self, file: File, archive: zipfile.ZipFile) -> None:
        self._file, self._archive = file, archive
        self._starts: dict[str, int] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def _unpacked(self) -> IO[bytes]:
        import tempfile
        import weakref

        unpacked = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the tensors do.
        weakref.finalize(self, unpacked.close)
        return unpacked

    def read_into(self, info: zipfile.ZipInfo, offset: int, out: memoryview) -> None:
        with self._lock:
            if info.filename not in self._starts:
                self._starts[info.filename] = self._unpack(info)
            self._unpacked.seek(self._starts[info.filename] + offset)
            out[:] = self._unpacked.read(len(out))

    def _unpack(self, info: zipfile.ZipInfo) -> int:
        start = self._unpacked.seek(0, 2)
        try:
            with self._archive.open(info) as entry:
                while block := entry.read(_CHUNK):
                    self._unpacked.write(block)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise self._file.corrupt(f"{info.filename} does not decompress ({error})") from None
        if self._unpacked.tell() - start != info.file_size:
            raise self._file.corrupt(f"{info.filename} decompresses to the wrong size")
        return start


def _multiply(a: int, b: int) -> int:
    """The product of two polynomials modulo CRC-32's, in its reflected bit order."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = (b >> 1) ^ (0xEDB88320 if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _shift(length: int) -> int:
    """x^(8·length): the factor that moves a CRC past `length` more bytes."""
    if length == 1:
        return 1 << 23
    half = _shift(length // 2)
    square = _multiply(half, half)
    return _multiply(square, 1 << 23) if length % 2 else square
