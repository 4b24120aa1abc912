"""Frames events for TensorBoard's files with a compiled checksum.

TensorBoard's own is pure Python. For one save's events it holds Python's lock for about 16 ms, in which
training stands still.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import google_crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

from ckptwatch.checkpoint import compat

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from torch.utils.tensorboard import SummaryWriter

_MASK_OFFSET = 0xA282EAD8
"""The format stores a checksum rotated by 15 bits and with this added."""


class QuickRecordWriter(RecordWriter):  # type: ignore[misc]
    """It writes the same bytes as its base class: a length and the data, each followed by its checksum."""

    def write(self, data: bytes) -> None:
        length = struct.pack("<Q", len(data))
        self._writer.write(b"".join([length, _checksum(length), data, _checksum(data)]))


def add_event(writer: SummaryWriter, event: Event) -> None:
    """Queue an event in the user's own writer."""
    compat.replace_record_writer(writer, RecordWriter, QuickRecordWriter)
    compat.add_event(writer, event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF)
