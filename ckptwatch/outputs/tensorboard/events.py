"""Builds TensorBoard's events without torch, and writes them to a folder."""

from __future__ import annotations

import io
import math
import os
import struct
import time

from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from ckptwatch.outputs.plots import FLOAT32_MAX, bins_of
from ckptwatch.outputs.tensorboard.records import QuickRecordWriter
from ckptwatch.schema.stats import TensorStats
from ckptwatch.util import paths

# TensorBoard stores steps as int64.
_INT64_MIN = -(2**63)
_INT64_MAX = 2**63 - 1

_PNG_SIZE_OFFSET = 16
"""Where a PNG file's header holds the width and the height."""
_RGB = 3
"""TensorBoard's code for a colour image."""

_OWN_FILE_MARK = ".ckptwatch."
"""The part of an event file's name that tells ckptwatch's files from those of other programs."""
_MAX_PENDING_BYTES = 8 << 20
"""A writer flushes by itself past this size, so that writing a long run's past takes little memory."""


class EventBuilder:
    """Gathers the scalars, histograms, texts and images of one step in a single event."""

    def __init__(self, step: int, wall_time: float | None) -> None:
        step = max(_INT64_MIN, min(step, _INT64_MAX))
        self.event = Event(step=step, wall_time=wall_time or time.time())
        self._add_value = self.event.summary.value.add

    def scalar(self, tag: str, value: float | None) -> None:
        """Add a number, unless it is None. One that is too large for float32 becomes infinite."""
        if value is None:
            return
        if abs(value) > FLOAT32_MAX:
            value = math.copysign(math.inf, value)
        self._add_value(tag=tag, simple_value=value)

    def histogram(self, tag: str, stats: TensorStats) -> None:
        """Add a histogram of a tensor's finite values, unless it has none or they exceed float32."""
        bins = bins_of(stats)
        if bins is None:
            return
        finite_count = stats.numel - stats.non_finite
        histogram = self._add_value(tag=tag).histo
        histogram.min = bins.edges[0]
        histogram.max = bins.edges[-1]
        histogram.num = finite_count
        histogram.sum = (stats.mean or 0.0) * finite_count
        histogram.sum_squares = stats.rms**2 * finite_count
        histogram.bucket_limit.extend(bins.edges[1:])
        histogram.bucket.extend(bins.counts)

    def text(self, tag: str, markdown: str) -> None:
        """Add Markdown for the Text tab."""
        value = self._add_value(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(markdown.encode(errors="backslashreplace"))

    def image(self, tag: str, png: bytes) -> None:
        """Add an image, given as the bytes of a PNG file."""
        width, height = struct.unpack_from(">II", png, _PNG_SIZE_OFFSET)
        image = self._add_value(tag=tag).image
        image.width = width
        image.height = height
        image.colorspace = _RGB
        image.encoded_image_string = png


class FolderWriter:
    """Writes events to a folder at each `flush`. In between, it holds no thread and no open file.

    A running TensorBoard server follows only one file in each folder. If the folder already has another
    program's events, these therefore go to its subfolder `ckptwatch`.

    Args:
        folder: A local folder or a URL.
    """

    def __init__(self, folder: paths.PathLike) -> None:
        self.folder = paths.normal(folder)
        self._pending = io.BytesIO()
        self._file: str | None = None

    def add_event(self, event: Event) -> None:
        """Queue an event for the next flush."""
        QuickRecordWriter(self._pending).write(event.SerializeToString())
        if self._pending.tell() > _MAX_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the queued events. If that fails, they are dropped."""
        records = self._pending.getvalue()
        self._pending = io.BytesIO()
        if not records:
            return
        # Forget the file until the write has succeeded. A failed write may leave half a record at its end,
        # and then the next flush must start another file.
        file = self._file
        self._file = None
        if file is None:
            self._avoid_other_writers()
        if file and not paths.is_url(file) and os.path.exists(file):
            with open(file, "ab") as opened:
                opened.write(records)
        else:
            file = self._start_file(records)  # Object stores cannot append, so there each flush is a file.
        self._file = file

    close = flush

    def _avoid_other_writers(self) -> None:
        while paths.children(self.folder, _is_another_programs_file):
            self.folder = paths.join(self.folder, "ckptwatch")

    def _start_file(self, records: bytes) -> str:
        """Write a new event file, named so that it sorts after the earlier ones, and return its path."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010}{_OWN_FILE_MARK}{nanoseconds:09}.{os.getpid()}"
        file = paths.join(self.folder, name)
        header = io.BytesIO()
        QuickRecordWriter(header).write(
            Event(wall_time=seconds, file_version="brain.Event:2").SerializeToString()
        )
        paths.write_bytes(file, header.getvalue() + records)
        return file


def _is_another_programs_file(name: str) -> bool:
    return "tfevents" in name and _OWN_FILE_MARK not in name
