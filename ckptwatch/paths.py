"""Local paths and fsspec URLs, handled alike."""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from ckptwatch.errors import MissingExtraError, UsageError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Entry:
    """What a file system says about a path, after following links."""

    path: str
    is_dir: bool
    size: int
    version: str
    """Changes when the file is rewritten."""
    modified: float


def is_url(path: str) -> bool:
    return "://" in path


def normal(path: PathLike) -> str:
    """An absolute path or a URL, without a trailing slash."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))


def shown(path: str) -> str:
    """`path` relative to the working directory, if it lies there."""
    with contextlib.suppress(OSError):
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path


def join(path: str, *parts: str) -> str:
    return posixpath.join(path, *parts) if is_url(path) else os.path.join(path, *parts)


name = os.path.basename
parent = os.path.dirname


def filesystem(path: str) -> Any:
    import fsspec  # Slow to import, and local reads don't need it.

    try:
        return fsspec.core.url_to_fs(path)[0]
    except ImportError as error:
        raise MissingExtraError(f"Cannot open {path}: {error}. For S3, that is the 's3' extra.") from None
    except ValueError as error:
        raise UsageError(f"Cannot open {path}: {error}. Use a local path or an fsspec URL.") from None


def stat(path: str) -> Entry | None:
    try:
        if not is_url(path):
            status = os.stat(path)
            return Entry(path, os.path.isdir(path), status.st_size, version_of(status), status.st_mtime)
        with _remote(path) as fs:
            return _remote_entry(path, fs.info(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def version_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def children(folder: str) -> dict[str, Entry]:
    """The entries of `folder` by name, sorted. Empty if there is no such folder."""
    try:
        if is_url(folder):
            with _remote(folder) as fs:
                infos = fs.ls(folder, detail=True)
            found = {name(info["name"].rstrip("/")): info for info in infos}
            return {key: _remote_entry(join(folder, key), found[key]) for key in sorted(found)}
        return {key: entry for key in sorted(os.listdir(folder)) if (entry := stat(join(folder, key)))}
    except (FileNotFoundError, NotADirectoryError):
        return {}


def files_under(folder: str) -> Iterator[Entry]:
    for entry in children(folder).values():
        if not entry.is_dir:
            yield entry
        elif not os.path.islink(entry.path):
            yield from files_under(entry.path)


def read_bytes(path: str) -> bytes:
    if is_url(path):
        with _remote(path) as fs:
            return bytes(fs.cat_file(path))
    with open(path, "rb") as file:
        return file.read()


def write_bytes(path: str, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file that appears under `path` only once it is whole."""
    if is_url(path):
        with _remote(path) as fs:
            fs.makedirs(parent(path), exist_ok=True)
            upload = fs.open(path, "wb", autocommit=False)
            try:
                with upload:
                    yield upload
                upload.commit()
            except BaseException:
                with contextlib.suppress(Exception):
                    upload.discard()
                raise
        return
    os.makedirs(parent(path), exist_ok=True)
    partial = join(parent(path), partial_name())
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def partial_name() -> str:
    return f".ckptwatch-{uuid.uuid4().hex[:12]}.partial"


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError), _remote(path) as fs:
        if os.path.islink(path) or os.path.isfile(path):
            os.unlink(path)
        else:
            fs.rm(path, recursive=True)


def move(source: str, target: str) -> None:
    if is_url(source):
        with _remote(source) as fs:
            fs.mv(source, target, recursive=fs.isdir(source))
    else:
        os.replace(source, target)


def duplicate(source: str, target: str, *, link: bool) -> None:
    """Make `target` a copy of a file or folder, all or nothing. With `link`, a hard link where that works."""
    if is_url(source) and is_url(target) and filesystem(source) is filesystem(target):
        with _remote(source) as fs:
            fs.copy(source, target, recursive=fs.isdir(source))
        return
    if is_url(source) or is_url(target):
        write_bytes(target, read_bytes(source))
        return
    import shutil

    def one(old: str, new: str) -> None:
        if link:
            with contextlib.suppress(OSError):
                os.link(os.path.realpath(old), new)
                return
        shutil.copyfile(old, new)

    os.makedirs(parent(target), exist_ok=True)
    partial = join(parent(target), f".{name(target)}.partial")
    remove(partial)
    try:
        if os.path.isdir(source):
            shutil.copytree(source, partial, copy_function=one)
        else:
            one(source, partial)
        os.replace(partial, target)
    finally:
        remove(partial)


@contextlib.contextmanager
def _remote(path: str) -> Iterator[Any]:
    """The file system, with nothing cached. Each store's client has its own errors; they become OSError."""
    fs = filesystem(path)
    fs.invalidate_cache()
    try:
        yield fs
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("builtins", "ckptwatch"):
            raise
        raise OSError(f"{path}: {error}") from error


def _remote_entry(path: str, info: dict[str, Any]) -> Entry:
    size = info.get("size") or 0
    stamp = info.get("LastModified") or info.get("mtime") or info.get("created") or 0
    seconds = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp
    modified = float(seconds) if isinstance(seconds, int | float) else 0.0
    tag = info.get("ETag") or info.get("etag") or stamp
    return Entry(path, info["type"] == "directory", size, f"{size}-{tag}", modified)
