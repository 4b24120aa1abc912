"""What `torch.save` and `torch.jit.save` write: a zip archive with a pickle and one entry per storage."""

from __future__ import annotations

import io
import zipfile
from typing import Any

from ckptwatch.checkpoint import limits, unpickle
from ckptwatch.checkpoint.base import Contents
from ckptwatch.checkpoint.file import File
from ckptwatch.checkpoint.rebuild import BUILDERS, TypedStorage, simplify
from ckptwatch.checkpoint.storage import Spool, Storage, ZipStorage
from ckptwatch.dtypes import BY_STORAGE, DTYPES
from ckptwatch.errors import LimitError, UnsupportedFormatError


def recognises(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def read(file: File, start: int = 0, size: int | None = None) -> Contents:
    """Read the archive that is `file`, or that lies in a range of it."""
    entries = _entries(file, start, file.size if size is None else size)
    if "data.pkl" not in entries:
        raise UnsupportedFormatError(
            f"{file.name} is a zip archive, but not one that torch.save wrote. Unpack it and name the checkpoint."
        )
    big_endian = "byteorder" in entries and _whole(entries["byteorder"], "byteorder") == b"big"

    def persistent(identifier: Any) -> TypedStorage:
        _, cls, key, *_ = identifier
        if not isinstance(key, str) or f"data/{key}" not in entries:
            raise ValueError("the values of a tensor are absent from the archive")
        return TypedStorage(entries[f"data/{key}"], BY_STORAGE.get(cls.name, DTYPES["uint8"]), big_endian)

    pickled = _whole(entries["data.pkl"], "data.pkl")
    try:
        root = simplify(unpickle.load(io.BytesIO(pickled), len(pickled), BUILDERS, persistent))
    except EOFError as error:
        raise file.corrupt(str(error)) from None
    storages = [storage for name, storage in entries.items() if name.startswith("data/")]
    return Contents("torchscript" if "constants.pkl" in entries else "torch", root, [file], storages)


def _entries(file: File, start: int, size: int) -> dict[str, Storage]:
    """By name below the archive's root folder."""
    try:
        archive = zipfile.ZipFile(file.stream(start, size))
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        if b"PK\x05\x06" not in file.read(start + max(size - 22, 0), 22):
            raise file.truncated() from None
        raise file.corrupt(f"its directory is unreadable ({error})") from None
    infos, spool = archive.infolist(), Spool(file, archive)
    for info in infos:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise file.corrupt(f"{info.filename} is compressed in a way that torch cannot read")
        stored = info.compress_size if info.compress_type else info.file_size
        if not 0 <= info.header_offset <= size - stored:
            raise file.corrupt(f"{info.filename} lies outside the file")
    if sum(info.file_size for info in infos) > limits.expanded(size):
        raise LimitError(f"It decompresses to more than the limit of {limits.expanded(size):,} bytes.")
    return {info.filename.partition("/")[2]: ZipStorage(file, start, info, spool) for info in infos}


def _whole(storage: Storage, name: str) -> bytes:
    if storage.size > limits.PICKLE_BYTES:
        raise LimitError(f"{name} is past the limit of {limits.PICKLE_BYTES:,} bytes.")
    data = bytearray(storage.size)
    storage.read_into(0, memoryview(data))
    if not storage.is_intact():
        raise storage.file.corrupt(f"CRC mismatch in {name}")
    return bytes(data)
